"""A monitor on disk, and how it knows its model again."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.data.prompts import Preset
from metaprobe.defaults import RELOAD_OPTIONS
from metaprobe.direction import load_direction
from metaprobe.engine.fingerprint import compare, from_fields, located, to_fields
from metaprobe.engine.load import alone, load
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.monitor.policy import Policy
from metaprobe.monitor.scope import stored_scope
from metaprobe.probes.probe import Detector
from metaprobe.probes.tokens.detector import Calibration, TokenDetector
from metaprobe.stats.risk import Certificate
from metaprobe.store.artifacts import load_artifact, save_artifact

_DETECTOR = ("weights", "bias", "layer", "at", "site")
_PLAIN = ("kind", "unit", "task", "fitted_on", "checked", "carried_from")
_RELOADED = [option for option in RELOAD_OPTIONS if option != "dtype"]  # that goes with the device
_SAME_STATES = {True: 1e-3, False: 0.1}  # relative distance, by whether both models are float32


def _states(model: Model, layer: int, tokens: int | None) -> Float[Tensor, "2 width"]:
    """Activations on fixed ids below `tokens`. They show a changed configuration, and are all that format 1 kept."""
    asked: Any = [{"role": "user", "content": "Is it so?"}] if model.chat and tokens else "Is it so?"
    prompt = Prompt(asked, response=np.linspace(0, (tokens or _tokens(model)) - 1, 12).astype(int).tolist())
    states: Tensor = alone(model).capture([prompt], [layer, -1], "response")[0]  # one process saves for all
    return states


def _tokens(model: Model) -> int:
    return int(min(len(model.tokenizer), model.module.config.get_text_config().vocab_size))


def write(folder: str | Path, fields: Mapping[str, Any], certified: bool) -> Path:
    model, detector = fields["model"], fields["detector"]
    by_token = isinstance(detector, TokenDetector)
    about = detector.stored_fields() | to_fields(fields["fingerprint"])
    about |= {"calibration": asdict(detector.calibration)} if by_token else {"stack": detector.stack}
    about |= fields["scope"].stored_fields() if fields["scope"] else {}
    about |= {name: value for name, value in model.describe().items() if name not in ("device", "engine")}
    about |= {"states": _states(model, detector.layer, _tokens(model)), "tokens": _tokens(model)}
    about |= {name: fields[name] and asdict(fields[name]) for name in ("policy", "template", "certificate")}
    about |= {name: fields[name] for name in _PLAIN} | {"certified": certified}
    return save_artifact(folder, "monitor", about, None if fields["direction"] is None else fields["direction"].save)


def saved_model(source: str | Path) -> tuple[str, dict[str, Any]]:
    """What to give `mp.load` for the model that a saved monitor is for: its name, and the options that it had."""
    about = load_artifact(source, "monitor", _decoded)[0]
    name = located(about["model"], about["fingerprint"])
    if not about["revision"] and not Path(name).exists():
        # A relative path starts from the folder that the run was started in, which as a rule holds the run.
        around = (parent / name for parent in Path(source).expanduser().resolve().parents)
        name = next((str(path) for path in around if any(path.glob("*config.json"))), name)
    return name, {option: about[option] for option in _RELOADED}


def read(source: str | Path, model: Any, carry: bool) -> dict[str, Any]:
    """The monitor's fields, once `model` is known to be its own. With `carry`, any of its shape will do."""
    about, fields = load_artifact(source, "monitor", _decoded)
    if model is None:
        name, options = saved_model(source)
        model = load(name, **options)
    model, layer = _as_fitted(load(model), about), fields["detector"].layer
    if model.width != fields["detector"].width or model.n_layers <= layer:
        raise InputError(f"This monitor was fitted for {about['model']}, and {model.name} has another shape.")
    fields |= {"model": model, "fingerprint": about["fingerprint"]}
    if reason := _why_not_its_model(about, model, layer):
        if not carry:
            raise InputError(f"{reason} To use it there on purpose, give carry=True or --carry.")
        # Neither the certificate, the scope nor the direction's scale holds there.
        dropped = dict.fromkeys(("fingerprint", "certificate", "scope"))
        policy = replace(fields["policy"], out_of_scope="act")
        return fields | dropped | {"policy": policy, "checked": True, "carried_from": about["model"]}
    path = Path(source).expanduser()
    folder = next(p for p in (path, path / "monitor", path.parent) if (p / "monitor.json").is_file())
    return fields | {"direction": load_direction(folder) if (folder / "direction.json").is_file() else None}


def _as_fitted(model: Model, about: Mapping[str, Any]) -> Model:
    """A monitor keeps its own way of asking. Before `chat` was recorded, any template was used."""
    chat = bool(model.tokenizer.chat_template) and about["chat"] is not False
    if (model.thinking, model.chat) == (about["thinking"], chat):
        return model
    return model.with_chat(None).with_thinking(about["thinking"]).with_chat(chat)


def _why_not_its_model(about: Mapping[str, Any], model: Model, layer: int) -> str | None:
    name, kept, what = about["model"], about["states"], "other weights, or another tokenizer"
    if about["fingerprint"]:
        found, what = compare("This monitor", name, about["fingerprint"], model), "another configuration"
        if found.other_model:
            return found.notes[0]
        if found.differences:  # another precision or template alone can move the activations far
            return None
    distance = ((_states(model, layer, about["tokens"]) - kept).norm(dim=1) / kept.norm(dim=1)).max()
    alike = distance <= _SAME_STATES[about["dtype"] == "float32" and model.module.dtype == torch.float32]
    return None if alike else f"This monitor was fitted for {name}, and {model.name} has {what}."


def _decoded(**f: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(f["fingerprint"], Tensor):  # format 1
        f |= {"states": f["fingerprint"], "tokens": None, "fingerprint": None, "checked": False, "carried_from": None}
    template = f["template"] | {"demonstrations": [tuple(pair) for pair in f["template"]["demonstrations"]]}
    scorer: dict[str, Any] = {name: f[name] for name in _DETECTOR} | {"width": len(f["weights"])}
    fields = {name: f[name] for name in _PLAIN} | {
        "detector": TokenDetector(**scorer, calibration=Calibration(**f["calibration"]))
        if "calibration" in f
        else Detector(**scorer, stack=f["stack"]),
        "scope": stored_scope(f),
        "policy": Policy(**f["policy"]),
        "template": Preset(**template),
        "certificate": f["certificate"] and Certificate(**f["certificate"]),
    }
    about = {name: f[name] for name in ("model", "dtype", "states", "tokens")} | {
        name: f.get(name) for name in _RELOADED
    }
    return about | {"fingerprint": from_fields(f)["fingerprint"]}, fields
