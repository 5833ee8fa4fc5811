"""What `metaprobe features` reports and saves of its search."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.commands.features.search import SUBJECTS, Search
from metaprobe.data.grouping import fingerprints
from metaprobe.data.prompts import Preset
from metaprobe.direction import Direction
from metaprobe.engine.fingerprint import fingerprint
from metaprobe.engine.model import Model
from metaprobe.report import Saveable, Section, Table
from metaprobe.report.builder import ResultBuilder
from metaprobe.sae import contexts, quality, views
from metaprobe.sae import search as ranking
from metaprobe.sae.assess import HEADLINES, assess, is_positive, not_found
from metaprobe.sae.scan import Latent
from metaprobe.sae.subjects import Subject
from metaprobe.stats.estimate import Estimate


def report(builder: ResultBuilder, search: Search, steered: Model, preset: Preset) -> None:
    """Add the findings, sentence, section and item rows of each kind of latent that was searched for.

    `preset` is that of the prompt that is steered.
    """
    for name in (name for name, subject in SUBJECTS.items() if subject in search.subjects):
        subject, ranked = search.subject(name), search.rankings.get(name)
        classes = "right and wrong answers" if name == "uncertainty" else "known and unknown entities"
        reason = f"The training split has no type with {ranking.FEWEST_PER_CLASS} each of {classes}."
        findings = assess(name, ranked, subject) if ranked else not_found(name, reason)
        if ranked and ranked.latents:
            if name != "uncertainty" and steered is not search.answers.setting.model:
                findings[f"{HEADLINES[name]}.chat_model"] = _carried_over(search, name, steered, preset)
            best, arm = ranked.latents[0], f"latent.{name}"
            builder.sections.append(views.latent_section(name, ranked, subject, findings))
            builder.rows.append(_activations(subject, best, arm))
            source = search.sources.each[best.sae]
            builder.provenance[arm] = {"sae": source.name, "layer": best.layer, "index": best.index}
        builder.add(findings)
        builder.say(HEADLINES[name], views.question(name, findings), views.sentence(name, ranked, findings))


def _activations(subject: Subject, latent: Latent, arm: str) -> pd.DataFrame:
    contrast = subject.contrast
    in_class = np.where(contrast.types == "", None, contrast.labels == is_positive(latent))  # type: ignore[call-overload]
    columns = {"id": [item.id for item in subject.items], "arm": arm, "activation": latent.values}
    return pd.DataFrame(columns | {"topic": contrast.types, "held_out": ~contrast.train, "in_class": in_class})


def _carried_over(search: Search, name: str, chat: Model, preset: Preset) -> Estimate:
    """The same latent and labels, on the chat model's activations in its own prompts."""
    subject, best = search.subject(name), search.rankings[name].latents[0]
    prompts = contexts.asked(chat, subject.items, preset)
    with chat.stage("Reading names in questions"):
        x = chat.record(prompts, ["subject"], layers=best.layer, site=search.sources.site, scores=False)[1]
    latents = search.sae(best.sae, chat).encode_sparse(x.layer(best.layer))
    fires = latents[:, [best.index]].toarray()[:, 0] > ranking.FIRES
    return ranking.held_out_separation(subject.contrast, fires, is_positive(best))[""]


def report_quality(builder: ResultBuilder, search: Search) -> None:
    model, several = search.answers.setting.model, len(search.sources.each) > 1
    for number, (source, findings) in enumerate(zip(search.sources.each, search.quality, strict=True)):
        prefix = f"sae.{number}" if several else "sae"
        builder.findings |= {f"{prefix}.{name}": estimate for name, estimate in findings.items()}
        sae = f"The SAE ({source.name})"
        if said := quality.complaints(findings):
            builder.warnings.append(f"{sae} fits poorly: {'; '.join(said)}.")
        ours, theirs = (name.rpartition("/")[2].casefold() for name in (model.name, source.made_for or ""))
        if theirs not in ours and ours not in theirs:  # a release may use an alias, such as gpt2-small
            builder.warnings.append(f"{sae} names its model {source.made_for}, and this is {model.name}.")
    builder.sections.append(views.quality_section([source.name for source in search.sources.each], search.quality))
    if search.labels is not None:
        used = search.subjects["entities"].contrast.used_types
        counts = pd.crosstab(search.labels.type, search.labels.status)
        counts = counts.reindex(columns=["known", "unknown", "neither"], fill_value=0)
        rows = [[str(kind), *map(int, row), kind in used] for kind, row in counts.iterrows()]
        caption = (
            "Known: two right answers or more. Unknown: none. A type is searched if its training split has "
            f"{ranking.FEWEST_PER_CLASS} of each."
        )
        table = Table("Labels", caption, ["Type", "Known", "Unknown", "Neither", "Searched"], rows)
        builder.sections.append(Section("The entities", "", (), [table]))
        builder.findings |= {f"rate.{s}": stats.rate(search.labels.status == s) for s in counts.columns}


def directions(search: Search, model: Model) -> dict[str, Direction]:
    """The decoder row of each best latent, with those of its peers as controls."""
    made, identity = {}, fingerprint(model)
    for name, ranked in search.rankings.items():
        if ranked.latents:
            best, subject = ranked.latents[0], search.subject(name)
            made[name] = Direction(
                best.vectors[0],
                best.layer,
                subject.at,
                site=search.sources.site,
                model=model.name,
                target=best.target,
                fitted_on=fingerprints(subject.training),
                latent=best.index,
                peers=best.vectors[1:].clone(),
                fingerprint=identity,
            )
    return made


@dataclass(frozen=True)
class _Folder:
    parts: Mapping[str, Saveable]

    def save(self, folder: Path) -> None:
        for name, part in self.parts.items():
            part.save(folder / name)


def artifacts(search: Search, made: Mapping[str, Direction]) -> dict[str, Saveable]:
    """`direction` is the one that `--direction RUN` takes."""
    saved: dict[str, Saveable] = {}
    if made:
        saved = {"direction": made.get("unknown") or next(iter(made.values())), "latents": _Folder(made)}
    if saes := list(search.trained.values()):
        saved["sae"] = saes[0] if len(saes) == 1 else _Folder({f"layer_{sae.layer}": sae for sae in saes})
    return saved
