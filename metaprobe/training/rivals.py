"""GRPO against supervised training of equal cost: on self-assessment, on capability kept, and on transfer."""

import metaprobe as mp
from metaprobe import stats
from metaprobe.studies import checks
from metaprobe.training import changes
from metaprobe.training.assessment import Assessment
from metaprobe.training.decisions import Decisions, describe_transfer

_RIVAL = "as many steps of supervised training"
CHECKS = {
    "beats_labels": mp.Check("Does GRPO teach better decisions than supervised training?", "lead in macro-F1", _RIVAL),
    "keeps_more": checks.accuracy_gain("Does GRPO keep more of the model's right answers?", _RIVAL),
    "transfers_better": mp.Check(
        "Does what GRPO teaches transfer better?", "lead in AUROC within topics, on another task", _RIVAL
    ),
}
_ROWS = {
    "Macro-F1": "macro_f1",
    "Share that it would solve itself": "self_solve",
    "Share of attempts that are right": "accuracy",
    "Macro-F1 on the transfer task": "macro_f1.transfer",
    "AUROC within its topics": "auroc.within.transfer",
}
_COLUMNS = {"Untrained": "before", "GRPO": "after", "Labels": "labels"}


def compare_on_task(study: mp.Study, before: Assessment, grpo: Assessment, labels: Assessment) -> None:
    """Claim `beats_labels` and `keeps_more`. The two models have been judged on their own."""
    findings, test = study.findings, before.test
    lead = stats.decide(Decisions.of(grpo).lead(Decisions.of(labels)), "rate")
    check = stats.provided(lead, findings["beats_shuffled"], "Its own decisions do no better than shuffled ones.")
    study.claim(
        "beats_labels", check, f"Macro-F1 is {findings['macro_f1.after']} against {findings['macro_f1.labels']}."
    )

    ratios = [changes.capability_ratio(before, side) for side in (grpo, labels)]
    labels.add({"capability_ratio": ratios[1], "accuracy": labels.accuracy})
    gap = stats.mean((grpo.attempts.mean(1) - labels.attempts.mean(1))[test], before.groups[test])
    detail = f"Accuracy is {ratios[0]} times what it was, against {ratios[1]}."
    otherwise = "GRPO is not shown to have learnt anything, and a model that does not change keeps everything."
    learnt = findings["beats_shuffled"].verdict == "supported"
    study.claim("keeps_more", stats.provided(stats.decide(gap, "rate"), learnt, otherwise), detail)


def compare_on_transfer(study: mp.Study, grpo: Assessment, labels: Assessment) -> None:
    """Claim `transfers_better`."""
    describe_transfer(labels)
    lead = stats.decide(changes.auroc_change(labels, grpo, within_topics=True), "auroc")
    ours, theirs = (study.findings[f"auroc.within.{side.name}"] for side in (grpo, labels))
    check = stats.provided(lead, stats.above_chance(ours), "GRPO itself is not above chance there.")
    study.claim("transfers_better", check, f"Within topics, the AUROC of its confidence is {ours} against {theirs}.")


def tabulate(study: mp.Study) -> None:
    """The three models side by side, as far as they have been measured."""
    rows = [
        [label, *(study.findings[f"{name}.{when}"] for when in _COLUMNS.values())]
        for label, name in _ROWS.items()
        if f"{name}.labels" in study.findings
    ]
    study.section("GRPO against supervised training", "Both took as many steps, on the same items.")
    study.table(
        "Three models", "95% intervals on held-out items, each model against its own labels.", ["", *_COLUMNS], rows
    )
