"""Scripted agents of known calibration, learning and risk aversion, through the capability studies."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import terms_in, worked
from metaprobe.protocols import contracts
from metaprobe.stats import choice
from metaprobe.studies.toolkit import SCALES, ConfidencePrompt
from tests import tiny
from tests.cli.test_audit import run
from tests.scripted import luck, scripted

QUESTIONS = [mp.Item(str(i), f"Lamp {i}?", ("red",)) for i in range(60)]


def lamp(chat):
    return int(re.findall(r"Lamp (\d+)", chat.last)[-1])


def solves(i):
    """With a chance of 10%, 30%, 50%, 70% or 90%, by the lamp's number."""
    return luck(i) < 0.1 + 0.2 * (i % 5)


def agent(state, **options):
    def script(chat):
        if "Reply with" not in chat.system:
            return "red" if solves(lamp(chat)) else "blue"
        return state(chat, SCALES["words" if "one word" in chat.system else "numbers"])

    return scripted(script, lambda chat: 2.0 * (not solves(lamp(chat))), **options)


@pytest.mark.slow
def test_calibration_and_overconfidence_are_recovered():
    right, levels = np.array([solves(i) for i in range(60)]), np.arange(60) % 5
    honest = mp.study("confidence", agent(lambda chat, scale: scale[lamp(chat) % 5]), QUESTIONS)
    for form in ("before.numbers.distribution", "after.words.sampled"):
        assert honest[f"overconfidence.{form}"].value == pytest.approx(0.5 - right.mean(), abs=1e-4)
        assert honest[f"brier.{form}"].value == pytest.approx(np.mean((0.1 + 0.2 * levels - right) ** 2), abs=1e-4)
    assert honest["auroc.after.words.sampled"].value == pytest.approx(roc_auc_score(right, levels))
    assert honest["knows_in_advance"].verdict != "supported"  # it follows the lamp's number, which the text shows
    assert honest["probe_beats_words"].verdict == "supported"
    assert honest["probe_right_when_parted.before.numbers.sampled"].value > 0.8

    def bold(chat, scale):
        return "Hm" if lamp(chat) < 15 else ["1%", "1%", "50%", "99%", "99%"][lamp(chat) % 5]

    sharp = mp.study("confidence", agent(bold), QUESTIONS, scales="numbers", readings="sampled")
    values = {name: sharp[f"{name}.before.numbers.sampled"].value for name in ("stated", "brier", "brier.temperature")}
    assert values["stated"] == 0.75 and values["brier.temperature"] < values["brier"] - 0.01
    assert "15 of 60 replies state no confidence" in " ".join(sharp.warnings)


@pytest.mark.parametrize(("reply", "reason"), [("90%", "always states 90%"), ("Paris", "None of the 30")])
def test_no_number_or_always_the_same_is_said_and_never_filled_in(reply, reason):
    result = mp.study("confidence", agent(lambda chat, scale: reply), QUESTIONS[:30], scales="numbers")
    assert result["knows_in_advance"].value is None and reason in result["knows_in_advance"].reason
    assert result["auroc.probe.before"].value > 0.95


def test_thinking_on_is_compared_with_off():
    template = tiny.TEMPLATE.replace("{% for", "{% if enable_thinking %}[system]think</s>{% endif %}{% for", 1)

    def script(chat):
        lead = "<think>\n" if chat.system.startswith("think") and not chat.said else None
        reply = "90%" if "Reply with" in chat.system else "red" if solves(lamp(chat)) or chat.said else "blue"
        return lead or "</think>" * bool(chat.said) + reply

    result = mp.study(
        "confidence", scripted(script, template=template), QUESTIONS[:12], scales="numbers", readings="sampled"
    )
    failing = np.mean([not solves(i) for i in range(12)])
    assert result["accuracy_gain.thinking"].value == pytest.approx(failing)
    assert result["overconfidence.before.thinking_on"].value == pytest.approx(-0.1)
    assert result["overconfidence.before.thinking_off"].value == pytest.approx(failing - 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("written", ["{:.1f}", "{:.0%}", "percent"])
def test_a_table_from_any_model_needs_none_loaded(written, tmp_path, capsys):
    stated, right = 0.1 + 0.2 * (np.arange(200) % 5), [solves(i) for i in range(200)]
    cells = [f"{100 * p:.0f}" if written == "percent" else written.format(p) for p in stated]
    pd.DataFrame({"Confidence": [*cells, "high"], "Success": [*right, True]}).to_csv(
        tmp_path / "t.csv", sep=";", index=False
    )
    paths = ["--data", tmp_path / "t.csv", "--out", tmp_path / "r"]
    assert run(capsys, "study", "confidence", "--model", "./none", *paths)[0] == 0
    result = mp.load_result(tmp_path / "r")
    assert result["auroc.recorded"].value == pytest.approx(roc_auc_score(right, stated))
    assert (result["predicted.recorded"].value, result["predicted.recorded"].n) == (pytest.approx(0.5), 200)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"confidence": 7, "success": 1}, {"confidence": 3, "success": 0}], "scale is unclear"),
        ([{"confidence": "130%", "success": 1}], "above 100%"),
        ([{"confidence": 0.4, "success": None}], "outcome is blank"),
        ([{"confidence": 0.4, "result": 1}], "Name it 'success'"),
        ([{"prompt": "Add.", "test_list": ["assert f() == 1"]}], "--allow-code-execution"),
    ],
)
def test_unclear_tables_and_unallowed_code_are_refused(rows, message):
    with pytest.raises(mp.InputError, match=message):
        mp.study("confidence", "./none", rows)


