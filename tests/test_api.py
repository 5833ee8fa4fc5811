"""What an editor, a type checker and `help` see of the package."""

import graphlib
import inspect
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from functools import cached_property
from pathlib import Path

import grimp
import pytest

import metaprobe as mp

PACKAGE = Path(mp.__file__).parent


def import_cycle(package):
    """The modules of one cycle, or None. Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_imports_form_a_cycle():
    assert import_cycle("metaprobe") is None


def test_a_cycle_through_deferred_imports_is_found(tmp_path, monkeypatch):
    (tmp_path / "ring").mkdir()
    (tmp_path / "ring/__init__.py").touch()
    (tmp_path / "ring/a.py").write_text("def f():\n    import ring.b\n")
    (tmp_path / "ring/b.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import ring.a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_cycle("ring")) == {"ring.a", "ring.b"}


def public_names():
    """The functions and classes of `mp` and its public subpackages, with each class's methods and properties."""
    names = {}
    for prefix, package in (("mp", mp), ("mp.stats", mp.stats), ("mp.probes", mp.probes)):
        names |= {f"{prefix}.{name}": getattr(package, name) for name in package.__all__}
    for path, cls in [(path, value) for path, value in names.items() if inspect.isclass(value)]:
        for base in (base for base in cls.__mro__ if base.__module__.startswith("metaprobe.")):
            for name, member in vars(base).items():
                kinds = classmethod | staticmethod | property | cached_property
                if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, kinds)):
                    names[f"{path}.{name}"] = getattr(cls, name)
    return {path: value for path, value in names.items() if not inspect.ismodule(value)}


def undocumented(value):
    """What its docstring lacks. An argument has an entry under `Args:`, alone or shared, or is named in backticks."""
    text = inspect.getdoc(value)
    if inspect.isclass(value):  # what it inherits does not count, and its arguments may be on its constructor
        texts = [value.__doc__, value.__init__.__doc__ if "__init__" in vars(value) else None]
        text = "\n".join(inspect.cleandoc(part) for part in texts if part)
    if not text or text.startswith(f"{getattr(value, '__name__', '')}("):  # a dataclass makes one of its signature
        return ["a docstring"]
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    entries = re.findall(r"^ {4}([\w*, ]+):", text.partition("Args:\n")[2], re.MULTILINE)
    described = {*re.findall(r"\w+", " ".join(entries)), *re.findall(r"`(\w+)`", text)}
    return [name for name in inspect.signature(value).parameters if name not in (*described, "self")]


def test_an_argument_counts_as_documented_only_where_it_is_named_as_one():
    def scale(x, low, high, factor, offset):
        """Scale by a factor, and add `offset`.

        Args:
            x: A number, which factor: multiplies.
            low, high: Bounds.
        """

    assert undocumented(scale) == ["factor"]
    assert undocumented(lambda: None) == ["a docstring"]


@pytest.mark.slow
def test_every_public_name_has_a_docstring_with_its_arguments():
    lacking = {path: undocumented(value) for path, value in public_names().items()}
    if lines := [f"{path} lacks: {', '.join(missing)}" for path, missing in lacking.items() if missing]:
        pytest.fail("\n".join(lines), pytrace=False)


@pytest.mark.slow
def test_a_type_checker_sees_real_types_behind_the_lazy_names(tmp_path):
    """The package is installed alone in an empty environment, where mypy reads it only if it is marked as typed."""
    pytest.importorskip("mypy")
    venv.create(environment := tmp_path / "env")
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    shutil.copytree(PACKAGE, Path(paths["purelib"], "metaprobe"), ignore=shutil.ignore_patterns("__pycache__"))
    names = sorted(set(mp.__all__) - {"probes", "stats"})
    lines = ["import metaprobe as mp", *(f"reveal_type(mp.{name})" for name in names)]
    lines += ["reveal_type(mp.load_example()['swing'].value)", "mp.load('gpt2', devise='cpu')"]
    (tmp_path / "program.py").write_text("\n".join(lines))
    python = shutil.which("python", path=paths["scripts"])
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--python-executable={python}", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True).stdout

    *types, value = re.findall(r'Revealed type is "(.*)"', output)
    untyped = re.compile(r"Any$|def \(\*(\w+: )?Any, \*\*(\w+: )?Any\)")
    assert [name for name, shown in zip(names, types, strict=True) if untyped.match(shown)] == []
    assert value.replace("builtins.", "") == "float | None"
    errors = re.findall(r"\d: error: .*", output)
    assert len(errors) == 1 and 'Unexpected keyword argument "devise" for "load"' in errors[0], "\n".join(errors)


@pytest.mark.slow
def test_the_wheel_ships_the_stub_and_the_typed_marker(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(PACKAGE.parent)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
        assert {"metaprobe/py.typed", "metaprobe/__init__.pyi"} <= set(wheel.namelist())
