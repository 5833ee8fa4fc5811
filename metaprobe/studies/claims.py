"""Claims that several studies make: that failure can be read, and that a behaviour follows it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.causal.cases import Cases
from metaprobe.confidence.outputs import output_scores
from metaprobe.data.prompts import question_text
from metaprobe.errors import TooLittleData
from metaprobe.probes.crossfitted import CrossFittedProbe, failures
from metaprobe.probes.surface import Surface
from metaprobe.probes.tracking import gain_over
from metaprobe.studies.charts import auroc_forest
from metaprobe.studies.context import Study


def surface(answers: Answers, with_replies: bool = False) -> Surface:
    """Baselines for failure on `answers` that need no model: from the questions, and `with_replies` from those too.

    Raises `TooLittleData` if there are too few failures or successes to fit them.
    """
    examples = failures(answers)
    if reason := examples.folds.skip_reason("failures", "successes"):
        raise TooLittleData(reason)
    fields = [[question_text(reply.item, answers.setting.task.kind) for reply in answers]]
    if with_replies:
        fields.append([reply.reading.final or "" for reply in answers])
    return Surface.of(examples.folds, examples.items, *fields)


def probe_cases(study: Study, cases: Cases, at: Sequence[Place] | None = None) -> CrossFittedProbe:
    """The `study`'s probe for failure in the `cases`' own prompts, `at` some of their tokens or by default all."""
    return study.probe(replace(failures(cases.answers), read=cases.activations), at or list(cases.tokens))


def claim_readable(
    study: Study, probe: CrossFittedProbe, text: Surface, outputs: Mapping[str, np.ndarray] | None = None
) -> None:
    """Claim the `study`'s `readable`: what the `probe` adds to the baselines from the `text`.

    Where there are token-probability `outputs`, what it adds to those as well is `readable.beyond_output`.
    """
    folds, groups, scores = probe.folds, probe.groups, probe.nested["probe"]
    textual = text.against(scores)
    gain = gain_over(folds, groups, scores, textual)
    study.add(gain.findings("readable"))
    detail, drawn = gain.sentence("The probe"), {"probe": gain.alone, "text": gain.baselines}
    if outputs:
        beyond = gain_over(folds, groups, scores, textual | {name: folds.fixed(x) for name, x in outputs.items()})
        study.add({"readable.beyond_output": beyond.check} | beyond.findings("readable.beyond_output"))
        detail += f" Text and token probabilities reach {beyond.baselines}, to which the probe adds {beyond.check}."
        drawn["text and token probabilities"] = beyond.baselines
    study.claim("readable", gain.check, detail)
    about = (
        "The text stands for a classifier of its words, its length, numbers and topic, and an imitation of the probe."
    )
    study.section("Can we read it?", about, auroc_forest("Predicting failure", drawn, list(drawn)[1:]))


def claim_follows(study: Study, check: str, answers: Answers, doubt: np.ndarray, text: Surface, label: str) -> None:
    """Claim the `study`'s `check`: what `doubt` adds to the baselines from the `text`, for failure on `answers`.

    `label` names the doubt at the start of a sentence, as in "Its stated confidence".
    """
    score = text.folds.fixed(doubt)
    gain = gain_over(text.folds, answers.groups, score, text.against(score))
    study.add(gain.findings(check))
    study.claim(check, gain.check, gain.sentence(label))


def gap_at_equal_probability(values: np.ndarray, first: np.ndarray, answers: Answers) -> stats.Estimate:
    """The mean of `values` where `first` holds − that elsewhere, among `answers` of equal token probability.

    Any change of prompt flips the narrowest answers first, and those are more often wrong.
    """
    scores = output_scores(answers)
    margins = [scores["sequence_probability"], scores["min_token_probability"]]
    return stats.adjusted_gap(values, first, margins, answers.groups)
