"""`mp.probe_data`: what a probe is fitted on, as arrays for an analysis of your own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int

from metaprobe.answers import Answers, Place
from metaprobe.data.items import Task
from metaprobe.engine.model import Model
from metaprobe.probes.examples import check_probe_data, of_errors, of_statements


@dataclass(frozen=True, eq=False)
class ProbeData:
    """Activations at one position, with the labels and split that `mp.fit_probe` uses. Every array has a row an item.

    Args:
        activations, layers: Float32, and the numbers of its layers, in order.
        labels, target: True for a wrong answer if the target is "error", and for a true statement if it is "truth".
        groups: Items with the same number must not straddle a split.
        folds: From 0 to 4, with each group in one. Fold 0 is the test split, and fold 1 the validation split.
        ids: The `id` of each row's item.
    """

    activations: Float[np.ndarray, "item layer width"] = field(repr=False)
    labels: Bool[np.ndarray, " item"] = field(repr=False)
    groups: Int[np.ndarray, " item"] = field(repr=False)
    folds: Int[np.ndarray, " item"] = field(repr=False)
    ids: np.ndarray = field(repr=False)
    layers: tuple[int, ...]
    target: str


def probe_data(
    model: Model,
    data: Answers | Task,
    at: Place = "last",
    *,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    seed: int = 0,
) -> ProbeData:
    """Activations for many layers, with labels, groups and folds, as numpy arrays.

    Args:
        model: From `mp.load`.
        data: Its answers, from `mp.answer`, of which those graded right or wrong are kept. Or a task of statements.
        at: The token position, by default the prompt's last token. A span gives its mean.
        layers: By default, all.
        site: What to read in each layer, such as "mlp_out".
        seed: Splits statements. Answers are split already.
    """
    check_probe_data(model, data)
    layers = model.layers(layers, site)
    examples = of_errors(data, site) if isinstance(data, Answers) else of_statements(model, data, [at], site, seed)[0]
    activations = np.stack([examples.read(at, layer).numpy() for layer in layers], axis=1)
    ids = np.array([item.id for item in examples.items])
    return ProbeData(activations, examples.labels, examples.groups, examples.folds.folds, ids, layers, examples.target)
