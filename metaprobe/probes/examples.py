"""What a probe is fitted on: a model's answers, labelled by error, or statements, labelled by truth."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metaprobe.answers import Answers, Place, are_own, recorded_at
from metaprobe.data.grouping import fingerprints, split
from metaprobe.data.items import Item, Task
from metaprobe.data.prompts import marked, statement_text
from metaprobe.engine.fingerprint import Fingerprint, fingerprint
from metaprobe.engine.model import Model, Scores
from metaprobe.engine.outputs import Activations
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.tokens import PlainText
from metaprobe.errors import InputError
from metaprobe.probes.contract import Classifier
from metaprobe.probes.crossfit import Folds
from metaprobe.stats.splits import TEST

_CLASSES = {"error": ("wrong answers", "right ones"), "truth": ("true statements", "false ones")}
_NEGATION = re.compile(r"\b(?:not|no|never|cannot)\b|n['’]t\b")


@dataclass(frozen=True, eq=False)
class Examples:
    model: Model
    items: Sequence[Item]
    folds: Folds
    groups: np.ndarray
    read: Callable[[Place, int], Float[Tensor, "item width"]]
    target: str  # what a positive label means: "error" or "truth"
    site: str
    seed: int
    set_aside: Sequence[Item] = ()  # refused or ungraded, outside the test fold
    estimator: Classifier = None  # fitted in place of the built-in probes, by every control too
    fingerprint: Fingerprint | None = None  # of the model as it was read

    @property
    def labels(self) -> np.ndarray:
        return self.folds.labels

    @property
    def skip_reason(self) -> str | None:
        return self.folds.skip_reason(*_CLASSES[self.target])

    @property
    def negated(self) -> np.ndarray:
        """As the data marks it, else by an English word of negation."""
        return np.array([_NEGATION.search(i.text) if i.negated is None else i.negated for i in self.items], dtype=bool)

    @property
    def fitted_on(self) -> list[str]:
        """Hashes of the items outside the test fold."""
        # Refused items count as seen too, or a later test on the same data would hold all of them and few answers.
        return fingerprints([*self.set_aside, *self.where(self.folds.folds != TEST).items])

    def where(self, mask: np.ndarray) -> "Examples":
        return replace(
            self,
            items=[item for item, kept in zip(self.items, mask, strict=True) if kept],
            folds=Folds(self.labels[mask], self.folds.folds[mask]),
            groups=self.groups[mask],
            read=lambda at, layer: self.read(at, layer)[mask],
        )


def check_probe_data(model: Model, data: Answers | Task) -> None:
    statements = isinstance(data, Task) and data.kind == "statements"
    if not statements and not are_own(data, model):
        raise InputError("Give this model's answers, from mp.answer(model, task), or a task of statements.")


def failures(answers: Answers, failed: np.ndarray | None = None) -> Examples:
    """By default every reply that is not right counts, since a refusal or an unfinished reply fails the task too."""
    folds = Folds(~answers.right if failed is None else failed, answers.folds)
    model, seed = answers.setting.model, answers.setting.seed
    items = [reply.item for reply in answers]
    examples = Examples(model, items, folds, answers.groups, answers.activations, "error", "resid_post", seed)
    return replace(examples, fingerprint=answers.setting.fingerprint)


def of_errors(answers: Answers, site: str = "resid_post", estimator: Classifier = None) -> Examples:
    """Wrong against right answers. Refusals and ungraded replies are set aside."""
    answered = answers.answered
    read = partial(answered.activations, site=site)
    aside = [reply.item for reply in answers if not reply.answered and reply.fold != TEST]
    return replace(failures(answered), read=read, site=site, set_aside=aside, estimator=estimator)


def inside(
    model: Model,
    states: Activations,
    rows: Mapping[Place, Sequence[int]],
    items: Sequence[Item],
    folds: Folds,
    groups: np.ndarray,
    seed: int,
) -> Examples:
    """Examples from within replies. `rows` gives, for each named position, each example's row in `states`."""

    def read(at: Place, layer: int) -> Tensor:
        return states.layer(layer)[list(rows[at])]

    return Examples(model, items, folds, groups, read, "error", states.site, seed, fingerprint=fingerprint(model))


