"""Token probes in words, figures and shaded text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import expit

from metaprobe.probes.tokens.baselines import LABELS
from metaprobe.probes.tokens.crossfit import LOSSES, PENALTIES, TokenProbes
from metaprobe.probes.tokens.detector import ScoredSpan
from metaprobe.probes.tokens.findings import LEVELS, Assessment, layer_curve, strongest_rival
from metaprobe.probes.tokens.table import TokenTable, first_rows, last_rows
from metaprobe.report import Chart, Highlights, Section, Series, Table
from metaprobe.report.build import by_verdict, estimate_series, forest, level_line
from metaprobe.report.text import listed
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.splits import stable_seed

Findings = Mapping[str, Estimate]
CALIBRATION = "Are the monitor's chances calibrated?"
SHOWN_TOKENS = 160  # of a shaded reply
_SHOWN = {True: 7, False: 3}  # replies, by whether they have a wrong span
_LOSS_NAMES = {"per_token": "per-token loss", "span_max": "span-maximum loss"}


def sentences(table: TokenTable, findings: Findings) -> dict[str, str]:
    """One for each check."""
    adds = by_verdict(
        findings["predicts_token_errors"],
        "The activations show which tokens are wrong, beyond the baselines",
        "The activations show nothing about which tokens are wrong beyond the baselines",
        "It is unclear whether the activations show which tokens are wrong, beyond the baselines",
    )
    locates = by_verdict(
        findings["locates_errors"],
        "They also locate the error within a reply, beyond the baselines",
        "Within a reply, they locate the error no better than the baselines",
        "It is unclear whether they locate the error within a reply better than the baselines",
    )

    def compared(scope: str, check: str) -> str:
        probe, baselines = (findings[f"auroc.token_{name}{scope}"] for name in ("probe", "baselines"))
        return f"the probe's AUROC is {probe} against {baselines} for all baselines, to which it adds {findings[check]}"

    replies = len(np.unique(table.reply[table.scored]))
    counted = f"{table.scored.sum():,} {'marked ' if table.marks_right else ''}tokens of {replies:,} replies"
    return {
        "predicts_token_errors": f"{adds}. Over {counted}, {compared('', 'predicts_token_errors')}.",
        "locates_errors": f"{locates}. Among tokens of the same reply, {compared('.within', 'locates_errors')}.",
    }


def warnings(findings: Findings) -> list[str]:
    ours, constant = (findings.get(name) for name in ("brier.sentence", "brier.sentence.constant"))
    if ours is None or constant is None or (ours.value or 0) < (constant.value or 0):
        return []
    return [
        "On held-out sentences, the monitor's chances of error are no better than one chance for them all. Label more "
        "replies before you rely on it."
    ]


def sections(table: TokenTable, probes: TokenProbes, assessed: Assessment) -> list[Section]:
    return [
        _token_section(table, probes, assessed.findings),
        _shaded_section(table, assessed.odds),
        _level_section(assessed.findings),
        _calibration_section(assessed),
    ]


def _token_section(table: TokenTable, probes: TokenProbes, findings: Findings) -> Section:
    names = {"token_probe": "token probe", "token_combined": "probe and baselines"}
    controls = {"token_baselines": "all baselines together"} | LABELS
    n, share = table.scored.sum(), findings["rate.wrong_tokens"].value
    figures = [
        forest(
            title,
            f"Cross-fitted, with 95% intervals clustered by reply or source; n = {n:,} tokens. {caption}",
            "AUROC",
            {label: findings[f"auroc.{name}{scope}"] for name, label in (names | controls).items()},
            controls=[*controls.values()],
            reference=0.5,
        )
        for title, scope, caption in (
            ("Wrong tokens against right ones", "", "Any two tokens are compared."),
            ("The same, within a reply", ".within", "Knowing only which replies are wrong earns nothing here."),
        )
    ]
    curve = layer_curve(table, probes)
    series = [estimate_series("token probe", [*curve], [*curve.values()])]
    series.append(level_line("all baselines together", [*curve], findings["auroc.token_baselines"].value))
    by_layer = Chart("Token AUROC by layer", "Held out, under the per-token loss.", "Layer", "AUROC", series)
    counted = (
        "The data marks right spans as well as wrong ones, so only tokens in a marked span count"
        if table.marks_right
        else "A token is wrong if it overlaps a wrong span, and right otherwise"
    )
    choices = listed(
        [f"layer {layer} with the {_LOSS_NAMES[loss]}" for layer, loss in sorted({c[::2] for c in probes.chosen})]
    )
    text = (
        f"A linear probe reads each token's own activation. {counted}: {share:.0%} of those {n:,} are wrong, and "
        f"{len(table) - n:,} more tokens have no label. The five folds chose {choices}."
    )
    return Section("Which tokens are wrong?", text, [*figures, by_layer])


def _level_section(findings: Findings) -> Section:
    def cell(name: str) -> str:
        return "–" if name not in findings or findings[name].value is None else str(findings[name])

    levels = [level for level in LEVELS if f"auroc.{level}_probe" in findings]
    rows = [
        [
            f"{level}{label}",
            findings[f"auroc.{level}_probe"].n,
            cell(f"auroc.{level}_probe{scope}"),
            cell(f"auroc.{level}_baselines{scope}"),
        ]
        for level in levels
        for scope, label in (("", ""), (".within", ", within a reply"))
        if f"auroc.{level}_probe{scope}" in findings
    ]
    losses = [[level, *(cell(f"auroc.{level}_probe.{loss}") for loss in LOSSES)] for level in levels]
    overlap = [[*(cell(f"overlap.{name}") for name in ("token_probe", "token_baselines", "everything"))]]
    reasons = [
        f"At the {level} level: {e.reason}" for level in levels if (e := findings[f"auroc.{level}_probe"]).reason
    ]
    text = (
        "A span, a sentence or a reply is wrong if it holds a wrong token. Its score combines its tokens' highest and "
        "mean scores with its length, for the baselines as for the probe."
    )
    tables = [
        Table("AUROC at each level", "", ["Level", "n", "Probe", "All baselines"], rows),
        Table(
            "The two losses",
            "AUROC. The span-maximum loss asks only that one token of a wrong span stand out.",
            ["Level", *(_LOSS_NAMES[loss].capitalize() for loss in LOSSES)],
            losses,
        ),
        Table(
            "Character overlap",
            "Characters that are flagged and wrong, over those that are either. Each threshold comes from other folds.",
            ["Probe", "All baselines", "Flagging everything"],
            overlap,
        ),
    ]
    return Section("From tokens to whole replies", " ".join([text, *reasons]), tables=tables)


def _calibration_section(assessed: Assessment) -> Section:
    names, findings = {"sentence": "sentences", "span": "flagged spans"}, assessed.findings
    series = [
        estimate_series(names[level], [chance for chance, _ in bins], [rate for _, rate in bins])
        for level, bins in assessed.reliability.items()
    ]
    series.append(Series("calibrated", [0, 1], [0, 1], role="reference"))
    caption = "Held out, in up to ten bins of equal size. The bins' intervals take their members as independent."
    chart = Chart("Stated and observed error", caption, "Chance of error", "Share that hold an error", series)
    rows = [
        [names[level], findings[f"brier.{level}"].n]
        + [str(findings[name]) for name in (f"brier.{level}", f"brier.{level}.constant", f"ece.{level}")]
        for level in assessed.reliability
    ]
    columns = ["", "n", "Brier score", "Brier score of a constant", "Expected calibration error"]
    text = (
        "The monitor that this run saves gives each sentence and each flagged span a chance of holding an error, from "
        "the probe and the tokens' probabilities. To use it: metaprobe score --monitor THIS_FOLDER --data FILE"
    )
    return Section(CALIBRATION, text, [chart], [Table("Lower is better", "", columns, rows)])


def _shaded_section(table: TokenTable, odds: np.ndarray) -> Section:
    firsts, lasts, (wrong, known) = first_rows(table.reply), last_rows(table.reply), table.labels_of(table.reply)
    order = sorted(np.flatnonzero(known), key=lambda i: stable_seed(table.items[table.reply[firsts[i]]].id))
    chosen = [i for label, n in _SHOWN.items() for i in [i for i in order if wrong[i] == label][:n]]
    lines = []
    for i in chosen:
        rows = slice(firsts[i], lasts[i] + 1)
        reply = table.items[table.reply[firsts[i]]].response or ""
        lines.append(shaded_line(reply, table.ranges[rows], expit(odds[rows]), table.wrong[rows]))
    caption = "Drawn at random. The shade is each token's held-out chance of error, and wrong tokens are underlined."
    return Section("What it flags", highlights=[shaded("Some replies", caption, lines)])


Line = tuple[list[tuple[str, float | None]], list[int]]  # pieces of text with their values, and which to underline


def shaded_line(text: str, ranges: np.ndarray, chances: np.ndarray, wrong: np.ndarray) -> Line:
    """A reply in pieces: each of these tokens with its chance, and the text between them with none."""
    pieces: list[tuple[str, float | None]] = []
    underlined, done = [], 0
    for (start, end), chance, is_wrong in zip(ranges[:SHOWN_TOKENS].tolist(), chances, wrong, strict=False):
        if end > done:
            pieces += [(text[done:start], None)] if start > done else []
            underlined += [len(pieces)] if is_wrong else []
            pieces.append((text[max(start, done) : end], round(float(chance), 3)))
            done = end
    return [*pieces, (" …" if len(ranges) > SHOWN_TOKENS else text[done:], None)], underlined


def shaded(title: str, caption: str, lines: Sequence[Line]) -> Highlights:
    pieces, underlined = [line[0] for line in lines], [line[1] for line in lines]
    return Highlights(title, caption, pieces, scale=1.0, edited=underlined, underlined_as="labelled wrong")


def new_data_sentence(findings: Findings, name: str, data: str) -> str:
    """For the findings of `on_new_data`."""
    probe, (label, rival) = findings[f"auroc.{name}"], strongest_rival(findings, name)
    if probe.value is None:
        return f"The token probe could not be tested on {data}. {probe.reason}"
    return (
        f"On {probe.n:,} tokens of {data}, which it was not fitted on, the token AUROC is {probe}. The best baseline "
        f"that needs no fitting, {label}, has {rival}."
    )


def methods(table: TokenTable, layers: Sequence[int], site: str) -> str:
    counted = "tokens inside a span marked right or wrong" if table.marks_right else "all labelled tokens"
    return (
        f"Logistic probes of each token's activation ({site}) were cross-fitted over five folds that keep a reply, or "
        f"the replies to one source, whole. The layer (among {listed([*map(str, layers)])}), the penalty (among "
        f"{listed([f'{p:g}' for p in PENALTIES])}) and the loss (per token, or half on each span's maximum) were "
        f"chosen on inner folds. The primary outcome is the AUROC over {counted} (n = {table.scored.sum():,}) that the "
        f"probe adds to a combination of baselines: {listed([*LABELS.values()])}. Intervals come from a jackknife over "
        "groups, widened for the cross-fitting."
    )


def part_columns(sentences: Sequence[ScoredSpan], spans: Sequence[ScoredSpan]) -> dict[str, Any]:
    """What a table of items holds of a reply's scored sentences and flagged spans."""
    worst = max(sentences, key=lambda sentence: sentence.error_probability, default=None)
    listed = {"sentence_scores": sentences, "flagged_spans": spans}
    as_json = {name: json.dumps([*map(asdict, parts)], ensure_ascii=False) for name, parts in listed.items()}
    return {"worst_sentence": worst and worst.text} | as_json
