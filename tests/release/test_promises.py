"""Programs written for a release still work, and what it stored still opens whole.

A failure here is fixed in metaprobe, never in a release's record.
"""

import importlib
import json
import shutil
from collections.abc import Mapping
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.torch import load_file

import metaprobe as mp
from metaprobe.causal.intervene import origin
from metaprobe.cli import main
from tests.release import interface, programs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))
RUNS = ("answers", "audit", "compare", "features", "score", "scorecard", "study")
pytestmark = pytest.mark.filterwarnings("ignore::metaprobe.FingerprintWarning")
ROUNDING = 1e-4  # of float32 arithmetic on another processor


def assert_holds(found, expected, tolerance=0.0, where=""):
    """`found` has all of the JSON value `expected`, as keys or as attributes. It may have more."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            own = found[name] if isinstance(found, Mapping) else getattr(found, name)
            assert_holds(own, value, tolerance, f"{where}.{name}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for i, (own, value) in enumerate(zip(found, expected, strict=True)):
            assert_holds(own, value, tolerance, f"{where}[{i}]")
    elif isinstance(expected, float):
        assert found == expected or found == pytest.approx(expected, rel=tolerance, abs=tolerance), where
    else:
        assert found == expected, where


def written(path):
    """A stored description, less its format number, read with no code of metaprobe's."""
    fields = json.loads(Path(path).read_text())
    del fields["format"]
    return fields


def figures(stored):
    return [figure for section in stored["sections"] for figure in section["figures"]]


def assert_has_tensors(found, path):
    for name, tensor in load_file(path.with_suffix(".safetensors")).items():
        assert getattr(found, name).equal(tensor), f"{path} {name}"


def missing(old, new):
    return [f"{group}: {name}" for group, names in old.items() for name in names if name not in new.get(group, ())]


