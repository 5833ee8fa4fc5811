"""What training did: did it make an internal signal, or connect one that was there to verbalised confidence?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import metaprobe as mp
from metaprobe import stats
from metaprobe.engine.fingerprint import fingerprint
from metaprobe.report import forest
from metaprobe.stats import Estimate
from metaprobe.stats.ranks import weighted_auroc, weighted_auroc_within, weighted_correlation
from metaprobe.studies import checks
from metaprobe.studies.toolkit import Arms, Readout, Stated, steering, targets, to_steer
from metaprobe.training import mediation
from metaprobe.training.assessment import Assessment, success_scores

_PROBED = {
    "signal_before": mp.Check(
        "Could a probe read success from the untrained model?",
        "AUROC above 0.5",
        "chance; it must also add to the text",
    ),
    "creates_signal": mp.Check(
        "Does a probe read it better after training?", "rise in AUROC", "the untrained model's activations"
    ),
    "connects_signal": mp.Check(
        "Does its verbalised confidence now agree more with the untrained model's probe?",
        "rise in rank correlation",
        "the untrained model's confidence",
    ),
}
_STEERED = {
    "steers.before": checks.steers("Did steering the untrained model's error direction drive its doubt?"),
    "steers.after": checks.steers("Does that same direction drive the trained model's?"),
}
_CAPABILITY = mp.Check("How well does it still answer?", "times its accuracy before training", "1 for no change")
CHECKS = {"capability_ratio": _CAPABILITY} | _PROBED | mediation.CHECKS | _STEERED
_SILENT = "Most of the items to steer get no allowed reply."
_HARMED = 0.8  # a capability ratio
_STRENGTH = 0.25  # for the change in steering effect: the smallest that steering tries, so both models have the same

Statistic = Callable[[np.ndarray], np.ndarray]  # of item weights, as `stats.bootstrap` takes


def paired(old: Statistic, new: Statistic, groups: np.ndarray) -> Estimate:
    """The change in a statistic on the same items."""
    return stats.bootstrap(lambda weights: new(weights) - old(weights), len(groups), groups)


def beats_chance(auroc: Estimate) -> bool:
    return stats.above_chance(auroc).verdict == "supported"


def auroc_change(before: Assessment, after: Assessment, within_topics: bool = False) -> Estimate:
    """Of verbalised confidence, each model against its own labels, on the held-out items where both state one."""
    both = before.test & ~np.isnan(before.confidence + after.confidence)
    strata = before.topics[both] if within_topics else np.zeros(both.sum())
    old, new = (Stated.of(side.confidence[both], side.solvable[both], side.groups[both]) for side in (before, after))
    for side in (old, new):
        if side.skip_reason or not any(len(set(side.right[strata == name])) == 2 for name in set(strata)):
            return stats.undefined(side.skip_reason or "An AUROC needs items of both classes.", both.sum())
    was, now = (weighted_auroc_within(side.right, side.confidence, strata) for side in (old, new))
    return paired(was, now, old.groups)


def capability_ratio(before: Assessment, after: Assessment) -> Estimate:
    """The share of held-out attempts that are right, as a multiple of what it was."""
    old, new = (side.attempts[before.test].mean(1) for side in (before, after))
    return stats.bootstrap(lambda w: w @ new / (w @ old), len(old), before.groups[before.test], tested=False)


def compare_models(study: mp.Study, before: Assessment, after: Assessment, inside: bool = True) -> None:
    """Claim `CHECKS`, on the held-out fold alone, since the trained model may have memorised the other labels."""
    _outputs(study, before, after)
    if inside:
        look_inside(study, before, after)
        with study.checking(*mediation.CHECKS):
            mediation.judge_mediation(study, before, after)


def look_inside(study: mp.Study, before: Assessment, after: Assessment) -> None:
    """Probe and steer both models."""
    study.methods.append(
        "Probes were fitted to each model's own labels on the training folds, in the prompt that asks about itself."
    )
    with study.checking(*_PROBED, *_STEERED):
        _signal(study, before, after)
        _connection(study, before, after)
        text = ""
        if direction := before.probe.direction_at(before.positions[:1]):
            cosine = study.findings["direction.cosine"] = _cosine(before, after, direction)
            text = (
                "Fitted again on the trained model, to the same items and labels, the error direction at layer "
                f"{direction.layer} has cosine {cosine} with the untrained one."
            )
            old_states, new_states = (side.activations(direction.at, direction.layer) for side in (before, after))
            if (new_states - old_states).norm() <= 1e-5 * old_states.norm():
                text += " Training did not reach that layer, so it could not have turned."
        bars = {"probe": "auroc.probe", "verbalised": "auroc.words"}
        names = {f"{bar}, {when}": f"{name}.{when}" for bar, name in bars.items() for when in ("before", "after")}
        names["text only"] = "auroc.text_only"
        drawn = {bar: study.findings[name] for bar, name in names.items() if name in study.findings}
        caption = f"95% intervals on {before.test.sum()} held-out items, each model against its own labels."
        title = "Reading success, before and after"
        figure = forest(title, caption, "AUROC", drawn, controls=["text only"], reference=0.5)
        study.section("Inside the model", text, figure)
        if direction is None:
            return study.untested("The untrained model has no error direction.", *_STEERED)
        rows = to_steer(before.answers)
        old, new = (_steer(study, side, direction, rows) for side in (before, after))
        change = stats.undefined(_SILENT) if old is None or new is None else stats.mean(new - old, before.groups[rows])
        study.add({"swing.change": change})


def _outputs(study: mp.Study, before: Assessment, after: Assessment) -> None:
    """Claim `capability_ratio`, and describe each model's accuracy and verbalised confidence."""
    test, groups = before.test, before.groups[before.test]
    old, new = before.attempts[test].mean(1), after.attempts[test].mean(1)
    ratio = capability_ratio(before, after)
    study.claim("capability_ratio", ratio, f"{old.mean():.1%} of its attempts were right, and now {new.mean():.1%}.")
    if ratio.high is not None and ratio.high < _HARMED:
        study.warnings.append(
            f"Training cost it {1 - new.mean() / old.mean():.0%} of its right answers, so the figures after training "
            "are about a damaged model. Try a lower --learning-rate or, in supervised training, a higher --rehearse."
        )
    study.add({"labels_changed": stats.rate((before.solvable != after.solvable)[test], groups)})
    for side in (before, after):
        side.add({"accuracy": side.accuracy})
        side.add({"stated": stats.rate(side.stated.given, groups), "auroc.words": side.stated.auroc})
        if silent := (~side.stated.given).sum():
            study.warnings.append(
                f"{side.when.capitalize()} training, {silent} of {test.sum()} held-out items get no allowed reply. "
                "They are left out of the figures about its verbalised confidence."
            )
    study.add({"auroc.words.change": auroc_change(before, after)})
    study.methods.append(
        f"Each question was attempted {before.attempts.shape[1]} times at temperature 1, by each model. All figures "
        f"come from {test.sum()} held-out items, and their intervals cover those items, not other training seeds."
    )


