"""What else a set of known-entity latents changes: attention to the entity, and the recall of its attributes."""

import numpy as np
import torch

from metaprobe.answers import Answers
from metaprobe.causal.controls import Comparison
from metaprobe.causal.latent_sets import CHOOSING, MAP_PAIRS, Labelled, LatentSwap, SetTest
from metaprobe.causal.pairs import Pairs
from metaprobe.engine.patterns import attention_to
from metaprobe.engine.sites import ModelLayout
from metaprobe.errors import InputError
from metaprobe.stats.estimate import Estimate, decide, inconclusive, not_tested
from metaprobe.stats.inputs import FEWEST_GROUPS

PAIRS, HEADS = 96, 5


def attention(items: Labelled, test: SetTest, seed: int) -> tuple[dict[str, Estimate], list[str]]:
    """Whether a known donor's latents draw the last token's attention to the name, and the heads that were read.

    Those are the later heads that, unedited, most prefer known names to unknown ones among the validation items.
    """
    assert test.run, "a set was tested"
    model, sae, pairs = items.answers.setting.model, test.swap.sae, test.run.pairs.first(PAIRS)
    first = sae.layer + (sae.site != "resid_pre")
    if first == model.n_layers:
        return {"attention": not_tested("No attention layer follows the swap.")}, []
    prompts, layout = model.encode(items.answers.prompts(items.at)), ModelLayout(model.module)

    def weights(rows: np.ndarray, pushes: torch.Tensor) -> np.ndarray:
        return attention_to(layout, [prompts[i] for i in rows], items.at, pushes, sae.layer, sae.site).numpy()

    validation = items.pairs(items.folds == CHOOSING, seed).first(MAP_PAIRS)
    rows, unmoved = np.union1d(validation.targets, validation.donors), torch.zeros(len(prompts), model.width)
    try:
        seen = weights(rows, unmoved[rows])[:, first:]
    except InputError as error:
        return {"attention": not_tested(str(error))}, []
    targets, donors = (seen[np.searchsorted(rows, side)] for side in (validation.targets, validation.donors))
    preference = np.tensordot(validation.toward_donor, targets - donors, 1)
    best = np.argsort(-preference, axis=None, kind="stable")[: min(HEADS, max((preference > 0).sum(), 1))]
    layers, heads = np.unravel_index(best, preference.shape)

    others = test.swap.in_turn(pairs, test.controls["random_latents"])
    pushes = [unmoved[pairs.targets], test.swap.pushes(pairs, test.latents), others]
    read = weights(np.tile(pairs.targets, 3), torch.cat(pushes))[:, first + layers, heads].mean(1).reshape(3, -1)
    effect, control = -pairs.toward_donor * (read[1:] - read[0])
    findings = _against(pairs, "attention", effect, {"random_latents": control}, "rate")
    findings["attention.unedited"] = pairs.mean(read[0])
    return findings, [f"{first + layer}.{head}" for layer, head in zip(layers, heads, strict=True)]


def recall(items: Labelled, test: SetTest, quiz: Answers) -> dict[str, Estimate]:
    """Whether an unknown donor's latents lower the log-probability of a known entity's right answer in the quiz.

    Any other entity's latents may overwrite which entity this is, so a known donor is a control too.
    """
    assert test.run, "a set was tested"
    sae, pairs = test.swap.sae, test.run.pairs
    pairs = pairs.take(np.flatnonzero(pairs.toward_donor > 0)[:PAIRS])
    if len(pairs) < FEWEST_GROUPS:
        return {"recall": not_tested("Too few held-out entities are known.")}
    by_entity = {quiz.replies[i].item.group: i for i in np.argsort(quiz.right, kind="stable").tolist()}  # a right one
    asked = quiz.take(by_entity[reply.item.id] for reply in items.answers)
    swap = LatentSwap(sae, asked.activations("subject", sae.layer, sae.site), "subject")
    known = pairs.targets.copy()
    for rows in (items.types[known] == kind for kind in np.unique(items.types[known])):
        known[rows] = np.roll(known[rows], 1)
    pushes = [swap.pushes(pairs, test.latents), swap.in_turn(pairs, test.controls["random_latents"])]
    pushes.append(swap.pushes(Pairs(pairs.targets, known, pairs.labels, pairs.groups), test.latents))
    model, prompts = quiz.setting.model, [reply.forced for reply in asked.take(pairs.targets)]
    with model.stage("Recalling attributes"):
        scored = model.score(prompts, [(), *map(swap.arm, pushes)])
    logprobs = np.array([[sum(scores.logprobs) for scores in arm] for arm in scored])
    effect, control, other_known = logprobs[0] - logprobs[1:]
    return _against(pairs, "recall", effect, {"random_latents": control, "known_donor": other_known}, "log_odds")


def _against(
    pairs: Pairs, name: str, effect: np.ndarray, controls: dict[str, np.ndarray], scale: str
) -> dict[str, Estimate]:
    """The effect, supported only if it also exceeds each control's on the same pairs."""
    margins = {kind: decide(pairs.mean(effect - control), scale, exact=True) for kind, control in controls.items()}
    size = decide(pairs.mean(effect), scale, exact=True)
    check = Comparison(1, size, margins, {}).verdict
    if (size.verdict, check.verdict) == ("supported", "inconclusive"):
        check = inconclusive(check, "The effect is real, but is not shown to exceed that of every control.")
    findings = {name: check}
    findings |= {f"{name}.{kind}": pairs.mean(control) for kind, control in controls.items()}
    return findings | {f"{name}.beats.{kind}": margin for kind, margin in margins.items()}
