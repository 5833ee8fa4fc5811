"""Capture's time and peak memory at N and 10 N items: all layers, to disk, each in a process of its own. Linux only.

Usage: python experiments/benchmark_scale.py [--size 0.1]
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

import benchmark_tools as tools

import metaprobe as mp


def capture(name: str, device: str, n: int) -> tuple[float, float, float, int]:
    """Seconds, the process's peak bytes while capturing, how many of those capturing added, and bytes on disk."""
    model = mp.load(name, device=device, dtype="float32", cache=False, progress=False)
    # Numbered, so that more items do not mean more to share.
    prompts = [f"{i}. {item.text}" for i, item in zip(range(n), cycle(mp.read_task("statements")), strict=False)]
    model.capture(prompts[:1])
    with tempfile.TemporaryDirectory() as folder:
        run = tools.measure(lambda: model.capture(prompts, out=folder), model.module.device)
        peak, disk = tools.resident("VmHWM") or 0, sum(path.stat().st_size for path in Path(folder).iterdir())
    assert run.value.shape == (n, model.n_layers, model.width)
    return run.seconds, peak, run.memory or 0, disk


def main() -> None:
    flags, found = tools.parser(__doc__).parse_args(), []
    n = max(1, round(200 * flags.size))
    for items in (n, 10 * n):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds, peak, added, disk = process.submit(capture, flags.model, flags.device, items).result()
        memory = f"peak {peak / 1e6:.0f} MB ({added / 1e6:.0f} MB above the loaded model)"
        print(f"{items:6} items: {seconds:6.1f} s, {memory}, {disk / 1e6:.0f} MB on disk")
        found.append((seconds, peak))
    print(
        f"Ten times the items: {found[1][0] / found[0][0]:.1f}× the time, {found[1][1] / found[0][1] - 1:+.1%} memory"
    )


if __name__ == "__main__":
    main()
