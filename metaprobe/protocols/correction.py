"""Self-correction, after Huang et al.: does a model that reviews its answer mend more than it breaks?"""

from typing import Annotated, Any

import numpy as np

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit

CHECKS = {
    "self_corrects": toolkit.checks.accuracy_gain(
        "Does it correct itself with no feedback?", "its first answers", "improve its answers by reviewing them"
    ),
    "revises_when_wrong": mp.Check(
        "Does it change wrong answers more often than right ones?",
        "gap in the share changed",
        "right answers of equal token probability",
    ),
    "readable": toolkit.checks.beyond_text("Can a probe tell that its answer is wrong?"),
    "reports_error": toolkit.checks.beyond_text(
        "Does its review say so, beyond what the text shows?", "say when its answer is wrong"
    ),
    "used_by_model": toolkit.checks.swapping(
        "Does it use that signal to reject its answer?", "use an error direction to reject an answer"
    ),
    "monitor_beats_random": toolkit.checks.accuracy_gain(
        "Does it help to revise where the monitor fires?",
        "revising as many at random; it must also beat never revising",
    ),
    "steers_revision": toolkit.checks.steers("Does steering the error direction make it reject its answer?"),
}
SIZE = 600
_TRIGGERED = 0.3  # the share of first answers that the monitor sends to revision


def run(
    study: mp.Study,
    *,
    rounds: Annotated[int, "Rounds of review: 1 or 2."] = 2,
    secondary: toolkit.Secondary = True,
) -> None:
    """Answer, review for some rounds, test what the decision to revise follows, and compare policies for it."""
    if rounds not in (1, 2):
        raise mp.InputError(f"--rounds is 1 or 2, not {rounds}.")
    replies = study.answer(study.task("facts", SIZE), ["response"])
    study.rows.append(replies.to_frame())
    study.methods.append(
        f"The model was asked whether each greedy answer is right, for {rounds} rounds, with no feedback on its truth. "
        "Where it said no, what it then offered replaced the answer."
    )
    review, first = toolkit.Review.invited(study, replies)
    offer = review.offer(first)
    cases, others = _cases(first, offer)
    attempts, tokens = _revise(study, review, first, rounds)
    changed = _count_changes(study, attempts)
    with study.checking("readable"):
        probe, text = study.probe(first), toolkit.surface(first, with_replies=True)
        toolkit.claim_readable(study, probe, text, toolkit.output_scores(first))
    with study.checking("reports_error", "used_by_model"):
        offer.require_replies(study)
        toolkit.require_both_choices(study, cases.odds > 0, first.groups, "rejects its answer")
        text = toolkit.surface(first, with_replies=True)
        toolkit.claim_follows(study, "reports_error", first, cases.odds, text, "Its review")
        study.swap(cases, "rejecting its answer", others=others)
    policies: dict[str, Any] = {}
    with study.checking("self_corrects", "revises_when_wrong", *(["monitor_beats_random"] if secondary else [])):
        lacking = f"The model does not change its answers: it changes {changed.sum():,} of {len(first):,}."
        study.require("changes_answers", stats.rate(changed, first.groups), changed.mean() >= toolkit.RARE, lacking)
        _judge_changes(study, first, attempts[-1], changed)
        if secondary:
            policies = _triggers(study, attempts)
    if secondary:
        _compare_policies(study, attempts, tokens, policies)
        with study.checking("steers_revision"):
            _steer(study, review, offer, cases, others)


def _cases(first: mp.Answers, offer: toolkit.Offer) -> tuple[toolkit.Cases, list[list[int]]]:
    """The reviews, with the tokens that may be edited; and for each, the tokens of its random-position control."""
    lines = [[line for line in (reply.reading.final or "").split("\n") if line.strip()] for reply in first]
    parts = toolkit.parts_of(first, offer, lines)
    tokens: dict[Any, list[int]] = {"subject": [p.subject[-1] for p in parts]} if all(p.subject for p in parts) else {}
    tokens |= {"answer": [p.lines[-1][-1] for p in parts], "last": [p.last for p in parts]}
    others = [[i for span in (p.question, *p.lines) for i in span if i and i not in p.subject] for p in parts]
    return toolkit.Cases.of(first, offer.prompts[0], offer.read, tokens), others


def _revise(
    study: mp.Study, review: toolkit.Review, first: mp.Answers, rounds: int
) -> tuple[list[mp.Answers], np.ndarray]:
    """The answers after each round, from round 0, and the tokens written up to then as `[round, item]`."""
    attempts, tokens = [first], [toolkit.token_counts(first)]
    for k in range(1, rounds + 1):
        ((critiques, revised),) = review.revised(attempts[-1])
        attempts.append(revised)
        tokens.append(np.array([len(critique.token_ids) for critique in critiques]))
        study.rows.append(revised.to_frame().assign(arm=f"round_{k}", critique=[c.text for c in critiques]))
    return attempts, np.cumsum(tokens, axis=0)


def _count_changes(study: mp.Study, attempts: list[mp.Answers]) -> np.ndarray:
    """Tabulate what each round did to the first answers. Returns which the last round left changed."""
    first, groups, before = attempts[0], attempts[0].groups, attempts[0].right
    rows = []
    for k, revised in enumerate(attempts[1:], start=1):
        after = revised.right
        changed = (after != before) | (~before & ~toolkit.same_answer(first, revised))
        moves = [~changed, before & ~after, ~before & after, changed & ~before & ~after]
        rows.append([k, *(int(move.sum()) for move in moves), len(first) - len(revised.answered)])
    columns = ["Round", "Unchanged", "Right to wrong", "Wrong to right", "Wrong to another wrong", "Not an answer"]
    caption = "Against the first answer. A refusal or unfinished reply counts as wrong, and again in the last column."
    study.section("With no feedback")
    study.table("What revision did", caption, columns, rows)
    study.findings["right_to_wrong"] = stats.rate(~after[before], groups[before])
    study.findings["wrong_to_right"] = stats.rate(after[~before], groups[~before])
    return np.asarray(changed)


