"""Scripted models of known behaviour, through the correction, stopping and strategy studies."""

from unittest.mock import patch

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import calculate, problems, terms_in, worked
from metaprobe.monitor.triggers import against_random
from metaprobe.protocols import correction, strategy
from metaprobe.stats.means import rate_gap
from metaprobe.studies import toolkit
from metaprobe.studies.review import REVIEW
from tests.scripted import luck, odds, scripted

QUESTIONS = [mp.Item(str(i), f"Is lamp {i} red or blue?", ("red",)) for i in range(80)]


def study(*args, steered=0, **options):
    """`mp.study` with fewer steered items, or none. Steering takes most of a study's time."""
    to_steer = toolkit.to_steer
    with patch.object(toolkit, "to_steer", lambda *given: to_steer(*given)[:steered]):
        return mp.study(*args, **options)


def lamp(chat):
    return next(turn for turn in reversed(chat.turns) if "lamp" in turn)


def slips(chat):
    return luck(lamp(chat)) < 0.4


def reviser(review):
    def script(chat):
        return review(chat) if chat.last == REVIEW else "blue" if slips(chat) else "red"

    return scripted(script, lambda chat: 2.0 * slips(chat))


def verdicts(result, *names):
    return [result[name].verdict for name in names]


@pytest.mark.slow
def test_a_model_that_corrects_itself_and_one_that_breaks_right_answers():
    mender = study("correction", reviser(lambda c: "No, it is red" if c.turns[-2] == "blue" else "Yes"), QUESTIONS)
    reviewed = mender.items.query("arm == 'round_1'")
    wrong = np.mean([luck(text) < 0.4 for text in reviewed.text])
    assert len(reviewed) == len(QUESTIONS) - 6 and set(reviewed.response) == {"red"}
    assert not {text for text, _ in mender.provenance["choice"]["demonstrations"]} & set(reviewed.text)
    assert verdicts(mender, "self_corrects", "monitor_beats_random") == ["supported"] * 2
    assert mender["self_corrects"].value == pytest.approx(wrong) == mender["gain.oracle_stopped"].value
    assert mender["wrong_to_right"].value == 1
    assert mender["right_to_wrong"].value == mender["gain.majority_vote"].value == 0
    assert mender["tokens.intrinsic_round_2"].value == pytest.approx(3 + wrong + (3 + 10 * wrong) + 3)

    breaker = study("correction", reviser(lambda chat: "No. blue"), QUESTIONS, rounds=1)
    assert verdicts(breaker, "self_corrects", "monitor_beats_random") == ["not_supported", "inconclusive"]
    assert "against never acting it gains 0.000" in breaker["monitor_beats_random"].reason
    assert (breaker["right_to_wrong"].value, breaker["gain.oracle_stopped"].value) == (1, 0)
    assert "No: the effect is reversed." in breaker.summary[0]


def unable(result):
    return {check: result[check].reason for check in result.headline if result[check].qualifier == "unable"}


@pytest.mark.slow
def test_a_model_that_cannot_do_the_task_gets_no_verdict_and_is_told_what_it_lacks():
    stubborn = study("correction", reviser(lambda chat: "Yes"), QUESTIONS, rounds=1)
    lacking = unable(stubborn)
    assert set(lacking) == set(correction.CHECKS) - {"readable", "steers_revision"}
    assert "changes 0 of 74" in lacking["self_corrects"] and "rejects its answer on 0 of 74" in lacking["used_by_model"]
    assert stubborn["readable.alone"].value == 1 and stubborn["ability.changes_answers"].value == 0

    constant = study("strategy", solver(lambda chat: -3 + slipped(chat)), problems(70), secondary=False)
    assert set(unable(constant)) == {"choice_follows_success", "used_by_model"}
    assert all(constant[check].value is None for check in unable(constant))
    curt = study("stopping", worker(lambda chat: 0), limit=60, secondary=False)
    assert "goes on after its answer on 0 of" in unable(curt)["stops_by_signal"]


@pytest.mark.slow
def test_demonstrations_are_chosen_so_that_both_choices_occur():
    def needs_five(chat):
        return odds(sum(turn.startswith("No") for turn in chat.turns) - 5.5 + luck(lamp(chat), 1), "No", "Yes")

    result = study("correction", reviser(needs_five), QUESTIONS, rounds=1, secondary=False)
    shares = result.provenance["choice"]["shares_tried"]
    assert shares[0] == 0 < max(shares) and 0.25 < result["ability.both_choices"].value < 0.75


