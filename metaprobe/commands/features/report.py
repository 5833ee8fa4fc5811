"""What `metaprobe features` reports and saves of its search."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.commands.features.search import SUBJECTS, Found
from metaprobe.data.grouping import fingerprints
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.report import Saveable, Section, Table
from metaprobe.report.builder import ResultBuilder
from metaprobe.sae import quality, views
from metaprobe.sae import search as ranking
from metaprobe.sae.assess import HEADLINES, assess, is_positive, not_found
from metaprobe.stats.estimate import Estimate


def report(more: ResultBuilder, found: Found, steered: Model) -> None:
    for name in (name for name, subject in SUBJECTS.items() if subject in found.subjects):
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


def report_quality(more: ResultBuilder, found: Found) -> None:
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
