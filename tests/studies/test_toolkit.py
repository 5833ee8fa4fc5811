"""The helpers that studies share, against answers worked out by hand."""

import numpy as np
import pytest

import metaprobe as mp
from metaprobe import stats
from metaprobe.report.builder import ResultBuilder
from metaprobe.studies import toolkit
from metaprobe.studies.toolkit import chains
from tests.scripted import scripted


def checkpoints():
    """A reply that is right from its second line of three, and a wrong one of two lines."""
    grid = chains.carried_forward(np.array([3, 2]))
    tokens, right = np.array([10, 20, 30, 5, 15]), np.array([False, True, True, False, False])
    return toolkit.Checkpoints([], None, None, grid, tokens[grid], right[grid])


def test_a_reply_exits_at_its_first_marked_checkpoint_or_at_its_end():
    tokens, right = checkpoints().exit(np.array([[False, True, True], [False, False, False]]))
    assert (tokens.tolist(), right.tolist()) == ([20, 15], [True, False])
    tokens, _ = checkpoints().fixed_exits()
    assert tokens.tolist() == [[10, 5], [10, 15], [20, 15], [20, 15], [30, 15]]


def test_a_random_exit_is_the_expectation_over_coin_tosses():
    tokens, right = checkpoints().random_exits()
    fair_coin = len(tokens) // 2
    assert tokens[fair_coin] == pytest.approx([10 / 2 + 20 / 4 + 30 / 4, 5 / 2 + 15 / 2])
    assert right[fair_coin] == pytest.approx([0.5, 0])


def test_an_exit_is_compared_with_a_mix_of_two_budgets():
    baseline = np.array([[10, 10], [30, 30]]), np.array([[0, 0], [1, 1]])
    lead = toolkit.exit_lead((np.array([10, 20]), np.array([1, 1])), baseline, np.arange(2))
    assert lead.value == pytest.approx(1 - 0.25)


def test_wrong_choices_come_from_the_same_topic_and_an_item_with_none_is_left_out():
    cities = [mp.Item(name, "Which city?", (name,), topic="city") for name in ("Lyon", "Oslo", "Lima", "Pune", "Graz")]
    task = mp.Task("mixed", "questions", [*cities, mp.Item("alone", "Which metal?", ("tin",), topic="metal")])
    made = toolkit.with_choices(task, seed=0)
    assert [item.id for item in made] == [item.id for item in cities]
    for item in made:
        assert len(set(item.choices)) == 4 and item.id in item.choices and "tin" not in item.choices
    assert len({item.choices.index(item.id) for item in made}) > 1


def test_a_table_of_estimates_is_also_findings():
    builder, half = ResultBuilder(), stats.rate([0, 1])
    toolkit.tabulate(builder, "Arms", "", {"accuracy": {"clean": half, "cut_short": half}, "gain": {"cut_short": half}})
    assert list(builder.findings) == ["accuracy.clean", "accuracy.cut_short", "gain.cut_short"]
    assert builder.sections[0].tables[0].rows == [["clean", str(half), ""], ["cut short", str(half), str(half)]]


def test_a_continued_reply_is_graded_whole_and_leaves_the_first_answers_alone():
    model = scripted(lambda chat: "So red" if chat.said else "Hm\n")
    answers = mp.answer(model, [mp.Item("lamp", "Which colour?", ("red",))], behavior=None)
    (reply,) = answers
    (continued,) = chains.continue_from(answers, [chains.extended(reply.prompt, chains.tokens(model, "Well\n"))])
    assert continued.replies[0].generation.text == "Well\nSo red" and continued.right.all()
    assert answers.whole.replies == [reply] and chains.step_texts(model, reply) == ["Hm", "So red"]
    (item,) = toolkit.follow_ups(answers, [mp.Item("lamp", "Sure?")])
    assert [turn["content"] for turn in item.history] == ["Which colour?", "Hm\nSo red"]