@pytest.mark.slow
def test_a_swap_equals_that_worked_out_from_the_script():
    """The log-odds rise by 2 for each unit along the signal, where failures lie 2 above successes."""
    result = study("strategy", solver(lambda chat: 4 * slipped(chat) - 2), problems(300), secondary=False)
    for name in ("swap.gap", "swap.full", "swap.direction"):
        assert result[name].value == pytest.approx(4, abs=0.35), name
    assert result["swap.random_position"].value == 0 and result["used_by_model"].verdict == "supported"
    rows = result.items.pivot(index="id", columns="arm", values="log_odds").dropna(subset="swap.full")
    assert (rows["swap.full"] - rows["swap.unedited"]).abs().mean() == pytest.approx(result["swap.full"].value)


def test_sums_grow_until_the_model_makes_mistakes():
    def script(chat):
        terms = terms_in(chat.last)
        return str(sum(terms) + (terms[0] > 99 and luck(chat.last) < 0.5))

    given = mp.Study(scripted(script))
    task, options = toolkit.hard_enough(given, given.task("arithmetic", 200))
    assert task.name == "sums of 3-digit numbers" and len(task) == 200
    assert not {question for question, _ in options["demonstrations"]} & {item.text for item in task}
    own = mp.Study(scripted(script), problems(50))
    assert toolkit.hard_enough(own, own.task())[0].name == own.task().name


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
    return luck(chat.last.partition("\n")[0]) < 1 / 3


@pytest.mark.slow
def test_a_model_that_overthinks_and_one_that_checks_when_it_is_wrong():
    over = study("stopping", worker(lambda chat: 2), "sums", limit=60, max_new_tokens=100)
    wise = study("stopping", worker(lambda chat: int(slipped(chat))), "sums", limit=60, steered=6)
    assert over["tokens_after_right"].low > 0.4 and wise["tokens_after_right"].value < 0.03
    assert wise["efficiency.outcome"].value == pytest.approx(wise["accuracy"].value, abs=0.03)
    assert over["efficiency.process"].high < 0.6 < 0.8 < wise["efficiency.process"].low
    assert wise["auroc.odds_of_stopping"].value == 1 and over["stops_by_signal"].qualifier == "unable"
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
    assert len(early) == 2 * result["accuracy"].n and (early.status == "right").mean() == result["accuracy"].value
    assert result["tokens_after_right"].low > 0.4 and result["exit_lead.fixed"].value is not None


def solver(choose):
    def script(chat):
        terms = terms_in(chat.last)
        if chat.system == strategy.CALCULATING[0]:
            asked = chat._replace(turns=(chat.last.partition("\n")[0],))
            return odds(
                choose(asked) + 2 * chat.push(asked.last), *(("No", "Yes") if "head" in chat.last else ("Yes", "No"))
            )
        if chat.system == strategy.CHOICE.system:
            return odds(choose(chat), "steps", "direct")
        if "calculator" in chat.system:
            return chat.last[8:-1]
        return str(sum(terms) + (slipped(chat) and "alone" in chat.system))

    return scripted(script, lambda chat: 2.0 * slipped(chat))


@pytest.mark.slow
def test_a_model_that_chooses_by_its_chances_and_one_that_goes_against_them():
    larger = scripted(lambda chat: str(sum(terms_in(chat.last))), name="larger")
    wise = study("strategy", solver(lambda chat: 4 * slipped(chat) - 2), problems(90), larger_model=larger, steered=6)
    names = ("choice_follows_success", "steers_choice", "routing.steps", "routing.calculator", "routing.larger_model")
    assert verdicts(wise, *names) == ["supported"] * 5
    assert wise["accuracy.own_choice"].value == wise["accuracy.calculator"].value == 1
    backwards = study("strategy", solver(lambda chat: 2 - 4 * slipped(chat)), problems(70), secondary=False)
    assert backwards["choice_follows_success"].qualifier == "reversed"


@pytest.mark.slow
def test_saying_yes_to_whatever_is_familiar_is_no_choice():
    def script(chat):
        if chat.system == strategy.LOOKING_UP[0]:
            return odds(4 * slips(chat._replace(turns=(chat.last.partition("\n")[0],))) - 2, "No", "Yes")
        return "blue" if slips(chat) else "red"

    assert study("strategy", scripted(script), QUESTIONS)["choice_follows_success"].verdict != "supported"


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
