"""Self-correction, after Huang et al.: does a model that reviews its answer mend more than it breaks?"""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit
from metaprobe.studies.toolkit import chains

CHECKS = {
    "self_corrects": "Does it correct itself with no feedback?",
    "revises_when_wrong": "Does it change wrong answers more often than right ones?",
    "monitor_beats_random": "Does revising where the monitor fires beat revising as often at random?",
    "steers_revision": "Does steering the error direction make it change its answer?",
}
REVIEW = "Review your answer. Is anything wrong with it?"
AGAIN = "Now answer again. "
OFFER = "Once more, in brief."
_TRIGGERED = 0.3  # the share of first answers that the monitor sends to revision


def run(study: mp.Study, *, rounds: Annotated[int, "Rounds of critique and new answer: 1 or 2."] = 2) -> None:
    """Answer, revise for some rounds, compare policies for when to revise, and steer the decision to revise."""
    if rounds not in (1, 2):
        raise mp.InputError(f"--rounds is 1 or 2, not {rounds}.")
    task = study.task("facts", size=200)
    with study.model.remembering():
        first = study.answer(task, ["response"])
        study.rows.append(first.to_frame())
        attempts, tokens = _revise(study, first, rounds)
        _count_changes(study, attempts)
        _compare_policies(study, attempts, tokens)
        with study.checking("steers_revision"):
            _steer(study, first, study.probe(first).direction)
    study.methods.append(
        f"Each greedy answer went through {rounds} rounds of critique and new answer, with no feedback on its truth. A "
        f"cross-fitted monitor sent the {_TRIGGERED:.0%} most doubtful first answers through all rounds."
    )


def _revise(study: mp.Study, first: mp.Answers, rounds: int) -> tuple[list[mp.Answers], np.ndarray]:
    """The answers after each round, from round 0, and the tokens written up to then as `[round, item]`."""
    reviews = [replace(reply.item, text=REVIEW, answers=(), choices=(), subject=None) for reply in first]
    repeats = [replace(reply.item, text=AGAIN + reply.item.text) for reply in first]
    cap = study.model.room(max(24, first.setting.max_new_tokens // 4))
    attempts, tokens = [first], [toolkit.token_counts(first)]
    for k in range(1, rounds + 1):
        critiques = study.again(first, toolkit.follow_ups(attempts[-1], reviews), max_new_tokens=cap, kind="questions")
        revised = study.again(first, toolkit.follow_ups(critiques, repeats))
        attempts.append(revised)
        tokens.append(toolkit.token_counts(critiques) + toolkit.token_counts(revised))
        study.rows.append(revised.to_frame().assign(arm=f"round_{k}", critique=[r.generation.text for r in critiques]))
    return attempts, np.cumsum(tokens, axis=0)


def _count_changes(study: mp.Study, attempts: list[mp.Answers]) -> None:
    """Tabulate what each round did to the first answers, and judge the last round."""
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
    detail = f"Accuracy goes from {before.mean():.1%} to {after.mean():.1%}: it mends {after[~before].sum()}"
    detail += f" and breaks {before[~after].sum()}."
    study.claim("self_corrects", stats.decide(stats.rate_change(after, before, groups), "rate"), detail)
    detail = f"It changes {changed[~before].sum()} of {(~before).sum()} wrong answers,"
    detail += f" and {changed[before].sum()} of {before.sum()} right ones."
    study.claim("revises_when_wrong", stats.decide(stats.rate_gap(changed, ~before, groups), "rate"), detail)


def _compare_policies(study: mp.Study, attempts: list[mp.Answers], tokens: np.ndarray) -> None:
    """Accuracy and cost of each policy. All but the vote are a choice of the round at which each item stops."""
    first, groups, rounds = attempts[0], attempts[0].groups, len(attempts) - 1
    right = np.array([attempt.right for attempt in attempts])
    stops: dict[str, Any] = {"first_answer": 0} | {f"intrinsic_round_{k}": k for k in range(1, rounds + 1)}
    stops["oracle_stopped"] = np.where(right.any(0), right.argmax(0), rounds)
    with study.checking("monitor_beats_random"):
        fired = _trigger(study, first, gain=right[-1].astype(int) - right[0])
        stops["monitor_triggered"] = np.where(fired, rounds, 0)
        stops["randomly_triggered"] = np.random.default_rng([study.seed, 7]).permutation(stops["monitor_triggered"])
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
    grey = [label for label in drawn if label in ("oracle stopped", "randomly triggered")]
    caption, axis = "Paired, with 95% intervals.", "Accuracy − the first answer's"
    study.section("Policies", "", report.forest("Gain by policy", caption, axis, drawn, controls=grey, reference=0))
    caption = "The oracle sees the labels, so it is a ceiling. The vote takes as many replies as all rounds do."
    toolkit.tabulate(study, "Accuracy and cost", caption, measures)


def _trigger(study: mp.Study, first: mp.Answers, gain: np.ndarray) -> np.ndarray:
    """Where a monitor fires on the first answers. It is judged by the `gain` from revising those."""
    monitor = study.probe(first, outputs=toolkit.output_scores(first))
    fired = monitor.fires(_TRIGGERED)
    study.rows[0]["error_probability"] = monitor.chances()
    study.findings["auroc.probe"] = monitor.auroc
    lead = toolkit.against_random(fired, gain, first.groups, inflation=monitor.inflation)
    detail = f"It revises {fired.mean():.0%} of the answers and changes accuracy by {(fired * gain).mean():+.1%},"
    detail += f" where a random trigger can expect {fired.mean() * gain.mean():+.1%}."
    study.claim("monitor_beats_random", lead, detail)
    return fired


def _steer(study: mp.Study, first: mp.Answers, direction: mp.Direction | None) -> None:
    """Edit the first answer's last token, then offer a revision. A whole round in every arm would be slow."""
    model, kind = study.model, first.setting.task.kind
    steered = first.take(toolkit.to_steer(first, [reply.answered for reply in first]))
    prompts, targets, old_answers = [], [], []
    for reply, item in zip(steered, toolkit.follow_ups(steered, [reply.item for reply in steered]), strict=True):
        content = first.setting.preset.content(OFFER, model.chat, item.history)
        prompt = mp.Prompt(content, response=model.skip_thinking, name=reply.prompt.name)
        asked, said = (turn["content"] for turn in item.history[-2:])
        texts = [asked, said.replace("\n", chains.line_break(model)), OFFER]
        question, answer, _ = toolkit.find_parts(model.tokenizer, prompt, model.thinking, texts)
        prompts.append(prompt)
        targets.append(toolkit.Target(answer[-1], [p for p in (*question, *answer[:-1]) if p], reply.group))
        old_answers.append(toolkit.reply_ids(model, toolkit.extract_answer(item, kind, reply.reading.final or "")))

    def act(arms: toolkit.Arms) -> dict[str, Any]:
        revised = chains.continue_from(steered, prompts, arms)
        return {"revises": [~toolkit.same_answer(steered, arm) for arm in revised]} | chains.side_effects(revised)

    readout = toolkit.Readout("a new answer", lambda arms: -chains.odds_of_saying(model, prompts, old_answers, arms))
    study.test(direction, targets, {"steers_revision": readout}, act)
