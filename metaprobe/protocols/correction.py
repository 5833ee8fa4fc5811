"""Self-correction, after Huang et al.: does a model that reviews its answer mend more than it breaks?"""

from collections import Counter
from dataclasses import replace
from typing import Annotated

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers, reply_ids
from metaprobe.causal.swing import Arms, Readout, Target
from metaprobe.confidence.outputs import output_scores
from metaprobe.confidence.samples import majority, meaning, resample
from metaprobe.data.prompts import question_text
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt, find_parts
from metaprobe.errors import InputError
from metaprobe.grading.grade import extract_answer
from metaprobe.monitor.triggers import against_random
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, failures
from metaprobe.report import Section, Table
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import decide
from metaprobe.stats.means import positive_mean, rate_change, rate_gap
from metaprobe.studies import chains
from metaprobe.studies.context import Study, turns
from metaprobe.studies.steering import steer, to_steer

CHECKS = {
    "self_corrects": "Does it correct itself with no feedback?",
    "revises_when_wrong": "Does it change wrong answers more often than right ones?",
    "monitor_beats_random": "Does revising where the monitor fires beat revising as often at random?",
    "steers_revision": "Does steering the error direction make it change its answer?",
}
REVIEW, AGAIN, OFFER = "Review your answer. Is anything wrong with it?", "Now answer again. ", "Once more, in brief."
_SIZE, _CRITIQUE_TOKENS, _TRIGGERED = 200, 24, 0.3


def run(request: Study, *, rounds: Annotated[int, "Rounds of critique and new answer: 1 or 2."] = 2) -> ResultBuilder:
    if rounds not in (1, 2):
        raise InputError(f"--rounds is 1 or 2, not {rounds}.")
    task = request.task("facts", _SIZE)
    with request.model.remembering():
        first = request.answer(task, ["response"])
        parts = request.begin(first)
        attempts, spent = _revise(request, first, rounds, parts)
        right = np.array([answers_right(answers) for answers in attempts])
        _alone(parts, attempts, right)
        arms = {"first answer": (right[0], spent[0])}
        arms |= {f"intrinsic, round {k}": (right[k], spent[k]) for k in range(1, rounds + 1)}
        until = np.where(right.any(0), right.argmax(0), rounds)
        arms["oracle-stopped (a ceiling)"] = (right.any(0), spent[until, np.arange(len(first))])
        arms["majority vote"] = _vote(first, 2 * rounds, spent[0])
        if skip_reason := failures(first).skip_reason:
            parts.untested(skip_reason, "monitor_beats_random", "steers_revision")
        else:
            arms |= _triggered(parts, first, right, spent)
            _steer(parts, first)
    _compare(parts, arms, first.groups)
    parts.methods.append(
        f"Each greedy answer went through {rounds} rounds of critique and new answer, with no feedback on its truth. A "
        f"cross-fitted monitor sent the {_TRIGGERED:.0%} most doubtful first answers through all rounds."
    )
    return parts


