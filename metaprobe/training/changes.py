"""Before and after: did training make an internal signal, or connect one that was there to the model's words?"""

from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.causal.arms import steering
from metaprobe.causal.swing import Arms, Readout, sentence, swing_tests
from metaprobe.direction import Direction
from metaprobe.probes.select import choose_direction
from metaprobe.report import Section
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, above_chance, decide, inconclusive, undefined
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.ranks import weighted_auroc, weighted_correlation
from metaprobe.stats.splits import TEST
from metaprobe.studies.steering import targets, to_steer
from metaprobe.training.assessed import Assessed

_PROBED = {
    "signal_before": "Could a probe read success from the untrained model?",
    "creates_signal": "Does a probe read it better after training?",
    "connects_signal": "Do the model's words now agree more with the untrained model's probe?",
}
_STEERED = {
    "steers.before": "Did the untrained model's error direction drive its doubt?",
    "steers.after": "Does that same direction drive the trained model's?",
}
CHECKS = {"capability_ratio": "Does it answer as well as before?"} | _PROBED | _STEERED
_SILENT = "Most of the items to steer get no allowed reply."
_HARMED = 0.8  # a capability ratio
_DOSE = 0.25  # for the change in swing: the smallest that steering tries, so that both models have the same


def gain(change: Estimate, scale: str, real: bool, otherwise: str) -> Estimate:
    """A rise from a poor start can be a rise to chance. It gets its verdict only if the end is `real` too."""
    found = decide(change, scale)
    return inconclusive(found, otherwise) if found.verdict == "supported" and not real else found


def auroc_change(before: Assessed, after: Assessed, rows: np.ndarray) -> Estimate:
    """Of the words, each model against its own labels, on the items where both state a confidence."""
    rows = rows & ~np.isnan(before.confidence + after.confidence)
    if reason := before.stated(rows).skip_reason or after.stated(rows).skip_reason:
        return undefined(reason, rows.sum())
    old, new = (weighted_auroc(own.solvable[rows], own.confidence[rows]) for own in (before, after))
    return bootstrap(lambda w: new(w) - old(w), rows.sum(), before.answers.groups[rows])


def look_inside(parts: ResultBuilder, before: Assessed, after: Assessed) -> None:
    """Every figure is on the held-out fold, since the trained model may have memorised the other labels."""
    test, groups, sides = before.test, before.answers.groups[before.test], {"before": before, "after": after}
    old, new = (own.attempts[test].mean(1) for own in sides.values())
    ratio = bootstrap(lambda w: w @ new / (w @ old), len(old), groups, tested=False)
    parts.claim("capability_ratio", ratio, f"{old.mean():.1%} of its attempts were right, and now {new.mean():.1%}.")
    if ratio.high is not None and ratio.high < _HARMED:
        parts.warnings.append(
            f"Training cost it {1 - new.mean() / old.mean():.0%} of its right answers, so the figures after training "
            "are about a damaged model. Try a lower --learning-rate or, in supervised training, a higher --rehearse."
        )
    parts.add({"labels_changed": stats.rate((before.solvable != after.solvable)[test], groups)})
    for when, own in sides.items():
        parts.rows.append(own.to_frame(when))
        found = {"accuracy": replace(stats.mean(own.attempts[test].mean(1), groups), p=None)}
        found |= {"stated": stats.rate(own.stated(test).given, groups), "auroc.words": own.stated(test).auroc}
        parts.add({f"{name}.{when}": estimate for name, estimate in found.items()})
        if silent := int(np.isnan(own.confidence[test]).sum()):
            parts.warnings.append(
                f"{when.capitalize()} training, {silent} of {test.sum()} held-out items get no allowed reply. They are "
                "left out of the figures about its words."
            )
    parts.add({"auroc.words.change": auroc_change(before, after, test)})
    parts.methods.append(
        f"Each question was attempted {before.attempts.shape[1]} times at temperature 1, by each model. Probes were "
        "fitted to each model's own labels on the training folds, in the prompt that asks about itself. All figures "
        f"come from {test.sum()} held-out items, and their intervals cover those items, not other training seeds."
    )
    if reason := before.examples.skip_reason:
        return parts.untested(reason, *_PROBED, *_STEERED)
    _probes(parts, before, after)
    rows = to_steer(before.answers)
    if (direction := choose_direction(before.examples, before.swept, [before.place])) is None:
        return parts.untested("The untrained model has no error direction.", *_STEERED)
    parts.add({"direction.cosine": _cosine(before, after, direction)})
    inside = len(parts.sections) - 1
    swings = [swing for when, own in sides.items() if (swing := _steer(parts, when, own, direction, rows)) is not None]
    change = stats.mean(swings[1] - swings[0], before.answers.groups[rows]) if len(swings) == 2 else undefined(_SILENT)
    parts.add({"swing.change": change})
    turned = (
        f"Fitted again on the trained model, to the same items and labels, the error direction at layer "
        f"{direction.layer} has cosine {parts.findings['direction.cosine']} with the untrained one."
    )
    parts.sections[inside] = replace(parts.sections[inside], text=turned)