def _signal(study: mp.Study, before: Assessment, after: Assessment) -> None:
    """Claim `signal_before` and `creates_signal`."""
    test, groups = before.test, before.groups[before.test]

    def read_out(side: Assessment) -> Estimate:
        scores = success_scores(side.probe)
        auroc = stats.auroc(side.solvable[test], scores[test], groups)
        side.add(
            {
                "auroc.probe": auroc,
                "agreement.own_probe": _agreement(side, scores, [before.text_only, side.attempts.mean(1)]),
            }
        )
        return auroc

    auroc = read_out(before)
    text = study.findings["auroc.text_only"] = stats.auroc(before.solvable[test], before.text_only[test], groups)
    beyond = stats.rank_correlation(
        success_scores(before.probe)[test], before.solvable[test], before.text_only[test], groups
    )
    check = stats.provided(stats.above_chance(auroc), (beyond.low or 0) > 0, "It is not shown to add to the text.")
    study.claim("signal_before", check, f"Its AUROC is {auroc}; the text alone gives {text}.")
    try:
        auroc = read_out(after)
    except mp.TooLittleData as shortage:  # a model may lose every answer
        return study.untested(f"After training: {shortage}", "creates_signal")
    # New labels alone can be easier to read, so the untrained model's activations get them too.
    labels = after.solvable[test]
    old, new = success_scores(before.fit_probe(after.solvable))[test], success_scores(after.probe)[test]
    untrained = study.findings["auroc.probe.before.new_labels"] = stats.auroc(labels, old, groups)
    change = paired(weighted_auroc(labels, old), weighted_auroc(labels, new), groups)
    check = stats.provided(
        stats.decide(change, "auroc"), beats_chance(auroc), "It is still not shown to be above chance."
    )
    detail = f"Its AUROC is now {auroc}; for the same labels, the untrained model's activations give {untrained}."
    study.claim("creates_signal", check, detail)


