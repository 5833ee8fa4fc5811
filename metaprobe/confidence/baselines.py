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


def further_baselines(answered: Answers, samples: int = 0, nli: Entailment | None = None) -> Baselines:
    found, kind = Baselines(), answered.setting.task.kind
    if kind == "choices":
        found.scores["letter_probability"] = letter_surprise(answered)
    _ask(found, "p_true", answered, judged.answer_prompts(answered))
    if not samples:
        return found
    drawn = resample(answered, samples)
    written = np.array([sum(len(g.token_ids) + (g.stop_reason == "eos") for g, _ in own) for own in drawn])
    texts = [[reading.final or "" for _, reading in own] for own in drawn]
    _ask(found, "p_true_samples", answered, judged.answer_prompts(answered, texts), written)
    before = nli.tokens if nli else 0
    clusters = cluster(answered, drawn, nli)
    found.scores["self_consistency"] = disagreement(clusters)
    found.scores["semantic_entropy"] = np.array([semantic_entropy(own[1:]) for own in clusters])
    compared = (nli.tokens - before) / len(answered) if nli else 0
    found.tokens |= dict.fromkeys(("self_consistency", "semantic_entropy"), written + compared)
    if kind == "statements" or all(reply.item.answers for reply in answered):
        found.share_right = np.array([np.mean([r.status == "right" for _, r in own]) for own in drawn])
    return found


def letter_surprise(answered: Answers) -> np.ndarray:
    """From the tokens that state the choice alone, on the log scale of the other token scores."""
    totals = []
    for reply, prompt in zip(answered, answered.setting.model.encode(answered.prompts("answer")), strict=True):
        totals.append(-sum(reply.generation.logprobs[p - prompt.n_prompt] for p in prompt.spans["answer"]))
    return np.asarray(np.log(np.maximum(totals, 0) + 1e-4))


def own_tokens(model: Model, prompts: Sequence[Prompt]) -> np.ndarray:
    """Each prompt's length, less the opening that all share and that is computed once."""
    ids = [prompt.ids for prompt in model.encode(prompts)]
    return np.array(list(map(len, ids))) - len(commonprefix(ids))  # type: ignore[type-var]  # noqa: RUF071


def _ask(found: Baselines, name: str, answered: Answers, prompts: list[Prompt], spent: np.ndarray | int = 0) -> None:
    model = answered.setting.model
    if reason := too_long(model, prompts):
        found.warnings.append(f"The baseline {name} was left out. {reason}")
    else:
        found.scores[name], found.tokens[name] = (
            judged.odds_of_false(model, prompts),
            own_tokens(model, prompts) + spent,
        )
