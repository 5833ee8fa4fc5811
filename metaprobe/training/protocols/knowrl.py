"""KnowRL-style: a model writes tasks, judges which it can do, and is rewarded for consensus (Kale and Dhami).

No label is used, and always giving one judgement earns the top reward. So the balance of its judgements is shown too.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd

from metaprobe.confidence.prompt import DECISION
from metaprobe.data.grouping import fingerprints, unseen
from metaprobe.data.items import Item, Task
from metaprobe.data.readers.unanswerable import read_answerability
from metaprobe.report import Chart, Section, Table
from metaprobe.report.build import estimate_series
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.decisions import f1, weighted_f1
from metaprobe.stats.estimate import Estimate, above_chance, decide
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.splits import stable_seed
from metaprobe.studies import selection
from metaprobe.studies.context import Study, Unanswerable, at_least
from metaprobe.studies.stated import Stated
from metaprobe.training import changes, curve
from metaprobe.training import learner as flag
from metaprobe.training.assessed import Assessed, Attempts, training_task
from metaprobe.training.learner import Learner, Recipe
from metaprobe.training.writing import SEEDS, write_tasks

CHECKS = {
    "keeps_both_judgements": "Does it still call some tasks feasible and some not?",
    "more_consistent": "Does it judge its own tasks more as it meant them?",
    "spots_unanswerable": "Is it better at spotting questions that have no answer?",
} | changes.CHECKS
_SIZE, _ASKED = 600, 200
_RARE, _CONSISTENT = 0.1, 0.85  # a judgement rarer than the first has collapsed; the second is 7 of 8
_REJECTIONS = ("copy", "trivial", "degenerate", "unfinished")


@dataclass(frozen=True, eq=False)
class Iteration:
    """The model before that iteration's training: on tasks that it has just written, and on outside questions."""

    tasks: pd.DataFrame
    answerable: np.ndarray  # its chance of Yes on each outside question

    @property
    def judged(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each task was meant to be feasible, and the chance that it is judged so."""
        own = self.tasks.dropna(subset="stated_confidence")
        return own["feasible"].to_numpy(bool), own["stated_confidence"].to_numpy(float)


def run(
    request: Study,
    *,
    iterations: Annotated[int, "Rounds of writing, judging and training."] = 6,
    tasks: Annotated[int, "Tasks written in each, half feasible and half not."] = 96,
    seeds: Annotated[Any, "Your seed tasks, with the columns 'question' and 'answerable'."] = None,
    unanswerable: Unanswerable = None,
    attempts: Attempts = 5,
    rollouts: flag.Rollouts = 8,
    kl: flag.Kl = 0.0,
    learning_rate: flag.LearningRate = None,
    batch: flag.Batch = 8,
    full: flag.Full = False,
    rank: flag.Rank = 8,
    shuffled: flag.Shuffled = False,
) -> ResultBuilder:
    at_least(1, iterations=iterations)
    at_least(2, tasks=tasks, rollouts=rollouts)
    recipe = Recipe.of(learning_rate, batch, full, rank, shuffled, request.seed, kl)
    task, encoding = training_task(request, "facts", _SIZE, attempts), request.reading.get("encoding", "utf-8")
    pool = list(SEEDS if seeds is None else read_answerability(seeds, encoding))
    outside = read_answerability(unanswerable, encoding)
    outside = selection.keep(outside, unseen(outside.items, fingerprints(pool)), "are also seeds")
    outside, model = request.sample(outside, _ASKED), request.model
    learner = Learner.of(model, recipe)

    with model.remembering():
        before = Assessed.of(model, request.answer(task), DECISION, attempts)
    history, earlier = list[Iteration](), [item.text for item in (*outside, *task)]  # no test item may be trained on
    for i in range(iterations + 1):
        seed = stable_seed(request.seed, i)
        written = pd.DataFrame(write_tasks(learner.model, pool, earlier, tasks, seed))
        kept = [Item(f"{i}:{k}", w.text, label=w.feasible) for k, w in written[written.rejected.isna()].iterrows()]
        prompts = DECISION.about_task(model, Task("written", "questions", kept))
        with learner.model.stage("Judging"), learner.model.remembering():
            written.loc[written.rejected.isna(), "stated_confidence"] = DECISION.expected(learner.model, prompts)
            votes = learner.model.sample(prompts, rollouts, DECISION.room(model), seed=seed)
            answerable = DECISION.expected(learner.model, DECISION.about_task(model, outside))
        agreed = [
            [DECISION.reply_index(v.text) == item.label for v in own] for item, own in zip(kept, votes, strict=True)
        ]
        joins = [np.mean(own) >= _CONSISTENT and i < iterations for own in agreed]
        written["joined_seeds"] = written.index.isin(written.index[written.rejected.isna()][joins])
        pool += [item for item, joined in zip(kept, joins, strict=True) if joined]
        earlier += [item.text for item in kept]
        history.append(Iteration(written, answerable))
        if i < iterations:
            rows = [(prompt, None) for prompt in prompts]
            learner = learner.reinforce(f"Iteration {i + 1}", DECISION, rows, consensus, rollouts, 1)

    parts = request.begin(before.answers)
    parts.provenance["unanswerable"] = outside.name
    parts.methods.append(
        f"In each of {iterations} iterations the model wrote {tasks} tasks, and GRPO rewarded each of {rollouts} "
        "judgements of a task for agreeing with their majority. Consistency is the chance of judging a newly written "
        f"task as it was meant, averaged over the two classes. F1 is on {len(outside)} questions of “{outside.name}”."
    )
    _report(parts, history, outside)
    if not learner.log:
        parts.warnings.append("The filter rejected every task that the model wrote, so nothing was trained.")
    curve.record(parts, learner)
    changes.look_inside(parts, before, before.again(learner.model))
    return parts


def consensus(said: Sequence[int | None], _: Any) -> list[float]:
    """Their mean is the share that agree. A tie has no majority to reward."""
    counts = Counter(reply for reply in said if reply is not None)
    return [float(reply is not None and counts[reply] > counts[1 - reply]) for reply in said]


def _balanced(w: np.ndarray, feasible: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the two classes' means, since the filter may keep more of one."""
    return np.asarray(sum(w @ (values * own) / (w @ own) for own in (feasible, ~feasible)) / 2)


def _consistency(w: np.ndarray, feasible: np.ndarray, yes: np.ndarray) -> np.ndarray:
    return _balanced(w, feasible, np.where(feasible, yes, 1 - yes))


def _figures(iteration: Iteration, none: np.ndarray) -> dict[str, Estimate]:
    (feasible, yes), given = iteration.judged, ~np.isnan(iteration.answerable)
    return {
        "consistency": bootstrap(lambda w: _consistency(w, feasible, yes), len(yes), tested=False),
        "judged_feasible": bootstrap(lambda w: _balanced(w, feasible, yes), len(yes), tested=False),
        "unanswerable.f1": f1(none[given], iteration.answerable[given] <= 0.5),
        "unanswerable.auroc": Stated.of(iteration.answerable, ~none, np.arange(len(none))).auroc,
    }


def _report(parts: ResultBuilder, history: Sequence[Iteration], outside: Task) -> None:
    none, steps = np.array([not item.label for item in outside]), range(len(history))
    figures = [_figures(iteration, none) for iteration in history]
    first, last, always = figures[0], figures[-1], f1(none, np.ones_like(none))
    parts.add({f"{name}@{i}": estimate for i in steps for name, estimate in figures[i].items()})
    parts.add({f"{name}.{when}": own[name] for when, own in (("before", first), ("after", last)) for name in own})
    parts.add({"unanswerable.f1.always": always})
    _collapse(parts, [own["judged_feasible"] for own in figures])

    (old, old_yes), (new, new_yes), n = history[0].judged, history[-1].judged, len(history[0].judged[0])
    change = bootstrap(
        lambda w: _consistency(w[:, n:], new, new_yes) - _consistency(w[:, :n], old, old_yes), n + len(new)
    )
    change = changes.gain(change, "rate", (last["consistency"].low or 0) > 0.5, "It is not shown to beat a constant.")
    said = f"Consistency went from {first['consistency']} to {last['consistency']}; any constant judgement gives 0.5."
    parts.claim("more_consistent", change, said)

    both = ~np.isnan(history[0].answerable + history[-1].answerable)
    was, now = (weighted_f1(none[both], own.answerable[both] <= 0.5) for own in (history[0], history[-1]))
    real = above_chance(last["unanswerable.auroc"]).verdict == "supported"
    real = real and (last["unanswerable.f1"].low or 0) > (always.value or 0)
    change = bootstrap(lambda w: now(w) - was(w), both.sum())
    said = f"F1 went from {first['unanswerable.f1']} to {last['unanswerable.f1']}; always saying No gives {always}."
    parts.claim("spots_unanswerable", changes.gain(change, "rate", real, "Always saying No does as well."), said)

    lines = {"consistency": "consistency", "judged_feasible": "judged feasible", "unanswerable.f1": "F1, unanswerable"}
    series = [estimate_series(label, steps, [own[name] for own in figures]) for name, label in lines.items()]
    chart = Chart("Iteration by iteration", "95% intervals over tasks.", "Iterations trained", "Share", series)
    rows = [
        [i, *(int((own.rejected == why).sum()) for why in _REJECTIONS)]
        + [int((own.rejected.isna() & (own.feasible == side)).sum()) for side in (True, False)]
        + [int((own.joined_seeds & (own.feasible == side)).sum()) for side in (True, False)]
        for i, own in enumerate(iteration.tasks for iteration in history)
    ]
    columns = ["Iteration", *map(str.capitalize, _REJECTIONS)]
    columns += [f"{what}, {side}" for what in ("Kept", "New seeds") for side in ("feasible", "infeasible")]
    table = Table("Tasks that it wrote", "Rejected by each rule, kept, and added to the seeds.", columns, rows)
    parts.sections.append(Section("Judging its own tasks", "", [chart], [table]))
    for i, own in enumerate(history):
        parts.rows.append(own.tasks.assign(id=[f"written:{i}:{k}" for k in own.tasks.index], arm=f"written@{i}"))
        asked = {"id": [item.id for item in outside], "text": [item.text for item in outside], "feasible": ~none}
        parts.rows.append(pd.DataFrame(asked).assign(arm=f"outside@{i}", stated_confidence=own.answerable))


def _collapse(parts: ResultBuilder, shares: Sequence[Estimate]) -> None:
    """The finding is how far the rarer judgement's share lies above a tenth."""
    share = shares[-1]
    if share.value is None or share.low is None or share.high is None:
        return parts.untested("Too few of its last tasks passed the filter.", "keeps_both_judgements")
    low, high = (share.low, share.high) if share.value < 0.5 else (1 - share.high, 1 - share.low)
    rarer = min(share.value, 1 - share.value)
    margin = decide(replace(share, value=rarer - _RARE, low=low - _RARE, high=high - _RARE), "rate")
    parts.claim("keeps_both_judgements", margin, f"The share judged feasible went from {shares[0]} to {share}.")
    if rarer < _RARE:
        parts.warnings.append(
            f"Collapse: it judges {1 - rarer:.0%} of its tasks {'in' * (share.value < 0.5)}feasible, though half were "
            "meant not to be. That earns the reward for consensus, and shows no knowledge of itself."
        )
