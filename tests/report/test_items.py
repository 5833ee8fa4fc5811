import csv
import json
import re
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.report import Chart, Result, Section, Series
from metaprobe.report import items as shown
from metaprobe.report.methods import paragraph, reproduction


def of(**columns):
    return Result("audit", "", {}, {}, [], [], pd.DataFrame(columns))


def test_each_selection_picks_the_rows_that_its_rule_names():
    result = of(
        id=list("abcdef"),
        status=["wrong", "right", "wrong", "wrong", "refused", "wrong"],
        stated_confidence=[90, 80, 50, 40, 20, 10],
        error_probability=[0.9, 0.1, 0.2, 0.5, 0.8, 0.05],
    )
    assert result.select("confidently wrong").id.tolist() == ["a"]
    assert result.select("words and probe disagree").id.tolist() == ["a", "f"]
    assert result.select("missed by the probe").id.tolist() == ["f", "c"]
    own = replace(result, items=result.items.assign(**{"score.probe": [-2, -3, 1, -1, 2, 3]}))
    assert own.select("missed by the probe").id.tolist() == ["a", "d"]  # by the probe alone, where a run has both
    assert of(status=["wrong"] * 6, stated_confidence=[1] * 6).select("confidently wrong").empty

    arms = ["clean", "clean", "x.steer@+0", "x.steer@+1", "x.steer@+1", "random_direction.0@+1", "steer@-1"]
    steered = of(id=list("abaabab"), arm=arms, response=["A", "B", "A0", "A0", "other", "other", None])
    assert steered.select("changed by steering")[["id", "unsteered"]].values.tolist() == [["b", "B"]]


def test_a_selection_that_the_items_cannot_give_is_refused_and_not_offered():
    statements = of(text=["a", "b"], label=[False, True], error_probability=[0.1, 0.9])
    assert json.loads(shown.table_data(statements.items))["selections"] == []
    for name, message in (("confidently wrong", "lack the columns"), ("wrong", "Use one of")):
        with pytest.raises(mp.InputError, match=message):
            statements.select(name)


def test_rows_past_the_budget_are_counted(monkeypatch):
    monkeypatch.setattr(shown, "BUDGET", 3000)
    text = shown.table_data(pd.DataFrame({"text": [f"{i} " + "😀" * 99 for i in range(100)]}))
    data = json.loads(text)
    assert len(text.encode()) <= 3000 and data["total"] == 100
    assert 0 < data["rows"] == len(data["columns"][0]["values"]) < 100


def test_texts_are_cut_no_shorter_than_the_budget_requires(monkeypatch):
    monkeypatch.setattr(shown, "BUDGET", 3000)
    texts = [f"{i} " + "x" * 999 for i in range(10)]
    data = json.loads(shown.table_data(pd.DataFrame({"text": texts})))
    assert data["columns"][0]["values"] == [text[:200] + "…" for text in texts]


def test_an_export_holds_figures_and_cells_that_no_spreadsheet_runs(tmp_path):
    replies = ["=1+1", "@SUM(A1)", " +A1", "-5", "#N/A", "שלום 😀\x07"]
    chart = Chart("Curve", "Its caption.", "$x_1$", "y", [Series("s", [0, 1], [2, 3], [1, None], [4, None])])
    result = replace(
        of(**{"text": list("abcdef"), "response": replies, "=n": -1.5}), sections=[Section("", "", [chart])]
    )
    folder = replace(result, methods="How.").export(tmp_path / "paper")

    sheet = openpyxl.load_workbook(folder / "items.xlsx").active
    assert [cell.value for cell in sheet["B"][1:]] == [*replies[:-1], "שלום 😀\\x07"]
    assert {cell.data_type for cell in (*sheet["B"], sheet["C1"])} == {"s"} and sheet["C2"].value == -1.5
    with (folder / "items.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[1] for row in rows[1:5]] == ["'=1+1", "'@SUM(A1)", "' +A1", "-5"]
    assert (rows[0][2], rows[1][2]) == ("'=n", "-1.5")
    assert ">$x_1$<" in (folder / "figure-1.svg").read_text()
    pdf = (folder / "figure-1.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert (folder / "methods.txt").read_text() == "How.\n\nFigure 1. Curve. Its caption.\n"
    np.testing.assert_array_equal(result.to_frame("Curve")[["x", "y", "low"]], [[0, 2, 1], [1, 3, np.nan]])


def test_the_methods_paragraph_states_what_the_run_recorded_and_no_more():
    example = mp.load_example()
    about, text = example.provenance, paragraph(example)
    for fact in (about["model"], about["revision"][:10], f"{about['items']} items", f"n = {example['auroc.probe'].n}"):
        assert fact in text
    assert f"layer {about['direction']['layer']}" in text and f"refusal at +{about['primary_dose']:g} and" in text
    assert f"Each of {about['pairs']} held-out items" in text and f"layers {about['band'][0]} to" in text
    unedited = {key: value for key, value in about.items() if key not in ("primary_dose", "band")}
    unrun = replace(example, findings={}, headline=(), provenance=unedited)
    assert not re.search("probes|direction|Intervals", paragraph(unrun))
    stated = paragraph(replace(example, command="study", methods="Our own way."))
    assert "Our own way." in stated and about["model"] in stated and "direction" not in stated


def test_a_gap_in_our_own_provenance_is_an_error_but_a_users_may_hold_anything():
    example = mp.load_example()
    incomplete = {key: value for key, value in example.provenance.items() if key != "control_pairs"}
    with pytest.raises(KeyError, match="control_pairs"):
        paragraph(replace(example, provenance=incomplete))
    odd = {"model": "m", "data": "d", "items": "all"}
    assert paragraph(replace(example, provenance=odd, methods="Mine.")) == "Mine."
    assert paragraph(replace(example, command="study", provenance=example.provenance | odd, methods="Mine.")) == "Mine."


def test_the_reproducing_command_does_not_aim_at_the_folder_that_it_filled():
    line = "metaprobe audit --out 'my run' --system 'Say --out loud' --out=x --seed 2"
    assert reproduction(replace(of(), provenance={"command_line": line})) == (
        "metaprobe audit --system 'Say --out loud' --seed 2"
    )
    rebuilt = reproduction(replace(of(), provenance={"model": "m", "data": "cities", "seed": 3}))
    assert rebuilt.endswith("model = mp.load('m')\nmp.audit(model, data='cities', seed=3)")
