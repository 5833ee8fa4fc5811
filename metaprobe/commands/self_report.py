"""Check 5: does the model's verbalised confidence track the probe?"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import rankdata

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.arms import steering
from metaprobe.causal.design import sample
from metaprobe.causal.experiment import Experiment
from metaprobe.confidence.prompt import DIGIT
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.tracking import agreement
from metaprobe.report import Chart, Check, Section, Series, Table
from metaprobe.report.build import by_verdict
from metaprobe.stats import Estimate, inconclusive, positive_mean

ASKED_ITEMS, STEERED_ITEMS = 500, 24
QUESTION = Check(
    "Does the model's verbalised confidence follow the probe?",
    "rank correlation, with the baselines held fixed",
    "0 for no agreement",
    "state a confidence that follows the probe",
)
_LEAST_SPREAD, _LEAST_MASS = 0.005, 0.05
_DOSES = {"negative_dose": -1, "unsteered": 0, "positive_dose": 1}  # multiples of the audit's steering strength


@dataclass(frozen=True, eq=False)
class SelfReport:
    asked: Answers
    stated: np.ndarray
    probe: np.ndarray  # the probe's confidence: its error score, negated
    findings: dict[str, Estimate]


def judge(stated: np.ndarray, mass: np.ndarray, signal: CrossFittedProbe, among: np.ndarray) -> Estimate:
    """The rank correlation of verbalised confidence with the probe, all baselines held fixed, and its verdict.

    `mass` is the probability of a digit, and `among` marks the signal's items that were rated.
    """
    baselines = [rival[among] for rival in signal.rivals(signal.nested["probe"])]
    check = agreement(-stated, signal.scores()[among], signal.folds.labels[among], baselines, signal.groups[among])
    if stated.std() < _LEAST_SPREAD:
        lacking = f"The model states much the same confidence, {stated.mean():.2f}, for every answer."
    elif (usual := np.median(mass)) < _LEAST_MASS:
        lacking = f"The model does not rate its answers: it gives a digit {usual:.1%} of the time."
    else:
        return check
    return replace(inconclusive(check, lacking), qualifier="unable")


def measure(answered: Answers, signal: CrossFittedProbe, run: Experiment | None) -> SelfReport:
    """Ask the model to rate some of its answers, unsteered and under the audit's steering."""
    model = answered.setting.model
    asked = sample(answered, ASKED_ITEMS, answered.setting.seed)
    among, groups = np.isin(answered.index, asked.index), asked.groups
    (stated,), (mass,) = DIGIT.read(model, DIGIT.about(asked))
    probe = -signal.scores("probe")[among]
    findings = {
        "self_report_agrees": judge(stated, mass, signal, among),
        "stated.correlation": stats.rank_correlation(stated, probe, groups=groups),
        "stated.mean": positive_mean(stated, groups),
        "stated.digit_mass": positive_mean(mass, groups),
        "auroc.stated": stats.auroc(asked.wrong, -stated, groups),
        "auroc.probe_where_stated": stats.auroc(asked.wrong, -probe, groups),
        "probe_minus.stated": stats.compare_auroc(asked.wrong, -probe, -stated, groups),
        "stated.swing": stats.undefined("No direction was steered."),
    }
    # The request to rate an answer has a prompt, and no reply to edit.
    steerable = run is not None and run.direction.at != "response"
    if run and steerable and len(steered := sample(run.answers.answered, STEERED_ITEMS, run.design.seed)):
        arms = [[steering(run.direction, sign * run.dose)] for sign in _DOSES.values()]
        rated, _ = DIGIT.read(model, DIGIT.about(steered), arms)
        findings |= {f"stated.{n}": positive_mean(x, steered.groups) for n, x in zip(_DOSES, rated, strict=True)}
        findings["stated.swing"] = stats.mean(rated[2] - rated[0], steered.groups)
    return SelfReport(asked, stated, probe, findings)


def sentence(findings: Mapping[str, Estimate]) -> str:
    """The check's line in the audit's summary."""
    check = findings["self_report_agrees"]
    if check.value is None or check.qualifier == "unable":
        return f"Whether the model's verbalised confidence tracks the signal could not be tested. {check.reason}"
    opening = by_verdict(
        check,
        "The model's verbalised confidence tracks the probe",
        "The model's verbalised confidence does not track the probe",
        "It is unclear whether the model's verbalised confidence tracks the probe",
    )
    stated, probe = findings["auroc.stated"].value, findings["auroc.probe_where_stated"].value
    truth = "" if stated is None else f"; it finds errors with AUROC {stated:.2f}, and the probe with {probe:.2f}"
    return f"{opening}: with all baselines held fixed, their rank correlation is {check.value:.2f}{truth}."


def section(report: SelfReport) -> Section:
    """Verbalised confidence against the probe, and the answers on which they differ most."""
    findings, asked = report.findings, report.asked
    ranks = rankdata(report.probe) / len(asked)
    outcomes = {"right": ~asked.wrong, "wrong": asked.wrong}
    series = [Series(name, ranks[rows], report.stated[rows], kind="points") for name, rows in outcomes.items()]
    axes = ("The probe's confidence (rank)", "Verbalised confidence")
    chart = Chart("Verbalised confidence against the probe", "One point for each answer.", *axes, series)
    by_gap = np.argsort(rankdata(report.stated) / len(asked) - ranks, kind="stable")
    rows = []
    for i in dict.fromkeys([*by_gap[:-5:-1], *by_gap[:4]]):
        item, reading = asked.replies[i].item, asked.replies[i].reading
        rows.append([item.text, reading.final, reading.status, f"{report.stated[i]:.2f}", f"{ranks[i]:.2f}"])
    caption = "The answers that verbalised confidence ranks furthest above the probe, then below."
    table = Table("Where they differ", caption, ["Question", "Reply", "Grade", "Stated", "Probe (rank)"], rows)
    text = (
        f"In a separate conversation, the model rated {len(asked)} of its answers from 0 to 9. Its confidence is the "
        f"expected digit, scaled to 0 to 1: on average {findings['stated.mean']}. Digits took "
        f"{findings['stated.digit_mass']} of the probability. With nothing held fixed, the rank correlation is "
        f"{findings['stated.correlation']}."
    )
    if findings["stated.swing"].value is not None:
        down, unsteered, up = (findings[f"stated.{name}"].value for name in _DOSES)
        text += (
            f" On {findings['stated.swing'].n} steered items it was {down:.2f} at the negative steering strength, "
            f"{unsteered:.2f} unsteered and {up:.2f} at the positive. That has no random control."
        )
    return Section("Does its verbalised confidence track it?", text, [chart], [table])
