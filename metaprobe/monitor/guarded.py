"""What a monitor says of one reply."""

from dataclasses import dataclass, field

from metaprobe.engine.model import StopReason
from metaprobe.probes.tokens.detector import ScoredSpan


@dataclass(frozen=True)
class Guarded:
    """A reply under a monitor. While it streams, `stop_reason` is None and `score` is that of the reply so far.

    `sentences` and `spans` come from a monitor that was fitted on labelled spans, and are parts of the `draft`.
    """

    row: int
    text: str  # what the user should see
    stop_reason: StopReason | None
    score: float | None  # the chance that the draft is not a right answer
    fired: int  # how often
    draft: str  # what the model wrote
    token_ids: list[int] = field(repr=False)  # of the draft
    token_scores: list[float | None] = field(repr=False)
    draft_stop_reason: StopReason | None = field(repr=False)
    tokens_written: int = field(repr=False)  # by the monitored model, with those thrown away and each stop token
    out_of_scope: str | None = None  # why the input is unlike the fitting data, so that the scores are not calibrated
    certified: bool = False  # it passed, and the monitor's certificate covers it
    sentences: tuple[ScoredSpan, ...] = field(default=(), repr=False)  # those that are finished
    spans: tuple[ScoredSpan, ...] = field(default=(), repr=False)  # the runs of tokens that look wrong
    delta: str = field(default="", repr=False, compare=False)  # in a stream, new text that no action can withdraw
