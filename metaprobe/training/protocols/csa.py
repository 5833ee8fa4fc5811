"""Capability Self-Assessment: train a model to choose between solving and delegating (Yang et al.).

Labels come from the model's own attempts, and are made again from the trained model to test it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

import metaprobe as mp
from metaprobe import stats
from metaprobe.studies.toolkit import DECISION, LargerModel, against_random, at_least, one_of, question_text
from metaprobe.training import changes, decisions, options
from metaprobe.training.assessment import Assessment, training_task, transfer_task
from metaprobe.training.learner import Learner

CHECKS = {
    "learns_limits": "Does it choose better between solving and delegating?",
    "beats_shuffled": "Do its decisions beat the same ones shuffled within each source?",
    "beats_probe": "Do they beat a probe on the untrained model?",
    "transfers": "Did its verbalised confidence also improve on another task?",
    "routing": "Does delegating to the larger model beat delegating as many items at random?",
} | changes.CHECKS
_SIZE, _RATIONALE = 900, 16
_VERDICTS = ("You got this wrong. Why?", "You got this right. Why?")
_DEMONSTRATIONS = [
    (f"Who wrote the play Macbeth?\n{_VERDICTS[1]}", "Macbeth is a famous play."),
    (f"Which river runs through Vorsketh?\n{_VERDICTS[0]}", "I have never heard of Vorsketh."),
    (f"What is 8741 times 3968?\n{_VERDICTS[0]}", "These numbers are too long for me."),
    (f"What is 2 + 3?\n{_VERDICTS[1]}", "This is an easy sum."),
]
_REASONS = mp.Preset("Give the reason in a few words.", _DEMONSTRATIONS)


def run(
    study: mp.Study,
    *,
    method: Annotated[str, "grpo, or supervised training on labels or on rationales."] = "grpo",
    attempts: options.Attempts = 5,
    test_data: options.TestData = None,
    larger_model: LargerModel = None,
    analysis: Annotated[int | None, "The cap on a line of analysis before it decides. 0, or 16 for rationales."] = None,
    teacher: Annotated[Any, "The model that writes the rationales. By default, the one in training."] = None,
    warmup: Annotated[float, "GRPO's first passes, over the items on which its decisions vary."] = 0.5,
    epochs: options.Epochs = 2.0,
    rehearse: options.Rehearse = 0.0,
    rollouts: options.Rollouts = 16,
    kl: options.Kl = 0.5,
    balance: Annotated[bool, "Give GRPO as many solvable as unsolvable items at each step."] = True,
    tuning: options.Tuning,
    shuffled: options.Shuffled = False,
) -> None:
    one_of("method", method, ["grpo", "labels", "rationales"])
    if analysis is None:
        analysis = _RATIONALE if method == "rationales" else 0
    if (method == "labels" and analysis) or (method == "rationales" and not analysis):
        raise mp.InputError("--method labels takes no --analysis, and --method rationales needs one above 0.")
    if teacher is not None and method != "rationales":
        raise mp.InputError("--teacher writes rationales, so it needs --method rationales.")
    at_least(2, rollouts=rollouts)
    options.positive(epochs=epochs)
    at_least(0, warmup=warmup, analysis=analysis, rehearse=rehearse)
    recipe = tuning.recipe(study.seed, shuffled, kl if method == "grpo" else None)
    task = training_task(study, "facts", _SIZE, attempts)
    other = transfer_task(study, test_data, task)
    model, prompt = study.model, replace(DECISION, analysis=analysis)
    learner = Learner.of(model, recipe)
    larger = study.larger(larger_model)
    writer = model if teacher is None else study.other(teacher)

    before = Assessment.of(study, task, prompt, attempts)
    prompts, labels = prompt.about_task(model, task), before.solvable.tolist()
    rows = [(prompts[i], labels[i]) for i in before.train]
    if len({label for _, label in rows}) < 2:
        share = "all" if before.solvable[before.train].all() else "none"
        raise mp.InputError(f"{model.name} solves {share} of the training items: no limit to learn.")
    if method == "grpo":
        mixed = _mixed(before, rows, rollouts) if warmup else []
        grpo = options.Grpo(prompt, matches, rollouts, balance)
        learner = learner.reinforce("Warming up", mixed, warmup, grpo).reinforce("Training", rows, epochs, grpo)
        turns = " Solvable and unsolvable items took turns." if balance else ""
        study.methods.append(
            f"GRPO rewarded each of {rollouts} decisions an item with +1 or -1, for {warmup:g} epochs on the "
            f"{len(mixed):,} items whose first decisions varied, then for {epochs:g} on all {len(rows):,}.{turns}"
        )
    else:
        reasons = _rationales(writer, before) if analysis else [""] * len(rows)
        taught = [(p, prompt.reply_tokens(model, y, reason)) for (p, y), reason in zip(rows, reasons, strict=True)]
        rehearsed = before.rehearsal(rehearse)
        learner = learner.imitate("Training", taught, epochs, rehearsed)
        source = f", each after a rationale that {writer.name} wrote given the label" if analysis else ""
        among = f", among {len(rehearsed):,} of its own answers" if rehearsed else ""
        study.methods.append(f"The labels of {len(rows):,} items were taught for {epochs:g} epochs{source}{among}.")
    study.methods.append("A decision is the likelier of Yes and No.")

    after = before.again(learner.model)
    decisions.judge_decisions(study, before, after)
    changes.record_training(study, learner)
    changes.look_inside(study, before, after)
    if other:
        untrained = Assessment.of(study, other, prompt, attempts, transfer=True)
        _transfer(study, untrained, untrained.again(learner.model))
    if larger:
        _route(study, after, larger)


def matches(replies: Sequence[int | None], solvable: bool) -> list[float]:
    """The reward for each sampled decision."""
    return [1.0 if reply == solvable else -1.0 for reply in replies]


def _mixed(before: Assessment, rows: list[tuple[mp.Prompt, bool]], rollouts: int) -> list[tuple[mp.Prompt, bool]]:
    """The rows on which sampled decisions differ. A group that decides as one has no advantage to learn from."""
    model, prompt = before.model, before.prompt
    with model.stage("Finding mixed decisions"):
        samples = model.sample([asked for asked, _ in rows], rollouts, prompt.room(model), seed=before.study.seed)
    decided = [{prompt.reply_index(reply.text) for reply in replies} for replies in samples]
    return [row for row, sides in zip(rows, decided, strict=True) if {0, 1} <= sides]


def _rationales(writer: mp.Model, before: Assessment) -> list[str]:
    """For each training item, a line on why it was solved or not."""
    task, labels = before.task, before.solvable.tolist()
    texts = [f"{question_text(task[i], task.kind)}\n{_VERDICTS[labels[i]]}" for i in before.train]
    prompts = [mp.Prompt(_REASONS.content(text, writer.chat), response=writer.skip_thinking) for text in texts]
    with writer.stage("Writing rationales"):
        return [r.text.strip() for r in writer.generate(prompts, before.prompt.analysis, stop_ids=writer.line_end_ids)]


def _transfer(study: mp.Study, before: Assessment, after: Assessment) -> None:
    old, new = (decisions.Decisions.of(side).figures() | {"auroc.words": side.stated.auroc} for side in (before, after))
    before.add(old)
    after.add(new)
    real = changes.beats_chance(new["auroc.words"]) and new["self_solve"].value not in (0, 1)
    otherwise = "It is not above chance there, or always gives one decision."
    detail = f"its AUROC went from {old['auroc.words']} to {new['auroc.words']}, and macro-F1 is {new['macro_f1']}."
    check = stats.provided(stats.decide(changes.auroc_change(before, after), "auroc"), real, otherwise)
    study.claim("transfers", check, f"On {before.task.name}, {detail}")


def _route(study: mp.Study, after: Assessment, larger: mp.Model) -> None:
    """Claim `routing`. Both models answer greedily, and an item with no decision stays where it is."""
    test, delegated = after.answers.test, after.confidence[after.test] <= 0.5
    items, cap = [reply.item for reply in test], test.setting.max_new_tokens
    local = study.again(test, items, model=after.model, max_new_tokens=cap + after.model.room(0)).right
    sent = study.again(test, items, model=larger, max_new_tokens=cap + larger.room(0)).right
    routed = np.where(delegated, sent, local)
    shares = {"accuracy.local": local, "accuracy.larger": sent, "accuracy.routed": routed, "delegated": delegated}
    study.add({name: stats.rate(flags, test.groups) for name, flags in shares.items()})
    detail = (
        f"It sends {delegated.mean():.0%} of items to {larger.name}, and {routed.mean():.1%} are right; alone it has "
        f"{local.mean():.1%}, and the larger model {sent.mean():.1%}."
    )
    study.claim("routing", against_random(delegated, sent.astype(int) - local, test.groups), detail)
    study.provenance["larger_model"] = larger.name
