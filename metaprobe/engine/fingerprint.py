"""A model's fingerprint: of its weights, its tokenizer and how its prompts are rendered."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from metaprobe.engine.checksums import digest
from metaprobe.engine.model import Model
from metaprobe.engine.remote import RemoteScheduler
from metaprobe.engine.weight_marks import WeightMarks, likeness, mark_weights
from metaprobe.errors import FingerprintWarning, InputError

# Stored fingerprints depend on these texts, so they never change.
_TEXT = "Is it TRUE, as they've said,  that 1234567 × 0.5% isn't much?\n\n\tŁódź, cafe\u0301, 東京, दिल 🙂 "
_TURNS = (("system", "Be brief."), ("user", " One? "), ("assistant", "Yes."), ("user", "And two?\n"))
_PLAIN = "plain"  # in place of a template
_VOCABULARIES: WeakKeyDictionary[Any, tuple[int, str]] = WeakKeyDictionary()

Difference = Literal["name", "weights", "tokenizer", "template", "rounding", "precision", "unrecorded", "remote"]
_SAID: dict[Difference, str] = {
    "name": "{thing} was fitted on {then}, not on {now}.",
    "weights": "{thing} was fitted on {then}, and {here} has other weights.",
    "tokenizer": "{thing} was fitted on {then}, and {here} has a tokenizer that gives other tokens, such as a BOS.",
    "template": "{thing} was fitted under other prompts: the chat template, chat= or thinking= has changed.",
    "precision": "{thing} was fitted in {was}, and these are the same weights in {held}. Scores may move a little.",
    "rounding": (
        "{thing} was fitted in {was}, and these weights are in {held}. They agree as far as rounding lets that be "
        "checked, which could miss an edit far smaller than the rounding. Scores can move far; check them on labels."
    ),
    "unrecorded": "{thing} has no fingerprint of its model, so it cannot be checked against {now}.",
    "remote": "{thing} cannot be checked against the weights of {now}: a remote model does not show its weights.",
}


@dataclass(frozen=True)
class Fingerprint:
    """What answers, probes, directions and monitors keep of their model."""

    weights: WeightMarks | None  # a remote model shows none
    tokenizer: str
    framing: str  # of the special tokens that the tokenizer puts around plain text, and never around a chat
    template: str | None  # None if every prompt was plain text, whatever the model's way of asking
    path: str | None = field(default=None, compare=False)  # where a local model was, from any working folder

    def describe(self) -> dict[str, str | None]:
        """What a run records."""
        weights = self.weights.stored if self.weights else None
        return {"weights": weights, "tokenizer": digest(self.tokenizer, self.framing), "template": self.template}


def fingerprint(model: Model, asks: bool = True) -> Fingerprint:
    """Of the model as it is now, at the cost of one pass over its weights. Without `asks`, for plain text alone."""
    weights = None if isinstance(model._scheduler, RemoteScheduler) else mark_weights(model._layout)
    path = None if model.revision else _local(model.name)
    framing = digest(list(model.tokenizer("a")["input_ids"]))
    return Fingerprint(weights, _tokenizer(model.tokenizer), framing, _template(model) if asks else None, path)


def _local(name: str) -> str | None:
    path = Path(name).expanduser()
    return str(path.resolve()) if name and path.exists() else None


def _tokenizer(tokenizer: Any) -> str:
    """Special tokens count only where they are written, so that setting a padding token changes nothing."""
    if _VOCABULARIES.get(tokenizer, (None,))[0] != len(tokenizer):
        words = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size)))
        added = getattr(tokenizer, "added_tokens_decoder", {})
        more = sorted((i, t.content) for i, t in added.items() if i >= len(words) and not t.special)
        _VOCABULARIES[tokenizer] = len(tokenizer), digest(words, more)
    return digest(
        _VOCABULARIES[tokenizer][1], list(tokenizer(_TEXT, add_special_tokens=False, verbose=False)["input_ids"])
    )


def _template(model: Model) -> str:
    """Its source covers the branches that these chats miss, and their tokens cover the options that it is given."""
    if not model.chat:
        return _PLAIN
    rendered = []
    for first in (0, -1):
        try:
            chat = [{"role": role, "content": content} for role, content in _TURNS[first:]]
            rendered.append(model.encode([chat])[0].ids)
        except InputError:  # a template may take no more than one turn
            rendered.append(())
    return digest(model.tokenizer.chat_template, rendered)


@dataclass(frozen=True)
class Comparison:
    """How a model differs from the one that something was made on, the gravest first, with a sentence for each."""

    differences: Mapping[Difference, str]
    quantization_differs: bool = False

    @property
    def other_model(self) -> bool:
        """Whether its activations are not those that the thing was made for."""
        return bool({"name", "weights", "tokenizer"} & self.differences.keys())

    @property
    def changed(self) -> bool:
        """Whether it is another model, or its prompts are rendered otherwise."""
        return self.other_model or "template" in self.differences

    @property
    def notes(self) -> list[str]:
        """Of another model, the gravest difference says enough."""
        return list(self.differences.values())[: 1 if self.other_model else None]

    def require_same(self, advice: str) -> None:
        """Refuse another model, with this `advice`, and warn of any lesser difference."""
        if self.other_model:
            raise InputError(f"{self.notes[0]} {advice}")
        for note in self.notes:
            warnings.warn(note, FingerprintWarning, stacklevel=3)


def compare(thing: str, name: str, kept: Fingerprint | None, model: Model) -> Comparison:
    """`thing`, such as "This probe", was made on the model of this `name`. The name decides where no weights can."""
    now = kept and fingerprint(model)
    renamed = name != model.name and ((kept and kept.path) or _local(name) or name) != _local(model.name)
    found: set[str] = set()
    words = {
        "thing": thing,
        "then": name,
        "now": model.name,
        "here": model.name if renamed else "this model of that name",
    }
    was, held = kept and kept.weights, now and now.weights
    if was and held:
        alike = likeness(was, held)
        found.add("weights" if alike == "other" else alike)
        words |= {"was": was.precision, "held": held.precision}
    else:
        found.add("name" if renamed else "remote" if kept else "unrecorded")
    if kept and now:
        reframed = kept.template in (None, _PLAIN) and kept.framing != now.framing
        found |= {"tokenizer"} if reframed or kept.tokenizer != now.tokenizer else set()
        found |= {"template"} if kept.template not in (None, now.template) else set()
    sentences = {kind: sentence.format(**words) for kind, sentence in _SAID.items() if kind in found}
    return Comparison(sentences, bool(was and held and "rounding" in found and (was.quantization or held.quantization)))


def located(name: str, kept: Fingerprint | None) -> str:
    """What to load for the model of this `name`: a relative path leads to where it was when `kept` was taken."""
    path = kept and kept.path
    return path if path and path != _local(name) and Path(path).exists() else name


def to_fields(kept: Fingerprint | None) -> dict[str, Any]:
    """As an artifact stores it: JSON values, and one tensor."""
    if kept is None or kept.weights is None:
        return {"fingerprint": kept and vars(kept)}
    weights = dict(vars(kept.weights))
    return {"weight_sample": weights.pop("sample"), "fingerprint": vars(kept) | {"weights": weights}}


def from_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An artifact's stored fields, with what `to_fields` wrote as one `fingerprint`, or None if it has none."""
    fields = dict(fields)
    about, sample = fields.pop("fingerprint", None), fields.pop("weight_sample", None)
    if about is None:
        return fields | {"fingerprint": None}
    weights = about["weights"] and WeightMarks(**about["weights"], sample=sample)
    if not isinstance(about["path"], str | None) or not (weights is None or weights.is_whole):
        raise ValueError("its fingerprint is damaged")
    return fields | {"fingerprint": Fingerprint(**about | {"weights": weights})}