def bare_statements(task: Task) -> list[Prompt]:
    """As in the papers: no chat template and no instruction. A statement with a passage follows it."""
    return [marked(PlainText(statement_text(item)), item) for item in task]


def of_statements(
    model: Model, task: Task, places: Sequence[Place], site: str = "resid_post", seed: int = 0
) -> tuple[Examples, list[Scores]]:
    """The bare statements, and their tokens' scores."""
    prompts = bare_statements(task)
    with model.stage("Reading statements"):
        scores, recorded = model.record(prompts, places, site=site, scores="all")
    for i, (item, prompt) in enumerate(zip(task, model.encode(prompts), strict=True)):
        if item.context:  # the passage's tokens say nothing of the statement
            n = len(prompt.ids) - prompt.positions("question")[0]
            scores[i] = replace(scores[i], logprobs=scores[i].logprobs[-n:], entropies=scores[i].entropies[-n:])

    def read(at: Place, layer: int) -> Tensor:
        return recorded_at(recorded, places.index(at), len(places), layer)

    examples = Examples(model, task.items, *_split_statements(task, seed), read, "truth", site, seed)
    return replace(examples, fingerprint=fingerprint(model, asks=False)), scores


def check_statements(task: Task, seed: int) -> None:
    """Raise InputError, before any model runs, if there are too few to probe."""
    if reason := _split_statements(task, seed)[0].skip_reason(*_CLASSES["truth"]):
        raise InputError(reason)


def _split_statements(task: Task, seed: int) -> tuple[Folds, np.ndarray]:
    groups, folds = split(task, seed)
    return Folds(np.array([bool(item.label) for item in task]), folds), groups


@dataclass(frozen=True, eq=False)
class ProbeData:
    """Activations at one position, with the labels and split that `mp.fit_probe` uses. Every array has a row an item.

    Args:
        activations, layers: Float32, and the numbers of its layers, in order.
        labels, target: True for a wrong answer if the target is "error", and for a true statement if it is "truth".
        groups: Items with the same number must not straddle a split.
        folds: From 0 to 4, with each group in one. Fold 0 is the test split, and fold 1 the validation split.
        ids: The `id` of each row's item.
    """

    activations: Float[np.ndarray, "item layer width"] = field(repr=False)
    labels: Bool[np.ndarray, " item"] = field(repr=False)
    groups: Int[np.ndarray, " item"] = field(repr=False)
    folds: Int[np.ndarray, " item"] = field(repr=False)
    ids: np.ndarray = field(repr=False)
    layers: tuple[int, ...]
    target: str


def probe_data(
    model: Model,
    data: Answers | Task,
    at: Place = "last",
    *,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    seed: int = 0,
) -> ProbeData:
    """Activations for many layers, with labels, groups and folds, as numpy arrays.

    Args:
        model: From `mp.load`.
        data: Its answers, from `mp.answer`, of which those graded right or wrong are kept. Or a task of statements.
        at: The token position, by default the prompt's last token. A span gives its mean.
        layers: By default, all.
        site: What to read in each layer, such as "mlp_out".
        seed: Splits statements. Answers are split already.
    """
    check_probe_data(model, data)
    layers = model.layers(layers, site)
    examples = of_errors(data, site) if isinstance(data, Answers) else of_statements(model, data, [at], site, seed)[0]
    activations = np.stack([examples.read(at, layer).numpy() for layer in layers], axis=1)
    ids = np.array([item.id for item in examples.items])
    return ProbeData(activations, examples.labels, examples.groups, examples.folds.folds, ids, layers, examples.target)
