"""What the engine is asked to compute: rows of tokens, and one job for them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from metaprobe.engine.edits import Bound

Place = tuple[int, int]  # a row, and an absolute position in it


@dataclass(frozen=True)
class Row:
    ids: tuple[int, ...]
    edits: tuple[Bound, ...] = ()
    taps: tuple[tuple[int, ...], ...] = ()  # each set of positions is averaged into one activation
    reads: Sequence[int] = ()  # positions whose next-token distribution is read
    seed: int = 0
    least: int = 0  # tokens to feed even if they are not read, since their number changes the model's positions

    @cached_property
    def needed(self) -> int:
        """Tokens after the last one that is tapped or read cannot matter."""
        return max(self.least, 1 + max((*self.reads[-1:], *map(max, self.taps))))

    @property
    def opening(self) -> tuple[int, ...]:
        """The tokens before any that is tapped, read or edited. Any row that starts alike may compute them."""
        return self.ids[: min((*self.reads[:1], *map(min, self.taps), *(edit.first for edit in self.edits)))]


@dataclass(frozen=True)
class Job:
    site: str = "resid_post"
    layers: tuple[int, ...] = ()  # the layers to tap
    keep_logits: bool = False
    max_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    tap_reply: bool = False  # each row's last tap follows the newest token that was fed
