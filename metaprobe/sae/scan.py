"""One SAE's best latents, with all that is later said of them, so that the SAE can be let go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from torch import Tensor

from metaprobe.direction import SHUFFLES
from metaprobe.engine.model import Model
from metaprobe.sae import search
from metaprobe.sae.dictionary import SAE
from metaprobe.sae.subjects import Subject

TOP, CANDIDATES, EXAMPLES = 3, 30, 5
_CONTEXT = 12  # tokens shown on each side of the strongest
Line = list[tuple[str, float]]


@dataclass(frozen=True, eq=False)
class Latent:
    target: str  # what it fires on: "known", "unknown", "error" or "correct"
    sae: int  # which of those searched
    layer: int
    index: int
    score: float  # on the training items
    values: np.ndarray  # on every item of its subject
    frequency: float  # on ordinary text
    peers: Sequence[int]
    vectors: Tensor  # its unit decoder row, then its peers'
    link: str | None
    examples: Sequence[Line]
    alone: np.ndarray | None  # on each entity's bare name


@dataclass(frozen=True, eq=False)
class Ranking:
    latents: list[Latent]  # the best first
    null: np.ndarray  # the best score under each shuffle of the labels


@dataclass(frozen=True, eq=False)
class Ordinary:
    """An SAE's latents on ordinary text, one row for each token but a passage's first."""

    texts: Sequence[str]
    counts: Sequence[int]
    latents: sparse.csr_array

    @property
    def frequency(self) -> np.ndarray:
        return np.asarray((self.latents > search.FIRES).mean(0))


def scan(model: Model, sae: SAE, number: int, subject: Subject, ordinary: Ordinary) -> dict[str, Ranking]:
    """For entities, "known" and "unknown". For answers, "uncertainty", whose latent may fire on either class."""
    contrast, entities = subject.contrast, subject.at == "subject"
    latents, common = sae.encode_sparse(subject.read(sae.layer)), ordinary.frequency
    scores = contrast.scores(latents, search.separation if entities else search.welch_t)
    if entities:
        scores[:, :, common >= search.MOST_FREQUENT] = -np.inf
    rate = np.asarray((latents[np.flatnonzero(contrast.train)] > search.FIRES).mean(0))
    alone = sae.encode_sparse(subject.alone(sae.layer)) if subject.alone else None
    targets = ("known", "unknown") if entities else ("error", "correct")
    rankings = {}
    for name, signs in ({"known": [0], "unknown": [1]} if entities else {"uncertainty": [0, 1]}).items():
        observed, null = scores[signs, 0], scores[signs, 1:].max((0, 2))
        # A latent that separates as well is the same signal, and no control for it.
        idle = scores[:, 0].max(0) <= np.quantile(null, 0.95, method="higher")
        best = np.argsort(-observed, axis=None, kind="stable")[:CANDIDATES]
        ranked = []
        for rank, flat in enumerate(best[observed.flat[best] > 0].tolist()):
            sign, index = divmod(flat, observed.shape[1])
            values, leading = latents[:, [index]].toarray()[:, 0], rank < TOP
            peers = search.like_frequency(rate, index, idle, SHUFFLES, contrast.seed) if leading else []
            shown = examples(model, sae, index, subject, values, ordinary) if leading else []
            latent = Latent(
                target=targets[signs[sign]],
                sae=number,
                layer=sae.layer,
                index=index,
                score=float(observed[sign, index]),
                values=values,
                frequency=float(common[index]),
                peers=peers,
                vectors=sae.directions([index, *peers]),
                link=sae.link(index),
                examples=shown,
                alone=None if alone is None else alone[:, [index]].toarray()[:, 0],
            )
            ranked.append(latent)
        rankings[name] = Ranking(ranked, null)
    return rankings


def merge(scans: Sequence[Mapping[str, Ranking]], name: str) -> Ranking:
    """Over all the SAEs. The null is then the best of all their latents, as the choice is."""
    latents = sorted((latent for each in scans for latent in each[name].latents), key=lambda latent: -latent.score)
    return Ranking(latents, np.max([each[name].null for each in scans], axis=0))


def examples(
    model: Model, sae: SAE, index: int, subject: Subject, values: np.ndarray, ordinary: Ordinary
) -> list[Line]:
    """Where it is strongest among the task's items, then in ordinary text."""
    prompts = [subject.prompts[i] for i in np.argsort(-values, kind="stable")[:EXAMPLES] if values[i] > search.FIRES]
    with model.stage("Reading examples"):
        states = model.capture(prompts, sae.layer, "all", sae.site) if prompts else []
    lines = []
    for prompt, state in zip(model.encode(prompts), states, strict=True):
        start = max(prompt.spans["question"].start, 1)
        fired = sae.encode(state[start:, 0])[:, index].tolist()
        if start == 1:  # the first token is shown, but its outlying activation is not
            fired.insert(0, 0.0)
        lines.append(_line(model, prompt.ids[-len(fired) :], fired)[-5 * _CONTEXT :])
    passages = np.split(ordinary.latents[:, [index]].toarray()[:, 0], np.cumsum(ordinary.counts)[:-1])
    for i in np.argsort([-passage.max() for passage in passages], kind="stable")[:EXAMPLES].tolist():
        if passages[i].max() > search.FIRES:
            line = _line(model, model.encode([ordinary.texts[i]])[0].ids, [0.0, *passages[i]])
            peak = 1 + passages[i].argmax()
            lines.append(line[max(peak - _CONTEXT, 0) : peak + _CONTEXT + 1])
    return lines


def _line(model: Model, ids: Sequence[int], values: Sequence[float]) -> Line:
    """Tokens that are only part of a character are shown together."""
    line: Line = []
    start = 0
    for end in range(1, len(ids) + 1):
        before, text = (model.tokenizer.decode(ids[max(start - 1, 0) : stop]) for stop in (start, end))
        if not text.endswith("\ufffd") or end - start > 3 or end == len(ids):
            line.append((text.removeprefix(before).replace("\n", " "), round(float(max(values[start:end])), 4)))
            start = end
    return line
