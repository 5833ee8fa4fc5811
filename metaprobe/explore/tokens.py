"""`mp.token_view`: a prompt and its reply, with each token shaded by a value."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any

import pandas as pd
from rapidfuzz.distance import Prefix
from torch import Tensor

from metaprobe import provenance
from metaprobe.answers import Answers, Reply, are_own
from metaprobe.direction import Direction, against
from metaprobe.engine.edits import Edit
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Encoded, Prompt
from metaprobe.errors import InputError
from metaprobe.monitor.monitor import Monitor
from metaprobe.monitor.scoring import Scoring
from metaprobe.probes.probe import Probe, check_probe
from metaprobe.probes.tokens.detector import TokenDetector
from metaprobe.report import Forest, Highlights, Result, Section
from metaprobe.report.calls import reproducible
from metaprobe.report.page import render_parts
from metaprobe.report.text import place_name
from metaprobe.sae.dictionary import SAE

MOST_PROMPTS = 50
_PLOTTED = 30  # tokens, from the end
Values = list[float | None]


class TokenView(Result):
    """A result whose view is its shaded text, and whose frame has a row for each token."""

    def _repr_html_(self) -> str:
        return render_parts(shown=self.sections[0].highlights)

    def to_frame(self, figure: int | str | None = None) -> pd.DataFrame:
        return self.items.copy() if figure is None else super().to_frame(figure)


@dataclass(frozen=True)
class _Measure:
    name: str
    caption: str
    read: Callable[[Sequence[Prompt], Sequence[Edit]], list[Values]]  # for each prompt, its closing tokens' values
    scale: float | None = None


@reproducible
def token_view(
    model: Model, prompts: Any, by: Any = "probability", *, edits: Sequence[Edit] = (), max_new_tokens: int = 32
) -> TokenView:
    """Show each prompt's question and reply, with every token shaded by a value.

    Args:
        model: The model to read.
        prompts: One prompt, a list of them, or some of the model's answers.
        by: "probability", a probe, a direction, `(sae, latent)`, or a monitor that was fitted on labelled spans.
        edits: Applied while the reply is written and the values are read. Edited tokens are underlined.
        max_new_tokens: The length of the greedy reply that a prompt with no `response` gets.
    """
    edits = [edits] if isinstance(edits, Edit) else list(edits)
    if not all(isinstance(edit, Edit) for edit in edits):
        raise InputError("Give one list of edits, which applies to every prompt.")
    measure = _measure(model, by)
    with model.stage("Reading tokens"):
        whole = _with_replies(model, prompts, edits, max_new_tokens)
        values = measure.read(whole, edits)
    frames = [token_rows(model, p, edits, row) for p, row in zip(model.encode(whole), values, strict=True)]
    title = measure.name.capitalize()
    shown = replace(highlights(title, f"{measure.caption} Hover for a value.", frames), scale=measure.scale)
    figures = [_figure(f"Prompt {i}", measure.name, frame.tail(_PLOTTED)) for i, frame in enumerate(frames)]
    items = pd.concat([frame.assign(id=i) for i, frame in enumerate(frames)], ignore_index=True)
    items = items[["id", *frames[0]]]
    sections = [Section(title, figures=figures, highlights=[shown])]
    return TokenView("tokens", title, provenance.of_model(model), {}, [], sections, items, methods=measure.caption)


def _with_replies(model: Model, prompts: Any, edits: Sequence[Edit], cap: int) -> list[Prompt]:
    if isinstance(prompts, Answers):
        are_own(prompts, model)  # another model may read them, but not their own once it has changed
        prompts = prompts.replies
    if isinstance(prompts, str | Prompt | Reply) or isinstance(next(iter(prompts), None), Mapping):
        prompts = [prompts]
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise InputError(f"Give 1 to {MOST_PROMPTS} prompts, such as answers.replies[:5]; there are {len(prompts)}.")
    stop_ids = model.reply_end_ids if isinstance(prompts[0], Reply) else None
    whole = [(p.prompt if edits else p.forced) if isinstance(p, Reply) else p for p in prompts]
    whole = [p if isinstance(p, Prompt) else Prompt(p) for p in whole]
    said = iter(model.generate([p for p in whole if p.response is None], cap, edits, stop_ids=stop_ids))
    return [replace(p, response=next(said).token_ids) if p.response is None else p for p in whole]


def _measure(model: Model, by: Any) -> _Measure:
    def states(layer: int, site: str, width: int, value: Callable[[Tensor], Any]) -> Any:
        if width != model.width:
            raise InputError(f"That was fitted at width {width}, and {model.name} has width {model.width}.")
        model.layers(layer, site)
        # The first token's norm can be a hundred times the others', and would set the scale.
        return lambda prompts, edits: [
            value(x[:, 0])[1:].tolist() for x in model.capture(prompts, layer, "all", site, edits)
        ]

    if isinstance(by, Probe):
        check_probe(by, model)
        caption = f"The probe's chance of {by.target} at layer {by.layer}, calibrated only at {place_name(by.at)}."
        return _Measure("probe score", caption, states(by.layer, by.site, by.width, by.predict), 1.0)
    if isinstance(by, Monitor):
        return _by_monitor(model, by)
    if isinstance(by, Direction):
        found = against(by, model)
        by = replace(by, mean=None) if found.changed else by
        caption = f"The projection on the {by.target} direction at layer {by.layer}"
        caption += "." if by.mean is None else f", centred on its training mean at {place_name(by.at)}."
        read = states(by.layer, by.site, len(by.vector), lambda x: x @ by.vector - (by.mean or 0))
        return _Measure("projection", " ".join([caption, *found.notes]), read)
    if isinstance(by, tuple) and len(by) == 2 and isinstance(by[0], SAE):
        sae, latent = by
        if not isinstance(latent, Integral) or not 0 <= int(latent) < sae.size:
            raise InputError(f"The SAE has latents 0 to {sae.size - 1}, and none numbered {latent!r}.")
        read = states(sae.layer, sae.site, sae.module.cfg.d_in, lambda x: sae.encode(x)[:, latent])
        return _Measure("latent activation", f"The activation of latent {latent} at layer {sae.layer}.", read)
    if not isinstance(by, str) or by != "probability":
        raise InputError('Shade by "probability", a probe, a direction, a monitor, or a pair (sae, latent).')

    def probabilities(prompts: Sequence[Prompt], edits: Sequence[Edit]) -> list[Values]:
        last = [len(p.ids) - max(_start(p), 1) for p in model.encode(prompts)]
        return [list(map(math.exp, s.logprobs)) for s in model.score(prompts, [edits], last=last, stopping=True)[0]]

    caption = "The model's probability of each token, given those before."
    return _Measure("token probability", caption, probabilities, scale=1.0)


def _by_monitor(model: Model, monitor: Monitor) -> _Measure:
    if not isinstance(monitor.detector, TokenDetector) or monitor.model.module is not model.module:
        raise InputError("To shade by a monitor, fit it on labelled spans, and give its own model: monitor.model.")
    scoring = Scoring(model, monitor.detector, monitor.kind, monitor.unit, scope=None)

    def chances(prompts: Sequence[Prompt], edits: Sequence[Edit]) -> list[Values]:
        if edits:
            raise InputError("A monitor's chances are calibrated for the unedited model. Give no edits.")
        replies = [list(prompt.ids[prompt.n_prompt :]) for prompt in model.encode(prompts)]
        traces = scoring.read(prompts, replies, [*map(model.text, replies)])
        return [scoring.assess(row, trace, monitor.policy, False).token_scores for row, trace in enumerate(traces)]

    return _Measure("chance of error", f"Of each token of the reply, by a monitor of {monitor.task}.", chances, 1.0)


def _start(prompt: Encoded) -> int:
    """System lines and demonstrations are not shown."""
    return prompt.spans["question"].start


def token_rows(model: Model, prompt: Encoded, edits: Sequence[Edit], values: Values) -> pd.DataFrame:
    """A row for each token from the question on. `values` are those of the closing tokens."""
    shown, edited = range(_start(prompt), len(prompt.ids)), {p for edit in edits for p in prompt.positions(edit.at)}
    return pd.DataFrame(
        {
            "position": shown,
            "token": _pieces(model.tokenizer, prompt.ids[shown.start :]),
            "value": pd.Series(([None] * len(shown) + values)[-len(shown) :], dtype=float),
            "in_reply": [p >= prompt.n_prompt for p in shown],
            "edited": [p in edited for p in shown],
        }
    )


def _pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's share of the text. A character made of several tokens, such as an emoji, goes to its first."""
    prefixes = [tokenizer.decode(ids[: i + 1], clean_up_tokenization_spaces=False) for i in range(len(ids))]
    text, ends = prefixes[-1], [0]
    for prefix in prefixes:
        agreed = Prefix.similarity(prefix, text)
        ends.append(max(ends[-1], agreed + (agreed < len(prefix))))
    return [text[start:end] for start, end in pairwise(ends)]


def highlights(title: str, caption: str, frames: Sequence[pd.DataFrame]) -> Highlights:
    lines = [[(t, None if math.isnan(v) else v) for t, v in zip(f.token, f.value, strict=True)] for f in frames]
    return Highlights(title, caption, lines, edited=[f.index[f.edited].tolist() for f in frames])


def _figure(title: str, name: str, frame: pd.DataFrame) -> Forest:
    tokens = [token.replace("\n", "\\n") for token in frame.token]
    rows = [f"{token} (edited)" if edited else token for token, edited in zip(tokens, frame.edited, strict=True)]
    caption = f"The last {len(rows)} tokens of one forward pass, so there is no interval."
    return Forest(title, caption, name.capitalize(), rows, frame.value.tolist(), low=(), high=())
