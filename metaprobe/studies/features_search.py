"""The search of `metaprobe features`: each SAE in turn, then the best latents of them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.report import Saveable, Section, Table
from metaprobe.sae import quality, views
from metaprobe.sae import search as ranking
from metaprobe.sae.assess import HEADLINES, assess, is_positive, not_found
from metaprobe.sae.dictionary import SAE, load_sae
from metaprobe.sae.scan import Ordinary, Ranking, merge, scan
from metaprobe.sae.subjects import HELD_OUT, Subject
from metaprobe.sae.train import Recipe, train_sae
from metaprobe.stats.estimate import Estimate
from metaprobe.studies.parts import Additions
from metaprobe.tasks.grouping import fingerprints

_SUBJECT = {"known": "entities", "unknown": "entities", "uncertainty": "answers"}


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

    @property
    def layers(self) -> list[int]:
        return sorted({source.layer for source in self.each})


@dataclass(frozen=True, eq=False)
class Found:
    sources: Sources
    answers: Answers
    subjects: dict[str, Subject]
    labels: pd.DataFrame | None = None  # of the entities
    rankings: dict[str, Ranking] = field(default_factory=dict)
    quality: list[dict[str, Estimate]] = field(default_factory=list)
    trained: dict[int, SAE] = field(default_factory=dict)  # those that hold a best latent
    token_counts: Sequence[int] = ()

    def subject(self, name: str) -> Subject:
        return self.subjects[_SUBJECT[name]]

    def sae(self, number: int, model: Model) -> SAE:
        return load_sae(self.trained.get(number) or self.sources.each[number].given, model)


def sources(model: Model, given: Any, layers: int | Sequence[int] | None) -> Sources:
    """Each SAE is loaded, checked and let go, so that a wrong one fails before the slow part."""
    if given is None:
        chosen = model.layers(round(model.n_layers / 3) if layers is None else layers)
        return Sources([Source(None, f"trained at layer {layer}", layer) for layer in dict.fromkeys(chosen)])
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


def search(model: Model, found: Found, texts: Sequence[str], recipe: Recipe, seed: int) -> Found:
    scans, assessed, trained, site = [], [], dict[int, SAE](), found.sources.site
    held, main = max(len(texts) // 8, 8), next(iter(found.subjects.values()))
    for number, source in enumerate(found.sources.each):
        states = quality.read_passages(model, texts, site, source.layer)
        if source.given is None:
            task = _training_rows(found, source.layer)
            sae = trained[number] = train_sae(model, site, source.layer, torch.cat(states[held:]), task, recipe, seed)
        else:
            sae = load_sae(source.given, model)
        ordinary = Ordinary(texts, [len(own) for own in states], sae.encode_sparse(torch.cat(states)))
        x, unseen = main.read(source.layer), ~main.contrast.train
        dead = stats.rate((ordinary.frequency == 0) & ((sae.encode_sparse(x) > ranking.FIRES).sum(0) == 0))
        checked = quality.assess(model, sae, texts[:held], states[:held], x[unseen], main.contrast.groups[unseen])
        assessed.append(checked | {"dead": dead})
        searchable = [subject for subject in found.subjects.values() if subject.contrast.used_types]
        scans.append({n: r for s in searchable for n, r in scan(model, sae, number, s, ordinary).items()})
        rankings = {name: merge(scans, name) for name in scans[0]}
        winners = {r.latents[0].sae for r in rankings.values() if r.latents} or {number}
        trained = {n: own for n, own in trained.items() if n in winners}
        del sae
    return replace(found, rankings=rankings, quality=assessed, trained=trained, token_counts=ordinary.counts)


def _training_rows(found: Found, layer: int) -> Tensor:
    """The task's own activations, outside the held-out groups. No label is used."""
    answers = found.answers.where(~np.isin(found.answers.folds, HELD_OUT))
    rows = [answers.activations("last", layer, found.sources.site)]
    if named := found.subjects.get("entities"):
        names = named.read(layer)[named.contrast.train]
        # Entities get most of the share, though each has several questions.
        rows += [answers.activations("subject", layer, found.sources.site), *[names] * 3]
    return torch.cat(rows)


