"""How well an SAE describes the activations that it is about to be used on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe import stats
from metaprobe.engine.edits import Patch
from metaprobe.engine.model import Model
from metaprobe.sae.dictionary import SAE
from metaprobe.stats.estimate import Estimate

LEAST_VARIANCE, MOST_LOSS, MOST_DEAD = 0.6, 0.5, 0.5
_SPLICED = 24  # passages


def read_passages(model: Model, texts: Sequence[str], site: str, layer: int) -> list[Float[Tensor, "token width"]]:
    """Every token but the first, whose norm can be a hundred times the others'."""
    with model.stage("Reading ordinary text"):
        return [states[1:, 0] for states in model.capture(texts, layer, "prompt", site)]


def fidelity(sae: SAE, x: Float[Tensor, "token width"], groups: np.ndarray) -> dict[str, Estimate]:
    inputs = x - x.mean(1, keepdim=True) if sae.centred else x
    error, spread = (v.double().square().sum(1).numpy() for v in (x - sae.reconstruct(x), inputs - inputs.mean(0)))
    return {
        "variance_explained": stats.bootstrap(lambda w: 1 - w @ error / (w @ spread), len(x), groups, tested=False),
        "l0": stats.positive_mean(np.diff(sae.encode_sparse(x).indptr), groups),
    }


def assess(
    model: Model, sae: SAE, texts: Sequence[str], states: Sequence[Tensor], task: Tensor, groups: np.ndarray
) -> dict[str, Estimate]:
    """On passages and task items that it was not trained on."""
    passage = np.repeat(np.arange(len(states)), [len(x) for x in states])
    findings = {f"{name}.text": e for name, e in fidelity(sae, torch.cat(list(states)), passage).items()}
    findings |= {f"{name}.task": e for name, e in fidelity(sae, task, groups).items()}
    # The loss in nats a token, and its rise when the reconstruction replaces the activation.
    texts, states = texts[:_SPLICED], states[:_SPLICED]
    edits = [[Patch([sae.reconstruct(x)], sae.layer, range(1, len(x) + 1), site=sae.site)] for x in states]
    with model.stage("Splicing the SAE in"):
        scored = model.score(texts, [(), edits], last=[len(x) for x in states])
    clean, spliced = (-np.concatenate([s.logprobs for s in arm]) for arm in scored)
    passage = passage[passage < _SPLICED]
    findings["loss"] = stats.positive_mean(clean, passage)
    findings["loss_added"] = replace(stats.mean(spliced - clean, passage), p=None)
    return findings


def complaints(findings: Mapping[str, Estimate]) -> list[str]:
    said = [
        f"it explains {value:.0%} of the variance on {where}"
        for name, where in (("text", "ordinary text"), ("task", "the task"))
        if (value := findings[f"variance_explained.{name}"].value) is not None and value < LEAST_VARIANCE
    ]
    if (added := findings["loss_added"].value or 0) > MOST_LOSS:
        said.append(f"splicing it in adds {added:.2f} nats to the loss")
    if (dead := findings["dead"].value or 0) > MOST_DEAD:
        said.append(f"{dead:.0%} of its latents never fired")
    return said
