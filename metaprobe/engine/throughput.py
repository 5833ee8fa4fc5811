"""How long work will take, from the batches that this model has run on this machine."""

import time
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
from scipy.optimize import nnls

from metaprobe.engine.batching import Batch, attention_factor
from metaprobe.engine.decode import run_batch
from metaprobe.engine.devices import kind
from metaprobe.engine.forward import Runner
from metaprobe.engine.job import Job, Row
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.tree import PASS_TOKENS

_TRIAL_LENGTH = 16


class Throughput:
    """A batch takes a time for each token, and a time for each pass, which reads all the weights."""

    def __init__(self, layout: ModelLayout) -> None:
        self._layout = layout
        self._timed: list[tuple[float, float, float]] = []  # the tokens, passes and seconds of each batch
        self._replies: dict[int, list[int]] = {}  # by the cap on new tokens: the steps that the latest replies took

    def knows(self, job: Job) -> bool:
        """Whether the job's work can be foreseen. If not, each reply is taken to run to its cap."""
        return job.max_new_tokens <= 1 or not job.stop_ids or job.max_new_tokens in self._replies

    def work(self, job: Job, rows: Sequence[Row], batch: Batch, steps: Sequence[int] = ()) -> tuple[float, float]:
        """The tokens and passes of a batch of `rows`, whose replies take about so many `steps` after the first."""
        steps = steps or (job.stop_ids and self._replies.get(job.max_new_tokens)) or [max(job.max_new_tokens - 1, 0)]
        position = fmean(rows[r].needed for r in batch.rows) + fmean(steps) / 2
        written = len(batch.rows) * fmean(steps)
        reads = sum(len(rows[r].reads) for r in batch.rows) + written
        unembedding = self._layout.config.vocab_size * self._layout.width / self._layout.block_weights
        tokens = batch.tokens + written * attention_factor(self._layout, position)
        longest = np.quantile(steps, 1 - 1 / (len(batch.rows) + 1), method="higher")
        return tokens + min(reads, tokens) * unembedding, self._passes(batch.tokens) + float(longest)

    def record(self, job: Job, rows: Sequence[Row], batch: Batch, reads: Sequence[int], seconds: float) -> None:
        """A batch took `seconds`, and made so many `reads` of each row."""
        steps = [n - 1 for n in reads] if job.max_new_tokens > 1 else [0]
        self._timed = [*self._timed[-255:], (*self.work(job, rows, batch, steps), seconds)]
        if job.max_new_tokens > 1 and job.stop_ids:
            self._replies[job.max_new_tokens] = [*self._replies.get(job.max_new_tokens, []), *steps][-4096:]

    def seconds(self, tokens: float, passes: float | None = None) -> float:
        """By default, the tokens are those of prompts, in full passes."""
        passes = self._passes(tokens) if passes is None else passes
        timed = np.array(self._timed)
        return float(nnls(timed[:, :2], timed[:, 2])[0] @ [tokens, passes])

    def _passes(self, tokens: float) -> float:
        return 1 + tokens // PASS_TOKENS[kind(self._layout.device)]

    @property
    def _trial_tokens(self) -> int:
        return PASS_TOKENS[kind(self._layout.device)] // 8

    @property
    def measured(self) -> bool:
        return any(tokens >= self._trial_tokens for tokens, _, _ in self._timed)

    def measure(self, runner: Callable[[Job, Sequence[Row]], Runner]) -> None:
        """Time a pass of hardly any tokens, and one of enough to keep the device busy."""
        vocabulary = self._layout.config.vocab_size
        for n, length in ((1, 2), (self._trial_tokens // _TRIAL_LENGTH + 1, _TRIAL_LENGTH)):
            rows = [Row((3 + r % (vocabulary - 3),) * length, reads=(length - 1,)) for r in range(n)]
            start = time.perf_counter()
            run_batch(runner(Job(), rows))
            self._timed.append((n * length, 1, time.perf_counter() - start))