def command(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(list(map(str, arguments)))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path_factory):
    """Its record, by file name. The working folder is a copy of what it stored."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param / "stored.zip", folder)
    with chdir(folder):
        yield SimpleNamespace(**{path.stem: json.loads(path.read_text()) for path in request.param.glob("*.json")})


@pytest.fixture(scope="module")
def model(release):
    return programs.load_model()


def test_the_first_release_is_on_record():
    assert "0.1.0" in [folder.name for folder in RELEASES]


@pytest.mark.slow
def test_every_name_is_there_and_takes_the_same_calls(release):
    now = interface.names()
    assert not [name for name in release.names if name not in now]
    assert not [
        f"{name}: {why}" for name, old in release.names.items() for why in interface.broken_calls(old, now[name])
    ]


@pytest.mark.parametrize("path", interface.MODULES_IN_DOCS)
def test_every_module_that_the_docs_named_imports(path):
    assert importlib.import_module(path).__name__ == path


def test_the_study_that_the_docs_gave_runs_from_a_file(release, model, tmp_path):
    (tmp_path / "hedges.py").write_text(programs.STUDY)
    result = mp.study(tmp_path / "hedges.py", model, programs.DATA, limit=40, behavior=None, demonstrations=[])
    assert result.headline == ["hedges_when_wrong"] and len(result.items) == 40


@pytest.mark.parametrize("call", [partial(mp.audit, site="resid_post"), partial(mp.steer, site="mlp_out", layers=[0])])
def test_options_that_only_chose_what_to_record_are_still_taken(release, call):
    with pytest.raises(mp.InputError, match="no such file"):
        call(direction="audit", data="missing.csv")


@pytest.mark.slow
def test_every_command_takes_the_same_flags(release):
    now = interface.commands()
    assert not [name for name in release.commands if name not in now]
    broken = {name: interface.broken_flags(old, now[name]) for name, old in release.commands.items()}
    assert not [f"{name}: {why}" for name, reasons in broken.items() for why in reasons]


def test_every_protocol_declares_the_same_checks(release):
    assert not missing(release.checks, interface.checks())


@pytest.mark.slow
def test_every_call_gives_the_same_finding_keys(release, model):
    now = {name: result.findings for name, result in programs.run_studies(model).items()}
    assert not missing(release.findings, now)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda a, b=2, new=0, *, c=1, more=0, **rest: None, False),
        (lambda a=0, b=1, c=1, **options: None, False),
        (lambda b, a=1, *, c=1, **options: None, True),
        (lambda a, new=0, b=1, *, c=1, **options: None, True),
        (lambda a, *, b=1, c=1, **options: None, True),
        (lambda a, /, b=1, *, c=1, **options: None, True),
        (lambda a, b, *, c=1, **options: None, True),
        (lambda a, b=1, *, c=1, new, **options: None, True),
        (lambda a, b=1, **options: None, True),
        (lambda a, b=1, *, c=1: None, True),
        (None, True),
    ],
)
def test_a_signature_may_only_grow(now, breaks):
    before = interface.parameters(lambda a, b=1, *, c=1, **options: None)
    assert bool(interface.broken_calls(before, interface.parameters(now))) == breaks


def test_named_options_may_replace_asking_only_if_all_are_there():
    def named(*, system=0, demonstrations=0, max_new_tokens=0, grader=0, classifier=0, stop_measure=0): ...

    before, now = interface.parameters(lambda **asking: None), interface.parameters(named)
    assert interface.broken_calls(before, now) == []
    assert interface.broken_calls(before, now[:-1]) == ["stop_measure cannot be given by name"]


@pytest.mark.parametrize("read", programs.READINGS, ids=lambda read: read.__name__)
def test_what_was_stored_gives_the_same_values(release, model, read):
    assert_holds(read(model), release.readings[read.__name__], ROUNDING)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_and_stays_whole_when_saved_again(release, name, tmp_path, no_figures):
    stored, items = written(f"{name}/results.json"), pq.read_table(f"{name}/items.parquet")
    kinds = [figure.pop("type") for figure in figures(stored)]
    opened = mp.load_result(name)
    for result in (opened, mp.load_result(opened.save(tmp_path / "again"))):
        assert_holds(result, stored)
        assert [type(figure).__name__.lower() for figure in result.figures] == kinds
        assert_holds(pa.Table.from_pandas(result.items).to_pydict(), items.to_pydict())


@pytest.mark.parametrize(("kind", "load"), [("probe", mp.load_probe), ("direction", mp.load_direction)])
def test_probes_and_directions_open_whole(release, kind, load):
    paths = list(Path().rglob(f"{kind}.json"))
    assert paths
    for path in paths:
        assert_holds(found := load(path.parent), written(path))
        assert_has_tensors(found, path)


def test_a_probe_brings_its_direction_and_its_run(release):
    probe = mp.load_probe("audit")
    assert_has_tensors(probe.direction, Path("audit/probe/direction.json"))
    assert_holds(probe.result.findings, written("audit/results.json")["findings"])


@pytest.mark.parametrize("folder", ["audit/monitor", "monitor"])
def test_a_monitor_opens_whole(release, model, folder):
    monitor, stored = mp.load_monitor(folder, model), written(f"{folder}/monitor.json")
    assert_holds(monitor.detector, {name: stored.pop(name) for name in ("bias", "stack", "layer", "at", "site")})
    assert_holds(
        monitor.model.describe(), {name: stored.pop(name) for name in ("model", "revision", "dtype", "thinking")}
    )
    assert_holds(monitor, stored)
    assert monitor.detector.weights.equal(load_file(f"{folder}/monitor.safetensors")["weights"])
    assert_has_tensors(monitor.direction, Path(folder, "direction.json"))


def test_what_was_stored_without_a_fingerprint_says_that_it_cannot_be_checked(release, model, tmp_path, monkeypatch):
    prompts, folder, probe = programs.prompts(), Path.cwd(), mp.load_probe("audit")
    assert "cannot be checked" in origin(probe.direction, model)[0]
    with pytest.warns(mp.FingerprintWarning, match="cannot be checked"):
        probe.score(programs.load_model(folder / programs.MODEL), prompts)
    with pytest.raises(mp.InputError, match="not on adapter"):
        probe.score(mp.Model(model._scheduler, model.tokenizer, "adapter", None), prompts)
    monkeypatch.chdir(tmp_path)
    for source, copy in ((folder / "monitor", "again"), ("again", "once more")):
        with pytest.warns(mp.FingerprintWarning, match="cannot be checked"):
            mp.load_monitor(source).save(copy)


@pytest.mark.slow
def test_a_run_is_redrawn(release):
    command("report", "audit")
    assert Path("audit/report.html").read_text().count("data:image/svg") == len(figures(written("audit/results.json")))


@pytest.mark.slow
def test_a_run_is_exported(release, tmp_path):
    stored = written("compare/results.json")
    command("report", "compare", "--export", tmp_path)
    assert len(list(tmp_path.glob("*.svg"))) == len(list(tmp_path.glob("*.pdf"))) == len(figures(stored)) > 0
    assert list(pd.read_csv(tmp_path / "findings.csv").iloc[:, 0]) == list(stored["findings"])
    assert len(pd.read_csv(tmp_path / "items.csv")) == len(pd.read_parquet("compare/items.parquet"))


def test_old_runs_are_compared_with_new_ones_and_enter_a_scorecard(release, model, tmp_path, no_figures):
    new = mp.answer(model, mp.read_task(programs.DATA), demonstrations=[]).save(tmp_path / "new")
    compared = mp.compare("audit", new)
    assert (compared.provenance["pairing"]["B.rate.right"], compared["B.rate.right"].value) == ("paired", 0)
    verdicts = {
        name: {"verdict": e.get("verdict")} for name, e in written("scorecard/results.json")["findings"].items()
    }
    assert_holds(mp.scorecard(["study"]).findings, verdicts)


@pytest.mark.slow
def test_commands_take_a_stored_direction_and_monitor(release, tmp_path, no_figures):
    common = ["--model", programs.MODEL, "--device", "cpu", "--data", programs.DATA]
    steering = ["--direction", "audit", "--doses", "0.25", "--n-items", "8", "--demonstrations", "none"]
    command("steer", *common, *steering, "--out", tmp_path / "steer")
    assert mp.load_result(tmp_path / "steer")["swing"].value > 0.5
    command("score", *common, "--monitor", "monitor", "--limit", "40", "--out", tmp_path / "score")
    assert 0 < mp.load_result(tmp_path / "score")["rate.fired"].value < 1


def test_every_format_of_ours_is_written_with_a_version(release, model, tmp_path, cache_folder, no_figures):
    mp.load_result("answers").save(tmp_path / "run")
    mp.load_probe("audit").save(tmp_path / "probe")
    mp.load_monitor("monitor", model).save(tmp_path / "monitor")
    cached = mp.load(programs.MODEL, device="cpu", progress=False)
    cached.capture(programs.prompts(), out=tmp_path / "capture")
    with cached.stage("Caching"):
        cached.generate(programs.prompts())
    versions = {path.name: json.loads(path.read_text()).get("format") for path in tmp_path.rglob("*.json")}
    for folder in (tmp_path / "capture", cache_folder):
        with safe_open(next(folder.rglob("*.safetensors")), "pt") as shard:
            versions[folder.name] = shard.metadata().get("format")
    assert {"results.json", "probe.json", "direction.json", "monitor.json", "activations.json"} < versions.keys()
    assert all(versions.values()), versions
