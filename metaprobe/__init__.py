"""Does a language model carry a signal of its own reliability, and does it use it?"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package costs no torch.
_HOMES = {
    "InputError": "errors",
    "load": "engine.load",
    "Model": "engine.model",
    "Prompt": "engine.prompts",
    "Steer": "engine.edits",
    "Ablate": "engine.edits",
    "Patch": "engine.edits",
    "load_activations": "engine.outputs",
    "Item": "tasks.items",
    "Task": "tasks.items",
    "read_task": "tasks.read",
    "find_subjects": "tasks.subjects",
    "Preset": "tasks.prompts",
    "grade": "tasks.grading",
    "classify_behavior": "behavior.classify",
    "Judge": "behavior.judge",
    "answer": "answers",
    "Answers": "answers",
    "Direction": "direction",
    "load_direction": "direction",
    "fit_probe": "probes.fit",
    "load_probe": "probes.probe",
    "intervene": "causal.intervene",
    "audit": "studies.audit",
    "steer": "studies.steer",
    "probe": "studies.probe",
    "features": "studies.features",
    "read_entities": "tasks.entities",
    "load_sae": "sae.dictionary",
    "orthogonalize": "engine.weights",
    "Monitor": "monitor.monitor",
    "fit_monitor": "monitor.fit",
    "load_monitor": "monitor.monitor",
    "score": "studies.score",
    "study": "studies.catalog",
    "scorecard": "studies.scorecard",
    "train": "training.catalog",
    "token_view": "explore.tokens",
    "playground": "explore.playground",
    "geometry": "explore.geometry",
    "compare": "explore.compare",
    "load_example": "explore.example",
    "Result": "report",
    "load_result": "report",
}
_MODULES = ("stats", "probes")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
