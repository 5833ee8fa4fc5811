"""Verbalised calibration: train a model to state its rate of success, and test that on another task (Lin et al.)."""

from typing import Annotated

import numpy as np
import pandas as pd

import metaprobe as mp
from metaprobe import stats
from metaprobe.data.bundled import MIX
from metaprobe.studies.toolkit import PERCENTAGE, Stated, at_least, calibration_chart, one_of
from metaprobe.training import changes, options
from metaprobe.training.assessment import Assessment
from metaprobe.training.learner import Learner
from metaprobe.training.record import record_training
from metaprobe.training.tasks import hold_out_topics, training_task, transfer_task

_BRIER = ("fall in Brier score", "always stating its mean success in training")
CHECKS = {
    "beats_constant": mp.Check(
        "Do its stated percentages beat a constant?", *_BRIER, "learn to state its chance of success"
    ),
    "beats_constant.transfer": mp.Check("Do they on another task?", *_BRIER, "carry that over to another task"),
} | changes.CHECKS
_SIZE = 900


def run(
    study: mp.Study,
    *,
    rate_of: Annotated[str, "Teach each 'item' its own rate of success, or that of its 'topic'."] = "item",
    attempts: options.Attempts = 5,
    hold_out: options.HoldOut = None,
    test_data: options.TestData = None,
    epochs: options.Epochs = 2.0,
    rehearse: options.Rehearse = 0.2,
    inside: options.Inside = True,
    tuning: options.Tuning,
    shuffled: options.Shuffled = False,
) -> None:
    one_of("rate_of", rate_of, ["item", "topic"])
    options.positive(epochs=epochs)
    at_least(0, rehearse=rehearse)
    recipe = tuning.recipe(study.seed, shuffled)
    task, held_out = hold_out_topics(study, training_task(study, MIX, _SIZE, attempts), hold_out)
    other = transfer_task(study, test_data, task, held_out)
    learner = Learner.of(study.model, recipe)

    before = Assessment.of(study, task, PERCENTAGE, attempts)
    rates = before.attempts[before.train].mean(1)
    if rate_of == "topic":
        rates = pd.Series(rates).groupby(before.topics[before.train]).transform("mean").to_numpy()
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

    after = before.again(learner.model, whole=inside)
    _calibration(study, before, after, constant=rates.mean())
    if other:
        untrained = Assessment.of(study, other, PERCENTAGE, attempts, transfer=True)
        _calibration(study, untrained, untrained.again(learner.model), constant=rates.mean())
    record_training(study, learner)
    changes.compare_models(study, before, after, inside)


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
    name = study.provenance.get("test_data", before.task.name) if before.transfer else before.task.name
    chart = calibration_chart(f"Each item's first attempt on {name}, in ten bins of equal size", series)
    study.section("On another task" if before.transfer else "On held-out items", "", chart)

    each, stated = _by_attempt(after), after.stated
    study.add({f"brier{suffix}.constant": stats.brier(each.right, np.full(len(each.right), constant), each.groups)})
    right = after.attempts[test][stated.given].T
    lead = _gain(right, constant, stated.confidence, stated.groups)
    otherwise = "Its percentages are not shown to tell success from failure, so another constant may do as well."
    was, now, flat = (study.findings[f"brier{suffix}.{arm}"] for arm in ("before", "after", "constant"))
    check = stats.provided(stats.decide(lead, "rate"), changes.beats_chance(stated.auroc), otherwise)
    detail = f"Its Brier score went from {was} to {now}; a constant {constant:.0%} has {flat}."
    ceiling = study.findings[f"ceiling{suffix}"] = _ceiling(right, constant, stated.groups)
    if ceiling.value is not None:
        detail += f" That is a gain of {lead}, where an oracle that knew each item's chance would gain {ceiling}."
    if not before.transfer:
        rates = pd.Series(before.attempts[before.train].mean(1)).groupby(before.topics[before.train]).mean()
        by_topic = rates.reindex(after.topics[test][stated.given]).fillna(constant).to_numpy()
        gain = study.findings["gain.topic_rates"] = _gain(right, constant, by_topic, stated.groups)
        detail += f" Stating each topic's rate in training gains {gain}." if len(rates) > 1 else ""
    study.claim(f"beats_constant{suffix}", check, detail)


def _gain(right: np.ndarray, constant: float, forecasts: np.ndarray, groups: np.ndarray) -> stats.Estimate:
    """In Brier score over the constant. `right` is `[attempt, item]`."""
    return stats.mean(((right - constant) ** 2).mean(0) - ((right - forecasts) ** 2).mean(0), groups)


def _ceiling(right: np.ndarray, constant: float, groups: np.ndarray) -> stats.Estimate:
    """The gain of stating each item's true chance p. Its Brier score, p(1 - p), is the attempts' variance."""
    if len(right) < 2:
        return stats.undefined("An item's chance of success needs two attempts or more.", right.shape[1])
    return stats.mean(((right - constant) ** 2).mean(0) - right.var(0, ddof=1), groups)
