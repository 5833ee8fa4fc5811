"""The interchange before and after training: does more of the decision now run through the error direction?"""

from dataclasses import replace

import numpy as np

import metaprobe as mp
from metaprobe import stats
from metaprobe.causal.cases import Cases, swap_cases
from metaprobe.causal.interchange import Interchange
from metaprobe.causal.use_views import brief, map_figure, swap_figure, swap_rows, where
from metaprobe.stats import Estimate
from metaprobe.stats.estimate import independent_difference
from metaprobe.studies import checks
from metaprobe.studies.swapping import free_tokens
from metaprobe.training.assessment import Assessment

CHECKS = {
    "used_by_model.before": checks.swapping("Did the untrained model use an error direction to state its doubt?"),
    "used_by_model.after": checks.swapping(
        "Does the trained model?", "use an error direction to state its doubt after training"
    ),
    "share_rises": mp.Check(
        "Does more of its decision now run through an error direction?",
        "rise in the share of the difference between two items that the swap carries",
        "the untrained model",
    ),
}
_AXIS = "Change in log-odds of doubt, toward the donor"


def decision_share(cases: Cases, run: Interchange) -> Estimate:
    """How far the direction's swap moves an item toward its donor, over how far apart the two lie.

    Unlike `mediated_share`, it is defined where the decision ignores failure, as an untrained one often does.
    """
    apart = abs(cases.odds[run.pairs.donors] - cases.odds[run.pairs.targets])
    return run.pairs.ratio(run.effect("direction"), apart)


def judge_mediation(study: mp.Study, before: Assessment, after: Assessment) -> None:
    """Claim `CHECKS`. Both models swap the same pairs, by the untrained model's labels, each where it suits it best."""
    study.section(
        "Does its decision use an error signal?",
        "Each held-out item was paired with a donor of the same topic, such that the untrained model solves just one "
        "of the two. It took the donor's whole activation, or only the donor's projection on the error direction. For "
        "each model, the token and the layers were chosen on validation items, by the whole state alone.",
    )
    old, new = (_swap(study, side, side.cases(~before.solvable)) for side in (before, after))
    if old.low is None or new.low is None:
        return study.untested(f"One of the shares has no interval. {old.reason or new.reason}", "share_rises")
    # Taken as independent, which widens the interval: a paired one by the delta method is too narrow on few donors.
    change = stats.decide(replace(independent_difference(new, old), n=new.n), "rate")
    otherwise = "The trained model is not shown to use its error direction."
    detail = (
        "Of the distance between two paired items' log-odds of doubt, swapping that direction covered "
        f"{brief(old)} before training, and covers {brief(new)} after."
    )
    study.claim("share_rises", stats.provided(change, study.findings["used_by_model.after"], otherwise), detail)


def _swap(study: mp.Study, side: Assessment, cases: Cases) -> Estimate:
    """Claim `used_by_model.WHEN`, add its figures to the latest section, and return its `decision_share`."""
    if np.isnan(side.confidence).mean() > 0.5:  # the odds between replies that it never gives mean nothing
        raise mp.TooLittleData(f"{side.when.capitalize()} training, most items get no allowed reply.")
    topics = [item.topic for item in side.task]
    test = swap_cases(cases, topics, free_tokens(cases), sign=1, at=None, centred=True, trained=side.when != "before")
    findings, covered = test.decision.findings, decision_share(cases, test.interchange)
    side.add(findings | {"decision_share": covered})
    share = findings["mediated_share"]
    detail = (
        f"Its log-odds of doubt are {brief(findings['swap.gap'])} higher on failures. Swapping the whole state at "
        f"{where(test.direction)} moves them by {brief(findings['swap.full'])}, and one error direction by "
        f"{brief(findings['swap.direction'])}{'' if share.low is None else f', a share of {brief(share)}'}."
    )
    study.claim(f"used_by_model.{side.when}", findings["used_by_model"], detail)
    figures = swap_figure(findings, test.interchange, test.direction, _AXIS), map_figure(test.swap_map, _AXIS)
    named = [replace(figure, title=f"{figure.title}, {side.when} training") for figure in figures]
    study.sections[-1] = replace(study.sections[-1], figures=[*study.sections[-1].figures, *named])
    rows = swap_rows(test.interchange, cases.outcomes.items, "log_odds")
    study.rows += [frame.assign(arm=frame.arm + f", {side.when}") for frame in rows]
    return covered
