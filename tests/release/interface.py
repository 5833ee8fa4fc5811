"""What a program can name in the installed metaprobe, and which changes to that would break one."""

import ast
import dataclasses
import inspect
import pkgutil
import textwrap
from functools import cached_property
from unittest import mock

import typer

from metaprobe.cli import app
from metaprobe.studies.catalog import STUDIES
from metaprobe.training.catalog import METHODS

PACKAGES = ("metaprobe", "metaprobe.stats", "metaprobe.probes")
NAMED_IN_DOCS = (
    "metaprobe.behavior.classify.is_degenerate",
    "metaprobe.stats.estimate.decide",
    "metaprobe.stats.means.rate_gap",
    "metaprobe.studies.parts.Additions.claim",
    "metaprobe.studies.request.Request.answer",
    "metaprobe.studies.request.Request.begin",
    "metaprobe.studies.request.Request.task",
    "metaprobe.tasks.grading.answer_key",
    "metaprobe.tasks.grading.extract_answer",
)
MODULES_IN_DOCS = (
    "metaprobe.monitor.triggers",
    "metaprobe.studies.chains",
    "metaprobe.studies.protocols",
    "metaprobe.studies.protocols.pressure",
    "metaprobe.studies.reading",
    "metaprobe.studies.stated",
    "metaprobe.studies.steering",
    "metaprobe.tasks.tables",
)  # besides those of the names above
# Programs get these from calls and never import them, so a class may move, but its members stay.
RETURNED = {
    "Activations": "metaprobe.engine.outputs",
    "Entities": "metaprobe.sae.entities",
    "Generation": "metaprobe.engine.model",
    "Guarded": "metaprobe.monitor.monitor",
    "Probe": "metaprobe.probes.probe",
    "Reply": "metaprobe.answers",
    "SAE": "metaprobe.sae.dictionary",
    "Scores": "metaprobe.engine.model",
}
# What release 0.1.0's `**asking` passed on to `mp.answer` to some effect. A function may name these in its place.
_ASKED = ("system", "demonstrations", "max_new_tokens", "grader", "classifier", "stop_measure")
CATALOGS = (STUDIES, METHODS)
_PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__", "_repr_html_")
_BY_POSITION = ("positional_only", "positional_or_keyword")
_BY_NAME = ("positional_or_keyword", "keyword_only")
_ANY_NUMBER = ("var_positional", "var_keyword")


def names():
    """Each public name's parameters, or None for what is not called."""
    found = {path: parameters(pkgutil.resolve_name(path)) for path in NAMED_IN_DOCS}
    for package in map(pkgutil.resolve_name, PACKAGES):
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            found[path] = parameters(value)
            if inspect.isclass(value):
                found |= _members(path, value)
    for name, module in RETURNED.items():
        found |= _members(name, pkgutil.resolve_name(f"{module}:{name}"))
    for catalog in CATALOGS:
        for name in catalog.summaries():
            found[f"metaprobe.{catalog.command}({name})"] = list(map(_parameter, catalog.find(name).flags))
    return dict(sorted(found.items()))


def parameters(value):
    """In order, each as its name, its kind, and whether it is required."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return [_parameter(p) for p in inspect.signature(value).parameters.values() if p.name != "self"]


def _parameter(parameter):
    kind = parameter.kind.name.lower()
    required = parameter.default is parameter.empty and kind not in _ANY_NUMBER
    return f"{parameter.name} {kind} {'required' if required else 'optional'}"


def _members(path, cls):
    """Fields, attributes, properties and methods, less those inherited from other libraries."""
    found = dict.fromkeys(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else {}
    for base in (base for base in reversed(cls.__mro__) if base.__module__.startswith("metaprobe.")):
        found |= dict.fromkeys(_set_on_self(base))
        for name, member in vars(base).items():
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                found[name] = parameters(getattr(base, name))
            elif isinstance(member, property | cached_property):
                found[name] = None
    return {f"{path}.{name}": own for name, own in found.items() if name in _PROTOCOLS or not name.startswith("_")}


def _set_on_self(cls):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if getattr(node.value, "id", None) == "self"]


def commands():
    """For each command, what each spelling of a flag, and each argument by position, takes."""
    root = typer.main.get_command(app)
    found = {"metaprobe": root} | {f"metaprobe {name}": command for name, command in root.commands.items()}
    for catalog in CATALOGS:
        for name in catalog.summaries():
            # A protocol's command is built only when it is called.
            with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
                root.main([catalog.command, name], standalone_mode=False)
            found[f"metaprobe {catalog.command} {name}"] = typer.main.get_command(call.call_args.args[0])
    return {name: _flags(command) for name, command in found.items()}


def _flags(command):
    found, position = {}, 0
    for own in command.params:
        many = own.multiple or own.nargs == -1
        takes = "switch" if getattr(own, "is_flag", False) else "values" if many else "value"
        if own.param_type_name == "argument":
            spellings = [f"argument {(position := position + 1)}"]
        else:
            spellings = [*own.opts, *own.secondary_opts]
        found |= dict.fromkeys(spellings, f"{takes} {'required' if own.required else 'optional'}")
    return found


def checks():
    """The headline findings that each study and training protocol declares."""
    return {f"{c.command} {name}": list(c.module(name).CHECKS) for c in CATALOGS for name in c.summaries()}


def broken_calls(old, new):
    """Why a call that suited the parameters `old` may not suit `new`."""
    if old is None or new is None:
        return [] if old == new else ["changed between a call and an attribute"]
    old, new = ([text.split() for text in own] for own in (old, new))
    order_before, order = ([name for name, kind, _ in own if kind in _BY_POSITION] for own in (old, new))
    kinds = {name: kind for name, kind, _ in new}
    needed_before = {name for name, _, need in old if need == "required"}
    found = [f"{name} is now required" for name, _, need in new if need == "required" and name not in needed_before]
    if order[: len(order_before)] != order_before:
        found.append(f"the positional order was {order_before}, and is {order}")
    for name, kind, _ in old:
        if kind in _BY_NAME and kinds.get(name) not in _BY_NAME:
            found.append(f"{name} cannot be given by name")
        elif (name, kind) == ("asking", "var_keyword") and kind not in kinds.values():
            found += [f"{option} cannot be given by name" for option in _ASKED if kinds.get(option) not in _BY_NAME]
        elif kind in _ANY_NUMBER and kind not in kinds.values():
            found.append(f"{name} is gone")
        elif kind == "var_positional" and len(order) > len(order_before):
            found.append(f"a new parameter takes the first of *{name}")
    return found


def broken_flags(old, new):
    """Why a command line that suited the flags `old` may not suit `new`."""
    found = [f"{flag} is gone" for flag in old if flag not in new]
    for flag, about in new.items():
        takes, need = about.split()
        took, needed = old.get(flag, f"{takes} optional").split()
        if takes != took and (took, takes) != ("value", "values"):
            found.append(f"{flag} was a {took}, and is a {takes}")
        if (needed, need) == ("optional", "required"):
            found.append(f"{flag} is now required")
    return found