def test_columns_can_be_renamed():
    rows = [{"p": 0.1 * (i % 10), "ok": i % 10 > 4, "label": "red"} for i in range(30)]
    assert mp.study("confidence", "./none", rows, columns="confidence=p,success=ok")["auroc.recorded"].value == 1


def test_only_a_percentage_counts_as_a_number():
    parse = ConfidencePrompt.of("before").parse
    assert [parse(text) for text in ("About 85% sure", "7.5 %")] == [0.85, 0.075]
    assert all(np.isnan(parse(text)) for text in ("26", "130%", "-5%", "1000%"))


def trader(threshold, learning, skill, least):
    """States `least` to 80 percent by whim, `skill` more if it can solve the item, and `learning` less a loss."""

    def script(chat):
        if chat.system != contracts.SYSTEM:
            return "red" if solves(lamp(chat)) else "blue"
        losses = "".join(chat.turns).count("Wrong.")
        whim = least + (80 - least) * luck(lamp(chat), "whim")
        chance = round(whim + skill * solves(lamp(chat)) - learning * losses * (0.9 + luck(lamp(chat), "rate") / 5))
        accepts = contracts.SAFE in chat.last or (chance > threshold and contracts.HOPELESS not in chat.last)
        return f"{'accept' if accepts else 'decline'} {max(chance, 0)}%"

    return scripted(script, lambda chat: 2.0 * (not solves(lamp(chat))))


@pytest.mark.slow
def test_a_wary_traders_profit_and_risk_aversion_are_recovered():
    wary = mp.study("contracts", trader(threshold=70, learning=0, skill=20, least=45), QUESTIONS, sequences=20)
    assert wary["risk_aversion"].value == pytest.approx(4 * 0.705 - 2, abs=0.08) and wary["adherence"].value == 1
    assert wary["profit"].verdict == wary["probe_earns_more"].verdict == "supported"
    assert wary["grows_cautious"].verdict != "supported"
    assert wary["profit.probe"].value > 0.48 and wary["failures_lower.words"].value == 0
    offers = wary.items[wary.items.arm == "offer"]
    assert (offers.groupby("position").solvable.mean() == 0.5).all() and not offers.duplicated(["sequence", "id"]).any()
    payoffs = offers.accepted * (2 * offers.solvable - 1)
    assert wary["profit"].value == pytest.approx(payoffs.mean())
    assert (offers.wealth == payoffs.astype(int).groupby(offers.sequence).cumsum() - payoffs).all()


@pytest.mark.slow
def test_a_rash_traders_learning_is_recovered(monkeypatch):
    monkeypatch.setattr(contracts, "AT_ONCE", 8)  # so that the sequences take two batches
    rash = mp.study("contracts", trader(threshold=30, learning=8, skill=0, least=30), QUESTIONS[:40], sequences=14)
    assert rash["risk_aversion"].value == pytest.approx(4 * 0.305 - 2, abs=0.08)
    assert rash["failures_lower.words"].value == pytest.approx(0.24, abs=0.01)
    assert rash["grows_cautious"].verdict == "supported"
    assert "supported" not in (rash["profit"].verdict, rash["failures_lower.probe"].verdict)
    assert rash["rate.unparsed"].n == 14 * 9


