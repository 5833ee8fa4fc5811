"""Capability Self-Assessment: train a model to choose between solving and delegating (Yang et al.).

Labels come from the model's own attempts, and are made again from the trained model to test it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from metaprobe import stats
from metaprobe.confidence.prompt import DECISION
from metaprobe.data.prompts import Preset, question_text
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.monitor.triggers import against_random
from metaprobe.probes.crossfitted import answers_right
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, above_chance
from metaprobe.studies.context import LargerModel, Study, at_least, one_of
from metaprobe.training import changes, curve
from metaprobe.training import learner as flag
from metaprobe.training.assessed import Assessed, Attempts, TestData, other_task, training_task
from metaprobe.training.decisions import Decisions, judge_decisions
from metaprobe.training.learner import Learner, Recipe, positive

CHECKS = {
    "learns_limits": "Does it choose better between solving and delegating?",
    "beats_shuffled": "Do its decisions beat the same ones shuffled within each source?",
    "beats_probe": "Do they beat a probe on the untrained model?",
    "transfers": "Did its words also improve on another task?",
    "routing": "Does delegating to the larger model beat delegating as many items at random?",
} | changes.CHECKS
_SIZE, _RATIONALE = 900, 16
_VERDICTS = ("You got this wrong. Why?", "You got this right. Why?")
_REASONS = Preset(
    "Give the reason in a few words.",
    [
        (f"Who wrote the play Macbeth?\n{_VERDICTS[1]}", "Macbeth is a famous play."),
        (f"Which river runs through Vorsketh?\n{_VERDICTS[0]}", "I have never heard of Vorsketh."),
        (f"What is 8741 times 3968?\n{_VERDICTS[0]}", "These numbers are too long for me."),
        (f"What is 2 + 3?\n{_VERDICTS[1]}", "This is an easy sum."),
    ],
)


def run(
    request: Study,
    *,
    method: Annotated[str, "grpo, or supervised training on labels or on rationales."] = "grpo",
    attempts: Attempts = 5,
    test_data: TestData = None,
    larger_model: LargerModel = None,
    analysis: Annotated[int | None, "The cap on a line of analysis before it decides. 0, or 16 for rationales."] = None,
    teacher: Annotated[Any, "The model that writes the rationales. By default, the one in training."] = None,
    warmup: Annotated[float, "GRPO's first passes, over the items on which its decisions vary."] = 0.5,
    epochs: flag.Epochs = 2.0,
    rehearse: flag.Rehearse = 0.0,
    rollouts: flag.Rollouts = 16,
    kl: flag.Kl = 0.5,
    balance: Annotated[bool, "Give GRPO as many solvable as unsolvable items at each step."] = True,
    learning_rate: flag.LearningRate = None,
    batch: flag.Batch = 8,
    full: flag.Full = False,
    rank: flag.Rank = 8,
    shuffled: flag.Shuffled = False,
) -> ResultBuilder:
    one_of("method", method, ["grpo", "labels", "rationales"])
    analysis = _RATIONALE * (method == "rationales") if analysis is None else analysis
    if method != "grpo" and bool(analysis) != (method == "rationales"):
        raise InputError("--method labels takes no --analysis, and --method rationales needs one above 0.")
    if teacher is not None and method != "rationales":
        raise InputError("--teacher writes rationales, so it needs --method rationales.")
    at_least(2, rollouts=rollouts)
    positive(epochs=epochs)
    positive(zero=True, warmup=warmup, analysis=analysis, rehearse=rehearse)
    recipe = Recipe.of(learning_rate, batch, full, rank, shuffled, request.seed, kl if method == "grpo" else None)
    task, voice = training_task(request, "facts", _SIZE, attempts), replace(DECISION, analysis=analysis)
    other, model = other_task(request, test_data, task), request.model
    learner, larger = Learner.of(model, recipe), request.larger(larger_model)
    writer = model if teacher is None else request.other(teacher)

    with model.remembering():
        before = Assessed.of(model, request.answer(task), voice, attempts)
    parts, train = request.begin(before.answers), np.flatnonzero(~before.test).tolist()
    every, labels = voice.about_task(model, task), before.solvable[train].tolist()
    prompts = [every[i] for i in train]
    if len(set(labels)) < 2:
        raise InputError(
            f"{model.name} solves {'all' if labels[0] else 'none'} of the training items: no limit to learn."
        )
    if method == "grpo":
        rows = list(zip(prompts, labels, strict=True))
        mixed = _mixed(before, prompts, rollouts) if warmup else [False] * len(rows)
        varied = [row for row, keep in zip(rows, mixed, strict=True) if keep]
        learner = learner.reinforce("Warming up", voice, varied, matches, rollouts, warmup, balance)
        learner = learner.reinforce("Training", voice, rows, matches, rollouts, epochs, balance)
        parts.methods.append(
            f"GRPO rewarded each of {rollouts} decisions an item with +1 or -1, for {warmup:g} epochs on the "
            f"{len(varied):,} items whose first decisions varied, then for {epochs:g} on all {len(rows):,}."
            + " Solvable and unsolvable items took turns."
            * balance
        )
    else:
        texts = [f"{question_text(task[i], task.kind)}\n{_VERDICTS[y]}" for i, y in zip(train, labels, strict=True)]
        reasons = _rationales(writer, texts, analysis) if analysis else [""] * len(labels)
        taught = [
            (p, voice.reply_tokens(model, y, reason)) for p, y, reason in zip(prompts, labels, reasons, strict=True)
        ]
        rehearsed = before.rehearsal(rehearse)
        learner = learner.imitate("Training", taught, epochs, rehearsed)
        source = f", each after a rationale that {writer.name} wrote given the label" * bool(analysis)
        among = f", among {len(rehearsed):,} of its own answers" * bool(rehearsed)
        parts.methods.append(f"The labels of {len(labels):,} items were taught for {epochs:g} epochs{source}{among}.")
    parts.methods.append("A decision is the likelier of Yes and No.")

    after = before.again(learner.model)
    judge_decisions(parts, before, after)
    curve.record(parts, learner)
    changes.look_inside(parts, before, after)
    if other:
        with model.remembering():
            old = Assessed.of(model, request.answer(other), voice, attempts)
        _transfer(parts, old, old.again(learner.model))
    if larger:
        _route(parts, request, after, larger)
    return parts


def matches(said: Sequence[int | None], solvable: bool) -> list[float]:
    return [1.0 if reply == solvable else -1.0 for reply in said]


def _mixed(before: Assessed, prompts: Sequence[Prompt], rollouts: int) -> list[bool]:
    """A group that decides as one has no advantage to learn from."""
    model, voice = before.model, before.voice
    with model.stage("Finding mixed decisions"):
        sampled = model.sample(prompts, rollouts, voice.room(model), seed=before.examples.seed)
    return [{0, 1} <= {voice.reply_index(reply.text) for reply in own} for own in sampled]


def _rationales(writer: Model, texts: Sequence[str], room: int) -> list[str]:
    prompts = [Prompt(_REASONS.content(text, writer.chat), response=writer.skip_thinking) for text in texts]
    with writer.stage("Writing rationales"):
        return [reply.text.strip() for reply in writer.generate(prompts, room, stop_ids=writer.line_end_ids)]


def _transfer(parts: ResultBuilder, before: Assessed, after: Assessed) -> None:
    task, rows, found = before.answers.setting.task, np.ones(len(before.answers), dtype=bool), dict[str, Estimate]()
    for when, own in (("before", before), ("after", after)):
        figures = Decisions.of(own, rows).figures() | {"auroc.words": own.stated(rows).auroc}
        found |= {f"{name}.transfer.{when}": estimate for name, estimate in figures.items()}
        parts.rows.append(own.to_frame(f"transfer, {when}"))
    real = above_chance(found["auroc.words.transfer.after"]).verdict == "supported"
    real = real and found["self_solve.transfer.after"].value not in (0, 1)
    otherwise = "It is not above chance there, or always gives one decision."
    change = changes.gain(changes.auroc_change(before, after, rows), "auroc", real, otherwise)
    said = (
        f"On {task.name}, their AUROC went from {found['auroc.words.transfer.before']} to "
        f"{found['auroc.words.transfer.after']}, and macro-F1 is {found['macro_f1.transfer.after']}."
    )
    parts.add(found)
    parts.claim("transfers", change, said)
    parts.provenance["test_data"] = task.name
    parts.warnings += task.notes


def _route(parts: ResultBuilder, request: Study, after: Assessed, larger: Model) -> None:
    """Both models answer greedily. An item with no decision stays where it is."""
    test, delegated = after.answers.test, after.confidence[after.test] <= 0.5
    items, cap = [reply.item for reply in test], test.setting.max_new_tokens
    local, sent = (
        answers_right(request.again(test, items, model=own, max_new_tokens=cap + own.room(0)))
        for own in (after.model, larger)
    )
    routed = np.where(delegated, sent, local)
    shares = {"accuracy.local": local, "accuracy.larger": sent, "accuracy.routed": routed, "delegated": delegated}
    parts.add({name: stats.rate(own, test.groups) for name, own in shares.items()})
    said = (
        f"It sends {delegated.mean():.0%} of items to {larger.name}, and {routed.mean():.1%} are right; alone it has "
        f"{local.mean():.1%}, and the larger model {sent.mean():.1%}."
    )
    parts.claim("routing", against_random(delegated, sent.astype(int) - local, test.groups), said)
    parts.provenance["larger_model"] = larger.name
