"""`mp.study`: the published protocols, found by their files. Listing them loads no torch."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from metaprobe.defaults import ARTIFACTS, DEFAULT_MODEL
from metaprobe.errors import InputError
from metaprobe.report import Result
from metaprobe.report.calls import reproducible
from metaprobe.store.runs import check_run_folder

if TYPE_CHECKING:
    from metaprobe.studies.context import Study

_READING = ("columns", "group", "encoding")
_ASKING = ("system", "demonstrations", "max_new_tokens", "grader", "classifier")


@dataclass(frozen=True)
class Catalog:
    """A command whose subcommands are the files of `package`."""

    command: str
    noun: str
    package: str

    def summaries(self) -> dict[str, str]:
        paths = sorted(Path(import_module(self.package).__path__[0]).glob("[!_]*.py"))
        return {p.stem: (ast.get_docstring(ast.parse(p.read_bytes())) or "").partition("\n")[0] for p in paths}

    def module(self, name: str) -> ModuleType:
        if name not in (known := self.summaries()):
            raise InputError(f"There is no {self.noun} called {name!r}. Choose one of: {', '.join(known)}.")
        return import_module(f"{self.package}.{name}")

    def flags(self, name: str) -> list[inspect.Parameter]:
        return [p for p in inspect.signature(self.module(name).run).parameters.values() if p.kind is p.KEYWORD_ONLY]

    def carry_out(self, name: str, request: "Study", options: Mapping[str, Any]) -> Result:
        module, returned = self.module(name), None
        with request.stages, request.checking(*module.CHECKS):
            returned = module.run(request, **options)
        parts = (returned or request).with_questions(module.CHECKS)
        about = parts.provenance
        about["options"] = {key: getattr(value, "name", value) for key, value in options.items() if _plain(value)}
        title = f"The {name} {self.noun} of {about['model']} on {about['data']}"
        result: Result = parts.result(f"{self.command} {name}", title)
        return result

    def call(
        self, name: str, model: Any, data: Any, limit: int | None, seed: int, out: Any, options: Mapping[str, Any]
    ) -> Result:
        from metaprobe.engine.load import load
        from metaprobe.studies.context import Study

        own = [flag.name for flag in self.flags(name)]
        if unknown := options.keys() - {*own, *_READING, *_ASKING}:
            listed = ", ".join(own) or "none"
            raise InputError(f"The {name} {self.noun} has no option {min(unknown)!r}. Its own are: {listed}.")
        if out is not None:
            check_run_folder(out, ARTIFACTS)
        reading, asking, mine = ({k: v for k, v in options.items() if k in keys} for keys in (_READING, _ASKING, own))
        request = Study(
            load=lambda other: load(model if other is None else other),
            data=data,
            limit=limit,
            seed=seed,
            reading=reading,
            asking=asking,
        )
        result = self.carry_out(name, request, mine)
        if out is not None and request.rank == 0:
            result.save(out)
        return result


STUDIES = Catalog("study", "study", "metaprobe.protocols")


def _plain(value: Any) -> bool:
    return isinstance(getattr(value, "name", value), str | int | float | None)


@reproducible
def study(
    name: str,
    model: Any = DEFAULT_MODEL,
    data: Any = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    **options: Any,
) -> Result:
    """Run a study on its bundled data, or on `data`. With `out`, the run is saved there.

    `options` are the study's own flags, and those of `mp.read_task` and `mp.answer` that its command takes.
    """
    return STUDIES.call(name, model, data, limit, seed, out, options)
