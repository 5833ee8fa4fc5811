"""Token probes, cross-fitted by group. Each fold's layer, penalty and loss are chosen on the other folds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from metaprobe.probes.crossfit import FEWEST_PER_CLASS, Folds, Nested
from metaprobe.probes.tokens.solver import LayerSolver
from metaprobe.probes.tokens.states import TokenStates
from metaprobe.probes.tokens.table import TokenTable
from metaprobe.stats.inputs import FEWEST_GROUPS
from metaprobe.stats.splits import FOLDS, TEST

PENALTIES = (5.0, 0.5, 0.05, 0.005)
LOSSES = ("per_token", "span_max")


@dataclass(frozen=True, eq=False)
class TokenProbes:
    """Every token's nested scores, and the probe that never saw the test fold."""

    scores: Nested  # under the loss that each fold chose
    by_loss: dict[str, Nested]
    by_layer: dict[int, np.ndarray]  # held-out scores under the per-token loss
    chosen: list[tuple[int, float, str]]  # each fold's layer, penalty and loss
    weights: np.ndarray
    bias: float

    @property
    def layer(self) -> int:
        return self.chosen[TEST][0]


def token_folds(table: TokenTable, rows: np.ndarray | slice = slice(None)) -> Folds:
    """The labels and folds of these rows."""
    return Folds(table.wrong[rows], table.folds[table.reply[rows]])


def skip_reason(table: TokenTable) -> str | None:
    """Why no token probe can be fitted, if so."""
    groups = table.groups[table.reply]
    wrong, right = (len(np.unique(groups[table.scored & (table.wrong == label)])) for label in (True, False))
    if min(wrong, right) < FEWEST_GROUPS:
        return (
            f"{wrong:,} independent replies hold a wrong span, and {right:,} hold text known to be right. A token "
            f"probe needs {FEWEST_GROUPS} of each at the very least, and {FEWEST_PER_CLASS} tokens."
        )
    return token_folds(table, table.scored).skip_reason("wrong tokens", "right ones")


def cross_fit(states: TokenStates, advance: Callable[[float], None] = lambda steps: None) -> TokenProbes:
    """Fit at each layer and penalty under the per-token loss, then refine each fold's best under the span's maximum.

    `advance` is called after each layer.
    """
    table = states.table
    folds, scored = token_folds(table), token_folds(table, table.scored)
    layout = Folds(np.zeros(FOLDS, dtype=bool), np.arange(FOLDS))  # one item a fold
    trains_on = layout.masks
    n_fits = trains_on.shape[1]
    final = int(layout.nest(np.tile(np.arange(n_fits), (FOLDS, 1)))[TEST, TEST])

    def inner(nested: Nested) -> np.ndarray:
        return np.asarray(scored.inner_auroc(nested[None, :, table.scored])[0])

    solvers = {layer: LayerSolver(states, layer) for layer in states.layers}
    solutions, aurocs, by_layer = {}, {}, {}
    for layer, solver in solvers.items():
        fitted = solver.fit(np.tile(trains_on, len(PENALTIES)), np.repeat(PENALTIES, n_fits))
        held_out = []
        for penalty, solution in zip(PENALTIES, np.split(fitted, len(PENALTIES), axis=1), strict=True):
            nested = folds.nest(solver.scores(solution))
            solutions[layer, penalty], aurocs[layer, penalty] = solution, inner(nested)
            held_out.append(folds.held_out(folds.standardised(nested)).astype(np.float32))
        best = np.argmax([aurocs[layer, penalty] for penalty in PENALTIES], axis=0)
        by_layer[layer] = np.choose(best[folds.folds], held_out)
        advance(1)

    places = [max(aurocs, key=lambda place: aurocs[place][fold]) for fold in range(FOLDS)]
    by_loss = {loss: np.empty((FOLDS, len(table)), dtype=np.float32) for loss in LOSSES}
    finals = {}
    for layer, penalty in dict.fromkeys(places):
        solver, start = solvers[layer], solutions[layer, penalty]
        refined = solver.fit(trains_on, np.full(n_fits, penalty), span_max_from=start)
        own = [place == (layer, penalty) for place in places]
        for loss, solution in zip(LOSSES, (start, refined), strict=True):
            by_loss[loss][own] = folds.nest(solver.scores(solution))[own]
            finals[layer, penalty, loss] = solver.raw(solution[:, [final]])
    losses = [LOSSES[i] for i in np.argmax([inner(by_loss[loss]) for loss in LOSSES], axis=0)]
    chosen = [(*place, loss) for place, loss in zip(places, losses, strict=True)]
    scores = np.stack([by_loss[loss][fold] for fold, loss in enumerate(losses)])
    weights, bias = finals[chosen[TEST]]
    return TokenProbes(scores, by_loss, by_layer, chosen, weights[:, 0], float(bias[0]))
