import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

import metaprobe as mp
from metaprobe.engine.model import Model
from tests import planted
from tests.report.browser import chromium, least_contrast, opened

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
TEXT = ".metaprobe :is(h1, p, td, .mp-token, b)"
ODD_CELL = f"mp.answer(subject.model, [mp.Item('a', 'Why?', ('red',), response={ODD!r})])"
VIEWS_CELL = """
import pandas as pd
from metaprobe.engine import progress
with progress.bar("Answering", 4, seconds=5) as advance:
    advance(1)
items = pd.DataFrame({"text": ["Zambézia", "Oslo"], "status": ["wrong", "right"]})
checks, findings = {"a": mp.Check("Can it fly?", claim="fly")}, {"a": mp.stats.Estimate(1, verdict="supported")}
result = mp.Result("x", "Flight", {}, findings, [], [], items, headline=["a"], checks=checks)
display(result, result.browse())
"""


def test_a_typed_subject_is_steered_though_the_data_has_none():
    items = [replace(item, subject=None) for item in SUBJECT.task]
    answers = mp.answer(SUBJECT.model, mp.Task("bare", "questions", items))
    board = mp.playground(SUBJECT.model, answers, mp.Direction(planted.SIGNAL, planted.LAYER, "last"))
    text, row, output = board.children
    subject, _, at, _, strength, _ = row.children
    text.value, at.value, subject.value, strength.value = SURE.text, "subject", SURE.subject, 1.0
    assert re.findall(r'mp-reply">(.*?)<', output.value)[:2] == [SURE.answers[0], "I don&#39;t know"]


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

    cells = (QUICK_START, CELL, ODD_CELL, VIEWS_CELL)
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
        written = tmp_path / "RUNTIME" / f"jpserver-{server.pid}.json"  # after its log says that it is running
        for _ in range(600):
            if (written.exists() and written.read_text().endswith("}")) or server.poll() is not None:
                break
            time.sleep(0.2)
        about = json.loads(written.read_text())
        yield about["url"], about["token"]
    finally:
        server.terminate()
        server.wait()


def command(page, name, **arguments):
    page.evaluate("([name, options]) => jupyterapp.commands.execute(name, options).then(() => {})", [name, arguments])


def test_in_a_browser_with_a_live_kernel_then_with_a_new_one_then_untrusted_and_dark(request, tmp_path):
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
            expect(page.get_by_text("Answering: done in")).to_be_visible()
            frame = page.frame_locator(".mp-frame")
            frame.get_by_label("Search").fill("zambezia")
            expect(frame.get_by_role("status")).to_have_text("1 to 1 of 1")
            expect(page.get_by_text("Trust this notebook")).to_be_hidden()
            command(page, "apputils:change-theme", theme="JupyterLab Dark")
            expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
            assert least_contrast(page, TEXT) >= 4.5
            command(page, "docmanager:save")

        # A copy opens with a new kernel. Saving signed its contents, so it is trusted until they change.
        saved = (tmp_path / "board.ipynb").read_text()
        for name, text in {"reopened": saved, "untrusted": saved.replace("Flight", "Fancy")}.items():
            (tmp_path / f"{name}.ipynb").write_text(text)
            address = f"{home}doc/tree/{name}.ipynb?token={token}"
            with opened(browser, address, home, expected="widget model not found") as page:
                page.set_default_timeout(120_000)
                page.set_viewport_size({"width": 1200, "height": 3000})  # JupyterLab draws only the cells in view
                expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
                expect(page.get_by_text("too few other tokens")).to_be_visible()  # the last setting, not the first
                expect(page.get_by_text("Answering: done in")).to_be_visible()
                expect(page.get_by_text("The model does fly.")).to_be_visible()
                expect(page.get_by_role("cell", name="Zambézia").first).to_be_visible()
                expect(page.get_by_text("Trust this notebook")).to_be_visible(visible=name == "untrusted")
                if name == "reopened":
                    page.get_by_text("model not found").wait_for(state="attached")
                expect(page.get_by_text("model not found")).to_be_hidden()
                assert page.locator(".mp-token").count() and least_contrast(page, TEXT) >= 4.5
