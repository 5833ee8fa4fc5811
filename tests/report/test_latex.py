import re
import shutil
import subprocess

import pandas as pd
import pytest

from metaprobe.report import Result, Section, Table, latex

ODD = [r"\input{nowhere} 100% & $x_1$ #2", "[1]", "*", "a--b ~ ^ <|>", "Zürich − ± √2 “so”", "two\nlines", "=1+1"]


def exported(folder):
    table = Table("A & B", "50% of\n\nthem", ["text_1", "n"], [[text, -0.5] for text in ODD])
    short = Table("Short", "", ["two\nlines"], [["[a]\n[b]"], [None]])
    return Result("x", "T", {}, {}, [], [Section("", "", (), [table, short])], pd.DataFrame()).export(folder)


def test_commands_are_escaped_and_only_a_numbers_hyphen_is_a_minus():
    assert latex.escaped(r"\a_b -0.5 [-1, 2] SmolLM2-135M") == r"\textbackslash{}a\_b $-$0.5 {[}$-$1, 2] SmolLM2-135M"


def test_a_table_is_exported_for_a_spreadsheet_with_its_exact_numbers(tmp_path):
    frame = pd.read_csv(exported(tmp_path) / "table-1.csv")
    assert frame["n"].tolist() == [-0.5] * len(ODD) and frame["text_1"].tolist() == [*ODD[:-1], "'=1+1"]


def test_a_long_table_goes_on_in_further_floats_and_loses_no_row():
    text = latex.table(Table("Long", "", ["n"], [[n] for n in range(100)]))
    assert text.count(r"\begin{table}") == 3 and re.findall(r"(?m)^(\d+) ", text) == [*map(str, range(100))]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="There is no LaTeX on PATH.")
def test_latex_prints_every_cell_as_it_stands(tmp_path):
    quiet = {"cwd": exported(tmp_path), "check": True, "capture_output": True, "timeout": 120}
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "tables.tex"], stdin=subprocess.DEVNULL, **quiet)
    text = subprocess.run(["pdftotext", "-layout", "tables.pdf", "-"], **quiet).stdout.decode(errors="replace")
    for cell in (r"\input{nowhere} 100% &", "$x_1$", "[1]", "a--b", "<|>", "[b]", "A & B. 50% of them"):
        assert cell in text
