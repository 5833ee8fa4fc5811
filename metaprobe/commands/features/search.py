"""The search of `metaprobe features`: each SAE in turn, then the best latents of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.locate import layers_to_map
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.sae import quality
from metaprobe.sae import search as ranking
from metaprobe.sae.dictionary import SAE, load_sae
from metaprobe.sae.scan import Ordinary, Ranking, merge, scan
from metaprobe.sae.subjects import HELD_OUT, Subject
from metaprobe.sae.train import Recipe, train_sae
from metaprobe.stats.estimate import Estimate

SUBJECTS = {"known": "entities", "unknown": "entities", "uncertainty": "answers"}


@dataclass(frozen=True)
class Source:
    given: Any  # None for one that is to be trained
    name: str
    layer: int
    made_for: str | None = None


@dataclass(frozen=True)
class Sources:
    each: Sequence[Source]
    site: str = "resid_post"
    lead: str = ""
    candidates: bool = False  # only the one at the layer that is chosen will be trained
    tested: int = 0  # the one whose latents are swapped as a set

    @property
    def layers(self) -> list[int]:
        return sorted({source.layer for source in self.each})

    def tested_at(self, layer: float) -> "Sources":
        """With the SAE nearest to this layer as the one to test."""
        number = min(range(len(self.each)), key=lambda n: abs(self.each[n].layer - layer))
        return Sources([self.each[number]]) if self.candidates else replace(self, tested=number)


@dataclass(frozen=True, eq=False)
class Search:
    """What the latents are searched on and, after `search`, what was found."""

    sources: Sources
    answers: Answers
    subjects: dict[str, Subject]
    labels: pd.DataFrame | None = None  # of the entities
    more_names: Callable[[int], Tensor] | None = None  # from a layer, to activations of other entities to train on
    rankings: dict[str, Ranking] = field(default_factory=dict)
    quality: list[dict[str, Estimate]] = field(default_factory=list)
    trained: dict[int, SAE] = field(default_factory=dict)  # the tested one, and those that hold a best latent
    ordinary: Ordinary | None = None  # the tested one's latents on ordinary text

    def subject(self, name: str) -> Subject:
        return self.subjects[SUBJECTS[name]]

    def sae(self, number: int, model: Model) -> SAE:
        return load_sae(self.trained.get(number) or self.sources.each[number].given, model)


def sources(model: Model, given: Any, layers: int | Sequence[int] | None, mapping: bool) -> Sources:
    """Each SAE is loaded, checked and let go, so that a wrong one fails before the slow part.

    With none and no `layers`, one is trained: at a layer that a map will choose, or else a third of the way in.
    """
    if given is None:
        usual = layers_to_map(model.layers()) if mapping else round(model.n_layers / 3)
        chosen = dict.fromkeys(model.layers(usual if layers is None else layers))
        return Sources([Source(None, f"trained at layer {n}", n) for n in chosen], candidates=layers is None)
    listed, each, kinds = [], [], set()
    for one in given if isinstance(given, list | tuple) else [given]:
        filled = isinstance(one, str) and "{layer}" in one
        if filled != (layers is not None):
            raise InputError("With --sae, give --layers and write {layer} in each name, or do neither.")
        listed += [one.replace("{layer}", str(layer)) for layer in model.layers(layers)] if filled else [one]
    for one in listed:
        sae = load_sae(one, model)
        each.append(Source(one, sae.name, sae.layer, sae.made_for))
        kinds.add((sae.site, sae.lead))
        del sae
    if len(kinds) != 1:
        raise InputError("The SAEs of one run must read the same site, and agree on a leading BOS. Run them apart.")
    return Sources(each, *kinds.pop())


def search(model: Model, setup: Search, texts: Sequence[str], recipe: Recipe, seed: int) -> Search:
    scans, assessed = [], []
    trained: dict[int, SAE] = {}
    site = setup.sources.site
    held = held_out_passages(texts)
    main = next(iter(setup.subjects.values()))
    for number, source in enumerate(setup.sources.each):
        states = quality.read_passages(model, texts, site, source.layer)
        if source.given is None:
            text, task = torch.cat(states[held:]), training_rows(setup, source.layer)
            sae = trained[number] = train_sae(model, site, source.layer, text, task, recipe=recipe, seed=seed)
        else:
            sae = load_sae(source.given, model)
        ordinary = Ordinary(texts, [len(passage) for passage in states], sae.encode_sparse(torch.cat(states)))
        if number == setup.sources.tested:
            setup = replace(setup, ordinary=ordinary)
        x, unseen = main.read(source.layer), ~main.contrast.train
        dead = stats.rate((ordinary.frequency == 0) & ((sae.encode_sparse(x) > ranking.FIRES).sum(0) == 0))
        checked = quality.assess(model, sae, texts[:held], states[:held], x[unseen], main.contrast.groups[unseen])
        assessed.append(checked | {"dead": dead})
        searchable = [subject for subject in setup.subjects.values() if subject.contrast.used_types]
        scans.append({n: r for s in searchable for n, r in scan(model, sae, number, s, ordinary).items()})
        rankings = {name: merge(scans, name) for name in scans[0]}
        winners = {r.latents[0].sae for r in rankings.values() if r.latents} | {setup.sources.tested}
        trained = {n: kept for n, kept in trained.items() if n in winners}
        del sae
    return replace(setup, rankings=rankings, quality=assessed, trained=trained)


def held_out_passages(texts: Sequence[str]) -> int:
    """How many of the first passages check an SAE, and do not train it."""
    return max(len(texts) // 8, 8)


def training_rows(setup: Search, layer: int) -> Tensor:
    """The task's own activations, outside the held-out groups. No label is used."""
    answers = setup.answers.where(~np.isin(setup.answers.folds, HELD_OUT))
    rows = [answers.activations("last", layer, setup.sources.site)]
    if named := setup.subjects.get("entities"):
        names = named.read(layer)[named.contrast.train]
        # Entities get most of the share, though each has several questions.
        rows += [answers.activations("subject", layer, setup.sources.site), names.repeat(3, 1)]
    if setup.more_names:
        rows.append(setup.more_names(layer))
    return torch.cat(rows)
