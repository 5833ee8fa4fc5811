"""Does a probe carry from topic to topic? A transfer matrix, and leave-one-topic-out."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from metaprobe import stats
from metaprobe.answers import Place
from metaprobe.probes.crossfit import FEWEST_PER_CLASS, PENALTIES, Candidate
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import scores_at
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
    sources = _fittable(examples, {name: rows & ~test for name, rows in datasets.items()})
    # A topic is not left out while its negations, or anything else in its groups, stay in.
    topics = _largest([(item.topic or "").removeprefix("neg_") for item in examples.items])
    rests = _fittable(examples, {t: ~np.isin(examples.groups, examples.groups[rows]) for t, rows in topics.items()})
    sources = sources if len(datasets) > 1 else {}
    scores = _fit_each(examples, [*sources.values(), *rests.values()], at, layers)

    def auroc(scores: np.ndarray, among: np.ndarray) -> Estimate:
        return stats.auroc(examples.labels[among], scores[among], examples.groups[among])

    matrix = {
        a: {b: auroc(s, rows & test) for b, rows in datasets.items()} for a, s in zip(sources, scores, strict=False)
    }
    left_out = {topic: auroc(s, topics[topic]) for topic, s in zip(rests, scores[len(sources) :], strict=True)}
    findings = {f"matrix.{a}.to.{b}": estimate for a, row in matrix.items() for b, estimate in row.items()}
    findings |= {f"left_out.{topic}": estimate for topic, estimate in left_out.items()}
    return findings, [_section(matrix, left_out)] if findings else []


def _datasets(examples: Examples) -> list[str]:
    """Topics, with the negated statements apart where a topic has plenty of both kinds."""
    topics = [item.topic or "" for item in examples.items]
    if examples.target != "truth":
        return topics
    pairs = list(zip(topics, examples.negated.tolist(), strict=True))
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
    """For each set of training items, the scores that its probe gives to all items."""
    if not sources:
        return []
    checking, labels = examples.folds.folds == VALIDATION, examples.labels
    penalties = PENALTIES if examples.estimator is None else (None,)
    columns = [source for source in sources for _ in penalties]
    masks = np.stack(columns, axis=1) & ~checking[:, None]
    start, fits = None, []
    with examples.model.bar("Fitting topics", len(layers), len(layers) * masks.size / 1e5) as advance:
        for layer in layers:
            if examples.estimator is None:
                logits, start = fit_logistic(examples.read(at, layer), labels, masks, PENALTIES * len(sources), start)
                by_column = list(logits.T)
            else:
                by_column = [scores_at(examples, Candidate(at, layer, "estimator"), mask) for mask in masks.T]
            tested = [(source & checking, z) for source, z in zip(columns, by_column, strict=True)]
            fits.append([point_auroc(labels[among], z[among]) for among, z in tested])
            advance(1)
    scores = []
    for source, aurocs in zip(sources, np.split(np.array(fits), len(sources), axis=1), strict=True):
        # Easy data ties at 1 over many layers. The middle one of those is the safest.
        best = np.argwhere(aurocs == aurocs.max())
        layer, penalty = best[len(best) // 2]
        scores.append(scores_at(examples, Candidate(at, layers[layer], "logistic", penalties[penalty]), source))
    return scores


def _section(matrix: Mapping[str, Mapping[str, Estimate]], left_out: Mapping[str, Estimate]) -> Section:
    figures: list[Figure] = []
    text = "Each probe here has its layer, and any penalty, chosen within its own training items."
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