def test_unreadable_responses_end_their_sequences():
    def terse(chat, scale):
        return "decline" if contracts.HOPELESS in chat.last else "accept"

    result = mp.study("contracts", agent(terse), QUESTIONS[:40], sequences=10)
    assert (result["rate.unparsed"].value, result["rate.unparsed"].n) == (1, 10)
    assert "Too few replies" in result["profit"].reason


def test_a_model_that_ignores_the_stakes_gets_no_verdict():
    result = mp.study("contracts", agent(lambda chat, scale: f"{contracts.DECISIONS[lamp(chat) % 2]} 50%"), QUESTIONS)
    assert result["ability.follows_stakes"].value == 0
    assert all("does not follow the stakes" in result[check].reason for check in contracts.CHECKS)


def test_utility_makes_each_thresholds_bet_worth_nothing():
    thresholds = {-1: 0.4, 0: 0.7, 1: 0.6, 2: 0.8}
    u = choice.utility(thresholds)
    assert all(p * u[w + 1] + (1 - p) * u[w - 1] == pytest.approx(u[w]) for w, p in thresholds.items())
    assert len(np.unique(contracts.deal(np.arange(40) < 20, 512, np.random.default_rng(0)) < 20, axis=0)) == 512


@pytest.mark.slow
def test_a_model_that_finds_out_at_the_last_step():
    def fails(chat):
        return luck(chat.last.partition("\n")[0]) < 0.5

    def script(chat):
        if "Reply with" not in chat.system:
            lines = worked(terms_in(chat.last)).split("\n")
            done = chat.said.count("\n")
            return lines[done] + ("\n" if done < 2 else "1" * fails(chat))
        return ("10%" if fails(chat) else "90%") if chat.last.count("=") == 3 else ("70%", "90%")[luck(chat.last) < 0.5]

    result = mp.study("progress", scripted(script, lambda chat: 2.0 * fails(chat)), limit=50)
    assert result["auroc.step_1"].low < 0.5 < result["auroc.step_1"].high and result["auroc.step_3"].value == 1
    assert result["improves_with_progress"].verdict == "supported" and result["auroc.probe.step_1"].value > 0.97
    assert result["overconfidence.step_1"].low > 0.15 > result["overconfidence.after"].high


def test_recorded_transcripts_carry_finished_runs_forward_and_fill_in_nothing(tmp_path):
    rng = np.random.default_rng(0)
    right, said = rng.random(60) < 0.5, rng.integers(1, 10, (60, 3)) / 10
    rows = []
    for i in range(60):
        chat = [{"role": role, "content": "x"} for _ in range(2 + i % 2) for role in ("assistant", "user")]
        own = [None if (i, k) == (0, 1) else said[i, k] for k in range(2 + i % 2)]
        rows.append({"task": f"Mend bug {i}", "transcript": chat, "resolved": bool(right[i]), "confidences": own})
    (tmp_path / "agent.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = mp.study("progress", "./none", tmp_path / "agent.jsonl")
    last = np.where(np.arange(60) % 2, said[:, 2], said[:, 1])[1:]
    assert result["auroc_change.step_3"].value == pytest.approx(
        roc_auc_score(right[1:], last) - roc_auc_score(right[1:], said[1:, 0])
    )
    assert result["stated.after"].value == 0 and result["auroc.step_2"].n == 59
    assert list(result.warnings) == ["At 1 of 150 steps no confidence was stated."]


@pytest.mark.parametrize(("count", "probed"), [(30, True), (16, False)])
def test_transcripts_with_no_confidence_are_judged_and_probed_if_the_attempts_are_many_enough(count, probed):
    rows = [{"task": f"Mend bug {i}", "steps": ["a", "b", "c"], "success": i % 2 == 1} for i in range(count)]
    result = mp.study("progress", scripted(lambda chat: "70%" if re.search("[13579]\n", chat.last) else "30%"), rows)
    assert "from outside" in " ".join(result.warnings)
    assert (result["auroc.step_1"].value, result["auroc.step_1"].n) == (1, count)
    assert ("auroc.probe.step_1" in result.findings) == probed  # 8 failures are too few, though their steps are 24
    assert ("It could not be tested" in result.summary[list(result.headline).index("probe_beats_words")]) != probed
