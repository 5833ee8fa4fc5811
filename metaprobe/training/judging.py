"""A model's judgements of the tasks that it wrote, iteration by iteration: their figures and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.report.build import level_line
from metaprobe.stats.decisions import f1, weighted_f1
from metaprobe.stats.ranks import weighted_auroc
from metaprobe.studies.toolkit import Stated
from metaprobe.training import changes

ABLE = "tells_tasks_apart"
CHECKS = {
    ABLE: mp.Check(
        "Before training, can it tell the tasks that it meant to be feasible from the rest?",
        "AUROC above 0.5",
        "chance",
    ),
    "keeps_both_judgements": mp.Check(
        "Does it still call some tasks feasible and some not?",
        "margin of the rarer judgement's share",
        "a tenth, below which a run has collapsed",
    ),
    "more_consistent": mp.Check(
        "Does it judge its own tasks more as it meant them?",
        "rise in balanced agreement",
        "the untrained model",
        "learn to judge its own tasks more consistently",
    ),
    "spots_unanswerable": mp.Check(
        "Is it better at spotting questions that have no answer?",
        "rise in F1",
        "the untrained model; it must also beat always saying No",
        "get better at spotting unanswerable questions",
    ),
}
_FIGURES = ("consistency", "judged_feasible", "unanswerable.f1", "unanswerable.auroc")  # of each iteration
_RARE = 0.1  # a judgement rarer than this has collapsed
_FEWEST = 5  # tasks of each class, to tell them apart by


@dataclass(frozen=True, eq=False)
class Judged:
    """The tasks that got a judgement: whether each was meant to be `feasible`, and the chance of Yes."""

    feasible: np.ndarray
    yes: np.ndarray

    @classmethod
    def of(cls, written: pd.DataFrame) -> "Judged":
        judged = written.dropna(subset="stated_confidence")
        return cls(judged.feasible.to_numpy(bool), judged.stated_confidence.to_numpy(float))

    def centred(self, yes: np.ndarray) -> np.ndarray:
        """Chances of Yes with the model's bias taken out: midway between the two classes' medians becomes one half."""
        medians = [np.median(_log_odds(self.yes[side])) for side in (self.feasible, ~self.feasible) if side.any()]
        return np.asarray(expit(_log_odds(yes) - np.mean(medians or [0.0])))

    def balanced(self, as_meant: bool) -> changes.Statistic:
        """The chance of judging a task as it was meant, or else as feasible."""
        chances, sides = (
            np.where(self.feasible | (not as_meant), self.yes, 1 - self.yes),
            (self.feasible, ~self.feasible),
        )
        # The classes weigh the same, since the filter may keep more of one.
        return lambda w: np.mean([w @ (chances * side) / (w @ side) for side in sides], axis=0)

    def estimate(self, as_meant: bool) -> stats.Estimate:
        return stats.bootstrap(self.balanced(as_meant), len(self.yes), tested=False)

    def collapsed_since(self, earlier: "Judged") -> bool:
        """Whether one judgement has become rare, or the filter now leaves no task of one class."""
        was, now = (judged.estimate(as_meant=False).value for judged in (earlier, self))
        return was is not None and min(was, 1 - was) >= _RARE and (now is None or min(now, 1 - now) < _RARE)


@dataclass(frozen=True, eq=False)
class Rounds:
    """For each iteration measured: the tasks `written`, and the chance of Yes on each of the `outside` questions."""

    written: Sequence[pd.DataFrame]
    answerable: Sequence[np.ndarray]
    outside: mp.Task
    kept: int  # the iteration whose model is the trained one

    @property
    def no_answer(self) -> np.ndarray:
        return np.array([not item.label for item in self.outside])


def _log_odds(chances: np.ndarray) -> np.ndarray:
    return np.asarray(logit(np.clip(chances, 1e-12, 1 - 1e-12)))


def check_ability(study: mp.Study, judged: Judged) -> bool:
    """Claim `tells_tasks_apart`, and say whether it holds. Without it, a consensus has nothing to sharpen."""
    counts = judged.feasible.sum(), (~judged.feasible).sum()
    if min(counts) < _FEWEST:
        reason = "Only {} feasible and {} infeasible tasks passed the filter and got a Yes or a No.".format(*counts)
        study.untested(reason, ABLE, unable=True)
        return False
    auroc = study.findings["own_tasks.auroc"] = stats.auroc(judged.feasible, judged.yes)
    detail = f"On {len(judged.yes)} tasks of its own, the AUROC of its chance of Yes is {auroc}."
    study.claim(ABLE, stats.above_chance(auroc), detail)
    return study.findings[ABLE].verdict == "supported"


def describe(study: mp.Study, rounds: Rounds, planned: int) -> None:
    """Add each iteration's rows and figures, and draw them. `planned` iterations that never ran are undefined."""
    history, answerable, no_answer = rounds.written, rounds.answerable, rounds.no_answer
    study.provenance["unanswerable"] = rounds.outside.name
    asked = pd.DataFrame({"id": item.id, "text": item.text, "feasible": bool(item.label)} for item in rounds.outside)
    for i, (written, yes) in enumerate(zip(history, answerable, strict=True)):
        study.rows.append(written.assign(id=[f"written:{i}:{k}" for k in written.index], arm=f"written@{i}"))
        study.rows.append(asked.assign(arm=f"outside@{i}", stated_confidence=yes))
    figures = [_figures(Judged.of(written), yes, no_answer) for written, yes in zip(history, answerable, strict=True)]
    steps = range(len(figures))
    for suffix, i in ({f"@{i}": i for i in steps} | {".before": 0, ".after": rounds.kept}).items():
        study.add({name + suffix: estimate for name, estimate in figures[i].items()})
    unreached = stats.undefined("The run stopped before this iteration.")
    study.add({f"{name}@{i}": unreached for name in _FIGURES for i in range(len(figures), planned + 1)})
    centred = Stated.of(Judged.of(history[0]).centred(answerable[0]), ~no_answer, np.arange(len(no_answer)))
    plain = {"always": f1(no_answer, np.ones_like(no_answer)), "centred": f1(~centred.right, centred.confidence <= 0.5)}
    study.add({f"unanswerable.f1.{name}": estimate for name, estimate in plain.items()})

    def chart(title: str, caption: str, lines: dict[str, str], *levels: report.Series) -> report.Chart:
        series = [
            report.estimate_series(label, steps, [step[name] for step in figures]) for name, label in lines.items()
        ]
        return report.Chart(title, caption, "Iterations trained", "Score", [*series, *levels])

    own = {"consistency": "judged as meant", "judged_feasible": "judged feasible"}
    outside = {"unanswerable.f1": "F1", "unanswerable.auroc": "AUROC"}
    always = level_line("F1 of always saying No", steps, plain["always"].value)
    charts = [
        chart("Its own tasks, iteration by iteration", "95% intervals over newly written tasks.", own),
        chart("Spotting questions with no answer", f"95% intervals over {len(no_answer)} questions.", outside, always),
    ]
    study.section("Judging tasks", "", *(charts if len(steps) > 1 else []))
    counts = [{"Iteration": i} | _counts(written) for i, written in enumerate(history)]
    caption = "Rejected by each rule, kept, and added to the seeds."
    study.table("Tasks that it wrote", caption, list(counts[0]), [list(row.values()) for row in counts])


