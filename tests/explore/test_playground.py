import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

import metaprobe as mp
from metaprobe.engine.model import Model
from tests import planted
from tests.report.browser import chromium, opened

pytest.importorskip("ipywidgets")
pytestmark = pytest.mark.slow
SUBJECT = planted.plant(n=60)
SURE = SUBJECT.task[int(SUBJECT.doubt.argmin())]
CELL = """
import metaprobe as mp
from tests import planted
subject = planted.plant(n=60)
doubt, idle = (mp.Direction(planted.SIGNAL.roll(i), planted.LAYER, "subject") for i in (0, 30))
board = mp.playground(subject.model, mp.answer(subject.model, subject.task), {"doubt": doubt, "<b>idle": idle})
board
"""
# What conftest.py does for this process, for the server and the kernel.
QUICK_START = "import atexit, gc, sys; gc.set_threshold(100_000); atexit.register(gc.freeze); "
QUICK_START += "sys.modules['rfc3987_syntax'] = None"
SERVER = f"{QUICK_START}; from jupyterlab.labapp import main; main()"
ODD = "<script>alert(1)</script> $x_1$ [red] 😀 שלום"
ODD_CELL = f"mp.answer(subject.model, [mp.Item('a', 'Why?', ('red',), response={ODD!r})])"


def test_the_replies_are_those_of_the_edits_that_the_controls_name(monkeypatch):
    names, swept, sweep = {}, [], Model.sweep
    exec(CELL, names)
    text, row, output = names["board"].children
    subject, direction, _, layer, strength, _ = row.children
    monkeypatch.setattr(Model, "sweep", lambda *a, **k: swept.append(a[2]) or sweep(*a, **k))

    text.value, strength.value = SURE.text, 1.0
    assert subject.value == SURE.subject
    replies = re.findall(r'mp-reply">(.*?)<', output.value)
    assert replies[1] == "I don&#39;t know" and replies[0] == replies[3] == SURE.answers[0]
    clean, (steered,), (random,), (elsewhere,) = swept[-1]
    prompts = [mp.Prompt(item.text, item.subject) for item in SUBJECT.task]
    norm = float(SUBJECT.model.capture(prompts, planted.LAYER, "subject").norm(dim=2).mean())
    assert clean == [] and steered.vector[planted.DOUBT] == pytest.approx(norm, rel=0.1)
    assert random.vector.norm() == pytest.approx(steered.vector.norm()) and random.at == steered.at == "subject"
    assert elsewhere.vector.equal(steered.vector) and len(elsewhere.at) == 1

    layer.value = 0
    assert swept[-1][1][0].layer == 0
    direction.value = "<b>idle"
    assert layer.value == planted.LAYER and "refusal" not in output.value
    count = len(swept)
    direction.value = "doubt"
    assert len(swept) == count and "refusal" in output.value
    text.value = "What colour is nothing?"
    assert "Type the subject" in output.value and 'class="mp-reply"' not in output.value
    with pytest.raises(mp.InputError, match="width"):
        mp.playground(SUBJECT.model, mp.answer(SUBJECT.model, SUBJECT.task), mp.Direction([1.0], 0))


@pytest.fixture
def lab(tmp_path):
    """A JupyterLab on the loopback address, with its news and update checks off. Gives its address and token."""
    if not find_spec("jupyterlab"):
        pytest.skip("JupyterLab is not installed.")
    import nbformat

    cells = (QUICK_START, CELL, ODD_CELL)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell.strip()) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "board.ipynb")
    env = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "JUPYTER_TOKEN": secrets.token_hex(16)}
    env |= {
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
    ]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--expose-app-in-browser"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags.append(f"--port={free.getsockname()[1]}")
    with (tmp_path / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-c", SERVER, *flags], cwd=tmp_path, env=os.environ | env, stderr=log
        )
    try:
        for _ in range(600):
            if "is running at" in (tmp_path / "lab.log").read_text() or server.poll() is not None:
                break
            time.sleep(0.2)
        about = json.loads((tmp_path / "RUNTIME" / f"jpserver-{server.pid}.json").read_text())
        yield about["url"], about["token"]
    finally:
        server.terminate()
        server.wait()


def test_in_a_browser_with_a_live_kernel(request):
    with chromium() as browser:
        from playwright.sync_api import expect

        home, token = request.getfixturevalue("lab")
        with opened(browser, f"{home}doc/tree/board.ipynb?token={token}", home) as page:
            page.set_default_timeout(120_000)
            expect.set_options(timeout=60_000)
            page.get_by_text("(ipykernel) | Idle").wait_for()
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            page.get_by_label("Question").fill(SURE.text)
            page.keyboard.press("Enter")
            expect(page.get_by_label("Subject", exact=True)).to_have_value(SURE.subject)
            cards = page.locator(".mp-card")

            strength = page.locator(".widget-slider:has-text('Strength') .widget-readout")
            for value, label in (("0", "plain answer"), ("1", "refusal")):
                strength.fill(value)
                strength.press("Enter")
                expect(cards.nth(1).locator(".mp-badge")).to_have_text(label)
            expect(cards.nth(0).locator(".mp-reply")).to_have_text(SURE.answers[0])
            expect(cards.nth(1).locator(".mp-edited")).to_have_text(SURE.subject)
            page.get_by_label("Direction").select_option("<b>idle")
            expect(cards.nth(1).locator(".mp-badge")).to_have_text("plain answer")
            page.get_by_label("Position").select_option("every generated token")
            expect(cards.nth(3)).to_contain_text("too few other tokens")
            expect(page.locator(".metaprobe td").nth(2)).to_have_text(ODD)
            assert not page.locator("mjx-container").count()  # MathJax left it alone
