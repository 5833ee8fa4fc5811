import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from metaprobe.errors import InputError
from metaprobe.report import Chart, Forest, Heatmap, Result, Section, Series, Table, load_result
from metaprobe.stats.estimate import Estimate, undefined

FINDINGS = {
    "auroc.probe": Estimate(0.85, 0.8, 0.9, 601),
    "beats_random": Estimate(0.7, 0.1, 3.9, 48, p=0.05, level=0.9, verdict="supported"),
    "agreement": undefined("Constant.", n=3),
}
ITEMS = pd.DataFrame({"id": ["007", "NA"], "answers": [["a", "b"], None], "score": [0.5, None], "ok": [True, False]})
BARE = Result("audit", "Title", {"seed": 0}, FINDINGS, ["One."], [], ITEMS, ["Mind."], ["beats_random"])


class Weights:
    def __init__(self, size):
        self.size = size

    def save(self, folder):
        folder.mkdir()
        save_file({"w": np.ones(self.size)}, folder / "w.safetensors")


@pytest.mark.slow
def test_a_run_comes_back_as_it_was_saved(tmp_path):
    curve = Series("s", np.arange(3), np.array([0.5, np.nan, np.inf], dtype=np.float32), role="control")
    figures = [
        Chart("c", "", "x", "y", [curve], [(1, 2, "damage")]),
        Heatmap("h", "", "x", "y", ["a", "b"], ["r"], np.array([[0.25, np.nan]])),
        Forest("f", "", "x", ["a"], pd.Series([0.5]), [None], [None], reference=np.float64(0)),
    ]
    table = Table("t", "", list("abcde"), [["שלום\n😀", np.int64(3), np.bool_(True), float("nan"), pd.NA]])
    provenance = {"seed": np.int64(1), "data": Path("a.csv")}
    result = replace(BARE, provenance=provenance, sections=[Section("S", "Text.", figures, [table])])
    folder = replace(result, artifacts={"probe": Weights(2)}).save(tmp_path / "new" / "run")

    assert sorted(os.listdir(folder)) == ["items.parquet", "probe", "report.html", "results.json"]
    assert load_file(folder / "probe" / "w.safetensors")["w"].tolist() == [1, 1]
    stored = json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["command"], stored["provenance"]) == (1, "audit", {"seed": 1, "data": "a.csv"})
    assert stored["findings"]["auroc.probe"] == {"value": 0.85, "low": 0.8, "high": 0.9, "n": 601, "level": 0.95}
    assert stored["findings"]["agreement"].items() >= {"value": None, "reason": "Constant."}.items()

    loaded = load_result(str(folder))
    assert loaded.findings == FINDINGS
    assert (loaded.summary, loaded.warnings, loaded.headline) == (["One."], ["Mind."], ["beats_random"])
    assert loaded.figures[0].series == [Series("s", [0, 1, 2], [0.5, None, None], [], [], role="control")]
    assert loaded.figures[1].values == [[0.25, None]]
    assert loaded.sections[0].tables[0].rows == [["שלום\n😀", 3, True, None, None]]
    pd.testing.assert_frame_equal(loaded.items, ITEMS)
    assert type(loaded.items.answers[0]) is list
    again = loaded.save(tmp_path / "again")
    assert all((again / name).read_bytes() == (folder / name).read_bytes() for name in ("report.html", "results.json"))


def test_a_run_with_nothing_in_it_is_saved_and_shown(tmp_path):
    loaded = load_result(Result("audit", "Empty", {}, {}, [], [], pd.DataFrame()).save(tmp_path))
    assert loaded.items.empty and loaded.to_frame().empty and "Empty" in loaded._repr_html_()


