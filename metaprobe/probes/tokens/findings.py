"""How well token probes and their baselines find errors: in tokens, spans, sentences, replies and characters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from metaprobe import stats
from metaprobe.probes.crossfit import Folds, Nested
from metaprobe.probes.tokens.baselines import LABELS, fit_baselines, unfitted_baselines
from metaprobe.probes.tokens.crossfit import TokenProbes, token_folds
from metaprobe.probes.tokens.detector import Calibration, best_threshold, labelled_units, pooled
from metaprobe.probes.tokens.table import TokenTable, first_rows
from metaprobe.stats.calibration import reliability
from metaprobe.stats.estimate import Estimate, decide_gain, not_tested, undefined, widen
from metaprobe.stats.splits import FOLDS
from metaprobe.stats.tokens import jackknife_auroc

CHECKS = ("predicts_token_errors", "locates_errors")
LEVELS = ("token", "span", "sentence", "reply")
_PRIOR = 1.0  # the precision of a combiner's weights, on standardised scores


@dataclass(frozen=True, eq=False)
class Assessment:
    """The findings, and each fold's calibration with what it says of that fold."""

    findings: dict[str, Estimate]
    calibrations: list[Calibration]
    odds: np.ndarray  # of each token, held out
    reliability: dict[str, list[tuple[float, Estimate]]]  # by level


@dataclass(frozen=True, eq=False)
class _Level:
    """Labelled tokens, or larger units."""

    folds: Folds
    groups: np.ndarray
    replies: np.ndarray

    def combine(self, rising: Sequence[Nested], free: Sequence[Nested]) -> Nested:
        """A logistic combiner for each fold. `rising` scores were fitted to rise with error, so none weighs below 0.

        A reply's tokens are far from independent, so the penalty goes by the number of groups. Without these two
        limits a few long replies decide the weights, and the combination falls below its best part.
        """
        penalty, labels = _PRIOR / len(np.unique(self.groups)), self.folds.labels
        bounds = [(0, None)] * len(rising) + [(None, None)] * (len(free) + 1)

        def fitted(fold: int) -> np.ndarray:
            train, x = self.folds.folds != fold, np.stack([scores[fold] for scores in (*rising, *free)], 1, dtype=float)
            x = (x - x[train].mean(0)) / x[train].std(0).clip(1e-9)
            seen, y = x[train], labels[train]

            def objective(w: np.ndarray) -> tuple[float, np.ndarray]:
                z = seen @ w[:-1] + w[-1]
                slope = (expit(z) - y) * balance
                loss = balance @ (np.logaddexp(0, z) - y * z) + penalty * w[:-1] @ w[:-1] / 2
                return loss, np.append(slope @ seen + penalty * w[:-1], slope.sum())

            balance = np.where(y, 0.5 / y.sum(), 0.5 / (~y).sum())
            return np.asarray(x @ minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds).x[:-1])

        return np.stack([fitted(fold) for fold in range(FOLDS)])

    def auroc(self, scores: Nested, less: Nested | None = None, within: bool = False) -> Estimate:
        folds = self.folds
        rival, strata = None if less is None else folds.held_out(less), self.replies if within else None
        estimate = jackknife_auroc(folds.labels, folds.held_out(scores), self.groups, rival, strata)
        if estimate.low is None:
            return estimate
        return widen(estimate, folds.inflation(self.groups, scores, less), least=0.0 if less is None else -1.0)


def unfitted(reason: str) -> dict[str, Estimate]:
    """The main findings, where no probe could be fitted."""
    figures = dict.fromkeys(("auroc.token_probe", "auroc.token_baselines"), undefined(reason))
    return figures | dict.fromkeys(CHECKS, not_tested(reason))


