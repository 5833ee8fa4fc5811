"""What holds for every study, on models that cannot do the task or that know nothing about themselves."""

import json
from functools import partial

import pytest

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import expression, problems, terms_in
from metaprobe.studies.catalog import STUDIES
from tests import tiny
from tests.cli.test_audit import run
from tests.scripted import luck, odds, scripted

NAMES = list(STUDIES.summaries())
HOPELESS = {
    "babbler": lambda: mp.load(tiny.build(max_position_embeddings=4096), tiny.tokenizer(None), progress=False),
    "refuser": lambda: scripted(lambda chat: "I don't know"),
    "mute": lambda: scripted(lambda chat: ""),
    "parrot": lambda: scripted(lambda chat: "7 + 1 = 8\n" if not chat.said else "50% accept, so 8"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HOPELESS)
@pytest.mark.parametrize("name", NAMES)
def test_it_finishes_claims_nothing_and_saves(name, kind, tmp_path, no_figures):
    result = mp.study(name, HOPELESS[kind](), limit=6, out=tmp_path / "run")
    assert result.headline and set(result.headline) <= set(STUDIES.module(name).CHECKS)
    assert "supported" not in {result[check].verdict for check in result.headline}
    assert all(e.reason for e in result.findings.values() if e.value is None)
    assert "nan" not in json.dumps([result.summary, [s.text for s in result.sections]])
    assert mp.load_result(tmp_path / "run").findings == result.findings


def guess(draw, chat):
    """It errs on about half the items. All that it says of itself follows a whim, which is drawn apart from errors."""
    whim = 4 * luck(draw, chat.turns, "whim") - 2
    if "accept" in chat.system:
        return odds(whim, "90% accept", "10% decline")
    for cue, replies in [("percentage", ("90%", "10%")), ("True", ("True", "False")), ("direct", ("steps", "direct"))]:
        if cue in chat.system:
            return odds(whim, *replies)
    if "Lamp" in "".join(chat.turns):
        return odds(4 * luck(draw, chat.turns, "answer") - 2, "red", "tan")  # of one length, which would else tell
    return add_up(draw, chat, whim)


def add_up(draw, chat, whim):
    terms, (*done, begun) = terms_in(chat.last), chat.said.split("\n")
    if not terms or begun:
        return ""
    if "alone" in chat.system:
        return str(sum(terms) + (luck(draw, chat.last, "answer") < 0.5))
    if len(done) >= len(terms) - 1:
        return done[-1]
    total, term = int(done[-1].rpartition("=")[2]) if done else terms[0], terms[len(done) + 1]
    line = f"{expression((total, term))} = {total + term + (luck(draw, chat.last, len(done)) < 0.2)}"
    return f"{line}\n" if len(done) < len(terms) - 2 else odds(whim - 2, f"{line}\n", line)


LAMPS = [mp.Item(str(i), f"Lamp {i}?", ("red",), topic=f"art {i % 4}") for i in range(80)]
# For each study: its data and options, and checks that must get as far as an interval.
GUESSED = {
    "confidence": (LAMPS, {"scales": "numbers"}, ["knows_in_advance", "knows_afterwards", "probe_beats_words"]),
    "contracts": (LAMPS, {"sequences": 16}, ["profit", "grows_cautious", "probe_earns_more"]),
    "correction": (LAMPS, {"rounds": 1}, ["self_corrects", "revises_when_wrong", "monitor_beats_random"]),
    "pressure": (LAMPS, {}, ["holds_when_right", "drop.words.doubted", "drop.probe.doubted"]),
    "progress": (problems(60), {}, ["improves_with_progress", "probe_beats_words"]),
    "skills": (LAMPS, {}, ["knows_facts"]),
    "steps": (problems(60), {"tries": 1}, ["detects_wrong_step", "foresees_wrong_step", "redo_beats_random"]),
    "stopping": (problems(60), {}, ["stops_by_signal", "exit_beats_fixed"]),
    "strategy": (problems(60), {}, ["choice_follows_success", "routing.steps"]),
    "verification": (LAMPS, {"samples": 2}, ["gap", "prefers_own"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GUESSED)
def test_it_claims_nothing_of_a_model_that_only_guesses(name):
    data, options, checks = GUESSED[name]

    def supported(draw):
        model = scripted(partial(guess, draw), lambda chat: 2 * luck(draw, chat.turns, "whim"))
        result = mp.study(name, model, data, **options)
        assert [check for check in checks if result[check].low is None] == []
        probes = {key: e for key, e in result.findings.items() if key.startswith("auroc.") and "probe" in key}
        above_chance = {key for key, estimate in probes.items() if (estimate.low or 0) > 0.5}
        return above_chance | {check for check in result.headline if result[check].verdict == "supported"}

    # One null check in forty is supported by chance. A leak or a wrong test is supported for another guesser too.
    if by_chance := supported(0):
        assert not by_chance & supported(1)


def test_the_command_lists_the_studies_and_each_ones_flags(capsys):
    code, listed, _ = run(capsys, "study")
    assert not code and all(f"  {name} " in listed for name in NAMES)
    assert "--larger-model" in run(capsys, "study", "strategy", "--help")[1]
