"""Before `metaprobe features` searches: the model's answers and labels, and the layer to test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from metaprobe.answers import Answers, answer
from metaprobe.causal import measure
from metaprobe.causal.latent_sets import Labelled, choose_layer
from metaprobe.causal.locate import SwapMap
from metaprobe.commands.features.search import Search, Sources
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset
from metaprobe.engine.model import Model
from metaprobe.grading.behaviors import choose_preset
from metaprobe.guesses import labelled
from metaprobe.sae import contexts, subjects
from metaprobe.sae.entities import Entities, Entity
from metaprobe.sae.subjects import HELD_OUT


@dataclass(frozen=True, eq=False)
class Setup:
    search: Search
    preset: Preset  # of the prompt that is steered
    labelled: Labelled | None  # the items to swap, if any are
    swaps: SwapMap | None  # the map that chose the layer, if there was a choice


def on_entities(
    model: Model,
    steered: Model | None,
    entities: Entities,
    spare: Sequence[Entity],
    task: Task,
    sources: Sources,
    asking: Mapping[str, Any],
) -> Setup:
    """`task` has the plain question of each entity whose prompt fits, and the `spare` ones only train an SAE."""
    site, seed, fitting = sources.site, asking["seed"], {item.id for item in task}
    entities = replace(entities, entities=[entity for entity in entities.entities if entity.id in fitting])
    quizzed = subjects.quiz(model, entities, site, sources.layers, seed, asking.get("grader"))
    labels = subjects.label_entities(entities, quizzed)
    items = None if steered is None else _labelled_entities(steered, task, labels, sources, asking)
    sources, swaps = _choose(model, items, sources, seed)

    preset = choose_preset(task, asking["behavior"], asking.get("system"), asking.get("demonstrations"))
    names = subjects.of_entities(model, entities, labels, site, sources.layers, sources.lead, seed)
    prompts = contexts.asked(model, names.items, preset)
    searched = {"entities": subjects.in_question(model, names, prompts, site, sources.layers)}
    searched["answers"] = subjects.of_answers(quizzed, site)
    training = list(compress(entities.entities, ~labels.held_out))
    held_out = {entity.name for entity in compress(entities.entities, labels.held_out)}
    more = partial(contexts.name_states, model, contexts.to_train_on(training, spare, held_out, seed), preset, site)
    return Setup(Search(sources, quizzed, searched, labels, more), preset, items, swaps)


def on_questions(model: Model, steered: Model | None, task: Task, sources: Sources, asking: Mapping[str, Any]) -> Setup:
    where: Any = {"record": ["last"], "site": sources.site, "layers": sources.layers}
    answers, items = answer(model, task, **where, **asking), None
    if steered is not None:
        items = _labelled_questions(answers if steered is model else answer(steered, task, **where, **asking))
    sources, swaps = _choose(model, items, sources, asking["seed"])
    search = Search(sources, answers, {"answers": subjects.of_answers(answers, sources.site)})
    return Setup(search, answers.setting.preset, items, swaps)


def _choose(model: Model, items: Labelled | None, sources: Sources, seed: int) -> tuple[Sources, SwapMap | None]:
    chosen = choose_layer(items, sources.layers, sources.site, seed) if items and len(sources.layers) > 1 else None
    layer, swaps = chosen or (model.n_layers / 3, None)
    return sources.tested_at(layer), swaps


def _labelled_entities(
    model: Model, task: Task, labels: pd.DataFrame, sources: Sources, asking: Mapping[str, Any]
) -> Labelled | None:
    """The model's replies about the entities that are known or unknown. None if there are none."""
    if not (items := [item for item in task if labels.status[item.id] != "neither"]):
        return None
    where: Any = {"record": ["subject"], "site": sources.site, "layers": sources.layers}
    answers = _readable(answer(model, replace(task, items=items), **where, **asking))
    rows = labels.loc[[reply.item.id for reply in answers]]
    columns = (rows.status == "unknown", rows.type, rows.fold, rows["group"])
    return _with_readout(answers, "subject", *(column.to_numpy() for column in columns))


def _labelled_questions(answers: Answers) -> Labelled | None:
    """Labelled by the model's best guess, so that refused questions count too."""
    answers, wrong = labelled(_readable(answers))
    topics = np.array([reply.item.topic or "" for reply in answers])
    return _with_readout(answers, "last", wrong, topics, answers.folds, answers.groups)


def _readable(answers: Answers) -> Answers:
    behavior = answers.setting.invited
    assert behavior, "the prompt invites the behaviour under test"
    return measure.readable(measure.up_to_readout(answers, behavior), behavior)


def _with_readout(
    answers: Answers, at: str, unknown: np.ndarray, types: np.ndarray, folds: np.ndarray, groups: np.ndarray
) -> Labelled | None:
    behavior = answers.setting.invited
    assert behavior
    readout = measure.BehaviorReadout.of(answers.where(np.isin(folds, HELD_OUT)), behavior)
    return Labelled(answers, unknown, types.astype(str), folds, groups, at, readout) if len(answers) else None
