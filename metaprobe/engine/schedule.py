"""Running a job: each batch from the cache, from this process or from another."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from metaprobe.engine import batching, cluster, memory, progress
from metaprobe.engine.batching import Batch
from metaprobe.engine.decode import run_batch
from metaprobe.engine.forward import Runner
from metaprobe.engine.heap import reusing_memory
from metaprobe.engine.identity import identity
from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Part, holds_another
from metaprobe.engine.plain import Plain
from metaprobe.engine.resumed import Opening, Resumed, common_opening
from metaprobe.engine.route import Route, plain_route
from metaprobe.engine.sites import ModelLayout, foreign_hooks
from metaprobe.engine.storage import RowIndex, Storage, row_keys, shard_name
from metaprobe.engine.throughput import Throughput
from metaprobe.engine.tree import Past, Tree
from metaprobe.engine.verify import cache_is_exact, check_supported, fastest_route, length_threshold
from metaprobe.errors import InputError
from metaprobe.store.cache import batch_folder

_PAST_BYTES = 2 * 2**30
_UNTIMED_TOKENS = 500  # less work than this is not worth the trial that an estimate may need


class Scheduler:
    def __init__(self, layout: ModelLayout, *, share: bool, cache: bool, distributed: bool, progress: bool) -> None:
        self.layout, self.share, self.cache = layout, share, cache
        self.rank, self.world = cluster.launched() if distributed else (0, 1)
        self.progress = progress and self.rank == 0
        self._labels: list[str] = []
        self._identity: str | None = None
        self._routes: dict[tuple[int, ...], Route] = {}
        self.threshold: int | None = None  # the length past which the model rescales all of a row's positions
        self._told_of_plain = False
        self._past: Past | None = None
        self._fits = 2**31  # the most rows that this call has not seen exhaust memory
        self._index = RowIndex()
        self._throughput = Throughput(layout)

    @property
    def route(self) -> Route:
        """Others' hooks may assume a layout, so a change of them is checked anew."""
        present = foreign_hooks(self.layout.module)
        if present not in self._routes:
            check_supported(self.layout)
            self.threshold = length_threshold(self.layout)
            route = fastest_route(self.layout) if self.share else plain_route(self.layout, "share=False")
            self._routes[present] = route
        return self._routes[present]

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
        if not outer and self.reusable() and (route := self.route).path == "shared":
            self._past = Past(int(min(_PAST_BYTES, memory.usable_bytes(self.layout) / 2) // route.token_bytes))
        try:
            yield
        finally:
            self._past = outer and self._past

    def run(self, job: Job, rows: Sequence[Row], batch_size: int | None = None, out: Path | None = None) -> list[Part]:
        if batch_size is not None and batch_size < 1:
            raise InputError("batch_size must be at least 1.")
        if not rows:
            return []
        self._fits, route = 2**31, self.route
        storage = self._storage(job, rows, out)
        parts = self._cached(storage) if storage and not out else []
        missing = sorted({*range(len(rows))}.difference(*(part.rows for part in parts)))
        rows, batches = self.plan(job, rows, missing, batch_size)
        if self.world > 1:
            cluster.agree(repr([batch.rows for batch in batches]))
        if out and storage and holds_another(out, [(storage.path(b.rows).name, b.rows) for b in batches]):
            raise InputError(f"{out} holds another capture. Choose another folder, or delete that one.")

        opening = common_opening(self.layout, route.resumption, rows)
        batches = [self._less_known(rows, batch, opening if i else None) for i, batch in enumerate(batches)]
        heap = reusing_memory() if route.path != "plain" and self.layout.device.type == "cpu" else nullcontext()
        with heap, self._bar(job, rows, batches, storage) as finished:
            for first in range(0, len(batches), self.world):
                mine, captured, outputs = first + self.rank, None, None
                if mine < len(batches):
                    captured = storage.captured(batches[mine].rows) if storage and self.reusable() else None
                    outputs = captured or self._timed(job, rows, batches[mine], opening)
                for i, batch in enumerate(batches[first : first + self.world], first):
                    tensors = cluster.share(outputs if i == mine else None, i - first) if self.world > 1 else outputs
                    assert tensors is not None
                    written = i == mine and captured is not None
                    parts.append(storage.add(batch.rows, tensors, written) if storage else Part(batch.rows, tensors))
                    finished(i)
        return parts

    def _storage(self, job: Job, rows: Sequence[Row], out: Path | None) -> Storage | None:
        """None if the rows stay in memory. Several processes also check here that they were asked the same."""
        folder = out or (batch_folder() if self.cache and self._labels and self.reusable() else None)
        if not folder and self.world == 1:
            return None
        known = self._identity or self.identify()
        self._identity = known if self._labels else None
        if self.world > 1:  # of the identity, only the weights are alike on every host
            cluster.agree(shard_name(*row_keys(known.split()[0], job, rows)) + f" {bool(folder)} {bool(out)}")
        if not folder:
            return None
        return Storage(folder, *row_keys((known, self.route.path, self.reusable()), job, rows), capture=bool(out))

    def _cached(self, storage: Storage) -> list[Part]:
        """The rows that the cache holds. Among several processes it is the first one's, so that all agree."""
        found = self._index.find(storage)
        return [
            storage.keep(Part(list(places), tensors, places=list(places.values())), name, written=self.rank == 0)
            for name, tensors, places in (cluster.relay(found) if self.world > 1 else found)
        ]

    def runner(
        self, job: Job, rows: Sequence[Row], route: Route, opening: Opening | None = None, past: Past | None = None
    ) -> Runner:
        if route.path == "shared":
            return Tree(self.layout, job, rows, past)
        if route.resumption:
            return Resumed(self.layout, job, rows, route.resumption, opening)
        # Another's hook may act on the newest token, so that the model with its cache is the only reference there is.
        keeps_past = job.max_new_tokens > 1 and (not self.reusable() or self._cache_is_exact)
        return Plain(self.layout, job, rows, keeps_past, self.threshold)

    def runners(self, job: Job, rows: Sequence[Row], rewinds: bool) -> Iterator[tuple[list[int], Runner]]:
        """The batches that plain generation would make of these rows, for the caller to run."""
        if self._past:
            self._past.clear()  # these batches outlive the call, so they keep their own; make room for it
        planned, batches = self.plan(job, [replace(row, taps=()) for row in rows], range(len(rows)), None)
        tapped = [replace(row, taps=asked.taps) for row, asked in zip(planned, rows, strict=True)]
        opening = common_opening(self.layout, self.route.resumption, tapped) if rows else None
        for batch in batches:
            if rewinds and batch.route.path != "shared":  # a model's own cache holds rows of one length
                plain = plain_route(self.layout, "its rows may go back")
                yield from (([r], self.runner(job, [tapped[r]], plain)) for r in batch.rows)
            else:
                yield from self._fitting(job, tapped, batch.rows, batch.route, opening)

    def _fitting(
        self, job: Job, rows: Sequence[Row], chosen: list[int], route: Route, opening: Opening | None
    ) -> Iterator[tuple[list[int], Runner]]:
        """Runners of the `chosen` rows, halved until each fits in memory."""
        runner = self.runner(job, [rows[r] for r in chosen], route, opening)
        if len(chosen) == 1 or memory.fits(runner, route):
            yield chosen, runner
        else:
            for half in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]):
                yield from self._fitting(job, rows, half, route, opening)

    def plan(
        self, job: Job, rows: Sequence[Row], chosen: Sequence[int], most_rows: int | None
    ) -> tuple[Sequence[Row], list[Batch]]:
        """All rows as they are to be fed, and batches of those `chosen`, each with the route that is exact for it."""
        route = slow = self.route
        plain = list(chosen) if route.path == "plain" else []
        if threshold := self.threshold:
            rows = [replace(row, least=threshold + 1) if len(row.ids) > threshold else row for row in rows]
            if not plain:  # beside others, one such row would change the positions of them all
                plain = [r for r in chosen if len(rows[r].ids) + max(job.max_new_tokens - 1, 0) > threshold]
                reason = f"a prompt with its reply may pass {threshold:,} tokens, where its positions are rescaled"
                slow = plain_route(self.layout, reason)
        batches = batching.plan(self.layout, job, rows, sorted({*chosen} - {*plain}), route, most_rows)
        batches += batching.plan(self.layout, job, rows, plain, slow, most_rows)
        if plain and self.share and not self._told_of_plain and self.rank == 0:
            self._told_of_plain = True
            ideal = batching.plan(self.layout, job, rows, chosen, replace(route, path="shared"), most_rows)
            warnings.warn(_plain_notice(slow, batches, ideal), stacklevel=1)
        return rows, batches

    def _timed(self, job: Job, rows: Sequence[Row], batch: Batch, opening: Opening | None) -> dict[str, Tensor]:
        start = time.perf_counter()
        outputs = self._compute(job, [rows[r] for r in batch.rows], batch.route, opening)
        self._throughput.record(job, rows, batch, outputs["counts"][:, 1].tolist(), time.perf_counter() - start)
        return outputs

    def _compute(self, job: Job, rows: Sequence[Row], route: Route, opening: Opening | None) -> dict[str, Tensor]:
        """In halves, if the memory that is free is too little, or proves to be."""
        if len(rows) <= self._fits:
            runner = self.runner(job, rows, route, opening, self._past)
            try:
                if len(rows) == 1 or memory.fits(runner, route):
                    return run_batch(runner)
            except (RuntimeError, MemoryError) as error:
                if not memory.is_exhaustion(error):
                    raise
                if self._past:
                    self._past.clear()
                    self._past = None
                elif len(rows) == 1:
                    raise InputError("One prompt alone does not fit in memory. Use a smaller dtype or model.") from None
                else:
                    self._fits = (len(rows) + 1) // 2
            del runner
            if len(rows) == 1:
                return self._compute(job, rows, route, opening)
        halves = [self._compute(job, half, route, opening) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])]
        return {name: torch.cat([half[name] for half in halves]) for name in halves[0]}

    def _less_known(self, rows: Sequence[Row], batch: Batch, opening: Opening | None) -> Batch:
        """The batch without the work that earlier ones have done for it."""
        if batch.route.resumption and opening:
            return replace(batch, tokens=max(batch.tokens - len(opening.tokens), 1))
        if not (past := self._past) or batch.route.path != "shared":
            return batch
        unknown = sum(rows[r].needed - len(past.nodes(rows[r])) for r in batch.rows)
        return replace(batch, tokens=min(batch.tokens, unknown))

    @contextmanager
    def _bar(
        self, job: Job, rows: Sequence[Row], batches: Sequence[Batch], storage: Storage | None
    ) -> Iterator[Callable[[int], None]]:
        """Says what the batches will take, and yields what marks one of them, by its number, as finished."""
        pending = {i: b for i, b in enumerate(batches) if not (storage and storage.path(b.rows).exists())}
        work = {i: self._throughput.work(job, rows, batch) for i, batch in pending.items()}
        tokens, passes = (sum(each[part] for each in work.values()) for part in (0, 1))
        taps = sum(len(rows[r].taps) for batch in pending.values() for r in batch.rows) if storage else 0
        label = self._labels[-1] if self._labels else "Generating" if job.max_new_tokens else "Reading"
        size, at_most = 4 * taps * len(job.layers) * self.layout.width, not self._throughput.knows(job)
        with progress.bar(label, tokens, self.seconds(tokens, passes), size, at_most) as advance:
            yield lambda number: advance(work[number][0] if number in work else 0)

    def seconds(self, tokens: float, passes: float | None = None) -> float:
        """About how long this many tokens take through the whole model; 0 where no progress is shown."""
        if not self.progress or tokens <= _UNTIMED_TOKENS:
            return 0.0
        if not self._throughput.measured:
            self._throughput.measure(partial(self.runner, route=self.route))
        return self._throughput.seconds(tokens, passes) / self.world


def _plain_notice(route: Route, taken: Sequence[Batch], ideal: Sequence[Batch]) -> str:
    times = sum(batch.tokens for batch in taken) / sum(batch.tokens for batch in ideal)
    return (
        f"This model takes the plain path, because {route.reason}. That is as exact as the shared path, but slower: "
        f"this call's prompts take about {times:.1f} times the work, in {len(taken):,} batches against {len(ideal):,}. "
        "Calls with many arms or a long common prompt lose the most."
    )
