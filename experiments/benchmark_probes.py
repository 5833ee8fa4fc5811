"""The fits of one layer's probes on many items: the cross-fitted sweep, and the probe that is kept.

Usage: python experiments/benchmark_probes.py [--items 100000] [--width 960]
"""

import argparse
import time

import numpy as np
import torch

from metaprobe.probes.crossfit import Folds, sweep
from metaprobe.probes.estimators import LogisticProbe
from metaprobe.stats.splits import FOLDS


def activations(items: int, width: int) -> tuple[torch.Tensor, np.ndarray]:
    """Their variance falls with its rank, as a model's does, and the label is spread over all directions."""
    generator = torch.Generator().manual_seed(0)
    sources = torch.randn(items, width, generator=generator)
    signal = sources @ torch.randn(width, generator=generator) / width**0.5
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator))[0]
    labels = 2 * signal + torch.randn(items, generator=generator) > 0
    return sources @ (rotation / torch.arange(1, width + 1)[:, None] ** 0.75), labels.numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=960)
    flags = parser.parse_args()
    x, labels = activations(flags.items, flags.width)
    folds = Folds(labels, np.arange(flags.items) % FOLDS)
    start = time.perf_counter()
    (swept,) = sweep(lambda *_: x, ["last"], [0], [folds])
    print(f"45 cross-fitted probes: {time.perf_counter() - start:.1f} s; inner AUROC {swept.validation.max():.4f}")
    start, train = time.perf_counter(), folds.folds != 0
    probe = LogisticProbe(0.1).fit(x[train], labels[train])
    print(f"the kept probe: {time.perf_counter() - start:.1f} s; accuracy {probe.score(x[~train], labels[~train]):.4f}")
