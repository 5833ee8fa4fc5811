"""Calibrated words: train a model to state its own rate of success, and test that on another task (Lin et al.)."""

from typing import Annotated

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.confidence.prompt import PERCENTAGE
from metaprobe.report import Chart, Section, Series
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, above_chance
from metaprobe.studies.context import Study, one_of
from metaprobe.studies.stated import Stated
from metaprobe.training import changes, curve
from metaprobe.training import learner as flag
from metaprobe.training.assessed import Assessed, Attempts, TestData, other_task, training_task
from metaprobe.training.learner import Learner, Recipe, positive

CHECKS = {
    "beats_constant": "Do its percentages beat always stating its mean success in training?",
    "beats_constant.transfer": "Do they on another task?",
} | changes.CHECKS
_SIZE = 900


def run(
    request: Study,
    *,
    rate_of: Annotated[str, "Teach each 'item' its own rate of success, or that of its 'topic'."] = "item",
    attempts: Attempts = 5,
    test_data: TestData = None,
    epochs: flag.Epochs = 2.0,
    rehearse: flag.Rehearse = 0.2,
    learning_rate: flag.LearningRate = None,
    batch: flag.Batch = 8,
    full: flag.Full = False,
    rank: flag.Rank = 8,
    shuffled: flag.Shuffled = False,
) -> ResultBuilder:
    one_of("rate-of", rate_of, ["item", "topic"])
    positive(epochs=epochs)
    positive(zero=True, rehearse=rehearse)
    recipe = Recipe.of(learning_rate, batch, full, rank, shuffled, request.seed)
    task = training_task(request, "facts", _SIZE, attempts)
    other, model = other_task(request, test_data, task), request.model
    learner = Learner.of(model, recipe)

    with model.remembering():
        before = Assessed.of(model, request.answer(task), PERCENTAGE, attempts)
    parts, train = request.begin(before.answers), np.flatnonzero(~before.test).tolist()
    rates = before.attempts[train].mean(1)
    if rate_of == "topic":
        rates = pd.Series(rates).groupby(np.array([task[i].topic or "" for i in train])).transform("mean").to_numpy()
    # A rate between two levels goes to either by lot, so that the mean of what is taught is the rate.
    lots = np.random.default_rng([request.seed, 13]).random(len(rates))
    levels = np.floor(np.round(rates * (len(PERCENTAGE.replies) - 1), 9) + lots).astype(int)
    taught = [(before.opened[i], PERCENTAGE.reply_tokens(model, level)) for i, level in zip(train, levels, strict=True)]
    rehearsed = before.rehearsal(rehearse)
    learner = learner.imitate("Training", taught, epochs, rehearsed)
    parts.methods.append(
        f"The model was taught to state each {rate_of}'s rate of success, in steps of 20%, for {epochs:g} epochs, "
        f"among {len(rehearsed):,} of its own answers. Its confidence is the mean over those six replies, and is "
        "scored against each attempt."
    )

    after, constant = before.again(learner.model), float(rates.mean())
    _calibration(parts, "", before, after, before.test, constant)
    if other:
        with model.remembering():
            old = Assessed.of(model, request.answer(other), PERCENTAGE, attempts)
        new = old.again(learner.model)
        _calibration(parts, ".transfer", old, new, np.ones(len(other), dtype=bool), constant)
        parts.rows += [old.to_frame("transfer, before"), new.to_frame("transfer, after")]
        parts.provenance["test_data"] = other.name
        parts.warnings += other.notes
    curve.record(parts, learner)
    changes.look_inside(parts, before, after)
    return parts


def _calibration(
    parts: ResultBuilder, suffix: str, before: Assessed, after: Assessed, rows: np.ndarray, constant: float
) -> None:
    groups, found, series = before.answers.groups[rows], dict[str, Estimate](), []

    def errors(own: Assessed, forecast: np.ndarray | float) -> np.ndarray:
        return np.asarray(((own.attempts[rows].T - forecast) ** 2).mean(0))

    for when, own in (("before", before), ("after", after)):
        times, confidence = own.attempts.shape[1], own.confidence[rows]
        each = Stated.of(confidence.repeat(times), own.attempts[rows].ravel(), groups.repeat(times))
        figures = {
            "brier": stats.brier(each.right, each.confidence, each.groups),
            "ece": stats.expected_calibration_error(each.right, each.confidence, each.groups),
            "overconfidence": each.overconfidence,
            "auroc.words": own.stated(rows).auroc,
        }
        found |= {f"{name}{suffix}.{when}": estimate for name, estimate in figures.items()}
        if each.given.any():
            series.append(Stated.of(confidence, own.attempts[rows, 0], groups).reliability(f"{when} training"))
    given = ~np.isnan(confidence)
    found[f"brier{suffix}.constant"] = stats.brier(each.right, np.full(len(each.right), constant), each.groups)
    lead = stats.mean((errors(after, constant) - errors(after, confidence))[given], groups[given])
    said = (
        f"Its Brier score went from {found[f'brier{suffix}.before']} to {found[f'brier{suffix}.after']}; a constant "
        f"{constant:.0%} has {found[f'brier{suffix}.constant']}."
    )
    name = before.answers.setting.task.name
    series.append(Series("calibrated", [0, 1], [0, 1], role="reference"))
    caption = "Each item's first attempt, in ten bins of equal size, with 95% intervals."
    chart = Chart(f"Stated against real success on {name}", caption, "Stated", "Share right", series)
    parts.add(found, [Section("On another task" if suffix else "On held-out items", "", [chart])])
    real = above_chance(found[f"auroc.words{suffix}.after"]).verdict == "supported"
    otherwise = "Its percentages are not shown to tell success from failure, so another constant may do as well."
    parts.claim(f"beats_constant{suffix}", changes.gain(lead, "rate", real, otherwise), said)