@contextmanager
def disk_full_at(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "large",
    [
        {"items": pd.DataFrame({"x": np.random.default_rng(0).random(50_000)})},
        {"artifacts": {"probe": Weights(50_000)}},
        {"summary": ["x" * 200_000]},
    ],
    ids=["items", "artifact", "report"],
)
def test_a_full_disk_gives_a_message_and_does_not_block_the_rerun(tmp_path, large):
    result = replace(BARE, **large)
    result._repr_html_()  # imports write caches, which must not meet the limit
    with disk_full_at(100_000), pytest.raises(InputError, match=r"Cannot write to .*Free some space"):
        result.save(tmp_path)
    assert os.listdir(tmp_path) == []
    assert load_result(result.save(tmp_path)).findings == FINDINGS


def with_figure(**figure):
    labels = {"title": "", "caption": "", "xlabel": "", "ylabel": ""}
    return {"sections": [{"title": "", "figures": [labels | figure]}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2.*Upgrade"),
        ({"format": None}, "no format number"),
        ({"findings": []}, "damaged"),
        ({"findings": {"beats_random": {"value": float("nan")}}}, "damaged"),
        ({"findings": {"beats_random": {"value": 1, "verdict": "maybe"}}}, "damaged.*beats_random.verdict is .maybe"),
        ({"headline": ["absent"]}, "damaged.*absent"),
        (with_figure(type="pie"), "damaged.*pie"),
        (with_figure(type="chart", series=[{"label": "", "x": [1, 2], "y": [1]}]), "damaged"),
        (with_figure(type="heatmap", rows=["r"], columns=["c"], values=[["high"]]), "damaged"),
    ],
)
def test_a_results_file_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    path = BARE.save(tmp_path) / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_result(tmp_path)


@pytest.mark.parametrize("name", ["results.json", "items.parquet"])
def test_a_cut_or_missing_file_is_named(tmp_path, name):
    path = BARE.save(tmp_path) / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_result(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=name):
        load_result(tmp_path)


def test_a_run_from_a_later_release_opens_with_its_labels_as_stored(tmp_path):
    path = BARE.save(tmp_path) / "results.json"
    later = with_figure(type="heatmap", rows=[None], columns=[3], values=[[1]], palette="new") | {"extra": 1}
    path.write_text(json.dumps(json.loads(path.read_text()) | later))
    assert load_result(tmp_path).figures == [Heatmap("", "", "", "", [3], [None], [[1]])]


def test_a_figure_whose_columns_differ_in_length_cannot_be_made():
    with pytest.raises(ValueError, match="1 numbers where 2 belong"):
        Forest("", "", "", ["a", "b"], [0.5, 0.6], [0.4], [0.6, 0.7])
    with pytest.raises(ValueError, match="1 rows of values and 2 labels"):
        Heatmap("", "", "", "", ["c"], ["r", "s"], [[0.5]])


def test_findings_by_name_and_as_a_frame():
    assert BARE["auroc.probe"].value == 0.85
    assert "agreement" in BARE and "other" not in BARE
    with pytest.raises(KeyError, match="Did you mean 'beats_random'"):
        BARE["beats_randon"]
    frame = BARE.to_frame().set_index("name")
    assert frame.loc["beats_random"].tolist()[:7] == [0.7, 0.1, 3.9, 0.9, 48, 0.05, "supported"]
    assert frame.value.isna().tolist() == [False, False, True]
    assert len(repr(BARE)) < 100


@pytest.mark.parametrize("name", ["../probe", "results.json", ".saving", ""])
def test_an_artifact_stays_in_a_folder_of_its_own(name):
    with pytest.raises(ValueError, match="artifact"):
        replace(BARE, artifacts={name: Weights(1)})


@pytest.mark.slow
def test_saving_and_comparing_load_neither_torch_nor_pyplot(tmp_path):
    script = """
import sys
from metaprobe.report import Forest, Result, Section
assert not {"pandas", "matplotlib"} & set(sys.modules)
import pandas
section = Section("", figures=[Forest("", "", "", ["a"], [1], [0], [2])])
Result("audit", "", {}, {}, [], [section], pandas.DataFrame()).save(sys.argv[1])
import metaprobe as mp
mp.compare(mp.load_example(), sys.argv[1])
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2]).returncode == 0
