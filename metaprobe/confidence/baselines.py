"""The baselines that go beyond the reply's own token scores, each with what it costs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

import numpy as np

from metaprobe.answers import Answers
from metaprobe.confidence import judged
from metaprobe.confidence.samples import cluster, disagreement, resample, semantic_entropy
from metaprobe.engine.choices import too_long
from metaprobe.engine.entailment import Entailment
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt


@dataclass
class Baselines:
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # each rises with the chance of error
    tokens: dict[str, np.ndarray] = field(default_factory=dict)  # read or written for each item, beyond its reply
    share_right: np.ndarray | None = None  # of each item's samples
    warnings: list[str] = field(default_factory=list)

    def ask(self, model: Model, name: str, prompts: list[Prompt], spent: np.ndarray | int = 0) -> None:
        """Add a P(True) baseline, or a warning if its prompts do not fit. `spent` tokens went into the prompts."""
        if reason := too_long(model, prompts):
            self.warnings.append(f"The baseline {name} was left out. {reason}")
        else:
            self.scores[name] = judged.odds_of_false(model, prompts)
            self.tokens[name] = own_tokens(model, prompts) + spent


def further_baselines(answered: Answers, samples: int = 0, nli: Entailment | None = None) -> Baselines:
    """P(True) and the choice's probability, and with `samples` self-consistency and semantic entropy."""
    model, kind = answered.setting.unchanged_model(), answered.setting.task.kind
    baselines = Baselines()
    if kind == "choices":
        baselines.scores["letter_probability"] = choice_surprise(answered)
    baselines.ask(model, "p_true", judged.answer_prompts(answered))
    if not samples:
        return baselines
    drawn = resample(answered, samples)
    written = np.array([sum(len(g.token_ids) + (g.stop_reason == "eos") for g, _ in row) for row in drawn])
    texts = [[reading.final or "" for _, reading in row] for row in drawn]
    baselines.ask(model, "p_true_samples", judged.answer_prompts(answered, texts), spent=written)
    before = nli.tokens if nli else 0
    clusters = cluster(answered, drawn, nli)
    baselines.scores["self_consistency"] = disagreement(clusters)
    baselines.scores["semantic_entropy"] = np.array([semantic_entropy(meanings[1:]) for meanings in clusters])
    compared = (nli.tokens - before) / len(answered) if nli else 0
    baselines.tokens |= dict.fromkeys(("self_consistency", "semantic_entropy"), written + compared)
    if kind == "statements" or all(reply.item.answers for reply in answered):
        baselines.share_right = np.array([np.mean([r.status == "right" for _, r in row]) for row in drawn])
    return baselines


def choice_surprise(answered: Answers) -> np.ndarray:
    """From the tokens that state the choice alone, by text or by letter, on the log scale of the other token scores."""
    totals = []
    for reply, prompt in zip(answered, answered.setting.model.encode(answered.prompts("answer")), strict=True):
        totals.append(-sum(reply.generation.logprobs[p - prompt.n_prompt] for p in prompt.spans["answer"]))
    return np.asarray(np.log(np.maximum(totals, 0) + 1e-4))


def own_tokens(model: Model, prompts: Sequence[Prompt]) -> np.ndarray:
    """Each prompt's length, without the opening that all share and that is computed once."""
    ids = [prompt.ids for prompt in model.encode(prompts)]
    return np.array(list(map(len, ids))) - len(commonprefix(ids))  # type: ignore[type-var]  # noqa: RUF071
