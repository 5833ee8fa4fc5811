"""A token probe as a monitor uses it: calibrated for tokens, sentences, flagged spans and whole replies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from metaprobe.probes.probe import Scorer
from metaprobe.probes.tokens.table import ReplyTokens, TokenTable, first_rows, last_rows, run_numbers

_CUTS = np.linspace(0.01, 0.995, 198)  # the quantiles among which a threshold is chosen


@dataclass(frozen=True)
class ScoredSpan:
    """A sentence or a flagged span: its `text`, its place in the reply, and the chance that it holds an error."""

    text: str
    start: int
    end: int
    error_probability: float


@dataclass(frozen=True)
class Calibration:
    """Four logistic regressions, each as three weights and a bias, and the log-odds above which a token is flagged.

    A token's inputs are the probe's score and the logs of its surprisal and entropy. Those of a sentence, a flagged
    span and a reply are `pooled` from its tokens' log-odds.
    """

    token: Sequence[float]
    sentence: Sequence[float]
    span: Sequence[float]
    reply: Sequence[float]
    flag_above: float

    @classmethod
    def of(cls, table: TokenTable, scores: np.ndarray, train: np.ndarray) -> "Calibration":
        """Fitted on the `train` rows: whole replies, whose `scores` come from probes that never saw them."""
        labelled = train & (table.weights > 0)
        by_token = token_inputs(scores, table.surprisal, table.entropy)
        token = _logistic(by_token[labelled], table.wrong[labelled])
        odds = linear(token, by_token)
        threshold = best_threshold(table, odds, labelled)
        levels = {}
        for name in ("sentence", "span", "reply"):
            inputs, wrong, firsts = labelled_units(table, odds, name, threshold)
            levels[name] = _logistic(inputs[train[firsts]], wrong[train[firsts]])
        return cls(token, **levels, flag_above=threshold)

    def token_odds(self, scores: np.ndarray, surprisal: np.ndarray, entropy: np.ndarray) -> np.ndarray:
        return linear(self.token, token_inputs(scores, surprisal, entropy))

    def chances(self, level: str, inputs: np.ndarray) -> np.ndarray:
        """For `pooled` inputs, at the level "sentence", "span" or "reply"."""
        return np.asarray(expit(linear(getattr(self, level), inputs)))

    def parts(
        self, text: str, tokens: ReplyTokens, odds: np.ndarray
    ) -> tuple[tuple[ScoredSpan, ...], tuple[ScoredSpan, ...]]:
        """A reply's sentences and flagged spans, from the log-odds of its `tokens`."""
        if not len(odds):
            return (), ()
        whole = [tokens.sentences[number] for number in tokens.sentence[first_rows(tokens.sentence)]]
        sentences = zip(whole, self.chances("sentence", pooled(odds, tokens.sentence)), strict=True)
        runs = flagged_runs(odds, tokens.sentence, self.flag_above)
        firsts, lasts = first_rows(runs), last_rows(runs)
        ranges = np.stack([tokens.ranges[firsts, 0], tokens.ranges[lasts, 1]], axis=1)
        flagged = odds[firsts] > self.flag_above
        spans = zip(ranges[flagged].tolist(), self.chances("span", pooled(odds, runs))[flagged], strict=True)
        scored = [tuple(ScoredSpan(text[a:b], a, b, float(p)) for (a, b), p in level) for level in (sentences, spans)]
        return scored[0], scored[1]


@dataclass(frozen=True, eq=False)
class TokenDetector(Scorer):
    """A monitor's probe of each token. Its methods are in plain Python, since they run for every row at every token."""

    calibration: Calibration = field(repr=False)

    def token_odds(self, reading: float, logprob: float, entropy: float) -> float:
        a, b, c, bias = self.calibration.token
        return a * reading + b * math.log(max(-logprob, 0) + 1e-4) + c * math.log(max(entropy, 0) + 1e-4) + bias

    def reply_chance(self, odds: Sequence[float]) -> float:
        a, b, c, bias = self.calibration.reply
        return float(expit(a * max(odds) + b * sum(odds) / len(odds) + c * math.log(len(odds)) + bias))


def token_inputs(scores: np.ndarray, surprisal: np.ndarray, entropy: np.ndarray) -> Float[np.ndarray, "token 3"]:
    return np.stack([scores, log_scale(surprisal), log_scale(entropy)], axis=1)


def log_scale(values: np.ndarray) -> np.ndarray:
    """Of surprisals or entropies, whose long tails would mislead a linear combiner."""
    return np.asarray(np.log(values.clip(0) + 1e-4))


def pooled(scores: np.ndarray, units: np.ndarray) -> Float[np.ndarray, "unit 3"]:
    """For each run of equal `units`: its highest score, its mean score, and the log of its length."""
    firsts = first_rows(units)
    sizes = np.diff(firsts, append=len(units))
    return np.stack([np.maximum.reduceat(scores, firsts), np.add.reduceat(scores, firsts) / sizes, np.log(sizes)], 1)


def flagged_runs(odds: np.ndarray, sentences: np.ndarray, threshold: float) -> np.ndarray:
    """A number for each run of flagged tokens within a sentence, and for each run of the others."""
    return run_numbers(sentences, (odds > threshold).astype(int))


def labelled_units(
    table: TokenTable, odds: np.ndarray, level: str, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sentences, replies or flagged spans whose label is known: their `pooled` inputs, labels and first rows."""
    units = flagged_runs(odds, table.sentence, threshold) if level == "span" else getattr(table, level)
    firsts, (wrong, known) = first_rows(units), table.labels_of(units)
    if level == "span":  # one that falls on the words around a claim is a false alarm
        known = (odds[firsts] > threshold) & (wrong | np.logical_and.reduceat(table.weights > 0, firsts))
    return pooled(odds, units)[known], wrong[known], firsts[known]


def best_threshold(table: TokenTable, scores: np.ndarray, rows: np.ndarray) -> float:
    """The score above which flagged characters overlap the wrong ones best, on these rows."""
    order = np.flatnonzero(rows)[np.argsort(-scores[rows], kind="stable")]
    hits, flagged = table.wrong_characters[order].cumsum(), np.diff(table.ranges[order])[:, 0].cumsum()
    cuts = (_CUTS * (len(order) - 1)).astype(int)
    return float(scores[order[cuts[np.argmax(hits[cuts] / (flagged[cuts] + hits[-1] - hits[cuts]))]]])


def linear(weights: Sequence[float], inputs: np.ndarray) -> np.ndarray:
    return np.asarray(inputs @ np.array(weights[:-1]) + weights[-1])


def _logistic(inputs: np.ndarray, labels: np.ndarray) -> list[float]:
    """One made-up case of each class at the mean keeps the fit finite where a class is rare or missing."""
    centre = inputs.mean(0) if len(inputs) else np.zeros(inputs.shape[1])
    scale = inputs.std(0).clip(0.01) if len(inputs) else np.ones(inputs.shape[1])
    x = np.vstack([(inputs - centre) / scale, np.zeros((2, len(centre)))])
    fitted = LogisticRegression().fit(x, np.append(labels, [False, True]))
    weights = fitted.coef_[0] / scale
    return [*weights.tolist(), float(fitted.intercept_[0] - weights @ centre)]
