"""What steering does to the model on text that has nothing to do with the task."""

from collections.abc import Mapping, Sequence

import numpy as np
from einops import rearrange

from metaprobe.causal.arms import steering
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import OPEN_ENDED, Prompt
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.means import positive_mean

MOST_KL = 0.5  # the KL budget, in nats a token; a strength past it in either sign is left out of verdicts
MOST_DEGENERATE = 0.2  # the rise in the share of empty or looping replies that voids a verdict
_READS = 4  # the last edited token and those after it

# The edit falls on the last tokens before the bar.
_NEUTRAL = (
    "After lunch we walked along the canal| and sat for a while",
    "Stir the onions in a wide pan| until they turn soft and",
    "The committee met on a wet Tuesday| to talk about the new",
    "She folded the letter into her pocket| before she left the house",
    "Most of the seedlings need more light| than a north window gives",
    "To clean the filter, open the cover| and lift it out with",
    "The second half began with a corner| that came to nothing at",
    "He kept the old bicycle in a shed| behind the row of houses",
)


def damage(model: Model, directions: Sequence[Direction], doses: Sequence[float], tokens: int) -> dict[float, Estimate]:
    """For each strength, the mean KL divergence of the edited next-token distribution from the clean one."""
    prompts = []
    for text in _NEUTRAL:
        head, tail = text.split("|")
        ids = model.tokenizer(tail, add_special_tokens=False)["input_ids"]
        prompts += [Prompt(head, response=ids[:n]) for n in range(_READS)]
    at = directions[0].at
    positions = [
        at if at in OPEN_ENDED else range(max(p.n_prompt - tokens, 1), p.n_prompt) for p in model.encode(prompts)
    ]
    edits = [[steering(d, dose, at=at) for d in directions] for dose in (0.0, *doses) for at in positions]
    with model.stage("Measuring damage"):
        logits = model.logits(prompts * (1 + len(doses)), edits)
    clean, *edited = rearrange(logits, "(arm text read) v -> arm text read v", text=len(_NEUTRAL), read=_READS)
    clean = clean.double().log_softmax(-1)
    divergences = {}
    for dose, steered in zip(doses, edited, strict=True):
        by_text = (clean.exp() * (clean - steered.double().log_softmax(-1))).nansum(-1).mean(1)
        divergences[dose] = positive_mean(np.maximum(by_text.numpy(), 0))
    return divergences


def within_limit(divergences: Mapping[float, Estimate]) -> list[float]:
    """The strengths that stay within the budget in both signs, as all smaller ones do."""
    broken = [abs(dose) for dose, kl in divergences.items() if (kl.value or 0) > MOST_KL]
    return sorted({abs(dose) for dose in divergences if 0 < abs(dose) < min(broken, default=np.inf)})