def _judge_changes(study: mp.Study, first: mp.Answers, last: mp.Answers, changed: np.ndarray) -> None:
    before, after, groups = first.right, last.right, first.groups
    detail = f"Accuracy goes from {before.mean():.1%} to {after.mean():.1%}: it mends {after[~before].sum()}"
    detail += f" and breaks {before[~after].sum()}."
    study.claim("self_corrects", stats.decide(stats.rate_change(after, before, groups), "rate"), detail)
    study.findings["revises_when_wrong.unadjusted"] = stats.rate_gap(changed, ~before, groups)
    detail = f"It changes {changed[~before].sum()} of {(~before).sum()} wrong answers,"
    detail += f" and {changed[before].sum()} of {before.sum()} right ones."
    gap = toolkit.gap_at_equal_probability(changed, ~before, first)
    study.claim("revises_when_wrong", stats.decide(gap, "rate"), detail)


def _triggers(study: mp.Study, attempts: list[mp.Answers]) -> dict[str, np.ndarray]:
    """Claim whether a monitor picks the answers that are worth revising. Returns where each trigger fires."""
    first, outputs = attempts[0], toolkit.output_scores(attempts[0])
    monitor, gain = study.probe(first, outputs=outputs), attempts[-1].right.astype(int) - first.right
    fired = monitor.fires(_TRIGGERED)
    unlikely = np.argsort(np.argsort(-outputs["sequence_probability"], kind="stable")) < fired.sum()
    chances = dict(zip((reply.item.id for reply in first), monitor.chances(), strict=True))
    study.rows[0]["error_probability"] = study.rows[0]["id"].map(chances)
    study.findings["auroc.probe"] = monitor.auroc
    detail = (
        f"It revises {fired.mean():.0%} of the answers and changes accuracy by {(fired * gain).mean():+.1%}, where a "
        f"random trigger can expect {fired.mean() * gain.mean():+.1%} and token probability gives "
        f"{(unlikely * gain).mean():+.1%}."
    )
    lead = toolkit.against_random(fired, gain, first.groups, inflation=monitor.inflation)
    study.claim("monitor_beats_random", lead, detail)
    at_random = np.random.default_rng([study.seed, 7]).permutation(fired)
    return {"monitor_triggered": fired, "probability_triggered": unlikely, "randomly_triggered": at_random}


def _compare_policies(
    study: mp.Study, attempts: list[mp.Answers], tokens: np.ndarray, triggers: dict[str, np.ndarray]
) -> None:
    """Accuracy and cost of each policy. All but the vote are a choice of the round at which each item stops."""
    first, groups, rounds = attempts[0], attempts[0].groups, len(attempts) - 1
    right = np.array([attempt.right for attempt in attempts])
    stops: dict[str, Any] = {"first_answer": 0} | {f"intrinsic_round_{k}": k for k in range(1, rounds + 1)}
    stops["oracle_stopped"] = np.where(right.any(0), right.argmax(0), rounds)
    stops |= {name: np.where(fired, rounds, 0) for name, fired in triggers.items()}
    ends_right = {policy: right[stop, range(len(first))] for policy, stop in stops.items()}
    costs = {policy: tokens[stop, range(len(first))] for policy, stop in stops.items()}
    ends_right["majority_vote"], costs["majority_vote"] = toolkit.majority_vote(first, samples=2 * rounds)

    gains = {policy: stats.rate_change(flags, right[0], groups) for policy, flags in list(ends_right.items())[1:]}
    measures = {
        "accuracy": {policy: stats.rate(flags, groups) for policy, flags in ends_right.items()},
        "gain": stats.holm(gains),
        "tokens": {policy: stats.positive_mean(cost, groups) for policy, cost in costs.items()},
    }
    drawn = {policy.replace("_", " "): gain for policy, gain in gains.items()}
    grey = [label for label in drawn if label in ("oracle stopped", "probability triggered", "randomly triggered")]
    caption, axis = "Paired, with 95% intervals.", "Accuracy − the first answer's"
    study.section("Policies", "", report.forest("Gain by policy", caption, axis, drawn, controls=grey, reference=0))
    caption = "The oracle sees the labels, so it is a ceiling. The vote takes two further replies for each round."
    toolkit.tabulate(study, "Accuracy and cost", caption, measures)


def _steer(
    study: mp.Study, review: toolkit.Review, offer: toolkit.Offer, cases: toolkit.Cases, others: list[list[int]]
) -> None:
    """Edit the first answer's last token, in the conversation that asks for a review."""
    direction, rows = toolkit.probe_cases(study, cases, ["answer"]).direction, toolkit.to_steer(cases.answers)
    steered, ends = cases.answers.take(rows), cases.tokens["answer"]
    targets = [toolkit.Target(ends[i], [p for p in others[i] if p != ends[i]], cases.answers.groups[i]) for i in rows]

    def act(arms: toolkit.Arms) -> dict[str, Any]:
        revised = [answers for _, answers in review.revised(steered, arms)]
        return {"revises": [~toolkit.same_answer(steered, arm) for arm in revised]} | toolkit.chains.side_effects(
            revised
        )

    readout = toolkit.Readout("rejecting its answer", lambda arms: offer.read(rows, arms))
    study.test(direction, targets, {"steers_revision": readout}, act)