def assess(table: TokenTable, probes: TokenProbes) -> Assessment:
    standardised = token_folds(table).standardised
    probe = standardised(probes.scores)
    by_loss = {loss: standardised(scores).astype(np.float32) for loss, scores in probes.by_loss.items()}
    baselines = fit_baselines(table, probe)
    findings = _tokens(table, probe, by_loss, baselines)
    for level in LEVELS[1:]:
        if level != "span" or table.marks_right:
            findings |= _units(table, level, probe, by_loss, baselines)
    calibrations = [Calibration.of(table, probes.scores[k], token_folds(table).folds != k) for k in range(FOLDS)]
    return _calibrated(table, probes, calibrations, findings)


def _tokens(
    table: TokenTable, probe: Nested, by_loss: Mapping[str, Nested], baselines: Mapping[str, Nested]
) -> dict[str, Estimate]:
    rows = table.scored
    level = _Level(token_folds(table, rows), table.groups[table.reply[rows]], table.reply[rows])
    probe, singles = probe[:, rows], {name: scores[:, rows] for name, scores in baselines.items()}
    rising, free = _by_sign(singles)
    together, combined = level.combine(rising, free), level.combine([probe, *rising], free)
    scores = {"token_probe": probe, "token_baselines": together, "token_combined": combined} | singles
    findings = {f"auroc.{name}": level.auroc(nested) for name, nested in scores.items()}
    findings |= {f"auroc.{name}.within": level.auroc(nested, within=True) for name, nested in scores.items()}
    findings |= {f"auroc.token_probe.{loss}": level.auroc(nested[:, rows]) for loss, nested in by_loss.items()}
    findings["token_probe_minus.baselines"] = level.auroc(probe, together)
    findings["predicts_token_errors"] = decide_gain(level.auroc(combined, together))
    findings["locates_errors"] = decide_gain(level.auroc(combined, together, within=True))
    findings["rate.wrong_tokens"] = stats.rate(level.folds.labels, level.groups)
    flags = {"token_probe": _flags(table, probe), "token_baselines": _flags(table, together)}
    flags["everything"] = np.ones(rows.sum(), dtype=bool)
    return findings | {f"overlap.{name}": _overlap(table, flagged) for name, flagged in flags.items()}


def _units(
    table: TokenTable, name: str, probe: Nested, by_loss: Mapping[str, Nested], baselines: Mapping[str, Nested]
) -> dict[str, Estimate]:
    """A unit's score is a regression on its tokens' highest and mean scores and on its length, for baselines too."""
    units = getattr(table, name)
    wrong, known = table.labels_of(units)
    replies = table.reply[first_rows(units)[known]]
    level = _Level(Folds(wrong[known], table.folds[replies]), table.groups[replies], replies)
    plural = "replies" if name == "reply" else f"{name}s"
    if reason := level.folds.skip_reason(f"wrong {plural}", "right ones"):
        return dict.fromkeys((f"auroc.{name}_probe", f"auroc.{name}_baselines"), undefined(reason, len(replies)))

    def combined(rising: Sequence[Nested], free: Sequence[Nested] = ()) -> Nested:
        inputs = [np.stack([pooled(scores, units)[known] for scores in source]) for source in (*rising, *free)]
        columns = [each[..., i] for each in inputs for i in (0, 1)]
        return level.combine(columns[: 2 * len(rising)], [*columns[2 * len(rising) :], inputs[0][..., 2]])

    scores = {"probe": combined([probe]), "baselines": combined(*_by_sign(baselines))}
    findings = {f"auroc.{name}_{source}": level.auroc(nested) for source, nested in scores.items()}
    if name != "reply":
        findings |= {f"auroc.{name}_{s}.within": level.auroc(nested, within=True) for s, nested in scores.items()}
    findings |= {f"auroc.{name}_probe.{loss}": level.auroc(combined([nested])) for loss, nested in by_loss.items()}
    return findings | {f"{name}_probe_minus.baselines": level.auroc(scores["probe"], scores["baselines"])}


def _by_sign(baselines: Mapping[str, Nested]) -> tuple[list[Nested], list[Nested]]:
    """Those that were fitted to rise with error, and those that may run either way."""
    free = ("token_probability", "token_entropy")
    return [scores for name, scores in baselines.items() if name not in free], [baselines[name] for name in free]


