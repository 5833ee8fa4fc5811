import os
import random
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.cli import main
from metaprobe.data.grouping import split
from metaprobe.errors import InputError
from metaprobe.report import Result

TABLES = ["items.csv", "items.xlsx"]
FILES = ["findings.csv", *TABLES, "methods.txt"]
REPLIES = [
    *("- Paris", "=1+1", "'quoted", "a\rb", "a\r\nb", "'=1+1", "''", "'", "@a", " +1", "\t=1", "＝1", "-5", "007"),
    *(r"a\rb", r"\x0d", "\\\r", r"-\frac{3}{4}", "\x1b[31m", "\0", "\u202eabc", "_x000D_", "_x005F_", "#N/A"),
    *("", " ", "\n", "\r", " Paris ", 'say "a", b', "😀" * 17_000, "=" + " " * 40_000 + "\r'" * 9_000),
]


def run_of(replies, **columns):
    questions = [f"- Question {number}?" for number in range(len(replies))]
    items = {"id": [f"-q{number}" for number in range(len(replies))], "arm": "clean", "text": questions}
    items |= {"answers": [["=a", "b\x7f\r"]] * len(replies), "prompt": questions, "response": replies, "label": True}
    return Result("probe", "Title", {}, {}, [], [], pd.DataFrame(items | {"status": "right"} | columns))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    draw = random.Random(0)
    parts = [*"'\"=+-@ \t\r\n\\,;x0d_\x1b\x85é", "x0d", "u202e", "_x0041_"]
    replies = [*REPLIES, *("".join(draw.choices(parts, k=draw.randint(1, 6))) for _ in range(500))]
    result = run_of(replies)
    return result.items, result.export(tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("name", TABLES)
def test_exported_text_is_read_back_unchanged(exported, name):
    items, folder = exported
    read = [(item.id, item.text, list(item.answers), item.response) for item in mp.read_task(folder / name)]
    wanted = zip(items.id, items.text, items.response, strict=True)
    assert read == [(id, text, ["=a", "b\x7f"], reply) for id, text, reply in wanted]


def test_it_is_unchanged_after_sorting_and_saving_in_another_way(exported, tmp_path):
    items, folder = exported
    table = pd.read_csv(folder / "items.csv", dtype=str, keep_default_na=False)
    table[::-1].drop(columns="prompt").rename(columns=str.upper).to_csv(tmp_path / "a.csv", sep=";", index=False)
    assert [item.response for item in mp.read_task(tmp_path / "a.csv")] == list(items.response[::-1])


def test_no_cell_is_a_formula_or_too_long_for_excel(exported):
    table = pd.read_csv(exported[1] / "items.csv", dtype=str, keep_default_na=False)
    risky = [cell for cell in table.to_numpy().flat if cell.lstrip().startswith(tuple("=+-@＝"))]
    assert "-5" in risky and all(re.fullmatch(r"[+-]\d+", cell) for cell in risky)
    cells = [cell for row in openpyxl.load_workbook(exported[1] / "items.xlsx").active for cell in row if cell.value]
    assert {cell.data_type for cell in cells} == {"s", "b"}
    assert max(len(str(cell.value).encode("utf-16-le")) // 2 for cell in cells) <= 32_767


def test_a_table_that_names_no_escaped_cells_is_read_as_it_stands(tmp_path):
    """As are a run's own items, and the exports of release 0.1.0."""
    replies = ["'- Paris", r"a\rb", r"\x1b", "'quoted"]
    run_of(replies).items.to_csv(tmp_path / "items.csv", encoding="utf-8-sig", index=False)
    assert [item.response for item in mp.read_task(tmp_path / "items.csv")] == replies


@pytest.mark.parametrize("name", TABLES)
def test_doubtful_replies_come_first_and_keep_their_folds_once_labelled(name, tmp_path, capsys):
    statuses = ["doubtful" if number in (7, 20, 33, 39) else "right" for number in range(40)]
    labels = [True if status == "right" else None for status in statuses]
    result = run_of(["a"] * 40, arm=["clean"] * 39 + ["steer@+1"], status=statuses, label=labels)
    result.provenance.update(model="my model", seed=3)
    with pytest.raises(SystemExit):
        main(["report", str(result.save(tmp_path / "run")), "--export", str(tmp_path / "paper")])
    said = capsys.readouterr().out
    assert "3 replies are doubtful" in said
    assert f"metaprobe probe --data {tmp_path}/paper/items.xlsx --model 'my model' --seed 3" in said

    path = tmp_path / "paper" / name
    table = pd.read_csv(path, dtype=str) if path.suffix == ".csv" else pd.read_excel(path, dtype=str)
    table.loc[:2, "label"] = ["1", "0", "1"]
    (table.to_csv if path.suffix == ".csv" else table.to_excel)(path, index=False)
    task, original = mp.read_task(path), mp.read_task(tmp_path / "run")
    first = [("-q7", True), ("-q20", False), ("-q33", True), ("-q0", True)]
    assert [(item.id, item.label) for item in task][:4] == first
    now, before = (dict(zip((item.id for item in one), split(one, 0)[1], strict=True)) for one in (task, original))
    assert now == before and len(set(now.values())) == 5


@contextmanager
def files_limited_to(size):
    """A write past this size fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 2_000, 10_000], ids=["at once", "in the CSV file", "in the workbook"])
def test_an_export_cut_by_a_full_disk_leaves_nothing_and_can_be_run_again(size, tmp_path):
    result = run_of(["a"] * 60)
    with pytest.raises(InputError, match="Cannot write"), files_limited_to(size):
        result.export(tmp_path / "paper")
    assert os.listdir(tmp_path) == []
    assert sorted(os.listdir(result.export(tmp_path / "paper"))) == FILES


# Dies with no clean-up once it has moved one file into place.
KILLED = """
import os, pathlib, sys
from metaprobe.store.staging import locked, staged
rename = pathlib.Path.rename
pathlib.Path.rename = lambda source, target: rename(source, target) and os._exit(9)
with locked(folder := pathlib.Path(sys.argv[1])), staged(folder) as stage:
    for name in ("items.csv", "figure-1.svg"):
        (stage / name).write_text("killed")
"""


def test_a_killed_export_can_be_run_again(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[2]).returncode == 9
    assert list(tmp_path.glob("[!.]*"))
    assert sorted(os.listdir(run_of(["a"]).export(tmp_path))) == FILES
