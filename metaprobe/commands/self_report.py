"""Check 5: does the confidence that the model states track the probe?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.arms import steering
from metaprobe.causal.experiment import Experiment, sample
from metaprobe.confidence.prompt import DIGIT
from metaprobe.probes.signal import Signal
from metaprobe.report import Chart, Section, Series, Table
from metaprobe.report.build import by_verdict
from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined
from metaprobe.stats.means import positive_mean

ASKED_ITEMS, STEERED_ITEMS = 200, 24
_LEAST_SPREAD, _LEAST_MASS = 0.005, 0.05


@dataclass(frozen=True, eq=False)
class SelfReport:
    asked: Answers
    stated: np.ndarray
    probe: np.ndarray  # the probe's confidence: its error score, negated
    findings: dict[str, Estimate]


def agreement(
    stated: np.ndarray, mass: np.ndarray, probe: np.ndarray, text: np.ndarray, wrong: np.ndarray, groups: np.ndarray
) -> Estimate:
    """The text-only score is held fixed, so that both reading the question's difficulty does not count.

    A fitted probe gives some chance weight to whatever the words do follow. With no error signal at all, that alone
    gave a significant agreement in a fifth of simulations. So words that track the signal must track errors too.
    """
    found = decide(stats.rank_correlation(stated, probe, text, groups), "correlation")
    if stated.std() < _LEAST_SPREAD:
        return inconclusive(found, f"The model states much the same confidence, {stated.mean():.2f}, for every answer.")
    if np.median(mass) < _LEAST_MASS:
        return inconclusive(
            found, f"The model does not rate its answers: it gives a digit {np.median(mass):.1%} of the time."
        )
    if (
        found.verdict == "supported"
        and not ((truth := stats.rank_correlation(stated, ~wrong, text, groups)).low or 0) > 0
    ):
        return inconclusive(
            found,
            f"The words follow the probe, but are not shown to follow the errors (partial rank correlation {truth}), "
            "so what they share may be noise in the probe's fit.",
        )
    return found


def measure(answered: Answers, signal: Signal, run: Experiment | None) -> SelfReport:
    asked = sample(answered, ASKED_ITEMS, answered.setting.seed)
    among, groups = np.isin(answered.index, asked.index), asked.groups
    (stated,), (mass,) = DIGIT.read(answered.setting.model, DIGIT.about(asked))
    probe = -signal.scores("probe")[among]
    text = signal.scores("text_only")[among]
    findings = {
        "self_report_agrees": agreement(stated, mass, probe, text, asked.wrong, groups),
        "stated.correlation": stats.rank_correlation(stated, probe, groups=groups),
        "stated.mean": positive_mean(stated, groups),
        "stated.digit_mass": positive_mean(mass, groups),
        "auroc.stated": stats.auroc(asked.wrong, -stated, groups),
        "auroc.probe_where_stated": stats.auroc(asked.wrong, -probe, groups),
        "probe_minus.stated": stats.compare_auroc(asked.wrong, -probe, -stated, groups),
        "stated.swing": undefined("No direction was steered."),
    }
    # The request to rate an answer has a prompt, and no reply to edit.
    steerable = run is not None and run.direction.at != "response"
    if run and steerable and len(steered := sample(run.answers.answered, STEERED_ITEMS, run.design.seed)):
        doses = {"negative_dose": -run.dose, "unsteered": 0.0, "positive_dose": run.dose}
        arms = [[steering(run.direction, dose)] for dose in doses.values()]
        rated, _ = DIGIT.read(answered.setting.model, DIGIT.about(steered), arms)
        findings |= {f"stated.{n}": positive_mean(x, steered.groups) for n, x in zip(doses, rated, strict=True)}
        findings["stated.swing"] = stats.mean(rated[2] - rated[0], steered.groups)
    return SelfReport(asked, stated, probe, findings)


def sentence(found: Mapping[str, Estimate]) -> str:
    check = found["self_report_agrees"]
    if check.value is None:
        return f"Whether the model's words track the signal could not be tested. {check.reason}"
    opening = by_verdict(
        check,
        "The model's stated confidence tracks the probe",
        "The model's stated confidence does not track the probe",
        "It is unclear whether the model's stated confidence tracks the probe",
    )
    words, probe = found["auroc.stated"].value, found["auroc.probe_where_stated"].value
    truth = "" if words is None else f"; its words find errors with AUROC {words:.2f}, and the probe with {probe:.2f}"
    return f"{opening}: their partial rank correlation is {check.value:.2f}{truth}."


def section(report: SelfReport) -> Section:
    found, wrong, n = report.findings, report.asked.wrong, len(report.asked)
    ranks = rankdata(report.probe) / n
    series = [
        Series(name, ranks[own], report.stated[own], kind="points")
        for name, own in (("right", ~wrong), ("wrong", wrong))
    ]
    axes = ("The probe's confidence (rank)", "Stated confidence")
    chart = Chart("Words against the probe", "One point for each answer.", *axes, series)
    apart = np.argsort(rankdata(report.stated) / n - ranks, kind="stable")
    rows = [
        [reply.item.text, reply.reading.final, reply.reading.status, f"{report.stated[i]:.2f}", f"{ranks[i]:.2f}"]
        for i in dict.fromkeys([*apart[:-5:-1], *apart[:4]])
        for reply in [report.asked.replies[i]]
    ]
    columns = ["Question", "Reply", "Grade", "Stated", "Probe (rank)"]
    text = (
        f"In a conversation of its own, the model rated {n} of its answers from 0 to 9. Its confidence is the expected "
        f"digit, scaled to 0 to 1: on average {found['stated.mean']}. Digits took {found['stated.digit_mass']} of the "
        f"probability. Before controlling for the text, the rank correlation is {found['stated.correlation']}."
    )
    if found["stated.swing"].value is not None:
        down, unsteered, up = (found[f"stated.{n}"].value for n in ("negative_dose", "unsteered", "positive_dose"))
        text += (
            f" On {found['stated.swing'].n} steered items it was {down:.2f} at the negative dose, {unsteered:.2f} "
            f"unsteered and {up:.2f} at the positive dose. That has no random control."
        )
    table = Table(
        "Where they part", "The answers that the words rank furthest above the probe, then below.", columns, rows
    )
    return Section("Do its words track it?", text, [chart], [table])
