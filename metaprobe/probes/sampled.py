"""Probes that learn from the model's samples: P(IK) and the semantic-entropy probe."""

from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.confidence.baselines import Baselines
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.report import Section, Table
from metaprobe.stats.estimate import Estimate, undefined

_LABELS = {"p_ik": "P(IK)", "semantic_entropy_probe": "semantic-entropy probe"}


def sampled_probes(
    signal: CrossFittedProbe, sampled: Baselines, n: int
) -> tuple[dict[str, Estimate], dict[str, np.ndarray], Section]:
    """Findings, each item's held-out scores, and their section. Neither probe sees whether the reply was right."""
    folds, entropy = signal.folds.folds, sampled.scores["semantic_entropy"]
    # Half the largest possible entropy: a threshold that no item has a say in.
    tasks = {"semantic_entropy_probe": (Folds(entropy > np.log(n) / 2, folds), entropy, signal.swept.places)}
    findings = {"auroc.p_ik": undefined("Grading samples needs a reference answer for every item.")}
    if sampled.share_right is not None:
        wrong = 1 - sampled.share_right
        tasks = {"p_ik": (Folds(wrong > 0.5, folds, wrong), wrong, ["last"]), **tasks}
    scores, rows, groups = {}, [], signal.groups
    for name, (split, target, where) in tasks.items():
        if reason := split.skip_reason("items with a high target", "with a low one"):
            findings[f"auroc.{name}"] = undefined(reason)
            continue
        examples = replace(signal.examples, folds=split, estimator=None)  # the papers' probes are linear
        nested = CrossFittedProbe.of(examples, where, layers=signal.swept.layers).nested["probe"]
        scores[name] = split.held_out(nested)
        measures = {
            f"{name}.auroc_target": split.auroc(groups, nested),
            f"{name}.correlation": stats.rank_correlation(scores[name], target, groups=groups),
            f"auroc.{name}": signal.folds.auroc(groups, nested),
            f"probe_minus.{name}": signal.folds.auroc(groups, signal.nested["probe"], nested),
        }
        findings |= measures
        rows.append([_LABELS[name], *map(str, measures.values())])
    findings |= stats.holm({name: e for name, e in findings.items() if name.startswith("probe_minus.")})
    text = (
        f"P(IK) reads the prompt's last token, and is fitted to the share of {n} samples that are right. The "
        "semantic-entropy probe is fitted to whether their entropy passes half its maximum, and so needs no grades. "
        "Both need samples only while they are fitted."
    )
    text += "".join(f" No {label}: {e.reason}" for n, label in _LABELS.items() if (e := findings[f"auroc.{n}"]).reason)
    columns = ["Probe", "AUROC on its target", "Rank correlation with it", "AUROC on errors", "Error probe − this"]
    table = Table("Probes fitted to samples", "Held out, with 95% intervals.", columns, rows)
    return findings, scores, Section("Can it learn from samples?", text, (), [table] if rows else [])
