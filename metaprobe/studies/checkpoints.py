"""Early exits from a chain: what the model would answer at each line, and the baselines that an exit rule must beat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from metaprobe.answers import Answers
from metaprobe.engine.prompts import Prompt
from metaprobe.probes.examples import Examples
from metaprobe.stats import Estimate, bootstrap
from metaprobe.studies import chains
from metaprobe.studies.context import Study
from metaprobe.studies.probing import examples_after, require_both
from metaprobe.studies.replies import token_counts

Exits = tuple[np.ndarray, np.ndarray]  # the tokens spent, and whether the answer is right


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """Line ends at which the model was made to answer at once. A reply's last checkpoint is its own end and answer."""

    heads: Sequence[Prompt]  # for each checkpoint, the reply up to it
    examples: Examples  # the activations there, labelled by whether that answer is wrong
    frame: pd.DataFrame  # their rows for the report
    grid: np.ndarray  # `[item, k]`: the number of each reply's kth checkpoint. The last fills the rest of its row
    tokens: np.ndarray  # `[item, k]`
    right: np.ndarray  # `[item, k]`

    @classmethod
    def of(cls, study: Study, answers: Answers, most: int) -> "Checkpoints":
        """At up to `most` evenly spaced lines of each reply. Raises `TooLittleData` if no probe can be fitted."""
        rows, ends, early = [], [], []
        for row, reply in enumerate(answers):
            lines = chains.chain(study.model, reply)
            for line in np.unique(np.linspace(0, len(lines) - 1, most).round().astype(int)):
                rows.append(row)
                ends.append(lines[line].stop)
                early.append(line < len(lines) - 1)
        whole = answers.take(rows)
        heads = [chains.head(reply, end) for reply, end in zip(whole, ends, strict=True)]
        forced = iter(chains.answer_now(whole.where(early), [heads[i] for i in np.flatnonzero(early)]))
        replies = [next(forced) if is_early else reply for reply, is_early in zip(whole, early, strict=True)]
        right = np.array([reply.reading.status == "right" for reply in replies], dtype=bool)
        items = [reply.item for reply in whole]
        examples = examples_after(
            study, {"response": heads}, items=items, failed=~right, groups=whole.groups, folds=whole.folds
        )
        require_both(examples, "wrong answers at checkpoints")
        grid = chains.carried_forward(np.bincount(rows))
        tokens = np.where(early, ends, token_counts(whole))
        frame = chains.to_frame(replies).assign(arm="checkpoint", tokens=ends)
        return cls(heads, examples, frame, grid, tokens[grid], right[grid])

    def first(self, marked: np.ndarray) -> np.ndarray:
        """For each item, the k of its first checkpoint that is `marked[item, k]`, or else of its last."""
        return np.asarray((marked | (self.grid == self.grid[:, -1:])).argmax(1))

    def exit(self, marked: np.ndarray) -> Exits:
        """For each item, the outcome of leaving at its first marked checkpoint."""
        items, k = np.arange(len(marked)), self.first(marked)
        return self.tokens[items, k], self.right[items, k]

    def fixed_exits(self) -> Exits:
        """`[budget, item]`: leave at the first checkpoint that reaches the budget."""
        budgets = np.unique(np.quantile(self.tokens, np.linspace(0, 1, 60), method="lower"))
        tokens, right = zip(*(self.exit(self.tokens >= budget) for budget in budgets), strict=True)
        return np.array(tokens), np.array(right)

    def random_exits(self) -> Exits:
        """`[chance, item]`: the expectation, where each checkpoint is an exit by the same chance."""
        chance, k = np.linspace(1, 0, 21)[:, None, None], np.arange(self.grid.shape[1])
        last = self.grid[:, -1:] - self.grid[:, :1]
        weights = (1 - chance) ** k * np.where(k < last, chance, k == last)
        return (weights * self.tokens).sum(2), (weights * self.right).sum(2)


def exit_lead(exits: Exits, baseline: Exits, groups: np.ndarray) -> Estimate:
    """An exit rule's accuracy − a baseline's at the same mean tokens. Between two settings, a baseline mixes them."""
    (tokens, right), (baseline_tokens, baseline_right) = exits, baseline

    def lead(weights: np.ndarray) -> np.ndarray:
        weights = weights / weights.sum(1, keepdims=True)
        matched = [np.interp(w @ tokens, baseline_tokens @ w, baseline_right @ w) for w in weights]
        return np.asarray(weights @ right - matched)

    return bootstrap(lead, len(right), groups)
