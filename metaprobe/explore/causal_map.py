"""`mp.causal_map`: the effect of a whole-state swap by layer and token position, with the replies that it changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import pandas as pd

from metaprobe.answers import Answers, are_own
from metaprobe.causal.locate import MAP_PAIRS, map_swaps
from metaprobe.causal.measure import BehaviorReadout, greedy_replies
from metaprobe.causal.use_views import map_figure
from metaprobe.engine.model import Model
from metaprobe.errors import InputError, TooLittleData
from metaprobe.grading.behaviors import Behavior, as_behavior
from metaprobe.guesses import not_demonstrated
from metaprobe.report import Heatmap, Table
from metaprobe.report.page import render_map
from metaprobe.stats.splits import TEST

_COLUMNS = {"text": "Question", "donor_text": "Donor's question", "unedited": "Reply", "response": "After the swap"}


@dataclass(frozen=True, eq=False, repr=False)
class CausalMap:
    """The map's `figure`, and its `replies`: a row for each token position, layer and pair of items."""

    figure: Heatmap
    replies: pd.DataFrame

    def changed(self, position: str, layer: int) -> pd.DataFrame:
        """The replies that the swap in one cell changed. `position` is one of the figure's rows."""
        if position not in self.figure.rows or str(layer) not in self.figure.columns:
            rows, columns = ", ".join(map(repr, self.figure.rows)), ", ".join(self.figure.columns)
            raise InputError(f"The map has no such cell. Its positions are {rows}, and its layers {columns}.")
        cell = self.replies[(self.replies["position"] == position) & (self.replies["layer"] == layer)]
        return cell[cell["response"] != cell["unedited"]]

    def __repr__(self) -> str:
        return f"<CausalMap of {len(self.figure.rows)} positions and {len(self.figure.columns)} layers>"

    def _repr_html_(self) -> str:
        cells = [[self._table(row, int(layer)) for layer in self.figure.columns] for row in self.figure.rows]
        caption = f"{self.figure.unit}. {self.figure.caption} Click a cell to read the replies that it changed, which "
        return render_map(replace(self.figure, caption=f"{caption}are counted in brackets."), cells)

    def _table(self, position: str, layer: int) -> Table:
        changed = self.changed(position, layer)
        caption = f"The swap changed {len(changed)} of {self.replies['id'].nunique()} replies."
        return Table(f"Layer {layer}, {position}", caption, [*_COLUMNS.values()], changed[[*_COLUMNS]].values.tolist())


def causal_map(
    model: Model,
    answers: Answers,
    *,
    behavior: Behavior | str | None = None,
    layers: int | Sequence[int] | None = None,
    n_pairs: int = MAP_PAIRS,
) -> CausalMap:
    """Swap one token's whole activation between questions that `model` can and cannot answer, at each place in turn.

    The map has no controls: it shows where to look, and `mp.intervene` tests a direction there.

    Args:
        model, answers: The model, and its answers from `mp.answer`. The test split is left unseen.
        behavior: Whose log-odds the cells show. By default, the one that the answers' prompt invites, or refusal.
        layers: Those to map, of which at most seven are taken, evenly spaced. By default, among all.
        n_pairs: How many questions take a donor's activation. Each writes a reply in every cell.
    """
    if not are_own(answers, model) or not len(answers):
        raise InputError("Give this model's answers, from mp.answer(model, task).")
    if n_pairs < 1:
        raise InputError(f"n_pairs must be 1 or more, not {n_pairs}.")
    setting = answers.setting
    readout = BehaviorReadout.of(answers, as_behavior(behavior or setting.invited or "refusal"))
    seen = not_demonstrated(answers.where(answers.folds != TEST))
    swaps = map_swaps(
        seen, readout, model.layers(layers), site="resid_post", also=None, seed=setting.seed, n_pairs=n_pairs
    )
    if swaps is None or swaps.edits is None:
        raise TooLittleData("Too few questions that the model can answer pair up with ones that it cannot. Give more.")
    figure = map_figure(swaps, f"Change in {readout.unit} of {readout.behavior}, toward the donor")
    targets, donors, arms = swaps.edits
    rows = []
    with model.stage("Writing replies under each swap"):
        for number, (position, at) in enumerate(zip(figure.rows, swaps.positions, strict=True)):
            own = arms[number * len(swaps.layers) : (number + 1) * len(swaps.layers)]
            unedited, *swapped = greedy_replies(targets, [[()] * len(targets), *own], at)
            for (layer, arm), (i, reply) in product(zip(swaps.layers, swapped, strict=True), enumerate(targets)):
                item, donor = reply.item, donors.replies[i].item
                about = {"position": position, "layer": layer, "id": item.id, "text": item.text, "donor": donor.id}
                rows.append(about | {"donor_text": donor.text, "unedited": unedited[i].text, "response": arm[i].text})
    return CausalMap(figure, pd.DataFrame(rows))