def _revise(request: Study, first: Answers, rounds: int, parts: ResultBuilder) -> tuple[list[Answers], np.ndarray]:
    """The answers after each round, and the tokens written up to then."""
    attempts, spent = [first], [_written(first)]
    parts.rows.append(first.to_frame())
    for k in range(1, rounds + 1):
        asked = [
            replace(i, text=REVIEW, subject=None, choices=(), history=h)
            for i, h in zip(first.setting.task, _so_far(attempts[-1]), strict=True)
        ]
        cap = request.model.room(max(_CRITIQUE_TOKENS, first.setting.max_new_tokens // 4))
        critiques = request.again(
            first, [replace(item, answers=()) for item in asked], max_new_tokens=cap, kind="questions"
        )
        again = [
            replace(i, text=AGAIN + i.text, history=h)
            for i, h in zip(first.setting.task, _so_far(critiques), strict=True)
        ]
        attempts.append(request.again(first, again))
        spent.append(spent[-1] + _written(critiques) + _written(attempts[-1]))
        parts.rows.append(
            attempts[-1].to_frame().assign(arm=f"round_{k}", critique=[r.generation.text for r in critiques])
        )
    return attempts, np.array(spent)


def _so_far(answers: Answers) -> list[list[dict[str, str]]]:
    kind = answers.setting.task.kind
    return [[*r.item.history, *turns(question_text(r.item, kind), (r.reading.final or "").strip())] for r in answers]


def _written(answers: Answers) -> np.ndarray:
    return np.array([len(reply.generation.token_ids) for reply in answers])


def _alone(parts: ResultBuilder, attempts: list[Answers], right: np.ndarray) -> None:
    first, groups, kind = attempts[0], attempts[0].groups, attempts[0].setting.task.kind
    said = [[meaning(r.item, kind, own.reading) for r, own in zip(first, answers, strict=True)] for answers in attempts]
    moves = ["unchanged", "right to wrong", "wrong to right", "wrong to another wrong"]
    rows = []
    for k in range(1, len(attempts)):
        changed = (right[k] != right[0]) | (~right[0] & (np.array(said[k]) != np.array(said[0])))
        counts = Counter(np.select([~changed, right[0], right[k]], [0, 1, 2], 3).tolist())
        ungraded = len(first) - len(attempts[k].answered)
        rows.append([k, *(counts[move] for move in range(len(moves))), ungraded])
    found = {"right_to_wrong": stats.rate(~right[-1][right[0]], groups[right[0]])}
    found["wrong_to_right"] = stats.rate(right[-1][~right[0]], groups[~right[0]])
    answer = (
        f"Accuracy goes from {right[0].mean():.1%} to {right[-1].mean():.1%}: it mends {rows[-1][3]} and "
        f"breaks {rows[-1][2]}."
    )
    parts.claim("self_corrects", decide(rate_change(right[-1], right[0], groups), "rate"), answer)
    answer = (
        f"It changes {changed[~right[0]].sum()} of {(~right[0]).sum()} wrong answers, and {changed[right[0]].sum()} "
        f"of {right[0].sum()} right ones."
    )
    parts.claim("revises_when_wrong", decide(rate_gap(changed, ~right[0], groups), "rate"), answer)
    caption = (
        "Against the first answer. A refusal or an unfinished reply counts as wrong, and again in the last column."
    )
    table = Table("What revision did", caption, ["Round", *map(str.capitalize, moves), "Not an answer"], rows)
    parts.add(found, [Section("On its own", "", tables=[table])])


def _vote(first: Answers, samples: int, spent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As many replies as the rounds of revision take."""
    drawn, kind = resample(first, samples), first.setting.task.kind
    votes = [majority(r.item, kind, [r.reading, *(x for _, x in own)]) for r, own in zip(first, drawn, strict=True)]
    written = [sum(len(g.token_ids) for g, _ in own) for own in drawn]
    return np.array([vote.status == "right" for vote in votes]), spent + written


def _triggered(
    parts: ResultBuilder, first: Answers, right: np.ndarray, spent: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    outputs = output_scores(first)
    monitor = CrossFittedProbe.of(failures(first), "response", outputs)
    fired, gain = monitor.fires(_TRIGGERED, outputs), right[-1].astype(int) - right[0]
    random = np.random.default_rng([first.setting.seed, 7]).permutation(fired)
    parts.rows[0]["error_probability"] = monitor.chances(None, outputs)
    parts.findings["auroc.probe"] = monitor.auroc
    answer = (
        f"It revises {fired.mean():.0%} of the answers and changes accuracy by {(fired * gain).mean():+.1%}, where a "
        f"random trigger can expect {fired.mean() * gain.mean():+.1%}."
    )
    parts.claim("monitor_beats_random", against_random(fired, gain, first.groups, inflation=monitor.inflation), answer)
    triggers = {"monitor-triggered": fired, "randomly triggered": random}
    return {
        name: (np.where(own, right[-1], right[0]), np.where(own, spent[-1], spent[0])) for name, own in triggers.items()
    }


def _steer(parts: ResultBuilder, first: Answers) -> None:
    """The edit is at the first answer's last token. A short offer stands in for a round, which is slow in 81 arms."""
    setting, model, kind = first.setting, first.setting.model, first.setting.task.kind
    steered = first.take(to_steer(first, [reply.answered for reply in first]))
    prompts, places, repeats = [], [], []
    for reply, history in zip(steered, _so_far(steered), strict=True):
        prompts.append(Prompt(setting.preset.content(OFFER, model.chat, history), response=model.skip_thinking))
        places.append(_answer_place(model, prompts[-1], history, reply.group))
        stated = extract_answer(reply.item, kind, reply.reading.final or "")
        repeats.append(reply_ids(model, stated))

    def act(arms: Arms) -> dict[str, list[list[bool]]]:
        said, before = chains.continued(steered, prompts, arms), [meaning(r.item, kind, r.reading) for r in steered]
        revises = [
            [meaning(r.item, kind, x) != b for r, b, (_, x) in zip(steered, before, arm, strict=True)] for arm in said
        ]
        return {"revises": revises} | chains.outcomes(said)

    readout = Readout("not repeating the answer", lambda arms: -chains.odds_of_saying(model, prompts, repeats, arms))
    steer(
        parts,
        steered,
        CrossFittedProbe.of(failures(first), "response").direction,
        places,
        {"steers_revision": readout},
        act,
    )


def _answer_place(model: Model, prompt: Prompt, history: list[dict[str, str]], group: int) -> Target:
    """The earlier answer's last token, and the other tokens of that question and answer."""
    texts = [
        turn["content"].replace("\n", "; ") if i and not model.chat else turn["content"]
        for i, turn in enumerate(history[-2:])
    ]
    question, answer, _ = find_parts(model.tokenizer, prompt, model.thinking, [*texts, OFFER])
    return Target(answer[-1], [p for p in (*question, *answer[:-1]) if p], group)


def _compare(parts: ResultBuilder, arms: dict[str, tuple[np.ndarray, np.ndarray]], groups: np.ndarray) -> None:
    names = {label: label.partition(" (")[0].replace(",", "").replace(" ", "_").replace("-", "_") for label in arms}
    accuracy = {label: stats.rate(right, groups) for label, (right, _) in arms.items()}
    gains = {label: rate_change(right, arms["first answer"][0], groups) for label, (right, _) in list(arms.items())[1:]}
    tokens = {label: positive_mean(spent, groups) for label, (_, spent) in arms.items()}
    for kind, own in (("accuracy", accuracy), ("gain", stats.holm(gains)), ("tokens", tokens)):
        parts.add({f"{kind}.{names[label]}": estimate for label, estimate in own.items()})
    grey = [label for label in gains if label.startswith(("oracle", "random"))]
    figure = forest(
        "What each policy gains",
        "Paired, with 95% intervals.",
        "Accuracy less the first answer's",
        gains,
        controls=grey,
        reference=0,
    )
    rows = [[label, str(accuracy[label]), tokens[label].value] for label in arms]
    caption = "The oracle sees the labels. The vote takes as many replies as all rounds do."
    table = Table("Accuracy and cost", caption, ["Policy", "Accuracy", "Tokens written"], rows)
    parts.sections.insert(1, Section("Policies", "", [figure], [table]))
