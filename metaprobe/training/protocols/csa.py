"""Capability Self-Assessment: train a model to choose between solving and delegating (Yang et al.).

Labels come from the model's own attempts, and are made again from the trained model to test it.
"""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

import metaprobe as mp
from metaprobe import stats
from metaprobe.data.bundled import MIX
from metaprobe.studies import checks
from metaprobe.studies.toolkit import DECISION, LargerModel, against_random, at_least, one_of, question_text
from metaprobe.training import changes, decisions, options, rivals
from metaprobe.training.assessment import Assessment
from metaprobe.training.learner import Learner, Lesson
from metaprobe.training.record import record_training
from metaprobe.training.tasks import hold_out_topics, training_task, transfer_task

CHECKS = {
    "learns_limits": mp.Check(
        "Does it choose better between solving and delegating?",
        "rise in macro-F1",
        "the untrained model",
        "learn which items to delegate",
    ),
    "beats_shuffled": mp.Check(
        "Do its decisions follow the item, and not only its topic?",
        "lead in macro-F1",
        "the same decisions permuted within each topic",
    ),
    "beats_probe": mp.Check("Do its decisions beat a probe?", "lead in macro-F1", "a probe of the untrained model"),
    "transfers": mp.Check(
        "Did its verbalised confidence also improve on another task?",
        "rise in AUROC within topics",
        "the untrained model",
        "judge itself better on another task",
    ),
    "routing": checks.accuracy_gain(
        "Does it help to send the items that it delegates to the larger model?", "sending as many at random"
    ),
    **rivals.CHECKS,
    **changes.CHECKS,
}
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
    hold_out: options.HoldOut = None,
    test_data: options.TestData = None,
    larger_model: LargerModel = None,
    analysis: Annotated[int | None, "The cap on a line of analysis before it decides. 0, or 16 for rationales."] = None,
    teacher: Annotated[Any, "The model that writes the rationales. By default, the one in training."] = None,
    warmup: Annotated[float, "GRPO's first passes, over the items on which its decisions vary."] = 0.0,
    epochs: options.Epochs = 2.0,
    rehearse: options.Rehearse = 0.0,
    rollouts: options.Rollouts = 16,
    kl: options.Kl = 0.5,
    balance: Annotated[bool, "Give each step as many solvable as unsolvable items."] = True,
    against_labels: Annotated[bool, "Compare GRPO with as many steps on labels, unless there is an analysis."] = True,
    inside: options.Inside = True,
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
    by_grpo = method == "grpo"
    recipe = tuning.recipe(study.seed, shuffled, kl if by_grpo else 0.0, sampled=by_grpo and analysis > 0)
    task, held_out = hold_out_topics(study, training_task(study, MIX, _SIZE, attempts), hold_out)
    other = transfer_task(study, test_data, task, held_out)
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
    classes = [label for _, label in rows] if balance else None
    rival = None

    def imitate(student: Learner, label: str, epochs: float, reasons: list[str], rehearsed: list[Lesson]) -> Learner:
        taught = [(p, prompt.reply_tokens(model, y, reason)) for (p, y), reason in zip(rows, reasons, strict=True)]
        return student.imitate(label, taught, epochs, rehearsed, classes)

    if by_grpo:
        mixed = _mixed(before, rows, rollouts) if warmup else []
        grpo = options.Grpo(prompt, options.matches, rollouts, balance, centred=balance)
        learner = learner.reinforce("Warming up", mixed, warmup, grpo).reinforce("Training", rows, epochs, grpo)
        study.methods.append(
            f"GRPO rewarded each of {rollouts} decisions an item with +1 or -1, for {epochs:g} epochs on the "
            f"{len(rows):,} training items."
        )
        if warmup:
            study.methods.append(f"First came {warmup:g} epochs on the {len(mixed):,} whose decisions varied.")
        if prompt.single_tokens(model):
            centred = " The KL penalty was to the untrained model with its bias removed." if balance and kl else ""
            study.methods.append(f"Each step was the mean over all such groups, with none sampled.{centred}")
        if against_labels and not analysis:
            as_long = len(learner.log) * recipe.batch * model.processes / len(rows)
            student = Learner.of(model, tuning.recipe(study.seed, shuffled))
            rival = imitate(student, "Training on labels", as_long, [""] * len(rows), []).model
            study.methods.append(
                "For comparison, another copy was taught the labels for as many steps, at a peak learning rate of "
                f"{student.recipe.learning_rate:g}."
            )
    else:
        reasons = _rationales(writer, before) if analysis else [""] * len(rows)
        rehearsed = before.rehearsal(rehearse)
        learner = imitate(learner, "Training", epochs, reasons, rehearsed)
        source = f", each after a rationale that {writer.name} wrote given the label" if analysis else ""
        among = f", among {len(rehearsed):,} of its own answers" if rehearsed else ""
        study.methods.append(f"The labels of {len(rows):,} items were taught for {epochs:g} epochs{source}{among}.")
    if balance and (by_grpo or not rehearse):
        study.methods.append("Solvable and unsolvable items took turns.")
    study.methods.append("A decision is the likelier of Yes and No.")
    _test(study, before, learner, rival, other, larger, inside)


