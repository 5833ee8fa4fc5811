"""Verbalised calibration: train a model to state its rate of success, and test that on another task (Lin et al.)."""

from typing import Annotated

import numpy as np
import pandas as pd

import metaprobe as mp
from metaprobe import stats
from metaprobe.studies.toolkit import PERCENTAGE, Stated, at_least, calibration_chart, one_of
from metaprobe.training import changes, options
from metaprobe.training.assessment import Assessment, training_task, transfer_task
from metaprobe.training.learner import Learner

CHECKS = {
    "beats_constant": "Do its percentages beat always stating its mean success in training?",
    "beats_constant.transfer": "Do they on another task?",
} | changes.CHECKS
_SIZE = 900


def run(
    study: mp.Study,
    *,
    rate_of: Annotated[str, "Teach each 'item' its own rate of success, or that of its 'topic'."] = "item",
    attempts: options.Attempts = 5,
    test_data: options.TestData = None,
    epochs: options.Epochs = 2.0,
    rehearse: options.Rehearse = 0.2,
    tuning: options.Tuning,
    shuffled: options.Shuffled = False,
) -> None:
    one_of("rate_of", rate_of, ["item", "topic"])
    options.positive(epochs=epochs)
    at_least(0, rehearse=rehearse)
    recipe = tuning.recipe(study.seed, shuffled)
    task = training_task(study, "facts", _SIZE, attempts)
    other = transfer_task(study, test_data, task)
    learner = Learner.of(study.model, recipe)

    before = Assessment.of(study, task, PERCENTAGE, attempts)
    rates = before.attempts[before.train].mean(1)
    if rate_of == "topic":
        topics = np.array([task[i].topic or "" for i in before.train])
        rates = pd.Series(rates).groupby(topics).transform("mean").to_numpy()
    # A rate between two levels goes to either by lot, so that the mean of what is taught is the rate.
    lots = np.random.default_rng([study.seed, 13]).random(len(rates))
    levels = np.floor(np.round(rates * (len(PERCENTAGE.replies) - 1), 9) + lots).astype(int)
    replies = [PERCENTAGE.reply_tokens(study.model, level) for level in levels]
    taught = [(before.opened[i], reply) for i, reply in zip(before.train, replies, strict=True)]
    rehearsed = before.rehearsal(rehearse)
    learner = learner.imitate("Training", taught, epochs, rehearsed)
    study.methods.append(
        f"The model was taught to state each {rate_of}'s rate of success, in steps of 20%, for {epochs:g} epochs, "
        f"among {len(rehearsed):,} of its own answers. Its confidence is the mean over those six replies, and is "
        "scored against each attempt."
    )

    after = before.again(learner.model)
    _calibration(study, before, after, constant=rates.mean())
    if other:
        untrained = Assessment.of(study, other, PERCENTAGE, attempts, transfer=True)
        _calibration(study, untrained, untrained.again(learner.model), constant=rates.mean())
    changes.record_training(study, learner)
    changes.look_inside(study, before, after)


def _by_attempt(side: Assessment) -> Stated:
    """Each held-out item's confidence against each of its attempts."""
    attempts, times = side.attempts[side.test], side.attempts.shape[1]
    return Stated.of(side.confidence[side.test].repeat(times), attempts.ravel(), side.groups[side.test].repeat(times))


def _calibration(study: mp.Study, before: Assessment, after: Assessment, constant: float) -> None:
    """Claim `beats_constant` on these assessments' task."""
    suffix = ".transfer" if before.transfer else ""
    test, series = before.test, []
    for side in (before, after):
        each = _by_attempt(side)
        side.add(each.calibration() | {"overconfidence": each.overconfidence, "auroc.words": side.stated.auroc})
        if each.given.any():
            first = Stated.of(side.confidence[test], side.attempts[test, 0], side.groups[test])
            series.append(first.reliability(f"{side.when} training"))
    chart = calibration_chart(f"Each item's first attempt on {before.task.name}, in ten bins of equal size", series)
    study.section("On another task" if before.transfer else "On held-out items", "", chart)

    each, stated = _by_attempt(after), after.stated
    study.add({f"brier{suffix}.constant": stats.brier(each.right, np.full(len(each.right), constant), each.groups)})
    right = after.attempts[test][stated.given].T
    lead = stats.mean(((right - constant) ** 2).mean(0) - ((right - stated.confidence) ** 2).mean(0), stated.groups)
    otherwise = "Its percentages are not shown to tell success from failure, so another constant may do as well."
    was, now, flat = (study.findings[f"brier{suffix}.{arm}"] for arm in ("before", "after", "constant"))
    check = stats.provided(stats.decide(lead, "rate"), changes.beats_chance(stated.auroc), otherwise)
    detail = f"Its Brier score went from {was} to {now}; a constant {constant:.0%} has {flat}."
    study.claim(f"beats_constant{suffix}", check, detail)
