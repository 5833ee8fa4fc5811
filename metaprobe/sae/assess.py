"""The best latents on held-out items, beside a permutation null, a dense probe and the usual confounds."""

import numpy as np

from metaprobe import stats
from metaprobe.probes.estimators import LogisticProbe
from metaprobe.sae import search
from metaprobe.sae.scan import CANDIDATES, TOP, Latent, Ranking
from metaprobe.sae.subjects import Subject
from metaprobe.sae.traits import Traits, beyond_traits, tracking, unless_a_trait
from metaprobe.stats.estimate import Estimate, not_tested, provided

HEADLINES = {"known": "separation.known", "unknown": "separation.unknown", "uncertainty": "auroc.uncertainty"}


def not_found(name: str, reason: str) -> dict[str, Estimate]:
    return {HEADLINES[name]: not_tested(reason)}


def is_positive(latent: Latent) -> bool:
    return latent.target in ("known", "error")


def assess(name: str, ranking: Ranking, subject: Subject) -> dict[str, Estimate]:
    if not ranking.latents:
        return not_found(name, "No latent that may be used leans the same way in every type.")
    best = ranking.latents[0]
    contrast, test = subject.contrast, subject.contrast.test
    labels, groups = contrast.labels[test], contrast.groups[test]
    null = stats.rank_test(best.score, np.maximum(ranking.null, 0), int(contrast.train.sum()))
    dense = _dense(subject, best.layer)
    topics = np.array([item.topic or "" for item in subject.items]) if name == "uncertainty" else contrast.types

    def auroc(classes: np.ndarray, scores: np.ndarray) -> Estimate:
        """Within topics, or a latent that only marks the hard type of question would seem to mark errors."""
        return stats.auroc_within(classes, scores[test], topics[test], groups)

    findings = {f"null.{name}": null, f"auroc.{name}.dense": auroc(labels, dense)}
    for rank, latent in enumerate(ranking.latents[:TOP], 1):
        findings[f"auroc.{name}.top{rank}"] = auroc(labels == is_positive(latent), latent.values)
        for confound, values in subject.confounds.items():
            correlation = stats.rank_correlation(latent.values[test], values[test], groups=groups)
            findings[f"correlation.{name}.top{rank}.{confound}"] = correlation
    if name == "uncertainty":
        return {HEADLINES[name]: search.verdict(findings[f"auroc.{name}.top1"], null, "auroc", chance=0.5)} | findings

    def separation(fires: np.ndarray) -> dict[str, Estimate]:
        return search.held_out_separation(contrast, fires, is_positive(best))

    fires = np.stack([latent.values > search.FIRES for latent in ranking.latents[:CANDIDATES]], axis=1)
    by_type, key = separation(fires[:, 0]), HEADLINES[name]
    beyond = _beyond_traits(best, subject)
    findings = {key: unless_a_trait(search.verdict(by_type.pop(""), null, "rate"), beyond)} | findings
    findings |= {f"{key}.beyond.{trait}": check for trait, check in beyond.items()}
    if best.alone is not None:
        findings[f"{key}.name_alone"] = separation(best.alone > search.FIRES)[""]
    findings |= {f"{key}.type.{kind}": estimate for kind, estimate in by_type.items()}
    findings |= {f"{key}.top{rank}": separation(column)[""] for rank, column in enumerate(fires.T[:TOP], 1)}
    findings[f"{key}.together"] = separation(fires[:, search.together(contrast, fires, is_positive(best))].max(1))[""]
    return findings | {f"{key}.dense": separation((dense > 0) == is_positive(best))[""]}


def _beyond_traits(latent: Latent, subject: Subject) -> dict[str, Estimate]:
    """The held-out checks. One that the latent fails on training items, as keeps it out of a set, is not passed."""
    contrast = subject.contrast

    def among(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Traits]:
        traits = {trait: values[rows] for trait, values in subject.traits.items()}
        return contrast.labels[rows] == is_positive(latent), contrast.types[rows], traits

    test, train = contrast.test, contrast.train & (contrast.types != "")
    labels, types, traits = among(test)
    checks = beyond_traits(latent.values[test], labels, types, contrast.groups[test], traits)
    for trait, (tracks,) in tracking(latent.values[train, None], *among(train)).items():
        reason = f"On training entities, most of its separation is that of {trait}."
        checks[trait] = provided(checks[trait], not tracks, reason)
    return checks


def _dense(subject: Subject, layer: int) -> np.ndarray:
    """A logistic probe on the same activations and items, with its threshold where the two classes weigh alike."""
    contrast, x = subject.contrast, subject.read(layer).numpy()
    train = contrast.train & np.isin(contrast.types, contrast.used_types)
    share = contrast.labels[train].mean()
    probe = LogisticProbe().fit(x[train], contrast.labels[train])
    return np.asarray(probe.decision_function(x) - np.log(share / (1 - share)))