def _test(
    study: mp.Study,
    before: Assessment,
    learner: Learner,
    rival: mp.Model | None,
    other: mp.Task | None,
    larger: mp.Model | None,
    inside: bool,
) -> None:
    """Claim `CHECKS` of the trained model, beside any `rival` that was taught labels."""
    after = before.again(learner.model, whole=inside)
    labels = before.again(rival, "labels", whole=False) if rival else None
    decisions.judge_decisions(study, before, after, labels)
    record_training(study, learner)
    changes.compare_models(study, before, after, inside)
    if labels:
        rivals.compare_on_task(study, before, after, labels)
    if other:
        untrained = Assessment.of(study, other, before.prompt, before.attempts.shape[1], transfer=True)
        trained = untrained.again(learner.model)
        decisions.judge_transfer(study, untrained, trained)
        if rival:
            rivals.compare_on_transfer(study, trained, untrained.again(rival, "labels"))
    if labels:
        rivals.tabulate(study)
    if larger:
        _route(study, after, labels, larger)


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


def _route(study: mp.Study, after: Assessment, labels: Assessment | None, larger: mp.Model) -> None:
    """Claim `routing`. All models answer greedily, and an item with no decision stays where it is."""
    test = after.answers.test
    items, cap = [reply.item for reply in test], test.setting.max_new_tokens

    def right(model: mp.Model) -> np.ndarray:
        return study.again(test, items, model=model, max_new_tokens=cap + model.room(0)).right

    def routed(side: Assessment, suffix: str) -> tuple[stats.Estimate, dict[str, np.ndarray]]:
        delegated, local = side.confidence[side.test] <= 0.5, right(side.model)
        shares = {"accuracy.local": local, "accuracy.routed": np.where(delegated, sent, local), "delegated": delegated}
        study.add({name + suffix: stats.rate(flags, test.groups) for name, flags in shares.items()})
        rows = test.to_frame()[["id", "text", "topic", "fold"]].assign(arm=f"routed, {side.when}")
        study.rows.append(rows.assign(delegated=delegated, right_locally=local, right_if_delegated=sent))
        return against_random(delegated, sent.astype(int) - local, test.groups), shares

    sent = right(larger)
    check, shares = routed(after, "")
    gap = stats.mean(sent.astype(int) - shares["accuracy.local"], test.groups)
    study.add({"accuracy.larger": stats.rate(sent, test.groups), "larger_model_lead": gap})
    if labels:
        study.add({"routing.labels": routed(labels, ".labels")[0]})
    if stats.decide(gap, "rate").verdict != "supported":
        study.warnings.append(
            f"{larger.name} is not shown to answer better ({gap}), so routing has little to gain. Give another "
            "--larger-model."
        )
    share = {name: f"{flags.mean():.1%}" for name, flags in shares.items()}
    detail = (
        f"It sends {share['delegated']} of items to {larger.name}, and {share['accuracy.routed']} are right; alone it "
        f"has {share['accuracy.local']}, and the larger model {sent.mean():.1%}."
    )
    study.claim("routing", check, detail)
    study.provenance["larger_model"] = larger.name
