"""Scoring the replies of a `generate` call that the user makes."""

from collections.abc import Iterator
from contextlib import contextmanager

from metaprobe.engine.overhear import Overheard, overhearing
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.sites import ModelLayout
from metaprobe.errors import InputError
from metaprobe.monitor.guarded import Guarded
from metaprobe.monitor.policy import Policy
from metaprobe.monitor.scope import prompt_position
from metaprobe.monitor.scoring import Scoring, Trace


@contextmanager
def watching(scoring: Scoring, policy: Policy, example: Prompt) -> Iterator[list[Guarded]]:
    """Yields a list that gains each call's replies. `example` is any question, put as the monitor puts them."""
    model, closing = scoring.model, _closing(scoring, example)
    replies: list[Guarded] = []

    def heard(rows: list[Overheard]) -> None:
        for row in rows:
            # Nothing shows that these were asked and decoded as the calibration replies were.
            replies.append(scoring.assess(len(replies), _trace(scoring, row, closing), policy, certified=False))

    layout = ModelLayout(model.module)
    with overhearing(layout, scoring.layers, scoring.detector.site, closing, model.reply_end_ids, heard):
        yield replies


def _closing(scoring: Scoring, example: Prompt) -> int:
    """How far from the prompt's end the token that the monitor reads there stands."""
    at = prompt_position(scoring.detector.at)
    if at == "last" or (isinstance(at, int) and at < 0) or (at == "question_end" and scoring.kind != "choices"):
        (encoded,) = scoring.model.encode([example])
        return encoded.n_prompt - encoded.positions(at)[0]
    raise InputError(
        f"This monitor reads at {at!r}, which cannot be found among bare token ids. Use monitor.generate, or fit one "
        "with at='response'."
    )


def _trace(scoring: Scoring, row: Overheard, closing: int) -> Trace:
    model, ids = scoring.model, row.draft.token_ids
    fed = len(ids) - (row.stop_id is None)  # the last token of a reply that the cap ended has no activation
    if len(row.states) < closing + fed:
        raise InputError("The prompt that generate() read is shorter than the template's closing tokens.")
    read = scoring.detector.read(row.states[:, 0]).tolist()
    if scoring.detector.at != "response":
        readings = [read[0]] * len(ids)
    else:
        readings = read[closing:] + [None if scoring.by_token else read[-1]] * (len(ids) - fed)
    prompt = Prompt(model.template.tokens.spell(row.prompt_ids))
    why = scoring.out_of_scope(prompt, len(row.prompt_ids), row.states[0, -1])
    text = model.text(ids) + ("" if row.stop_id is None else model.tail(row.stop_id))
    return Trace(text, row.draft, readings, "length" if row.stop_id is None else "eos", why)
