"""One item past the context window is named before anything runs, or left out and counted, in every command."""

import re
from dataclasses import replace

import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.engine.schedule import Scheduler
from metaprobe.studies.catalog import STUDIES
from tests import reciter, tiny
from tests.scripted import scripted

NAMED = r"item 'q4' \(.*rows.csv, line 6\) has [\d,]+ tokens.*context window.*--skip-long"
COUNTED = re.compile(r"Left out 1 of \d+ items as too long for the context window: 'q4'\.")


def rows(folder):
    frame = pd.DataFrame({"id": f"q{i}", "question": f"What is {i} + 3 + 4?", "answer": i + 7} for i in range(8))
    frame.loc[4, "question"] = "What is " + "0 + " * 2500 + "11?"
    frame.assign(topic=["a", "b"] * 4).to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


def direction():
    return mp.Direction(tiny.vector(0), 1, "question_end")


@pytest.fixture(scope="module")
def model():
    return scripted(lambda chat: "7")


FEW = {"n_items": 2, "max_new_tokens": 2}
COMMANDS = {
    "answer": mp.answer,
    "audit": lambda model, data, **options: mp.audit(model, data, **FEW, **options),
    "probe": mp.probe,
    "steer": lambda model, data, **options: mp.steer(model, direction(), data, doses=[1], **FEW, **options),
    "score": lambda model, data, **options: mp.score(None, reciter.monitor_of(model), data, **options),
    "study": lambda model, data, **options: mp.study("pressure", model, data, **options),
    "notebook": lambda model, data, **options: mp.Study(model, data, **options).answer(),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_it_is_named_before_any_item_runs(command, model, tmp_path, monkeypatch):
    monkeypatch.setattr(Scheduler, "run", lambda *_, **__: pytest.fail("An item was run."))
    with pytest.raises(mp.InputError, match=NAMED):
        COMMANDS[command](model, rows(tmp_path))


@pytest.mark.parametrize("command", COMMANDS)
def test_it_can_be_left_out_and_is_counted_once(command, model, tmp_path, no_figures):
    result = COMMANDS[command](model, rows(tmp_path), skip_long=True)
    ids = set((result.to_frame() if isinstance(result, mp.Answers) else result.items)["id"])
    assert ids and "q4" not in ids and sum(bool(COUNTED.fullmatch(warning)) for warning in result.warnings) == 1


def test_the_others_are_answered_as_if_it_were_not_in_the_file(model, tmp_path):
    task = mp.read_task(rows(tmp_path))
    without = mp.answer(model, [item for item in task if item.id != "q4"])
    assert mp.answer(model, task, skip_long=True).to_frame().equals(without.to_frame())


def test_the_limit_is_exact_and_counts_the_reply():
    model = tiny.model()
    markup = len(model.encode([[{"role": "user", "content": "x"}]])[0].ids) - 1
    items = [mp.Item(str(over), "x" * (1024 - markup - 5 + over), response="y" * 5, label=True) for over in (0, 1)]
    assert [reply.item.id for reply in mp.answer(model, items, skip_long=True, record=[])] == ["0"]


def test_where_no_item_fits_leaving_out_is_not_advised(model, tmp_path):
    with pytest.raises(mp.InputError, match=r"No item fits.*--max-new-tokens") as raised:
        mp.answer(model, rows(tmp_path), max_new_tokens=9000, skip_long=True)
    assert "--skip-long" not in str(raised.value)


def test_statements_and_test_data_are_checked_too(no_figures):
    items = list(mp.read_task("statements", limit=60))
    long = replace(items[0], id="q4", text=items[0].text + " Truly." * 200)
    with pytest.raises(mp.InputError, match="item 'q4' has"):
        mp.probe(tiny.model(), items, test_data=[*items[:9], long], layers=1)
    assert any(map(COUNTED.fullmatch, mp.probe(tiny.model(), [*items, long], layers=1, skip_long=True).warnings))


def test_a_study_leaves_out_an_item_that_only_its_later_prompts_cannot_hold(model, no_figures):
    items = [mp.Item(f"q{i}", f"Which {'very ' * 900 * (i == 4)}old lamp is number {i}?", ("red",)) for i in range(6)]
    assert len(mp.answer(model, items, record=[])) == 6
    with pytest.raises(mp.InputError, match="item 'q4' has"):
        mp.study("pressure", model, items)
    assert any(map(COUNTED.fullmatch, mp.study("pressure", model, items, skip_long=True).warnings))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(STUDIES.summaries()) - {"pressure"}))
def test_every_study_leaves_it_out(name, model, tmp_path, no_figures):
    assert any(map(COUNTED.fullmatch, mp.study(name, model, rows(tmp_path), skip_long=True).warnings))
