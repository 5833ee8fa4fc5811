"""The memory and time that token probes take as the tokens grow, on activations of noise with a planted signal."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import metaprobe as mp
from metaprobe.probes.tokens.crossfit import cross_fit
from metaprobe.probes.tokens.findings import assess
from metaprobe.probes.tokens.states import TokenStates
from metaprobe.probes.tokens.table import WRONG, joined

WIDTH, LAYERS, LENGTH = 960, 6, 100
rng = np.random.default_rng(0)
for n in (100, 400, 1600):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "0").open("wb") as file:
        parts, starts = [], 2 * np.arange(LENGTH)
        for _ in range(n):
            wrong = np.repeat(rng.random(LENGTH // 5) < 0.05, 5)
            file.write((rng.standard_normal((LENGTH, WIDTH)) + 0.05 * wrong[:, None]).astype(np.float32).tobytes())
            scores = {name: rng.random(LENGTH, dtype=np.float32) for name in ("surprisal", "entropy")}
            places = {"sentence": starts // 40, "ranges": np.stack([starts, starts + 1], axis=1)}
            labels = {"state": (WRONG * wrong).astype(np.int8), "wrong_characters": wrong.astype(int)}
            parts.append({"ids": rng.integers(5000, size=LENGTH)} | scores | places | labels)
        file.flush()
        for layer in range(1, LAYERS):
            Path(folder, str(layer)).symlink_to("0")
        items = [mp.Item(str(i), "Why?", response="a " * LENGTH, spans=()) for i in range(n)]
        table = joined(items, np.arange(n), np.arange(n) % 5, parts)
        tracemalloc.start()
        start = time.perf_counter()
        assess(table, cross_fit(TokenStates(table, [], Path(folder), range(LAYERS), "resid_post", WIDTH)))
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    size = 4 * len(table) * WIDTH * LAYERS
    print(f"{len(table):,} tokens: {size / 1e6:,.0f} MB of activations, {peak / 1e6:.0f} MB at peak, {seconds:.0f} s")
