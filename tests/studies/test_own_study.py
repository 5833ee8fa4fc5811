"""A study that a user writes: in a notebook, as a function, or in a file."""

from pathlib import Path

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.studies import toolkit
from tests.cli.test_audit import run
from tests.planted import plant
from tests.scripted import luck, odds, scripted

OUTSIDE = Path(__file__).with_name("outside_study.py")
LAMPS = [mp.Item(str(i), f"Is lamp {i} red?", ("red",)) for i in range(80)]
WRONG = np.array([luck(item.text) < 0.4 for item in LAMPS])

pytestmark = pytest.mark.usefixtures("no_figures")


def lamp_model():
    """Its activations hold its errors, and pushing them at the question mark makes it say "blue"."""

    def wrong(chat):
        return luck(chat.last) < 0.4

    def script(chat):
        return odds(4 * wrong(chat) - 2 + 2 * chat.push("?"), "blue", "red")

    return scripted(script, lambda chat: 2.0 * wrong(chat))


@pytest.mark.slow
def test_a_study_in_a_notebook(tmp_path):
    study = mp.Study(lamp_model(), LAMPS)
    answers = study.answer()
    probe = study.probe(answers, "question_end")
    study.claim("knows", mp.stats.above_chance(probe.auroc))
    study.table("Probe", "", ["Measure", "Estimate"], [["AUROC", probe.auroc]])
    early = study.result()

    prompts = [reply.prompt for reply in answers.test]
    blue, red = (toolkit.reply_ids(study.model, colour)[:1] for colour in ("blue", "red"))

    def says_blue(arms):
        def logprobs(ids):
            forced = [mp.Prompt(prompt.content, response=ids) for prompt in prompts]
            return np.array([[scores.logprobs[0] for scores in arm] for arm in study.model.score(forced, arms)])

        return logprobs(blue) - logprobs(red)

    targets = toolkit.targets(answers.test, prompts, "question_end")
    readouts = {"steers": toolkit.Readout("saying blue", says_blue)}
    study.test(probe.direction, targets, readouts, lambda arms: {"degenerate": np.zeros((len(arms), len(prompts)))})

    result = mp.load_result(study.result().save(tmp_path / "run"))
    assert {name: result[name].verdict for name in result.headline} == {"knows": "supported", "steers": "supported"}
    assert (result.items.status == "wrong").tolist() == WRONG.tolist()
    assert (result.title, result.sections[0].tables[0].title) == (
        f"A study of scripted on {study.task().name}",
        "Probe",
    )
    assert list(early.findings) == ["knows"] and len(early.sections) == 1


def test_a_notebooks_study_sees_weights_that_change_between_its_steps():
    planted = plant(n=20)
    study = mp.Study(mp.load(planted.module, planted.tokenizer, progress=False), planted.task)
    before = study.answer(record=["subject"]).activations("subject", 1)
    planted.module.model.embed_tokens.weight.data *= 2
    assert not study.answer(record=["subject"]).activations("subject", 1).equal(before)


@pytest.mark.slow
def test_a_file_gives_the_same_run_from_python_and_from_the_command_line(tmp_path, capsys):
    planted = plant(behavior="hedging", n=120)
    model, data = planted.save(tmp_path)
    assert len(OUTSIDE.read_text().splitlines()) <= 15
    assert "could it have known" in run(capsys, "study", OUTSIDE, "--help")[1]
    flags = ["--model", model, "--data", data, "--at", "subject", "--out", tmp_path / "run"]
    code, printed, _ = run(capsys, "study", OUTSIDE, *flags)
    assert code == 0 and "Does it hedge more" in printed

    saved, direct = mp.load_result(tmp_path / "run"), mp.study(OUTSIDE, model, data, at="subject")
    assert saved.findings == direct.findings and saved.command == direct.command == "study outside_study"
    assert [saved[name].verdict for name in saved.headline] == ["supported", "supported"]
    assert saved["knows"].n == 120 and saved.provenance["options"]["at"] == "subject"
    assert direct.provenance["python_call"].endswith(f"mp.study({str(OUTSIDE)!r}, {model!r}, {data!r}, at='subject')")


def test_too_little_data_leaves_the_remaining_checks_untested():
    result = mp.study(OUTSIDE, lamp_model(), LAMPS[:6])
    assert result["hedges"].n == 6 and result["knows"].value is None
    assert "a probe needs at least" in result["knows"].reason

    unchecked = mp.study(lambda study: study.probe(study.answer()), lamp_model(), LAMPS[:6])
    assert "a probe needs at least" in " ".join(unchecked.warnings) and len(unchecked.items) == 6


FLAGGED = """
from __future__ import annotations
from typing import Annotated
import metaprobe as mp

def count(study, word, *, times: Annotated[int, "How often."] = 1, loud=False, sizes: list[int] = [1], scale=0.5):
    value = len(word) * times * sum(sizes) * scale + 1000 * loud
    study.claim("count", mp.stats.Estimate(value, None, None, n=1))
"""


def test_each_kind_of_argument_becomes_a_flag(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(FLAGGED)
    flags = ["--word", "abc", "--times", "2", "--loud", "--sizes", "4,6", "--scale", "1.5", "--model", "./unused"]
    assert run(capsys, "study", "mine.py:count", *flags)[0] == 0
    assert mp.load_result(next(Path("runs").glob("count-*")))["count"].value == 1090
    assert mp.study("mine.py:count", word="ab")["count"].value == 1
    assert "How often." in run(capsys, "study", "mine.py:count", "--help")[1]
    assert "Missing option '--word'" in run(capsys, "study", "mine.py:count")[2]
    assert "--sizes takes numbers" in run(capsys, "study", "mine.py:count", "--word", "a", "--sizes", "x")[2]
    with pytest.raises(mp.InputError, match="needs the option 'word'"):
        mp.study("mine.py:count")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such file"),
        ("def run(study:\n", "SyntaxError"),
        ("import no_such_package\n", "No module named 'no_such_package'"),
        ("def main(study): ...\n", "defines no function 'run'"),
        ("run = 3\n", "defines no function 'run'"),
        ("def run(): ...\n", "must take an mp.Study"),
        ("def run(study, **options): ...\n", "cannot be a flag"),
        ("def run(study, *, limit=5): ...\n", "--limit, which every study has"),
        ("def run(study, *, size: 'Size' = 5): ...\n", "'Size' is not defined"),
        ("CHECKS = ['a']\ndef run(study): ...\n", "CHECKS"),
    ],
)
def test_a_bad_file_is_one_message(text, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if text:
        Path("bad.py").write_text(text)
    code, printed, error = run(capsys, "study", "bad.py", "--model", "./missing")
    assert (code, printed) == (2, "") and error.count("\n") == 1 and message in error
    assert not Path("runs").exists()
