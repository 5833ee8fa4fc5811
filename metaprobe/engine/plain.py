"""The plain path: rows of equal length side by side, the model's own attention and cache, nothing shared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from metaprobe.engine.devices import upload
from metaprobe.engine.forward import Feeds, Places, Runner, spans
from metaprobe.engine.job import Job, Row
from metaprobe.engine.sites import ModelLayout


class Plain(Runner):
    """Equal lengths need no padding, so every architecture gets its positions right.

    Without `keeps_past`, every pass reads the rows from their start. So does the one that takes them past `threshold`
    tokens, where the model encodes all positions anew.
    """

    def __init__(
        self, layout: ModelLayout, job: Job, rows: Sequence[Row], keeps_past: bool = True, threshold: int | None = None
    ) -> None:
        super().__init__(layout, job, rows)
        self._keeps_past, self._threshold = keeps_past and job.max_new_tokens > 0, threshold
        self._ids = torch.empty(len(rows), 0, dtype=torch.long)
        self._cache: Any = None
        self._start = 0

    def rewind(self, row: int, length: int) -> None:
        assert len(self.rows) == 1, "rows that stand side by side cannot differ in length"
        super().rewind(row, length)
        self._ids, self._cache = self._ids[:, :length], None  # not every kind of cache can be cropped

    def lay_out(self, feeds: Feeds) -> dict[str, Any]:
        filler = next(iter(feeds.values()))  # finished rows stay in the cache, and their outputs go unread
        if self._threshold and self._ids.shape[1] <= self._threshold < self._ids.shape[1] + len(filler):
            self._cache = None
        self._start = 0 if self._cache is None else self._ids.shape[1]
        self._ids = torch.cat([self._ids, torch.tensor([feeds.get(r, filler) for r in range(len(self.rows))])], 1)
        past = {} if self._cache is None else {"past_key_values": self._cache}
        ids = upload(self._ids[:, self._start :].contiguous(), self.layout.device)
        return {"input_ids": ids, "use_cache": self._keeps_past} | past

    def fed(self, feeds: Feeds) -> Places:
        """A model that returns no cache recomputes its past, which must be edited again."""
        rows = np.fromiter(feeds, dtype=np.int64)
        return spans(rows, np.full_like(rows, self._start), np.full_like(rows, self._ids.shape[1] - self._start))

    def locate(self, at_stage: int, places: Places) -> np.ndarray:
        return np.asarray(places[:, 0] * (self._ids.shape[1] - self._start) + places[:, 1] - self._start)

    def grid(self, at_stage: int) -> tuple[int, int]:
        return len(self.rows), self._ids.shape[1] - self._start

    def stops_early(self, reading: bool) -> bool:
        return not reading and self.job.max_new_tokens == 0

    def finish(self, output: Any) -> None:
        self._cache = getattr(output, "past_key_values", None) if self._keeps_past else None
