"""One set of options serves Python, the command line, help and the provenance."""

import inspect
import re
import subprocess
import sys

import pytest

import metaprobe as mp
from tests.cli.test_audit import run
from tests.planted import plant

COMMANDS = ("audit", "probe", "steer", "features", "score")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_is_named_documented_and_a_flag(name, capsys):
    function = getattr(mp, name)
    parameters = inspect.signature(function).parameters
    assert all(p.kind is not p.VAR_KEYWORD and p.annotation is not p.empty for p in parameters.values())
    assert re.findall(r"(?m)^    (\w+): \S", function.__doc__) == list(parameters)
    flags = re.findall(r"(?m)^  --([\w-]+)", run(capsys, name, "--help")[1])
    assert {flag.replace("-", "_") for flag in flags} ^ set(parameters) == {"help", "distributed"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mp.audit(n_control=19), "mp.audit has no option 'n_control'. Did you mean 'n_controls'?"),
        (lambda: mp.steer(dose=[1]), "mp.steer has no option 'dose'. Did you mean 'doses'?"),
        (lambda: mp.probe(zzz=1), "mp.probe has no option 'zzz'. Its options are: model, data, "),
        (
            lambda: mp.study("correction", round=1),
            "mp.study('correction') has no option 'round'. Did you mean 'rounds'",
        ),
        (lambda: mp.study("correction", sead=1), "mp.study('correction') has no option 'sead'. Did you mean 'seed'?"),
        (lambda: mp.Study(limt=1), "mp.Study has no option 'limt'. Did you mean 'limit'?"),
        (lambda: mp.Study().answer(behaviour=None), "Study.answer has no option 'behaviour'. Did you mean 'behavior'?"),
        (lambda: mp.audit("a", "b", "c"), "mp.audit: too many positional arguments"),
    ],
)
def test_a_wrong_call_names_the_function_that_was_called(call, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        call()


def test_a_loaded_model_is_not_silently_left_as_it_is():
    planted = plant(n=20)
    with pytest.raises(mp.InputError, match="loaded model"):
        mp.probe(planted.model, planted.task, dtype="bfloat16")


@pytest.mark.slow
def test_python_and_flags_give_the_same_run_and_record_the_same_options(tmp_path, capsys, no_figures):
    model, data = plant(n=70).save(tmp_path)
    flags = ["--at", "subject", "--layers", "0-1", "--group", "answer", "--demonstrations", "none", "--no-cache"]
    assert run(capsys, "probe", "--model", model, "--data", data, *flags, "--out", tmp_path / "flags")[0] == 0
    options = {"at": ["subject"], "layers": [0, 1], "group": "answer", "demonstrations": "none", "cache": False}
    mp.probe(model, data, **options, out=tmp_path / "python")

    by_flags, by_python = (mp.load_result(tmp_path / name) for name in ("flags", "python"))
    assert by_flags.findings == by_python.findings
    assert by_flags.provenance["options"] == by_python.provenance["options"] | {"distributed": True}
    assert options.items() < by_python.provenance["options"].items() and not by_python.provenance["demonstrations"]
    assert not (tmp_path / "cache").exists()
    assert by_python.provenance["python_call"].endswith("demonstrations='none', cache=False)")


@pytest.mark.slow
def test_help_loads_no_heavy_library():
    program = """
import contextlib, sys
from metaprobe.cli import main
for arguments in (["--help"], ["audit", "--help"], ["study"], ["train"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit(", ".join({"torch", "transformers", "pandas", "sklearn"} & sys.modules.keys()) or 0)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "") and "--n-controls" in finished.stdout
