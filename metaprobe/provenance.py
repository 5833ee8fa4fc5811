"""What a result records about how it was made."""

from functools import cache
from importlib.metadata import version
from typing import Any

from metaprobe import __version__
from metaprobe.answers import Answers
from metaprobe.data.items import Task
from metaprobe.engine.fingerprint import fingerprint
from metaprobe.engine.model import Model
from metaprobe.stats.splits import stable_seed

_LIBRARIES = ("torch", "transformers", "numpy", "scipy", "scikit-learn")


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def of_data(task: Task, seed: int) -> dict[str, Any]:
    versions = {"metaprobe": __version__} | _library_versions()
    spans = [item.spans for item in task if item.spans is not None]
    data = {"data": task.name, "data_hash": f"{stable_seed(*task.items, *spans):016x}", "items": len(task)}
    return data | {"seed": seed, "versions": versions}


def of_model(model: Model) -> dict[str, Any]:
    return model.describe() | {"fingerprint": fingerprint(model).describe()}


def of_task(model: Model, task: Task, seed: int) -> dict[str, Any]:
    return of_model(model) | of_data(task, seed)


def of_answers(answers: Answers) -> dict[str, Any]:
    setting, preset = answers.setting, answers.setting.preset
    prompt = {"system": preset.system, "demonstrations": [list(pair) for pair in preset.demonstrations]}
    asked = {"behavior": setting.behavior, "max_new_tokens": setting.max_new_tokens, "replies": answers.counts}
    about = setting.describe_model() | of_data(setting.task, setting.seed)
    return about | prompt | asked | setting.graders.describe()
