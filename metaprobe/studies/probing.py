"""Examples for a study's probe that come from inside replies."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from metaprobe.answers import Place
from metaprobe.data.items import Item
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import TooLittleData
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import inside, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.studies.context import Study


def examples_after(
    study: Study,
    heads: Mapping[str, Sequence[Prompt]],
    *,
    items: Sequence[Item],
    failed: ArrayLike,
    groups: ArrayLike,
    folds: ArrayLike,
) -> Examples:
    """Examples for `Study.probe` from inside replies. One item may give several.

    Args:
        study: Gives the model and the seed.
        heads: By the name to probe them `at`, a prompt for each example. It is read where its forced response ends.
        items: Each example's item.
        failed: Each example's label.
        groups: Its item's group.
        folds: Its item's fold.
    """
    model, n = study.model, len(items)
    prompts = [prompt for at in heads for prompt in heads[at]]
    with model.stage("Reading inside replies"):
        _, states = model.record(prompts, ["response"], layers=some_layers(model), scores=False)
    rows: dict[Place, range] = {at: range(i * n, (i + 1) * n) for i, at in enumerate(heads)}
    labelled = Folds(np.asarray(failed, dtype=bool), np.asarray(folds))
    return inside(model, states, rows, items, labelled, np.asarray(groups), study.seed)


def require_both(examples: Examples, failed: str) -> None:
    """Raise `TooLittleData` if a probe has too few right examples or too few `failed` ones, such as "wrong steps"."""
    if reason := examples.folds.skip_reason(failed, "right ones"):
        raise TooLittleData(reason)
