"""`mp.playground`: steer one prompt by hand, beside its controls."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from metaprobe.answers import Answers, are_own
from metaprobe.causal.arms import random_positions, random_vectors, steering
from metaprobe.causal.design import check_direction, is_measured, sample
from metaprobe.causal.intervene import origin
from metaprobe.data.items import Item
from metaprobe.data.prompts import question_text
from metaprobe.direction import Direction, load_direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import FingerprintWarning, InputError
from metaprobe.explore.tokens import highlights, token_rows
from metaprobe.grading.reading import Reading, read_replies
from metaprobe.probes.probe import Probe
from metaprobe.report import Highlights
from metaprobe.report.page import render_cards
from metaprobe.report.text import place_name, visible

_POSITIONS = ("subject", "question_end", "question", "last", "generated")
_NORM_ITEMS = 16


def playground(model: Model, answers: Answers, directions: Any) -> Any:
    """A Jupyter widget in which `model` answers a typed question clean, steered and under two controls.

    Some of its `answers` give the prompt and graders. `directions` is a direction, a probe or a saved one's folder;
    or a dict of those by name.
    """
    try:
        import ipywidgets
    except ImportError:
        raise InputError("The playground needs ipywidgets: install metaprobe with the extra `notebook`.") from None
    if not are_own(answers, model) or not len(answers):
        raise InputError("Give this model's answers, from mp.answer(model, task).")
    named = directions if isinstance(directions, Mapping) else {None: directions}
    if not named:
        raise InputError("Give at least one direction.")
    loaded = {name: load_direction(one.direction if isinstance(one, Probe) else one) for name, one in named.items()}
    checked = {name: check_direction(model, one) for name, one in loaded.items()}
    for note in dict.fromkeys(note for one in checked.values() for note in origin(one, model)):
        warnings.warn(note, FingerprintWarning, stacklevel=2)
    return _widget(ipywidgets, _Bench(answers, {str(name or one.target): one for name, one in checked.items()}))


class _Bench:
    """Everything but the widgets. A setting that was tried before is not run again."""

    def __init__(self, answers: Answers, directions: Mapping[str, Direction]) -> None:
        self.answers, self.directions = answers, directions
        self.setting, self.model = answers.setting, answers.setting.model
        self.view, self._states = lru_cache(256)(self._view), lru_cache(None)(self._record)

    def subject_in(self, text: str) -> str:
        return max((i.subject for i in self.setting.task if i.subject and i.subject in text), key=len, default="")

    def _record(self, at: str | int, site: str) -> Any:
        prompts = [reply.prompt for reply in sample(self.answers, _NORM_ITEMS, self.setting.seed)]
        return self.model.record(prompts, ["last" if at == "generated" else at], site=site, scores=False)[1].load()

    def _moved(self, direction: Direction, layer: int, at: str | int, typed: Prompt) -> Direction:
        """The direction at another layer or position. Strength is relative to the norm there, so that is measured."""
        if (layer, at) == (direction.layer, direction.at) and is_measured(direction, self.model):
            return direction
        if at == "subject" and not all(reply.item.subject for reply in self.answers):  # only the typed prompt has one
            states = self.model.record([typed], [at], site=direction.site, scores=False)[1].load()
        else:
            states = self._states(at, direction.site)
        return replace(direction, layer=layer, at=at, norm=float(states[:, layer].norm(dim=1).mean()))

    def _view(
        self,
        text: str,
        subject: str,
        name: str,
        layer: int,
        at: str | int,
        strength: float,
        seed: int,
        passage: str = "",
    ) -> str:
        model, setting = self.setting.unchanged_model(), self.setting
        if not text.strip():
            raise InputError("Type a question.")
        if at == "subject" and not (subject.strip() and subject in text):
            raise InputError("Type the subject as it stands in the question, or choose another position.")
        item = Item("", text, subject=subject if at == "subject" else None, context=passage.strip() or None)
        prompt = setting.preset.prompt(item, "questions", model.chat)
        with model.stage("Steering"):
            direction = self._moved(self.directions[name], layer, at, prompt)
            random = random_vectors(1, model.width, seed)[0]
            arms: dict[str, list[Edit]] = {"Clean": [], "Steered": [steering(direction, strength)]}
            arms["Random direction"] = [steering(direction, strength, random / random.norm())]
            if at != "generated" and (others := random_positions(model.encode([prompt])[0], at, seed)):
                arms["Random position"] = [steering(direction, strength, at=others)]
            swept = model.sweep([prompt], list(arms.values()), setting.max_new_tokens, stop_ids=setting.stop_ids)
        said = [arm[0] for arm in swept]
        readings = read_replies(model, setting.graders, [item] * len(said), "questions", said)
        cards = []
        for (title, edits), generation, reading in zip(arms.items(), said, readings, strict=True):
            encoded = model.encode([replace(prompt, response=generation.token_ids)])[0]
            rows = token_rows(model, encoded, edits, list(map(math.exp, generation.logprobs)))
            shown = replace(highlights(title, generation.text, [rows]), scale=1.0)
            cards.append((shown, _labels(reading, generation.stop_reason), title != "Steered"))
        if len(cards) < 4:
            cards.append((Highlights("Random position", "This edit leaves too few other tokens.", []), [], True))
        note = (
            f"Each edit adds a vector of length {abs(strength) * (direction.norm or 0):.3g} at the underlined tokens, "
            "and a reply is shaded by token probability. One prompt is an anecdote: mp.intervene tests a direction."
        )
        return render_cards(cards, note)


def _labels(reading: Reading, stop_reason: str) -> list[str]:
    flags = {"refusal": reading.refusal, "hedge": reading.hedge, "degenerate": reading.degenerate}
    return [name for name, on in (flags | {"cut off": stop_reason == "length"}).items() if on] or ["plain answer"]


def _widget(w: Any, bench: _Bench) -> Any:
    task, first = bench.setting.task, next(iter(bench.directions.values()))
    item = (bench.answers.test or bench.answers).replies[0].item
    positions = dict.fromkeys([*_POSITIONS, *(direction.at for direction in bench.directions.values())])
    slow, wide = {"continuous_update": False}, {"layout": {"width": "98%", "max_width": "46em"}}
    asked = question_text(replace(item, context=None), task.kind)
    text = (w.Textarea if "\n" in asked else w.Text)(asked, description="Question", **slow, **wide)
    subject = w.Text(item.subject or "", description="Subject", **slow)
    name = w.Dropdown(options=[(visible(name), name) for name in bench.directions], description="Direction")
    at = w.Dropdown(options=[(place_name(at), at) for at in positions], value=first.at, description="Position")
    layer = w.IntSlider(first.layer, 0, bench.model.n_layers - 1, description="Layer", **slow)
    strength = w.FloatSlider(0.5, min=-2, max=2, step=0.05, description="Strength", **slow)
    seed = w.BoundedIntText(0, min=0, max=9999, description="Control no.")
    passages = [w.Textarea(item.context, description="Passage", **slow, **wide)] if item.context else []
    controls = (text, subject, name, layer, at, strength, seed, *passages)
    row = w.Box([subject, name, at, layer, strength, seed], layout={"flex_flow": "row wrap"})
    output = w.HTML()
    busy = False

    def update(change: Any = None) -> None:
        nonlocal busy
        if busy:  # one control is setting the others
            return
        busy = True
        row.layout.border_left = "3px solid #e69f00"
        try:
            if change and change.owner is name:
                layer.value, at.value = bench.directions[name.value].layer, bench.directions[name.value].at
            if change and change.owner is text and not (subject.value and subject.value in text.value):
                subject.value = bench.subject_in(text.value)
            output.value = bench.view(*(control.value for control in controls))
        except Exception as error:  # a widget's traceback is seldom seen, and the old replies would pass for new ones
            output.value = render_cards([], str(error) if isinstance(error, InputError) else repr(error))
        finally:
            row.layout.border_left = "3px solid transparent"
            busy = False

    class Playground(w.VBox):
        def _ipython_display_(self) -> None:
            """The replies are an ordinary output, which a notebook saves. A widget dies with its kernel."""
            from IPython.display import HTML, display

            display(w.VBox(self.children[:-1])._repr_mimebundle_() | {"text/plain": "<playground>"}, raw=True)
            replies = display(HTML(output.value), display_id=True)
            output.observe(lambda change: replies.update(HTML(change.new)), "value")

        def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
            """For a front end that asks for one output: without a kernel it shows the replies as they stand."""
            return super()._repr_mimebundle_() | {"text/html": output.value, "text/plain": "<playground>"}

    for control in controls:
        control.observe(update, "value")
    update()
    return Playground([*passages, text, row, output])
