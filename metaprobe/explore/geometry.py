"""`mp.geometry`: are truth, error, knowledge, refusal and hedging one signal or several?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement, compress
from typing import Any

import numpy as np
import pandas as pd
import torch

from metaprobe import provenance, stats
from metaprobe.answers import Place
from metaprobe.causal.arms import random_vectors
from metaprobe.data.grouping import fingerprints, group_numbers
from metaprobe.data.items import Task
from metaprobe.direction import Direction, mean_difference
from metaprobe.engine.edits import Patch
from metaprobe.engine.fingerprint import fingerprint
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.explore import cosines, geometry_views
from metaprobe.explore.contrasts import KINDS, Contrast, check, contrasts
from metaprobe.explore.cosines import Classes
from metaprobe.report import Result
from metaprobe.report.calls import reproducible
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import TEST, assign_folds

Fitted = Mapping[str, tuple[Contrast, Classes]]
_TOKENS = 8


@reproducible
def geometry(model: Model, *data: Any, at: Place | None = None, layer: int | None = None, seed: int = 0) -> Result:
    """Cosines among the truth, error, known-entity, refusal and hedging directions, at every layer.

    Args:
        model: The model to read.
        *data: Its answers (error, refusal, hedging), statements (truth) or entities (known). Each direction comes from
            the first that holds enough of both its classes. A `Direction` only has its promoted tokens listed.
        at: Where answers are read. By default the subject, or else the prompt's last token.
        layer: Where the findings, projections and promoted tokens are taken. By default, the middle.
        seed: Of the split into halves and of the shuffled labels.
    """
    if not data:
        raise InputError("Give this model's answers, statements, entities or directions after the model.")
    given = [one for one in data if isinstance(one, Direction)]
    sources = [one for one in data if not isinstance(one, Direction)]
    for source in sources:
        check(model, source)
    if any(len(direction.vector) != model.width for direction in given):
        raise InputError(f"A direction does not have the width of {model.name}, which is {model.width}.")
    layers = model.layers()
    layer = model.layers(model.n_layers // 2 if layer is None else layer)[0]
    with model.stage("Measuring geometry"):
        fitted = _usable([c for source in sources for c in contrasts(model, source, at, layers, seed)], seed)
        weights = {name: classes.weights(seed) for name, (_, classes) in fitted.items()}
        by_layer = [_at_layer(fitted, weights, n) for n in layers]
        identity = fingerprint(model)
        directions = {
            name: replace(direction, fingerprint=identity)
            for name, pair in fitted.items()
            if (direction := _direction(model, *pair, layer, seed))
        }
        shown = {name: d.vector for name, d in directions.items()}
        shown |= {f"{d.target} (given, layer {d.layer})" + "′" * i: d.vector for i, d in enumerate(given)}
        tokens = _promoted(model, shown | {"random (control)": random_vectors(1, model.width, seed)[0]})
    findings = dict(by_layer[layer])
    for family in ("reliability.", "cosine.", "apart."):
        findings |= stats.holm({name: e for name, e in findings.items() if name.startswith(family)})
    absent = {
        f"reliability.{name}": undefined(f"It needs {source}, with enough {high} and {low} items in each half.")
        for name, (high, low, source) in KINDS.items()
        if name not in fitted and sources
    }
    frames = [_projections(*pair, weights[name], layer) for name, pair in fitted.items()]
    items = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    about = provenance.of_model(model) | {"seed": seed, "layer": layer}
    about["versions"] = provenance.of_data(Task("", "questions", []), seed)["versions"]
    result = geometry_views.result([c for c, _ in fitted.values()], layer, findings | absent, by_layer, items, tokens)
    return replace(result, title=f"Geometry of {model.name}", provenance=about, artifacts=directions)


def _usable(candidates: Sequence[Contrast], seed: int) -> Fitted:
    """The halves are drawn over all the data together, so that an entity is in the same half wherever it appears."""
    items = [item for contrast in candidates for item in contrast.items]
    groups = group_numbers(items) if items else np.zeros(0, dtype=int)
    blocks = assign_folds(groups, seed, cosines.BLOCKS)
    usable: dict[str, tuple[Contrast, Classes]] = {}
    start = 0
    for contrast in candidates:
        rows = slice(start, start + len(contrast.items))
        start = rows.stop
        if (classes := Classes(contrast.labels, groups[rows], blocks[rows])).enough:
            usable.setdefault(contrast.name, (contrast, classes))
    return {name: usable[name] for name in KINDS if name in usable}


def _at_layer(fitted: Fitted, weights: Mapping[str, np.ndarray], layer: int) -> dict[str, Estimate]:
    fits = {name: cosines.fits(weights[name], contrast.read(layer).numpy()) for name, (contrast, _) in fitted.items()}
    findings: dict[str, Estimate] = {}
    for first, second in combinations_with_replacement(fits, 2):
        a, b = fits[first], fits[second]
        n = min(len(fitted[name][0].items) for name in (first, second))
        pair = f"{first}.{second}"
        of_pair = {f"reliability.{first}" if a is b else f"cosine.{pair}": cosines.cosine(a, b, n)}
        of_pair[f"chance.{pair}"] = Estimate(cosines.chance(a, b), n=n)
        if a is not b:
            of_pair[f"ceiling.{pair}"] = Estimate(cosines.ceiling(a, b)[0], n=n)
            of_pair[f"apart.{pair}"] = cosines.apart(a, b, n)
        if not (a[:, 0].any(1).all() and b[:, 0].any(1).all()):
            of_pair = dict.fromkeys(of_pair, undefined("The two classes have the same mean activation here.", n))
        findings |= of_pair
    return findings


def _direction(model: Model, contrast: Contrast, classes: Classes, layer: int, seed: int) -> Direction | None:
    """Fitted outside the test split, so that `mp.intervene` has items left to test it on."""
    train = contrast.folds != TEST
    x, labels = contrast.read(layer)[train], contrast.labels[train]
    if not (vector := mean_difference(x, labels)).norm() > 1e-6 * x.norm(dim=1).mean():
        return None
    seen = fingerprints(list(compress(contrast.items, train)))
    direction = Direction(vector, layer, contrast.at, model=model.name, target=contrast.name, fitted_on=seen)
    return direction.measured(x, labels, seed, classes.groups[train])


def _projections(contrast: Contrast, classes: Classes, weights: np.ndarray, layer: int) -> pd.DataFrame:
    """Each item along the other half's direction, and along the largest axis at right angles to both halves'."""
    x = contrast.read(layer).numpy()
    halves = cosines.fits(weights[:, :1], x)[:, 0]
    x = x - x.mean(0)
    left, sizes, _ = np.linalg.svd(x - x @ np.linalg.pinv(halves) @ halves, full_matrices=False)
    high, low, _ = KINDS[contrast.name]
    return pd.DataFrame(
        {
            "id": [item.id for item in contrast.items],
            "arm": contrast.name,
            "text": [item.text for item in contrast.items],
            "class": np.where(contrast.labels, high, low),
            "half": classes.blocks % 2,
            "projection": (x * halves[1 - classes.blocks % 2]).sum(1),
            "component": left[:, 0] * sizes[0],
        }
    )


def _promoted(model: Model, vectors: Mapping[str, torch.Tensor]) -> dict[str, tuple[list[str], list[str]]]:
    """The logit lens, by putting each vector in place of the last block's output. Two signs cancel any bias."""
    edits = [[Patch(sign * model.width**0.5 * v / v.norm(), -1)] for v in vectors.values() for sign in (1, -1)]
    logits = model.logits(["a"] * len(edits), edits)[:, : len(model.tokenizer)]
    order = (logits[::2] - logits[1::2]).argsort(dim=1, descending=True, stable=True)
    ends = (order[:, :_TOKENS], order[:, -_TOKENS:].flip(1))
    up, down = ([model.tokenizer.batch_decode(row[:, None].tolist()) for row in end] for end in ends)
    return dict(zip(vectors, zip(up, down, strict=True), strict=True))
