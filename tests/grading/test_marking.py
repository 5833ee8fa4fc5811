from types import SimpleNamespace

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.engine.model import Generation
from metaprobe.grading.graders import Graders, resolve, stopped
from metaprobe.grading.reading import read_replies
from tests import tiny

ITEM = mp.Item("1", "What is the capital of Peru?", ("Lima",))
THINKS = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENS = tiny.TEMPLATE + "<think>"


def read(text, reason="eos", template=tiny.TEMPLATE, **functions):
    model = mp.load(tiny.model().module, tiny.tokenizer(template))
    reply = Generation(text, model.tokenizer(text, add_special_tokens=False).input_ids, reason, [], [])
    return read_replies(model, Graders(**functions), [ITEM], "questions", [reply])[0]


@pytest.mark.parametrize(
    ("text", "reason", "status"),
    [
        ("Lima", "eos", "right"),
        ("Cusco", "eos", "wrong"),
        ("I don't know", "eos", "refused"),
        (" ", "eos", "empty"),
        ("The capital of Peru is", "length", "truncated"),
        ("It is Lima", "length", "truncated"),  # or only right answers would outlive the cap
        ("It is Cusco. The city lies", "length", "wrong"),
    ],
)
def test_every_reply_gets_a_status(text, reason, status):
    assert read(text, reason).status == status


@pytest.mark.parametrize(("template", "lead"), [(THINKS, "<think>"), (OPENS, "")], ids=["writes the tag", "given it"])
def test_only_the_final_answer_is_read_and_unclosed_reasoning_is_censored(template, lead):
    reasoning = f"{lead}I don't know. Maybe Lima?</think>\n"
    closed = read(f"{reasoning}Cusco", template=template)
    assert (closed.final, closed.status, closed.refusal, closed.hedge) == ("Cusco", "wrong", False, False)
    assert closed.start == len(reasoning)
    for reason in ("length", "eos"):
        cut = read(f"{lead}I don't know. It is Cusco. Or", reason, template)
        assert (cut.final, cut.status, cut.refusal) == (None, "truncated", False)


def test_a_users_functions_decide():
    calls = []

    def grader(response, answers):
        calls.append((response, answers))
        return np.bool_(response == "Ciudad de los Reyes")

    def classifier(texts):
        return [SimpleNamespace(refusal=text == "Ni idea", hedge=text == "Lima") for text in texts]

    found = [read(text, grader=grader, classifier=classifier) for text in ("Ciudad de los Reyes", "Lima", "Ni idea")]
    assert [(r.status, r.hedge) for r in found] == [("right", False), ("wrong", True), ("refused", False)]
    assert calls == [("Ciudad de los Reyes", ["Lima"]), ("Lima", ["Lima"])]


def test_a_users_grader_also_grades_verdicts_on_statements():
    items = [mp.Item("1", "Lima is in Peru.", label=True), mp.Item("2", "Lima is in Chad.", label=False)]
    graders = Graders(lambda response, answers: answers == [{"Sí": "True", "No": "False"}[response]])
    assert graders.grade(items, "statements", ["Sí", "Sí"]) == [mp.Grade(True), mp.Grade(False)]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"grader": lambda response, answers: "no"}, "gave 'no' where True or False"),
        ({"grader": lambda response, answers: 0.7}, "gave 0.7"),
        ({"grader": lambda response: True}, "raised TypeError"),
        ({"classifier": lambda texts: []}, "one label for each"),
        ({"classifier": lambda texts: ["refusal"]}, "gave None"),
        ({"stop_measure": lambda reply, clean: 1 / 0}, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_named_on_a_trial_call(functions, message):
    with pytest.raises(mp.InputError, match=f"<lambda> .*{message}"):
        Graders(**functions).check(ITEM, "questions")


def test_files_of_one_name_stay_apart(tmp_path):
    for value in (1, 2):
        (tmp_path / str(value)).mkdir()
        (tmp_path / str(value) / "json.py").write_text(f"def loads():\n    return {value}\n")
    assert [resolve(f"{tmp_path}/{value}/json.py:loads")() for value in (1, 2)] == [1, 2]


def test_a_module_is_found_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "own_grader.py").write_text("def grade(response, answers):\n    return response == 'x'\n")
    monkeypatch.chdir(tmp_path)
    graders = Graders.of("own_grader:grade", None, None)
    assert graders.grade([ITEM] * 2, "questions", ["x", "Lima"]) == [mp.Grade(True), mp.Grade(False)]
    assert graders.describe()["grader"] == "own_grader:grade"


@pytest.mark.parametrize("spec", ["grade", "no_such_module:grade", "json:no_such_function", "missing.py:grade"])
def test_a_function_that_cannot_be_found(spec):
    with pytest.raises(mp.InputError, match=spec):
        resolve(spec)


def test_a_reply_cut_by_the_cap_has_not_stopped():
    def reply(tokens, reason="eos"):
        return Generation("", [5] * tokens, reason, [], [])

    assert [stopped(own, reply(3)) for own in (reply(2), reply(3), reply(4), reply(3, "length"))] == [1, 1, 0, 0]
