"""The sentences, figures and tables of `mp.geometry`."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pandas as pd

from metaprobe.direction import SHUFFLES
from metaprobe.explore.contrasts import KINDS, Contrast
from metaprobe.explore.cosines import BLOCKS
from metaprobe.report import Chart, Heatmap, Result, Section, Series, Table, estimate_series
from metaprobe.report.text import listed, place_name, shortened
from metaprobe.stats.estimate import Estimate

Findings = Mapping[str, Estimate]
_POINTS = 600  # in a scatter plot
_CAUTION = (
    "Labels that go together give aligned directions even where the model keeps them apart. Directions read at "
    "different positions, or in different prompts, may differ for that reason alone."
)
_METHODS = (
    "Each direction is a difference of class means in the residual stream after a block. Related items were kept "
    "together in two halves, and every cosine is between directions from different halves, averaged over the two "
    f"pairings. Intervals come from a jackknife over {BLOCKS} blocks of items, and chance levels from {SHUFFLES} "
    "shuffles of the labels."
)
_READINGS = {
    (True, True): "overlapping but distinct",
    (False, True): "distinct, with no overlap beyond chance",
    (True, False): "aligned, and not shown to differ",
    (False, False): "too noisy to tell",
}


def _beyond_chance(estimate: Estimate, chance: Estimate) -> bool:
    return estimate.p is not None and estimate.p <= 0.05 and abs(estimate.value or 0) > (chance.value or 0)


def _reliable(findings: Findings, name: str) -> bool:
    reliability = findings[f"reliability.{name}"]
    return (reliability.value or 0) > 0 and _beyond_chance(reliability, findings[f"chance.{name}.{name}"])


def _relation(findings: Findings, a: str, b: str) -> tuple[bool, bool]:
    """Whether two directions are shown to overlap, and whether they are shown to differ."""
    if not (_reliable(findings, a) and _reliable(findings, b)):
        return False, False
    gap = findings[f"apart.{a}.{b}"]
    distinct = (gap.value or 0) > 0 and gap.p is not None and gap.p <= 0.05
    return _beyond_chance(findings[f"cosine.{a}.{b}"], findings[f"chance.{a}.{b}"]), distinct


def reading(findings: Findings, a: str, b: str) -> str:
    return _READINGS[_relation(findings, a, b)]


def result(
    contrasts: Sequence[Contrast],
    layer: int,
    findings: Findings,
    by_layer: Sequence[Findings],
    items: pd.DataFrame,
    tokens: Mapping[str, tuple[list[str], list[str]]],
) -> Result:
    names = [contrast.name for contrast in contrasts]
    pairs = list(combinations(names, 2))
    summary = []
    for relation, words in _READINGS.items():
        if some := [f"{a} with {b}" for a, b in pairs if _relation(findings, a, b) == relation]:
            summary.append(f"At layer {layer}, these are {words}: {listed(some)}.")
    reliabilities = {name: findings.get(f"reliability.{name}") for name in KINDS}
    warnings = [f"No {name} direction. {e.reason}" for name, e in reliabilities.items() if e and e.reason]
    if noisy := [name for name in names if not _reliable(findings, name)]:
        warnings.append(f"Not shown to repeat in the two halves of the items: {listed(noisy)}. Give more items.")
    sections, methods = [], "Promoted tokens were read through the model's final norm and unembedding."
    if names:
        tables = [_direction_table(contrasts, findings, layer)]
        sections.append(Section("One signal or several?", _CAUTION, [_matrix(names, findings, layer)], tables))
        if pairs:
            tables.append(_pair_table(pairs, findings))
            sections.append(Section("Across layers", figures=[_pair_chart(a, b, by_layer) for a, b in pairs]))
        sections.append(Section("Projections", figures=[_scatter(n, items[items.arm == n], layer) for n in names]))
        methods = f"{_METHODS} Tests at layer {layer} are Holm-adjusted over pairs. {methods}"
    sections.append(Section("Tokens", tables=[_token_table(tokens)]))
    return Result("geometry", "", {}, dict(findings), summary, sections, items, warnings=warnings, methods=methods)


def _token_table(tokens: Mapping[str, tuple[list[str], list[str]]]) -> Table:
    rows = [[name, *("  ".join(repr(shortened(t, 20)) for t in end) for end in ends)] for name, ends in tokens.items()]
    caption = "Each direction through the final norm and the unembedding. What later layers make of it is not counted."
    return Table("Logit lens", caption, ["Direction", "Promotes", "Suppresses"], rows)


def _direction_table(contrasts: Sequence[Contrast], findings: Findings, layer: int) -> Table:
    rows = []
    for c in contrasts:
        sizes = f"{c.labels.sum()} {KINDS[c.name][0]}, {(~c.labels).sum()} {KINDS[c.name][1]}"
        reliability, chance = findings[f"reliability.{c.name}"], findings[f"chance.{c.name}.{c.name}"]
        rows.append([c.name, sizes, f"{c.data}, {place_name(c.at)}", str(reliability), chance.value])
    caption = "Reliability is the cosine between the direction's fits to the two halves, with its 95% interval."
    return Table(f"Directions at layer {layer}", caption, ["Name", "Items", "Read in", "Reliability", "Chance"], rows)


def _pair_table(pairs: Sequence[tuple[str, str]], findings: Findings) -> Table:
    rows = []
    for a, b in pairs:
        cosine, chance, ceiling = (findings[f"{kind}.{a}.{b}"] for kind in ("cosine", "chance", "ceiling"))
        rows.append([f"{a}, {b}", str(cosine), chance.value, ceiling.value, reading(findings, a, b)])
    caption = "Shuffled labels give a cosine within ± chance. One signal would reach the ceiling, in either sign."
    return Table("Pairs", caption, ["Directions", "Cosine", "Chance", "Ceiling", "Reading"], rows)


def _matrix(names: Sequence[str], findings: Findings, layer: int) -> Heatmap:
    def cell(a: str, b: str) -> float | None:
        first, second = sorted((a, b), key=names.index)
        return findings[f"reliability.{a}" if a == b else f"cosine.{first}.{second}"].value

    caption = "Between halves of the items, so the diagonal is each direction's reliability. The tables have intervals."
    values = [[cell(a, b) for b in names] for a in names]
    title, axis = f"Cosines at layer {layer}", "Direction"
    return Heatmap(title, caption, axis, axis, columns=names, rows=names, values=values, unit="Cosine", center=0.0)


def _pair_chart(a: str, b: str, by_layer: Sequence[Findings]) -> Chart:
    layers = list(range(len(by_layer)))
    cosines = [findings[f"cosine.{a}.{b}"] for findings in by_layer]

    def level(kind: str, sign: int) -> list[float | None]:
        return [None if (v := findings[f"{kind}.{a}.{b}"].value) is None else sign * v for findings in by_layer]

    series = [
        estimate_series("cosine", layers, cosines),
        Series("chance", layers, low=level("chance", -1), high=level("chance", 1), kind="band", role="control"),
        *(Series("one signal", layers, level("ceiling", sign), role="reference") for sign in (1, -1)),
    ]
    caption = f"With 95% intervals; n = {cosines[0].n:,} or more items for each direction."
    return Chart(f"Cosine of {a} with {b}", caption, "Layer", "Cosine", series)


def _scatter(name: str, items: pd.DataFrame, layer: int) -> Chart:
    shown = items.sample(min(len(items), _POINTS), random_state=0)
    classes = [(label, shown[shown["class"] == label]) for label in KINDS[name][1::-1]]
    series = [
        Series(label, rows.projection.tolist(), rows.component.tolist(), kind="points") for label, rows in classes
    ]
    caption = f"{len(shown):,} of {len(items):,} items at layer {layer}, each on the direction from the other half."
    axes = (f"Along the {name} direction", "Largest remaining component")
    return Chart(f"Projection by {name}", caption, *axes, series)
