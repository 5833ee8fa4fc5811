"""A monitor on disk, and how it knows its model again."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.data.prompts import Preset
from metaprobe.direction import load_direction
from metaprobe.engine.load import alone, load
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.monitor.policy import Policy
from metaprobe.probes.probe import Detector
from metaprobe.stats.risk import Certificate
from metaprobe.store.artifacts import load_artifact, save_artifact

_DETECTOR = ("weights", "bias", "layer", "at", "site", "stack")
_PLAIN = ("kind", "unit", "task", "fitted_on")
_SAME_MODEL = {True: 1e-3, False: 0.1}  # relative distance between fingerprints, by whether both are float32


def _fingerprint(model: Model, layer: int) -> Float[Tensor, "2 width"]:
    """Activations on fixed tokens. A name misses retrained weights; a hash fails on another dtype or wrapper."""
    ids = np.linspace(0, min(len(model.tokenizer), model.module.config.get_text_config().vocab_size) - 1, 12)
    prompt = Prompt("Is it so?", response=ids.astype(int).tolist())
    states: Tensor = alone(model).capture([prompt], [layer, -1], "response")[0]  # one process saves for all
    return states


def write(folder: str | Path, fields: Mapping[str, Any], certified: bool) -> Path:
    model, detector = fields["model"], fields["detector"]
    about = detector.stored_fields("stack")
    about |= {name: value for name, value in model.describe().items() if name not in ("device", "engine")}
    about |= {"fingerprint": _fingerprint(model, detector.layer), "certified": certified}
    about |= {name: fields[name] and asdict(fields[name]) for name in ("policy", "template", "certificate")}
    folder = save_artifact(folder, "monitor", about | {name: fields[name] for name in _PLAIN})
    return folder if fields["direction"] is None else fields["direction"].save(folder)


def saved_model(source: str | Path) -> dict[str, Any]:
    """The name, revision and thinking mode of the model that a saved monitor is for."""
    return load_artifact(source, "monitor", lambda **f: {name: f[name] for name in ("model", "revision", "thinking")})


def read(source: str | Path, model: Any) -> dict[str, Any]:
    """The monitor's fields, once `model` is known to be its own."""
    about, fields = load_artifact(source, "monitor", _decoded)
    name, kept = about["model"], about["fingerprint"]
    layer = fields["detector"].layer
    model = load(name, revision=about["revision"], thinking=about["thinking"]) if model is None else load(model)
    if model.width != kept.shape[1] or model.n_layers <= layer:
        raise InputError(f"This monitor was fitted for {name}, and {model.name} has another shape.")
    distance = ((_fingerprint(model, layer) - kept).norm(dim=1) / kept.norm(dim=1)).max()
    if distance > _SAME_MODEL[about["dtype"] == "float32" and model.module.dtype == torch.float32]:
        raise InputError(f"This monitor was fitted for {name}, and {model.name} has other weights.")
    path = Path(source).expanduser()
    folder = next(p for p in (path, path / "monitor", path.parent) if (p / "monitor.json").is_file())
    direction = load_direction(folder) if (folder / "direction.json").is_file() else None
    model = model.with_thinking(about["thinking"]) if model.thinking != about["thinking"] else model
    return fields | {"model": model, "direction": direction}


def _decoded(**f: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    template = f["template"] | {"demonstrations": [tuple(pair) for pair in f["template"]["demonstrations"]]}
    fields = {name: f[name] for name in _PLAIN} | {
        "detector": Detector(**{name: f[name] for name in _DETECTOR}, width=len(f["weights"])),
        "policy": Policy(**f["policy"]),
        "template": Preset(**template),
        "certificate": f["certificate"] and Certificate(**f["certificate"]),
    }
    return {name: f[name] for name in ("model", "revision", "dtype", "thinking", "fingerprint")}, fields
