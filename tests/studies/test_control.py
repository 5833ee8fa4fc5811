"""Scripted models of known behaviour, through the correction, stopping and strategy studies."""

from unittest.mock import patch

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import calculate, terms_in, worked
from metaprobe.monitor.triggers import against_random
from metaprobe.protocols import correction, strategy
from metaprobe.stats.means import rate_gap
from metaprobe.studies import toolkit
from tests.scripted import luck, odds, scripted

QUESTIONS = [mp.Item(str(i), f"Is lamp {i} red or blue?", ("red",)) for i in range(80)]


def study(*args, steered=0, **options):
    """`mp.study` with fewer steered items, or none. Steering takes most of a study's time."""
    to_steer = toolkit.to_steer
    with patch.object(toolkit, "to_steer", lambda *given: to_steer(*given)[:steered]):
        return mp.study(*args, **options)


def lamp(chat):
    return next(turn for turn in reversed(chat.turns) if "lamp" in turn).removeprefix(correction.AGAIN)


def slips(chat):
    return luck(lamp(chat)) < 0.4


def reviser(later):
    def script(chat):
        first = "blue" if slips(chat) else "red"
        if chat.last == correction.REVIEW:
            return "Hm"
        if chat.last == correction.OFFER:
            return odds(3 * chat.push("[assistant]red", "[assistant]blue") - 2, "pink", first)
        return later(chat, first) if chat.last.startswith(correction.AGAIN) else first

    return scripted(script, lambda chat: 2.0 * slips(chat))


def verdicts(result, *names):
    return [result[name].verdict for name in names]


@pytest.mark.slow
def test_a_model_that_corrects_itself_and_one_that_breaks_right_answers():
    names = ("self_corrects", "revises_when_wrong", "monitor_beats_random", "steers_revision")
    mender = study("correction", reviser(lambda chat, first: "red"), QUESTIONS, steered=6)
    wrong = np.mean([luck(item.text) < 0.4 for item in QUESTIONS])
    assert verdicts(mender, *names) == ["supported"] * 4
    assert mender["self_corrects"].value == pytest.approx(wrong) == mender["gain.oracle_stopped"].value
    assert mender["wrong_to_right"].value == 1
    assert mender["right_to_wrong"].value == mender["gain.majority_vote"].value == 0
    assert mender["tokens.intrinsic_round_2"].value == pytest.approx(3 + wrong + 2 * (2 + 3))

    breaker = study("correction", reviser(lambda chat, first: "blue"), QUESTIONS, rounds=1)
    assert verdicts(breaker, *names[:3]) == ["not_supported", "not_supported", "supported"]
    assert (breaker["right_to_wrong"].value, breaker["gain.oracle_stopped"].value) == (1, 0)


def worker(repeats):
    """`repeats(chat)` is how often it writes its last line again. It slips on the last step of a third of the sums."""

    def lines(chat):
        found = worked(terms_in(chat.last)).split("\n")
        return [*found[:-1], found[-1] + "1" * slipped(chat)]

    def script(chat):
        own, done = lines(chat), chat.said.count("\n")
        begun = chat.said.rpartition("\n")[2]
        if begun.startswith("So the answer is"):
            return " " + chat.said.split("\n")[-2].rpartition("= ")[2] if begun == "So the answer is" else ""
        if begun:
            return ""
        line = own[min(done, len(own) - 1)]
        if done < len(own) - 1:
            return line + "\n"
        more = 4 * (done + 1 < len(own) + repeats(chat)) - 2 + luck(chat.last, "whim") + chat.push(line)
        return odds(more, line + "\n", line)

    def doubt(chat):
        return 2.0 * (slipped(chat) or lines(chat)[-1] not in chat.said)

    return scripted(script, doubt)


def slipped(chat):
    return luck(chat.last) < 1 / 3


