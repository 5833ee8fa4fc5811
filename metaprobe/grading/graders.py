"""Who decides that a reply is right, refuses, hedges or has stopped. Each can be a user's function."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from metaprobe.data.items import Item, Kind
from metaprobe.data.prompts import question_text
from metaprobe.engine.model import Generation
from metaprobe.errors import InputError
from metaprobe.grading.classify import ReplyLabels, classify_behavior
from metaprobe.grading.grade import explain_item
from metaprobe.grading.judge import Judge
from metaprobe.grading.outcome import Grade

Function = Callable[..., Any] | str | None


def stopped(reply: Generation, clean: Generation) -> bool:
    """Whether a reply finished no later than the unedited one. One cut by the cap has not finished."""
    return reply.stop_reason == "eos" and len(reply.token_ids) <= len(clean.token_ids)


@dataclass(frozen=True)
class Graders:
    grader: Callable[[str, list[str]], bool] | Judge | None = None
    classifier: Callable[[list[str]], Sequence[Any]] | Judge = classify_behavior
    stop_measure: Callable[[Generation, Generation], bool] = stopped

    @classmethod
    def of(cls, grader: Function | Judge, classifier: Function | Judge, stop_measure: Function) -> "Graders":
        given: dict[str, Any] = {"grader": grader, "classifier": classifier, "stop_measure": stop_measure}
        return cls(**{name: resolve(f) if isinstance(f, str) else f for name, f in given.items() if f is not None})

    def describe(self) -> dict[str, str]:
        # Our own grader keeps its released name, so that a comparison with an older run finds no change of setting.
        return {role: _name(f) if f else "metaprobe.tasks.grading:grade_item" for role, f in vars(self).items()}

    def check(self, item: Item, kind: Kind) -> None:
        """Try users' functions once, so that a faulty one fails before the slow part."""
        if not isinstance(self.grader, Judge) and (item.answers or kind == "statements"):
            self.grade([item], kind, [next(iter(item.answers), "True")])
        self.classify([] if isinstance(self.classifier, Judge) else ["I don't know"])
        reply = Generation("Yes", [0], "eos", [0.0], [0.0])
        self.has_stopped(reply, reply)

    def grade(self, items: Sequence[Item], kind: Kind, texts: Sequence[str]) -> list[Grade]:
        """A grade keeps its doubt when a judge has settled it, so that the reply can be found and checked."""
        if self.grader is None:
            return [explain_item(item, kind, text) for item, text in zip(items, texts, strict=True)]
        golds = [[str(bool(item.label))] if kind == "statements" else list(item.answers) for item in items]
        if not isinstance(self.grader, Judge):
            pairs = zip(texts, golds, strict=True)
            return [Grade(_flag(self.grader, _call(self.grader, text, gold))) for text, gold in pairs]
        doubtful = self.grader.only_doubtful
        grades = Graders().grade(items, kind, texts) if doubtful else [Grade(False)] * len(items)
        rows = [i for i, grade in enumerate(grades) if grade.doubt or not doubtful]
        # With the passage in view, a judge could take it for the reply.
        questions = [question_text(replace(items[i], context=None), kind) for i in rows]
        verdicts = self.grader.grade(questions, [texts[i] for i in rows], [golds[i] for i in rows])
        for i, right in zip(rows, verdicts, strict=True):
            grades[i] = replace(grades[i], right=right)
        return grades

    def classify(self, texts: Sequence[str]) -> list[ReplyLabels]:
        if isinstance(self.classifier, Judge):
            return self.classifier.classify(texts)
        return [
            ReplyLabels(*(_flag(self.classifier, getattr(labels, name, None)) for name in ("refusal", "hedge")))
            for labels in _one_each(self.classifier, texts)
        ]

    def has_stopped(self, reply: Generation, clean: Generation) -> bool:
        return _flag(self.stop_measure, _call(self.stop_measure, reply, clean))


def label_texts(function: Callable[[list[str]], Any], texts: Sequence[str]) -> list[bool]:
    """What a user's function says of each text, checked to be one boolean each."""
    return [_flag(function, label) for label in _one_each(function, texts)]


def _one_each(function: Callable[[list[str]], Any], texts: Sequence[str]) -> Any:
    labels = _call(function, list(texts))
    if not hasattr(labels, "__len__") or len(labels) != len(texts):
        raise InputError(f"{_name(function)} must return one label for each of a list of texts.")
    return labels


def _name(function: Any) -> str:
    if isinstance(function, Judge):
        rules = "the rules and, where they were in doubt, " if function.only_doubtful else ""
        return f"{rules}judge model {function.model.name}"
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', type(function).__name__)}"


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(f"{_name(function)} raised {type(error).__name__}: {error}") from error


def _flag(function: Any, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | int | float) or value not in (0, 1):
        raise InputError(f"{_name(function)} gave {value!r} where True or False is needed.")
    return bool(value)


def resolve(spec: str) -> Any:
    """`module:function`, with the module installed, in the working directory, or given as a path to its file."""
    where, _, name = spec.rpartition(":")
    if not where:
        raise InputError(f"Name a function as module:function, not {spec!r}.")
    folder = str(Path(where).expanduser().parent) if where.endswith(".py") else os.getcwd()
    sys.path.insert(0, folder)
    try:
        return getattr(_run_file(where) if where.endswith(".py") else importlib.import_module(where), name)
    except Exception as error:
        raise InputError(f"Cannot load {spec}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _run_file(path: str) -> Any:
    """Under a name of its own. Importing by its stem would silently give any module of that name loaded before."""
    spec: Any = importlib.util.spec_from_file_location(f"<{path}>", Path(path).expanduser())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
