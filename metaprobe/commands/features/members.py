"""What each latent of the tested set is: where it fires, and on what most."""

import numpy as np
from torch import Tensor

from metaprobe.causal.latent_sets import Labelled, SetTest
from metaprobe.commands.features.search import Search
from metaprobe.report import Highlights, Section, Table
from metaprobe.report.text import listed
from metaprobe.sae import scan
from metaprobe.sae.dictionary import SAE
from metaprobe.sae.search import FIRES
from metaprobe.sae.sets import LEAST_Z, SetRanking

_STRONGEST, _TYPES, _TRACKING = 3, 4, 10  # the most that a table shows


def section(search: Search, test: SetTest, items: Labelled, searched: Tensor, rows: np.ndarray) -> Section:
    """`searched` holds the searched model's activations of these items, and `rows` their places among the entities."""
    assert test.ranking and search.ordinary
    sae, ranking, named = test.swap.sae, test.ranking, search.subjects.get("entities")
    held_out, names = items.held_out, [reply.item.subject or reply.item.text for reply in items.answers]
    values = sae.encode_sparse(test.swap.x)[:, test.latents].toarray()
    fires = values > FIRES

    rates = {"Known": fires[held_out & ~items.unknown], "Unknown": fires[held_out & items.unknown]}
    if named and named.alone:
        kinds = sorted(set(items.types[held_out]), key=lambda kind: (-(items.types == kind).sum(), kind))[:_TYPES]
        rates |= {f"Type {kind}": fires[held_out & (items.types == kind)] for kind in kinds}
        alone = sae.encode_sparse(named.alone(sae.layer)[rows[held_out]])[:, test.latents]
        rates["Name alone"] = alone.toarray() > FIRES
    shares = np.array([*(fired.mean(0) for fired in rates.values()), search.ordinary.frequency[test.latents]])
    table = [
        [latent, _leaning(ranking, place), *(f"{share:.0%}" for share in shares[:, i]), _strongest(values[:, i], names)]
        for i, (place, latent) in enumerate(zip(ranking.order, test.latents, strict=False))
    ]
    caption = "How often each fires on held-out items, in the prompt and the model that were edited"
    caption += "; after the bare name, as in “The city of Lyon”; and in ordinary text." if named else ", and in text."
    columns = ["Latent", "Higher on", *rates, "Ordinary text", "Strongest on"]

    subject, model = named or search.subjects["answers"], search.answers.setting.model
    leading = test.latents[: scan.TOP]
    on_subject = sae.encode_sparse(subject.read(sae.layer))[:, leading].toarray().T
    highlights = [
        Highlights(
            f"Latent {latent} of the set",
            "Its strongest items, then ordinary text.",
            scan.examples(model, sae, latent, subject, fired, search.ordinary),
            sae.link(latent),
        )
        for latent, fired in zip(leading, on_subject, strict=True)
    ]
    tracked = ranking.tracking
    text = (
        f"Of {len(ranking.latents):,} latents that fire on training items at this token, "
        f"{len(ranking.latents) - len(ranking.idle):,} separate the two classes with |z| ≥ {LEAST_Z:g}"
        f"{f', {len(tracked)} of them through the length, rarity or region of names' if named else ''}. The set is the "
        f"best {test.k}{' of the others' if len(tracked) and ranking.order[0] not in tracked else ''}, of which "
        f"{fires[held_out].any(0).sum()} fire on some held-out item in the edited prompt."
    )
    tables = [Table("The set, best first", caption, columns, table), *_tracking(ranking, sae, searched, names)]
    return Section("What the latents of the set are", text, (), tables, highlights)


def _leaning(ranking: SetRanking, place: int) -> str:
    return f"{'unknown' if ranking.z[place] > 0 else 'known'} (z = {abs(ranking.z[place]):.1f})"


def _strongest(values: np.ndarray, names: list[str]) -> str:
    return "; ".join(names[i] for i in np.argsort(-values, kind="stable")[:_STRONGEST] if values[i] > FIRES)


def _tracking(ranking: SetRanking, sae: SAE, searched: Tensor, names: list[str]) -> list[Table]:
    """The best of the latents that separate the classes through a trait."""
    shown = ranking.tracking[:_TRACKING]
    values = sae.encode_sparse(searched)[:, ranking.latents[shown]].toarray()
    rows = [
        [
            int(ranking.latents[place]),
            _leaning(ranking, place),
            listed([trait for trait, tracks in ranking.tracks.items() if tracks[place]]),
            _strongest(values[:, i], names),
        ]
        for i, place in enumerate(shown)
    ]
    caption = (
        f"{len(shown)} of the {len(ranking.tracking)} latents that keep under a third of their difference between the "
        "classes among training entities that are alike in a trait. They do not count as known-entity latents."
    )
    columns = ["Latent", "Higher on", "Tracks", "Strongest on"]
    return [Table("Latents that track a trait", caption, columns, rows)] if rows else []
