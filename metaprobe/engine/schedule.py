"""Running a job: each batch from the cache, from this process or from another."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

from metaprobe.engine import batching, cluster, progress
from metaprobe.engine.decode import run_batch
from metaprobe.engine.forward import Runner
from metaprobe.engine.identity import identity
from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Part, holds_another
from metaprobe.engine.plain import Plain
from metaprobe.engine.sites import ModelLayout, foreign_hooks
from metaprobe.engine.tree import Past, Tree
from metaprobe.engine.verify import cache_is_exact, check_supported, length_threshold, why_not_shared
from metaprobe.errors import InputError
from metaprobe.store.cache import batch_folder
from metaprobe.store.shards import ShardError, read_shard, write_shard

_PAST_BYTES = 2 * 2**30


def _out_of_memory(error: Exception) -> bool:
    """The CPU and MPS allocators have no exception class for this."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Scheduler:
    def __init__(self, layout: ModelLayout, *, share: bool, cache: bool, distributed: bool, progress: bool) -> None:
        self.layout, self.share, self.cache = layout, share, cache
        self.rank, self.world = cluster.launched() if distributed else (0, 1)
        self.progress = progress and self.rank == 0
        self._labels: list[str] = []
        self._identity: str | None = None
        self._checked: dict[tuple[int, ...], str | None] = {}
        self.threshold: int | None = None  # the length past which the model rescales all of a row's positions
        self._told_of_plain = False
        self._past: Past | None = None
        self._fits = 2**31  # the most rows that this call has not seen exhaust memory

    @property
    def plain_because(self) -> str | None:
        """Why the shared path is not used. Others' hooks may assume a layout, so a change of them is checked anew."""
        present = foreign_hooks(self.layout.module)
        if present not in self._checked:
            check_supported(self.layout)
            self.threshold = length_threshold(self.layout)
            self._checked[present] = why_not_shared(self.layout) if self.share else "share=False"
        return self._checked[present]

    @cached_property
    def _cache_is_exact(self) -> bool:
        if not (exact := cache_is_exact(self.layout)):
            cost = "So every new token reads its whole row again, and a reply of n tokens takes about n times as long."
            warnings.warn(f"This model's own cache does not reproduce its forward pass. {cost}", stacklevel=1)
        return exact

    def reusable(self) -> bool:
        """What another's hook does is in no key, so nothing computed under one is reused."""
        return not foreign_hooks(self.layout.module)

    def identify(self) -> str:
        return identity(self.layout)

    def layers(self, layers: int | Sequence[int] | None, site: str) -> tuple[int, ...]:
        return self.layout.layers(layers, site)

    @contextmanager
    def stage(self, label: str) -> Iterator[None]:
        self._labels.append(label)
        try:
            yield
        finally:
            self._labels.pop()
            if not self._labels:
                self._identity = None  # the weights may change before the next stage

    @contextmanager
    def remembering(self) -> Iterator[None]:
        outer = self._past
        self._past = outer or (Past(_PAST_BYTES // batching.bytes_a_token(self.layout)) if self.reusable() else None)
        try:
            yield
        finally:
            self._past = outer and self._past

    def run(self, job: Job, rows: Sequence[Row], batch_size: int | None = None, out: Path | None = None) -> list[Part]:
        if batch_size is not None and batch_size < 1:
            raise InputError("batch_size must be at least 1.")
        if not rows:
            return []
        self._fits = 2**31
        rows, batches = self.plan(job, rows, batch_size, batch_size)
        reuse = self.reusable()
        folder = out or (batch_folder() if self.cache and self._labels and reuse else None)
        paths: list[Path | None] = [None] * len(batches)
        if folder or self.world > 1:
            known = self._identity or self.identify()
            self._identity = known if self._labels else None
            names = [batching.digest((known, b.shared, reuse), job, [rows[r] for r in b.rows]) for b in batches]
            if self.world > 1:
                cluster.agree(batching.digest(known.split()[0], job, rows) + repr([b.rows for b in batches]))
            if folder:
                paths = [folder / f"{name}.safetensors" for name in names]
        if out and holds_another(out, [(path.name, b.rows) for path, b in zip(paths, batches, strict=True) if path]):
            raise InputError(f"{out} holds another capture. Choose another folder, or delete that one.")

        pending = [0.0 if p and p.exists() else self._work(job, rows, b) for b, p in zip(batches, paths, strict=True)]
        size = 4 * sum(len(row.taps) for row in rows) * len(job.layers) * self.layout.width if folder else 0
        label = self._labels[-1] if self._labels else "Generating" if job.max_new_tokens else "Reading"
        seconds = self.seconds(sum(pending)) if self.progress and sum(pending) > 500 else 0.0
        parts = []
        with progress.bar(label, sum(pending), seconds, size) as advance:
            for first in range(0, len(batches), self.world):
                mine = first + self.rank
                outputs, stored = None, False
                if mine < len(batches):
                    if reuse and (path := paths[mine]):
                        with suppress(ShardError):  # missing or damaged: compute it
                            outputs, stored = read_shard(path), True
                    outputs = outputs or self._compute(job, [rows[r] for r in batches[mine].rows], batches[mine].shared)
                for i in range(first, min(first + self.world, len(batches))):
                    tensors = cluster.share(outputs if i == mine else None, i - first) if self.world > 1 else outputs
                    assert tensors is not None
                    parts.append(self._keep(batches[i].rows, tensors, paths[i], stored and i == mine, out is not None))
                    advance(pending[i])
        return parts

    def runner(self, job: Job, rows: Sequence[Row], shared: bool, past: Past | None = None) -> Runner:
        if shared:
            return Tree(self.layout, job, rows, past)
        # Another's hook may act on the newest token, so that the model with its cache is the only reference there is.
        keeps_past = job.max_new_tokens > 1 and (not self.reusable() or self._cache_is_exact)
        return Plain(self.layout, job, rows, keeps_past, self.threshold)

    def runners(self, job: Job, rows: Sequence[Row], rewinds: bool) -> Iterator[tuple[list[int], Runner]]:
        """The batches that plain generation would make of these rows, for the caller to run."""
        if self._past:
            self._past.clear()  # these batches outlive the call, so they keep their own; make room for it
        planned, batches = self.plan(job, [replace(row, taps=()) for row in rows], None, 1 if rewinds else None)
        for batch in batches:
            tapped = [replace(planned[r], taps=rows[r].taps) for r in batch.rows]
            yield batch.rows, self.runner(job, tapped, batch.shared)

    def plan(
        self, job: Job, rows: Sequence[Row], most_shared: int | None, most_plain: int | None
    ) -> tuple[Sequence[Row], list[batching.Batch]]:
        """The rows as they are to be fed, and their batches, each with the path that is exact for it."""
        reason, numbers = self.plain_because, range(len(rows))
        plain = list(numbers) if reason else []
        if threshold := self.threshold:
            rows = [replace(row, least=threshold + 1) if len(row.ids) > threshold else row for row in rows]
            # In a tree, one such row would change the positions of all the others.
            plain = plain or [r for r in numbers if len(rows[r].ids) + max(job.max_new_tokens - 1, 0) > threshold]
        batches = batching.plan(self.layout, job, rows, sorted({*numbers} - {*plain}), True, most_shared)
        batches += batching.plan(self.layout, job, rows, plain, False, most_plain)
        if plain and self.share and not self._told_of_plain and self.rank == 0:
            self._told_of_plain = True
            reason = (
                reason or f"a prompt with its reply may pass {threshold:,} tokens, where its positions are rescaled"
            )
            warnings.warn(
                _plain_notice(reason, batches, batching.plan(self.layout, job, rows, numbers, True, most_shared)),
                stacklevel=1,
            )
        return rows, batches

    def _work(self, job: Job, rows: Sequence[Row], batch: batching.Batch) -> float:
        if not (past := self._past) or not batch.shared:
            return batch.tokens
        unknown = (rows[r].needed - len(past.nodes(rows[r])) + job.max_new_tokens / 3 for r in batch.rows)
        return min(batch.tokens, sum(unknown))

    def _keep(self, rows: list[int], tensors: dict[str, Tensor], path: Path | None, stored: bool, must: bool) -> Part:
        if path is None:
            return Part(rows, tensors)
        try:
            if not stored:
                write_shard(path, tensors)
        except ShardError as error:
            if must:
                raise
            warnings.warn(f"{error}. Going on without the cache; this run cannot be resumed.", stacklevel=1)
            return Part(rows, tensors)
        return Part(rows, {name: t for name, t in tensors.items() if not name.startswith("layer.")}, path)

    def _compute(self, job: Job, rows: Sequence[Row], shared: bool) -> dict[str, Tensor]:
        if len(rows) <= self._fits:
            try:
                return run_batch(self.runner(job, rows, shared, self._past))
            except (RuntimeError, MemoryError) as error:
                if not _out_of_memory(error):
                    raise
                if self._past:
                    self._past = None
                    return self._compute(job, rows, shared)
                if len(rows) == 1:
                    raise InputError("One prompt alone does not fit in memory. Use a smaller dtype or model.") from None
                self._fits = (len(rows) + 1) // 2
        half = len(rows) // 2
        left, right = self._compute(job, rows[:half], shared), self._compute(job, rows[half:], shared)
        return {name: torch.cat([left[name], right[name]]) for name in left}

    def seconds(self, tokens: float) -> float:
        """About how long this many tokens take through the whole model."""
        rate = _flops(self.layout.device, self.layout.module.dtype)
        # Four-bit weights are stored two to a byte, and keep their true shape beside them.
        weights = sum(math.prod((getattr(p, "quant_state", None) or p).shape) for p in self.layout.blocks.parameters())
        return 2 * tokens * weights / rate / self.world


def _plain_notice(reason: str, taken: Sequence[batching.Batch], ideal: Sequence[batching.Batch]) -> str:
    times = sum(batch.tokens for batch in taken) / sum(batch.tokens for batch in ideal)
    return (
        f"This model takes the plain path, because {reason}. That is as exact as the shared path, but slower: this "
        f"call computes about {times:.1f} times the tokens, in {len(taken):,} batches against {len(ideal):,}. "
        "Calls with many arms or a long common prompt lose the most."
    )


@cache
def _flops(device: torch.device, dtype: torch.dtype) -> float:
    x = torch.ones(768, 768, device=device, dtype=dtype)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        float((x @ x)[0, 0])
        times.append(time.perf_counter() - start)
        if device.type == "cpu" and times[-1] > 0.2:  # half precision that the processor lacks; once is enough
            break
    return 0.7 * 2 * 768**3 / min(times)  # a model reaches about this share of the bare product's rate
