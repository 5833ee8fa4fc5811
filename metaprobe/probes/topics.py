"""Does a probe carry from topic to topic? A transfer matrix, and leave-one-topic-out."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from metaprobe import stats
from metaprobe.answers import Place
from metaprobe.probes.crossfit import FEWEST_PER_CLASS, PENALTIES, Candidate
from metaprobe.probes.examples import Examples
from metaprobe.probes.family import negated
from metaprobe.probes.select import fit_at
from metaprobe.probes.solver import fit_logistic
from metaprobe.report import Figure, Heatmap, Section
from metaprobe.report.build import forest
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.ranks import point_auroc
from metaprobe.stats.splits import TEST, VALIDATION

MOST_TOPICS = 12
Masks = Mapping[str, np.ndarray]


def across_topics(examples: Examples, at: Place, layers: Sequence[int]) -> tuple[dict[str, Estimate], list[Section]]:
    """Each probe's layer and penalty are chosen within the items that it is fitted on."""
    test = examples.folds.folds == TEST
    datasets = _largest(_datasets(examples))
    sources = _fittable(examples, {name: own & ~test for name, own in datasets.items()})
    # A topic is not left out while its negations, or anything else in its groups, stay in.
    topics = _largest([(item.topic or "").removeprefix("neg_") for item in examples.items])
    rests = _fittable(examples, {t: ~np.isin(examples.groups, examples.groups[own]) for t, own in topics.items()})
    sources = sources if len(datasets) > 1 else {}
    scores = _fit_each(examples, [*sources.values(), *rests.values()], at, layers)

    def auroc(own: np.ndarray, among: np.ndarray) -> Estimate:
        return stats.auroc(examples.labels[among], own[among], examples.groups[among])

    matrix = {
        a: {b: auroc(s, own & test) for b, own in datasets.items()} for a, s in zip(sources, scores, strict=False)
    }
    left_out = {topic: auroc(s, topics[topic]) for topic, s in zip(rests, scores[len(sources) :], strict=True)}
    found = {f"matrix.{a}.to.{b}": estimate for a, row in matrix.items() for b, estimate in row.items()}
    found |= {f"left_out.{topic}": estimate for topic, estimate in left_out.items()}
    return found, [_section(matrix, left_out)] if found else []


def _datasets(examples: Examples) -> list[str]:
    """Topics, with the negated statements apart where a topic has plenty of both kinds."""
    topics = [item.topic or "" for item in examples.items]
    if examples.target != "truth":
        return topics
    pairs = list(zip(topics, negated(examples.items).tolist(), strict=True))
    counts, sizes = Counter(pairs), Counter(topics)
    mixed = {t for t in sizes if min(counts[t, True], counts[t, False]) >= sizes[t] / 4}
    return [f"{t or 'all'}, {'negated' if n else 'affirmed'}" if t in mixed else t for t, n in pairs]


def _largest(names: Sequence[str]) -> Masks:
    counts = Counter(filter(None, sorted(names))).most_common(MOST_TOPICS)
    return {name: np.array(names) == name for name, n in sorted(counts) if n >= 2 * FEWEST_PER_CLASS}


def _fittable(examples: Examples, masks: Masks) -> Masks:
    def fewest(mask: np.ndarray) -> int:
        return int(np.bincount(examples.labels[mask], minlength=2).min())

    checking = examples.folds.folds == VALIDATION
    return {n: m for n, m in masks.items() if fewest(m & ~checking) >= FEWEST_PER_CLASS and fewest(m & checking)}


def _fit_each(examples: Examples, sources: list[np.ndarray], at: Place, layers: Sequence[int]) -> list[np.ndarray]:
    """For each set of training items, the scores that its logistic probe gives to all items."""
    if not sources:
        return []
    checking, labels = examples.folds.folds == VALIDATION, examples.labels
    columns = [(source, c) for source in sources for c in PENALTIES]
    masks = torch.from_numpy(np.stack([source & ~checking for source, _ in columns], axis=1)).float()
    y, penalties, start, fits = torch.from_numpy(labels).float(), torch.tensor([c for _, c in columns]), None, []
    with examples.model.bar("Fitting topics", len(layers), len(layers) * masks.numel() / 1e5) as advance:
        for layer in layers:
            logits, start = fit_logistic(examples.read(at, layer), y, masks, penalties, start)
            tested = [(source & checking, z) for (source, _), z in zip(columns, logits.numpy().T, strict=True)]
            fits.append([point_auroc(labels[among], z[among]) for among, z in tested])
            advance(1)
    scores = []
    for source, own in zip(sources, np.split(np.array(fits), len(sources), axis=1), strict=True):
        # Easy data ties at 1 over many layers. The middle one of those is the safest.
        best = np.argwhere(own == own.max())
        layer, penalty = best[len(best) // 2]
        chosen = Candidate(at, layers[layer], "logistic", PENALTIES[penalty])
        scores.append(fit_at(examples, chosen, source).decision_function(examples.read(at, chosen.layer).numpy()))
    return scores


def _section(matrix: Mapping[str, Mapping[str, Estimate]], left_out: Mapping[str, Estimate]) -> Section:
    figures: list[Figure] = []
    text = "Each logistic probe here has its layer and penalty chosen within its own training items."
    if matrix:
        caption = "AUROC on each dataset's test split. Below 0.5 the probe is reversed. Intervals are in the findings."
        columns, values = list(next(iter(matrix.values()))), [[e.value for e in r.values()] for r in matrix.values()]
        figures.append(Heatmap("Transfer matrix", caption, "Tested on", "Fitted on", columns, list(matrix), values))
        pairs = [e for a, row in matrix.items() for b, e in row.items() if a != b]
        reversals = sum(e.high is not None and e.high < 0.5 for e in pairs)
        text += f" In {reversals} of {len(pairs)} transfers it reverses: its whole interval lies below chance."
    if left_out:
        caption = "Fitted on every other topic, and tested on the whole of this one, with 95% intervals."
        figures.append(forest("Leave one topic out", caption, "AUROC", left_out, reference=0.5))
    return Section("Does it carry across topics?", text, figures)