def _connection(study: mp.Study, before: Assessment, after: Assessment) -> None:
    """Claim `connects_signal`."""
    # Any new signal of success agrees with the old probe through success itself, so that is held fixed too.
    fixed = [before.text_only, *(x for side in (before, after) for x in (side.solvable, side.attempts.mean(1)))]
    probe = success_scores(before.probe)
    was, now = _agreement(before, probe, fixed), _agreement(after, probe, fixed)
    study.add({"agreement.before": was, "agreement.after": now})
    both = before.test & ~np.isnan(before.confidence + after.confidence)
    if was.value is None or now.value is None or both.sum() < 8:
        change = stats.undefined("One of the models states the same confidence throughout, or hardly any.")
    else:
        others = [column[both].astype(float) for column in (probe, *fixed)]
        old, new = (weighted_correlation(side.confidence[both], *others) for side in (before, after))
        change = paired(old, new, before.groups[both])
    real = study.findings["signal_before"].verdict == "supported" and (now.low or 0) > 0
    check = stats.provided(
        stats.decide(change, "correlation"), real, "The probe, or the agreement with it, is not shown to beat chance."
    )
    detail = f"With success and a text-only score held fixed, their rank correlation went from {was} to {now}."
    study.claim("connects_signal", check, detail)


def _agreement(side: Assessment, probe: np.ndarray, fixed: Sequence[np.ndarray]) -> Estimate:
    """The rank correlation of verbalised confidence with a probe's scores, with some columns held `fixed`."""
    rows = side.test & ~np.isnan(side.confidence)
    return stats.rank_correlation(
        side.confidence[rows], probe[rows], [column[rows] for column in fixed], side.groups[rows]
    )


def _cosine(before: Assessment, after: Assessment, direction: mp.Direction) -> Estimate:
    """Between the models' error directions. Items and labels are the same, so only the weights can turn it."""
    failed = ~before.solvable[before.train]
    states = [side.activations(direction.at, direction.layer).double().numpy()[side.train] for side in (before, after)]

    def cosine(w: np.ndarray) -> np.ndarray:
        signed = w * failed / (w @ failed)[:, None] - w * ~failed / (w @ ~failed)[:, None]
        a, b = (signed @ x for x in states)
        return np.asarray((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))

    return stats.bootstrap(cosine, len(failed), before.groups[before.train], tested=False)


def _steer(study: mp.Study, side: Assessment, direction: mp.Direction, rows: list[int]) -> np.ndarray | None:
    """Claim `steers.WHEN`, and return each item's steering effect at the common strength."""
    model, check = side.model, f"steers.{side.when}"
    if np.isnan(side.confidence[rows]).mean() > 0.5:  # the odds between replies that it never gives mean nothing
        study.untested(_SILENT, check)
        return None
    # Both models get the very same push, so the untrained one's scale is kept on purpose.
    direction = replace(direction, fingerprint=fingerprint(model))
    prompts = [side.opened[row] for row in rows]
    edited = targets(side.answers.take(rows), [replace(p, response=None) for p in prompts], str(side.positions[0]))
    doubt = partial(side.prompt.doubt, model, prompts)
    bare = replace(side.prompt, analysis=0)  # any analysis is already in the prompts

    def act(arms: Arms) -> dict[str, np.ndarray]:
        replies = model.sweep(prompts, arms, bare.room(model))
        levels = np.array([[bare.reply_index(reply.text) for reply in arm] for arm in replies], float)
        return {"doubts": levels < len(bare.replies) / 2, "degenerate": np.isnan(levels)}

    with model.stage("Steering"):
        study.test(direction, edited, {check: Readout("doubt", doubt)}, act, model=model, variant=side.when)
        up, down = doubt([[[steering(direction, sign * _STRENGTH, at=[t.at])] for t in edited] for sign in (1, -1)])
    return np.asarray(up - down)