def report(more: Additions, found: Found, steered: Model) -> None:
    for name in (name for name, subject in _SUBJECT.items() if subject in found.subjects):
        subject, ranked = found.subject(name), found.rankings.get(name)
        classes = "right and wrong answers" if name == "uncertainty" else "known and unknown entities"
        reason = f"The training split has no type with {ranking.FEWEST_PER_CLASS} each of {classes}."
        own = assess(name, ranked, subject) if ranked else not_found(name, reason)
        if ranked and ranked.latents and name != "uncertainty" and steered is not found.answers.setting.model:
            own[f"{HEADLINES[name]}.chat_model"] = _carried_over(found, name, steered)
        more.add(own, [views.latent_section(name, ranked, own)] if ranked and ranked.latents else [])
        more.sentences[HEADLINES[name]] = views.sentence(name, ranked, own)
        if ranked and ranked.latents:
            best, arm = ranked.latents[0], f"latent.{name}"
            columns = {"id": [i.id for i in subject.items], "arm": arm, "activation": best.values}
            classes_of = np.where(subject.contrast.types == "", None, subject.contrast.labels == is_positive(best))  # type: ignore[call-overload]
            rest = {"topic": subject.contrast.types, "held_out": ~subject.contrast.train, "in_class": classes_of}
            more.rows.append(pd.DataFrame(columns | rest))
            more.provenance[arm] = {"sae": found.sources.each[best.sae].name, "layer": best.layer, "index": best.index}


def _carried_over(found: Found, name: str, chat: Model) -> Estimate:
    """The same latent and labels, on the chat model's activations for the same prompts."""
    subject, best = found.subject(name), found.rankings[name].latents[0]
    with chat.stage("Reading names"):
        x = chat.record(subject.prompts, ["response"], layers=best.layer, site=found.sources.site, scores=False)[1]
    fires = (
        found.sae(best.sae, chat).encode_sparse(x.layer(best.layer))[:, [best.index]].toarray()[:, 0] > ranking.FIRES
    )
    return ranking.held_out_separation(subject.contrast, fires, is_positive(best))[""]


def report_quality(more: Additions, found: Found) -> None:
    model, several = found.answers.setting.model, len(found.sources.each) > 1
    for number, (source, own) in enumerate(zip(found.sources.each, found.quality, strict=True)):
        more.findings |= {f"sae.{f'{number}.' * several}{name}": estimate for name, estimate in own.items()}
        if said := quality.complaints(own):
            more.warnings.append(f"The SAE ({source.name}) fits poorly: {'; '.join(said)}.")
        ours, theirs = (name.rpartition("/")[2].casefold() for name in (model.name, source.made_for or ""))
        if theirs not in ours and ours not in theirs:  # a release may use an alias, such as gpt2-small
            more.warnings.append(
                f"The SAE ({source.name}) names its model {source.made_for}, and this is {model.name}."
            )
    more.sections.append(views.quality_section([source.name for source in found.sources.each], found.quality))
    if found.labels is not None:
        used = found.subjects["entities"].contrast.used_types
        counts = pd.crosstab(found.labels.type, found.labels.status).reindex(
            columns=["known", "unknown", "neither"], fill_value=0
        )
        rows = [[str(kind), *map(int, row), kind in used] for kind, row in counts.iterrows()]
        caption = (
            "Known: two right answers or more. Unknown: none. A type is searched if its training split has "
            f"{ranking.FEWEST_PER_CLASS} of each."
        )
        table = Table("Labels", caption, ["Type", "Known", "Unknown", "Neither", "Searched"], rows)  # type: ignore[arg-type]
        more.sections.append(Section("The entities", "", (), [table]))
        more.findings |= {f"rate.{s}": stats.rate(found.labels.status == s) for s in counts.columns}


def directions(found: Found, model: Model) -> dict[str, Direction]:
    made = {}
    for name, ranked in found.rankings.items():
        for best, subject in ((latent, found.subject(name)) for latent in ranked.latents[:1]):
            seen = fingerprints(subject.training)
            about = (best.layer, subject.at, found.sources.site, model.name, best.target)
            made[name] = Direction(
                best.vectors[0], *about, fitted_on=seen, latent=best.index, peers=best.vectors[1:].clone()
            )
    return made


@dataclass(frozen=True)
class _Folder:
    parts: Mapping[str, Saveable]

    def save(self, folder: Path) -> None:
        for name, part in self.parts.items():
            part.save(folder / name)


def artifacts(found: Found, made: Mapping[str, Direction]) -> dict[str, Saveable]:
    """`direction` is the one that `--direction RUN` takes."""
    saved: dict[str, Saveable] = {}
    if made:
        saved = {"direction": made.get("unknown") or next(iter(made.values())), "latents": _Folder(made)}
    if len(found.trained) == 1:
        return saved | {"sae": next(iter(found.trained.values()))}
    return saved | ({"sae": _Folder({f"layer_{s.layer}": s for s in found.trained.values()})} if found.trained else {})
