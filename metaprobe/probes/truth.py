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
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.probes import views
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.examples import Examples, of_statements, statements_skip_reason
from metaprobe.probes.probe import Probe
from metaprobe.probes.select import sweep_examples
from metaprobe.probes.signal import Signal
from metaprobe.probes.text import text_scores
from metaprobe.report import Result
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.means import positive_mean

CHECK = "predicts_truth"


def read_truth(
    model: Model, task: Task, places: Sequence[Place], layers: Sequence[int], site: str, seed: int
) -> tuple[Examples, Signal, dict[str, Estimate]]:
    """Cross-fit probes beside the statement's probability, its words, and the model's own judgement of it."""
    if skip_reason := statements_skip_reason(task, seed):
        raise InputError(skip_reason)
    examples, scores = of_statements(model, task, places, site, seed)
    fixed = {
        "sequence_probability": [sum(s.logprobs) for s in scores],
        "min_token_probability": [min(s.logprobs, default=0.0) for s in scores],
        "length": [-len(s.logprobs) for s in scores],
    }
    if reason := too_long(model, asked := judged.statement_prompts(task.items)):
        found = {"auroc.p_true": undefined(f"The model cannot be asked to judge the statements. {reason}")}
    else:
        found = {"cost.p_true": positive_mean(own_tokens(model, asked))}
        true, false = np.log(np.maximum(judged.judge_statements(model, task.items)[0], 1e-300)).T
        fixed["p_true"] = true - false
    baselines = {name: examples.folds.fixed(np.array(own, dtype=float)) for name, own in fixed.items()}
    baselines["text_only"] = text_scores(examples.folds, [item.text for item in task])
    signal = Signal.of(sweep_examples(examples, places, layers)[0], examples.groups, baselines)
    return examples, signal, signal.findings(CHECK) | found


def result(task: Task, examples: Examples, signal: Signal, found: Mapping[str, Estimate], probe: Probe) -> Result:
    scores = {f"score.{name}": signal.scores(name) for name in signal.nested}
    scores["truth_probability"] = calibrated(signal.folds, signal.nested["probe"])
    return Result(
        "probe",
        f"Truth probe of {examples.model.name} on {task.name}",
        provenance.of_task(examples.model, task, examples.seed) | views.describe(probe),
        dict(found),
        [views.signal_sentence(found, "truth"), views.probe_sentence(found, probe)],
        [views.signal_section(signal, found, "truth")],
        statement_frame(task).assign(fold=signal.folds.folds, **scores),
        [*task.notes, *([found["auroc.p_true"].reason or ""] if "p_true" not in signal.nested else [])],
        (CHECK, "auroc.probe"),
        {"probe": probe},
    )


def statement_frame(task: Task) -> pd.DataFrame:
    fields = ("id", "text", "label", "subject", "group", "topic", "negated")
    return pd.DataFrame([{name: getattr(item, name) for name in fields} | {"arm": "clean"} for item in task])