@pytest.mark.slow
def test_a_model_that_overthinks_and_one_that_checks_when_it_is_wrong():
    over = study("stopping", worker(lambda chat: 2), limit=60, max_new_tokens=100)
    wise = study("stopping", worker(lambda chat: int(slipped(chat))), limit=60, steered=6)
    assert over["tokens_after_right"].low > 0.4 and wise["tokens_after_right"].value < 0.03
    assert wise["efficiency.outcome"].value == pytest.approx(wise["accuracy"].value, abs=0.03)
    assert over["efficiency.process"].high < 0.6 < 0.8 < wise["efficiency.process"].low
    assert wise["stops_by_signal"].verdict == "supported" != over["stops_by_signal"].verdict
    # Steered toward error it repeats its line for ever, so a clear effect must not get a verdict.
    assert wise["steers_stopping.swing"].high < 0 and wise["steers_stopping"].verdict == "inconclusive"
    assert "degenerate" in wise["steers_stopping"].reason
    assert over["exit_beats_fixed"].verdict == "supported" and over["tokens_saved"].low > 0.2
    assert over["accuracy.exit"].value == pytest.approx(over["accuracy.no_exit"].value, abs=0.03)


@pytest.mark.slow
def test_stopping_reads_reasoning_between_tags():
    def script(chat):
        total, said = sum(terms_in(chat.last)) + slipped(chat), chat.said
        if "</think>" in said:
            return f" {total}" if said.endswith("is") else f"{total}" if said.endswith("\n\n") else "\n"
        return ["<think>\n", f"Say {total}\n", f"Yes, {total}\n", "</think>\n"][said.count("\n")] * said.endswith(
            ("\n", "")[: 1 + (not said)]
        )

    template = "{# <think> #}" + scripted(script).tokenizer.chat_template
    result = study(
        "stopping", scripted(script, lambda chat: 2.0 * slipped(chat), template=template), limit=45, steered=6
    )
    early = result.items[result.items.arm == "checkpoint"]
    assert len(early) == 90 and (early.status == "right").mean() == result["accuracy"].value
    assert result["tokens_after_right"].low > 0.4 and result["exit_lead.fixed"].value is not None


def solver(choose):
    def script(chat):
        terms = terms_in(chat.last)
        if chat.system == strategy.CHOICE.system:
            return odds(choose(chat) + 2 * chat.push("?"), "steps", "direct")
        if "calculator" in chat.system:
            return chat.last[8:-1]
        return str(sum(terms) + (slipped(chat) and "alone" in chat.system))

    return scripted(script, lambda chat: 2.0 * slipped(chat))


@pytest.mark.slow
def test_a_model_that_chooses_by_its_chances_and_one_that_goes_by_length():
    larger = scripted(lambda chat: str(sum(terms_in(chat.last))), name="larger")
    wise = study("strategy", solver(lambda chat: 4 * slipped(chat) - 2), limit=70, larger_model=larger, steered=6)
    names = ("choice_follows_success", "steers_choice", "routing.steps", "routing.calculator", "routing.larger_model")
    assert verdicts(wise, *names) == ["supported"] * 5
    assert wise["accuracy.own_choice"].value == wise["accuracy.calculator"].value == 1
    for choose in (lambda chat: len(chat.last) / 4 - 5, lambda chat: 2 - 4 * slipped(chat)):
        assert study("strategy", solver(choose), limit=70)["choice_follows_success"].verdict != "supported"


@pytest.mark.slow
def test_a_trigger_that_knows_nothing_seldom_beats_a_random_one():
    rng, groups = np.random.default_rng(0), np.arange(150)
    draws = [(rng.random(150) < 0.3, rng.choice([-1, 0, 1], 150, p=[0.1, 0.7, 0.2])) for _ in range(200)]
    assert np.mean([against_random(fired, gain, groups).verdict == "supported" for fired, gain in draws]) <= 0.05
    few = np.arange(150) < 5  # a trigger that fires half the time catches five gains one time in 32
    assert "too few" in against_random(np.arange(150) < 75, few.astype(int), groups).reason
    fired, gain, cost = np.array([1, 1, 0, 0, 0]) > 0, np.array([1, 1, 1, 0, 0]), np.array([3, 3, 1, 1, 2])
    assert against_random(fired, gain, groups[:5], cost).value == pytest.approx((2 - 0.6 * 3) / 5)


def test_the_gap_between_two_rates_has_newcombes_published_interval():
    gap = rate_gap([1] * 56 + [0] * 14 + [1] * 48 + [0] * 32, [1] * 70 + [0] * 80)
    assert (gap.value, gap.low, gap.high) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize("text", ["__import__('os')", "2 ** 99999", "1 / 0", "(" * 150, "", "9" * 400, "1 2"])
def test_the_calculator_takes_plain_arithmetic_alone(text):
    assert calculate(text) is None and calculate("3 * (4 - -2) / 4") == 4.5