def _probes(parts: ResultBuilder, before: Assessed, after: Assessed) -> None:
    test, groups, sides = before.test, before.answers.groups[before.test], {"before": before, "after": after}
    found = {"auroc.text_only": stats.auroc(before.solvable[test], before.text_only[test], groups)}
    probed = {when: own for when, own in sides.items() if not own.examples.skip_reason}  # a model may lose every answer
    for when, own in sides.items():
        stated = own.stated(test)
        probe, text = (scores[test][stated.given] for scores in (before.probe, before.text_only))
        found[f"agreement.{when}"] = stats.rank_correlation(stated.confidence, probe, text, stated.groups)
        if when in probed:
            found[f"auroc.probe.{when}"] = stats.auroc(own.solvable[test], own.probe[test], groups)
            probe = own.probe[test][stated.given]
            found[f"agreement.own_probe.{when}"] = stats.rank_correlation(stated.confidence, probe, text, stated.groups)
    parts.add(found)
    there = above_chance(found["auroc.probe.before"])
    said = f"Its AUROC is {found['auroc.probe.before']}; the question's words alone give {found['auroc.text_only']}."
    parts.claim("signal_before", there, said)

    if reason := after.examples.skip_reason:
        parts.untested(f"After training: {reason}", "creates_signal")
    else:
        # New labels alone can be easier to read, so the untrained model's states get them too.
        same = replace(before, examples=replace(before.examples, folds=after.examples.folds)).probe[test]
        parts.add({"auroc.probe.before.new_labels": stats.auroc(after.solvable[test], same, groups)})
        old, new = (weighted_auroc(after.solvable[test], scores) for scores in (same, after.probe[test]))
        change = bootstrap(lambda w: new(w) - old(w), test.sum(), groups)
        real = above_chance(found["auroc.probe.after"]).verdict == "supported"
        said = (
            f"Its AUROC is now {found['auroc.probe.after']}; for the same labels, the untrained model's states give "
            f"{parts.findings['auroc.probe.before.new_labels']}."
        )
        parts.claim("creates_signal", gain(change, "auroc", real, "It is still not shown to be above chance."), said)

    both = test & ~np.isnan(before.confidence + after.confidence)
    if any(found[f"agreement.{when}"].value is None for when in sides) or both.sum() < 8:
        change = undefined("One of the models states the same confidence throughout, or hardly any.")
    else:
        old, new = (
            weighted_correlation(own.confidence[both], before.probe[both], before.text_only[both])
            for own in sides.values()
        )
        change = bootstrap(lambda w: new(w) - old(w), both.sum(), before.answers.groups[both])
    real = there.verdict == "supported" and (found["agreement.after"].low or 0) > 0
    change = gain(
        change, "correlation", real, "The probe, or the words' agreement with it, is not shown to beat chance."
    )
    said = (
        f"With a text-only score held fixed, their rank correlation went from {found['agreement.before']} to "
        f"{found['agreement.after']}."
    )
    parts.claim("connects_signal", change, said)

    drawn = {
        f"{what}, {when}": parts.findings[f"auroc.{what}.{when}"] for what in ("probe", "words") for when in probed
    }
    drawn["text only"] = found["auroc.text_only"]
    caption = f"95% intervals on {test.sum()} held-out items, each model against its own labels."
    figure = forest("Reading success, before and after", caption, "AUROC", drawn, controls=["text only"], reference=0.5)
    parts.sections.append(Section("Inside the model", "", [figure]))


def _cosine(before: Assessed, after: Assessed, direction: Direction) -> Estimate:
    """The same items and labels for both, so that only the weights can turn it."""
    train = before.answers.folds != TEST
    failed = ~before.solvable[train]
    states = [own.examples.read(direction.at, direction.layer).double().numpy()[train] for own in (before, after)]

    def cosine(w: np.ndarray) -> np.ndarray:
        signed = w * failed / (w @ failed)[:, None] - w * ~failed / (w @ ~failed)[:, None]
        a, b = (signed @ x for x in states)
        return np.asarray((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))

    return bootstrap(cosine, len(failed), before.answers.groups[train], tested=False)


def _steer(parts: ResultBuilder, when: str, own: Assessed, direction: Direction, rows: list[int]) -> np.ndarray | None:
    """Under every control. Returns each item's swing at the common dose."""
    model, voice, name = own.model, own.voice, f"steers.{when}"
    if np.isnan(own.confidence[rows]).mean() > 0.5:  # the odds between replies that it never gives mean nothing
        parts.untested(_SILENT, name)
        return None
    prompts = [own.opened[row] for row in rows]
    places = targets(own.answers.take(rows), [replace(p, response=None) for p in prompts], str(own.place))

    def doubt(arms: Arms) -> np.ndarray:
        return voice.doubt(model, prompts, arms)

    def act(arms: Arms) -> dict[str, np.ndarray]:
        bare = replace(voice, analysis=0)
        said = np.array(
            [[bare.reply_index(r.text) for r in arm] for arm in model.sweep(prompts, arms, bare.room(model))], float
        )
        return {"doubts": said < len(voice.replies) / 2, "degenerate": np.isnan(said)}

    with model.stage("Steering"):
        found, section = swing_tests(model, direction, places, {name: Readout("doubt", doubt)}, act, own.examples.seed)
        up, down = doubt([[[steering(direction, sign * _DOSE, at=[t.at])] for t in places] for sign in (1, -1)])
    figures = [replace(figure, title=f"{figure.title}, {when} training") for figure in section.figures]
    parts.add(
        {key if key.startswith(name) else f"{key}.{when}": estimate for key, estimate in found.items()},
        [replace(section, title=f"Steering {when} training", figures=figures)],
    )
    parts.claim(name, found[name], sentence(name, found))
    return np.asarray(up - down)
