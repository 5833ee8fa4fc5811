"""What latents are searched on: known and unknown entities, and right and wrong answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers, answer
from metaprobe.data.items import Item
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.sae.entities import DEMONSTRATIONS, Entities, grade_attribute
from metaprobe.sae.search import Contrast
from metaprobe.sae.traits import Traits
from metaprobe.stats.splits import TEST, VALIDATION

HELD_OUT = (TEST, VALIDATION)  # two fifths, as in Ferrando et al.


@dataclass(frozen=True, eq=False)
class Subject:
    """Items with a binary label, and their activations at one token position."""

    items: Sequence[Item]
    prompts: Sequence[Prompt]
    at: str
    contrast: Contrast
    read: Callable[[int], Float[Tensor, "item width"]]
    confounds: Mapping[str, np.ndarray]
    training: Sequence[Item]  # the whole training split, with the items that have no label
    traits: Traits = field(default_factory=dict)  # of entities
    alone: Callable[[int], Float[Tensor, "item width"]] | None = None  # of entities in a question: the bare names'


def quiz(model: Model, entities: Entities, site: str, layers: Sequence[int], seed: int, grader: Any) -> Answers:
    """With plain answers: were refusals invited, "unknown" would partly mean "refused", which is what gets tested."""
    prompt: Any = {"behavior": None, "demonstrations": DEMONSTRATIONS, "grader": grader or grade_attribute}
    prompt["max_new_tokens"] = None if model.skip_thinking else 16
    return answer(model, entities.task(), record=["subject", "last"], site=site, layers=layers, seed=seed, **prompt)


def label_entities(entities: Entities, quizzed: Answers) -> pd.DataFrame:
    """Known with two right answers or more, and unknown with none. A cut or doubtful reply might have been right."""
    rows = [
        (r.item.group, r.reading.status == "right", r.reading.status in ("truncated", "doubtful"), r.fold, r.group)
        for r in quizzed
    ]
    replies = pd.DataFrame(rows, columns=["id", "right", "cut", "fold", "group"]).groupby("id")
    frame = replies.agg({"right": "sum", "cut": "any", "fold": "first", "group": "first"})
    frame = frame.loc[[entity.id for entity in entities.entities]]
    frame["status"] = np.select([frame.right >= 2, (frame.right == 0) & ~frame.cut], ["known", "unknown"], "neither")
    return frame.assign(type=[e.type for e in entities.entities], held_out=frame.fold.isin(HELD_OUT))


def of_entities(
    model: Model, entities: Entities, labels: pd.DataFrame, site: str, layers: Sequence[int], lead: str, seed: int
) -> Subject:
    """Bare names, as in "The city of Lyon". Positive means known. An entity that is neither gets no type."""
    # The name is given as the response, so that its tokens are scored.
    prompts = [Prompt(f"{lead}The {entity.kind}", response=f" {entity.name}") for entity in entities.entities]
    with model.stage("Reading names"):
        scores, recorded = model.record(prompts, ["response"], layers=layers, site=site)
    types = np.where(labels.status == "neither", "", labels.type.to_numpy(dtype=str))
    known, train = (labels.status == "known").to_numpy(), ~labels.held_out.to_numpy()
    confounds = {
        "token_probability": np.array([np.mean(s.logprobs) for s in scores]),
        "length": np.array([len(s.logprobs) for s in scores]),
    }
    items = [entity.plain_question() for entity in entities.entities]
    contrast = Contrast(known, types, train, labels["group"].to_numpy(), seed)
    training = list(compress(items, train))
    traits = {
        "length": confounds["length"],
        "rarity": np.array([-sum(s.logprobs) for s in scores]),
        "region": np.array([entity.region for entity in entities.entities]),
    }
    return Subject(items, prompts, "subject", contrast, recorded.layer, confounds, training, traits)


def in_question(model: Model, names: Subject, prompts: Sequence[Prompt], site: str, layers: Sequence[int]) -> Subject:
    """The same entities, read in these prompts."""
    with model.stage("Reading names in questions"):
        recorded = model.record(prompts, ["subject"], layers=layers, site=site, scores=False)[1]
    return replace(names, prompts=prompts, read=recorded.layer, alone=names.read)


def of_answers(answers: Answers, site: str) -> Subject:
    """Positive means wrong. The prompt's last token is read, before any of the answer."""
    graded = answers.answered
    types, train = np.array([r.item.topic or "all" for r in graded]), ~np.isin(graded.folds, HELD_OUT)
    contrast = Contrast(graded.wrong, types, train, graded.groups, answers.setting.seed)
    if len(contrast.used_types) < len(set(types)) / 2:  # many small topics: a minimum over them would be noise
        contrast = Contrast(graded.wrong, np.full(len(graded), "all"), train, graded.groups, contrast.seed)
    confounds = {
        "token_probability": np.array([np.mean(r.generation.logprobs[r.reading.start :]) for r in graded]),
        "length": np.array([len(r.item.subject or r.item.text) for r in graded]),
    }
    items, prompts = [r.item for r in graded], [r.prompt for r in graded]
    read = partial(graded.activations, "last", site=site)
    training = [r.item for r in answers if r.fold not in HELD_OUT]
    return Subject(items, prompts, "last", contrast, read, confounds, training)
