"""Runs each notebook's cells in this process, on the stand-ins of `test_docs`, and checks the outputs that are kept."""

import json
import re

import pytest

from metaprobe.sae import train
from tests.test_docs import ROOT, stand_in

nbformat = pytest.importorskip("nbformat")
NOTEBOOKS = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


@pytest.mark.slow
@NOTEBOOKS
def test_every_cell_runs_and_shows_itself(path, tmp_path, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    cells = code_cells(path)
    stand_in("".join(cell.source for cell in cells), tmp_path, monkeypatch)
    fit = train._fit  # the planted latents need few of a real SAE's training steps
    monkeypatch.setattr(train, "_fit", lambda config, pools, steps, *rest: fit(config, pools, 40, *rest))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell()
    for cell in cells:
        ran = shell.run_cell(cell.source)
        ran.raise_error()
        # IPython would swallow a view's error.
        if any("text/html" in output.get("data", ()) for output in cell.outputs):
            bundle = getattr(ran.result, "_repr_mimebundle_", lambda: {"text/html": ran.result._repr_html_()})()  # noqa: B023
            assert "<" in bundle["text/html"]


@NOTEBOOKS
def test_the_outputs_are_of_one_clean_run(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert not re.search(r"""[\s"'(](/(work|home|root|tmp|Users)/|[A-Z]:\\\\)""", json.dumps(outputs))
