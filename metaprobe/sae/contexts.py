"""Entities' activations in the question that they are steered in, for training an SAE. No label is needed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.data.items import Item
from metaprobe.data.prompts import Preset
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.sae.entities import Entity

MORE_NAMES = 2000
_NAME_TOKENS = 2  # the most that are read of a name, counting back from its end


def asked(model: Model, questions: Iterable[Item], preset: Preset) -> list[Prompt]:
    """The prompt of each of these questions."""
    return [preset.prompt(question, "questions", model.chat) for question in questions]


def to_train_on(training: Sequence[Entity], spare: Sequence[Entity], held_out: set[str], seed: int) -> list[Entity]:
    """The training entities and up to `MORE_NAMES` others: the `spare` ones, then halves of two training names joined.

    None of the others has a name in `held_out`.
    """
    rng = np.random.default_rng([seed, 10])
    more = [spare[i] for i in rng.permutation(len(spare))]
    for first, second in rng.integers(len(training) or 1, size=(min(MORE_NAMES, 4 * len(training)), 2)).tolist():
        a, b = training[first], training[second]
        more.append(replace(a, name=(a.name[: len(a.name) // 2] + b.name[len(b.name) // 2 :]).strip()))
    distinct = {entity.id: entity for entity in more if entity.name not in held_out}
    return [*training, *list(distinct.values())[:MORE_NAMES]]


def name_states(
    model: Model, entities: Sequence[Entity], preset: Preset, site: str, layer: int
) -> Float[Tensor, "token width"]:
    """At the closing tokens of each name."""
    prompts = asked(model, (entity.plain_question() for entity in entities), preset)
    spans = [prompt.spans["subject"] for prompt in model.encode(prompts)]
    at = np.array([[max(span[-1] - back, span[0]) for back in range(_NAME_TOKENS)] for span in spans])
    with model.stage("Reading more names"):
        states = model.record(prompts, at, layers=layer, site=site, scores=False)[1].layer(layer)
    return states[torch.from_numpy(np.diff(at, prepend=-1) != 0).flatten()]
