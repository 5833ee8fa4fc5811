"""Where is the truth of a statement readable, and does a probe add to what the model says of it?"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from metaprobe import provenance
from metaprobe.answers import Place
from metaprobe.confidence import judged
from metaprobe.confidence.baselines import own_tokens
from metaprobe.data.items import Task
from metaprobe.engine.choices import too_long
from metaprobe.engine.model import Scores
from metaprobe.probes import views
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.probe import Probe
from metaprobe.probes.text import text_scores
from metaprobe.report import Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.means import positive_mean

CHECK = "predicts_truth"


def read_truth(
    examples: Examples, scores: Sequence[Scores], places: Sequence[Place], layers: Sequence[int]
) -> tuple[CrossFittedProbe, dict[str, Estimate]]:
    """Cross-fit probes beside the statement's probability, its words, and the model's own judgement of it."""
    model, items = examples.model, examples.items
    fixed = {
        "sequence_probability": [sum(s.logprobs) for s in scores],
        "min_token_probability": [min(s.logprobs, default=0.0) for s in scores],
        "length": [-len(s.logprobs) for s in scores],
    }
    if reason := too_long(model, asked := judged.statement_prompts(items)):
        findings = {"auroc.p_true": undefined(f"The model cannot be asked to judge the statements. {reason}")}
    else:
        findings = {"cost.p_true": positive_mean(own_tokens(model, asked))}
        true, false = np.log(np.maximum(judged.judge_statements(model, items)[0], 1e-300)).T
        fixed["p_true"] = true - false
    baselines = {name: examples.folds.fixed(np.array(values, dtype=float)) for name, values in fixed.items()}
    baselines["text_only"] = text_scores(examples.folds, [item.text for item in items])
    signal = CrossFittedProbe.of(examples, places, layers=layers).beside(baselines)
    return signal, signal.findings(CHECK) | findings


def result(task: Task, signal: CrossFittedProbe, findings: Mapping[str, Estimate], probe: Probe) -> Result:
    """The report of a truth probe."""
    report = ResultBuilder(dict(findings), {CHECK: views.signal_sentence(findings, "truth")})
    report.provenance = provenance.of_task(signal.examples.model, task, signal.examples.seed)
    report.warnings += task.notes
    if "p_true" not in signal.baselines:
        report.warnings.append(findings["auroc.p_true"].reason or "")
    views.add_probe(report, signal, probe)
    scores = {f"score.{name}": signal.scores(name) for name in signal.nested}
    scores["truth_probability"] = calibrated(signal.folds, signal.nested["probe"])
    report.rows.append(statement_frame(task).assign(fold=signal.folds.folds, **scores))
    return report.result("probe", f"Truth probe of {probe.model} on {task.name}")


def statement_frame(task: Task) -> pd.DataFrame:
    fields = ("id", "text", "label", "subject", "group", "topic", "negated")
    return pd.DataFrame([{name: getattr(item, name) for name in fields} | {"arm": "clean"} for item in task])