def _flags(table: TokenTable, scores: Nested) -> np.ndarray:
    """Which of the scored tokens lie above the threshold that the other folds chose."""
    folds, rows = token_folds(table).folds, table.scored
    everywhere = np.zeros((FOLDS, len(table)), dtype=scores.dtype)
    everywhere[:, rows] = scores
    thresholds = np.array([best_threshold(table, everywhere[k], rows & (folds != k)) for k in range(FOLDS)])
    return np.asarray(token_folds(table, rows).held_out(scores) > thresholds[folds[rows]])


def _overlap(table: TokenTable, flagged: np.ndarray) -> Estimate:
    """The characters that are both flagged and wrong, over those that are either."""
    rows = table.scored
    wrong, sizes, replies = table.wrong_characters[rows], np.diff(table.ranges[rows])[:, 0], table.reply[rows]
    both, either = (
        np.bincount(replies, n, len(table.items)) for n in (wrong * flagged, np.where(flagged, sizes, wrong))
    )
    return stats.bootstrap(lambda w: (w @ both) / (w @ either), len(both), table.groups, tested=False)


def _calibrated(
    table: TokenTable, probes: TokenProbes, calibrations: list[Calibration], findings: dict[str, Estimate]
) -> Assessment:
    folds = token_folds(table)
    odds = [c.token_odds(s, table.surprisal, table.entropy) for c, s in zip(calibrations, probes.scores, strict=True)]
    curves = {}
    for level in ("sentence", "span"):
        parts = []
        for fold, calibration in enumerate(calibrations):
            inputs, wrong, firsts = labelled_units(table, odds[fold], level, calibration.flag_above)
            own = folds.folds[firsts] == fold
            parts.append((wrong[own], calibration.chances(level, inputs[own]), table.groups[table.reply[firsts[own]]]))
        wrong, chances, groups = map(np.concatenate, zip(*parts, strict=True))
        if len(wrong):
            findings[f"brier.{level}"] = stats.brier(wrong, chances, groups)
            findings[f"brier.{level}.constant"] = stats.brier(wrong, np.full(len(wrong), wrong.mean()), groups)
            findings[f"ece.{level}"] = stats.expected_calibration_error(wrong, chances, groups)
            curves[level] = reliability(wrong, chances)
    return Assessment(findings, calibrations, folds.held_out(np.stack(odds)), curves)


def layer_curve(table: TokenTable, probes: TokenProbes) -> dict[int, Estimate]:
    """The held-out token AUROC at each layer."""
    rows, groups = table.scored, table.groups[table.reply]
    return {layer: jackknife_auroc(table.wrong[rows], s[rows], groups[rows]) for layer, s in probes.by_layer.items()}


def on_new_data(table: TokenTable, odds: np.ndarray, name: str) -> dict[str, Estimate]:
    """A fitted probe's token AUROC on other replies, beside the baselines that need no fitting.

    The findings are `auroc.NAME`, the same `.within` replies, and one for each baseline.
    """
    rows = table.scored
    wrong, replies = table.wrong[rows], table.reply[rows]
    groups, rivals = table.groups[replies], {key: s[rows] for key, s in unfitted_baselines(table).items()}
    findings = {
        f"auroc.{name}": jackknife_auroc(wrong, odds[rows], groups),
        f"auroc.{name}.within": jackknife_auroc(wrong, odds[rows], groups, within=replies),
    }
    return findings | {f"auroc.{name}.{key}": jackknife_auroc(wrong, s, groups) for key, s in rivals.items()}


def strongest_rival(findings: Mapping[str, Estimate], name: str) -> tuple[str, Estimate]:
    """The label and AUROC of the best baseline among the findings of `on_new_data`."""
    rivals = {
        label: findings[f"auroc.{name}.{key}"] for key, label in LABELS.items() if f"auroc.{name}.{key}" in findings
    }
    return max(rivals.items(), key=lambda rival: rival[1].value or 0)