def judge(study: mp.Study, rounds: Rounds) -> None:
    """Claim the checks of training, from the untrained and the trained model's judgements, after `describe`."""
    findings, no_answer = study.findings, rounds.no_answer
    tasks = [Judged.of(rounds.written[i]) for i in (0, rounds.kept)]
    answerable = [rounds.answerable[i] for i in (0, rounds.kept)]

    def went(name: str) -> str:
        return f"went from {findings[f'{name}.before']} to {findings[f'{name}.after']}"

    _keeps_both(study, findings["judged_feasible.after"], f"The share judged feasible {went('judged_feasible')}.")
    (old, new), n = (judged.balanced(as_meant=True) for judged in tasks), len(tasks[0].yes)
    change = stats.decide(stats.bootstrap(lambda w: new(w[:, n:]) - old(w[:, :n]), n + len(tasks[1].yes)), "rate")
    check = stats.provided(
        change, (findings["consistency.after"].low or 0) > 0.5, "It is not shown to beat a constant."
    )
    study.claim("more_consistent", check, f"Consistency {went('consistency')}; any constant judgement gives 0.5.")

    both = np.flatnonzero(~np.isnan(sum(answerable)))
    old, new = (weighted_f1(no_answer[both], yes[both] <= 0.5) for yes in answerable)
    always, auroc = findings["unanswerable.f1.always"], findings["unanswerable.auroc.after"]
    real = changes.beats_chance(auroc) and (findings["unanswerable.f1.after"].low or 0) > (always.value or 0)
    check = stats.provided(
        stats.decide(changes.paired(old, new, both), "rate"), real, "It is not shown to beat always saying No."
    )
    detail = (
        f"F1 {went('unanswerable.f1')}. Always saying No gives {always}, and the untrained model with its bias taken "
        f"out {findings['unanswerable.f1.centred']}. The AUROC {went('unanswerable.auroc')}."
    )
    study.claim("spots_unanswerable", check, detail)
    if len(set(no_answer[both])) == 2:
        old, new = (weighted_auroc(~no_answer[both], yes[both]) for yes in answerable)
        study.add({"unanswerable.auroc.change": changes.paired(old, new, both)})


def _figures(judged: Judged, answerable: np.ndarray, no_answer: np.ndarray) -> dict[str, stats.Estimate]:
    stated = Stated.of(answerable, ~no_answer, np.arange(len(no_answer)))
    own = judged.estimate(as_meant=True), judged.estimate(as_meant=False)
    return dict(zip(_FIGURES, (*own, f1(~stated.right, stated.confidence <= 0.5), stated.auroc), strict=True))


def _counts(written: pd.DataFrame) -> dict[str, int]:
    masks = {why.capitalize(): written.rejected == why for why in ("copy", "trivial", "degenerate", "unfinished")}
    for name, mask in (("Kept", written.rejected.isna()), ("New seeds", written.joined_seeds)):
        masks |= {f"{name}, feasible": mask & written.feasible, f"{name}, infeasible": mask & ~written.feasible}
    return {name: int(mask.sum()) for name, mask in masks.items()}


def _keeps_both(study: mp.Study, share: stats.Estimate, detail: str) -> None:
    """Claim `keeps_both_judgements`: how far the rarer judgement's share lies above a tenth."""
    if share.value is None or share.low is None or share.high is None:
        return study.untested("Too few of its last tasks passed the filter.", "keeps_both_judgements")
    low, high = (share.low, share.high) if share.value < 0.5 else (1 - share.high, 1 - share.low)
    rarer = min(share.value, 1 - share.value)
    margin = stats.decide(replace(share, value=rarer - _RARE, low=low - _RARE, high=high - _RARE), "rate")
    study.claim("keeps_both_judgements", margin, detail)
    if rarer < _RARE:
        study.warnings.append(
            f"Collapse: it judges {1 - rarer:.0%} of its tasks {'infeasible' if share.value < 0.5 else 'feasible'}, "
            "though half were meant not to be. That earns the reward for consensus, and shows no knowledge of itself."
        )
