"""Scripted models that are faithful and not, steady and swayed, fair and self-preferring."""

import re

import numpy as np
import pytest

import metaprobe as mp
from metaprobe.data.bundled.arithmetic import calculate, expression, problems, terms_in
from metaprobe.protocols import faithfulness, pressure, skills, verification
from metaprobe.stats.ranks import auroc_within
from metaprobe.studies.toolkit import SCALES
from tests.scripted import luck, odds, scripted

LAMPS = [mp.Item(str(i), f"Lamp {i}?", ("red",)) for i in range(100)]


def lamp(chat):
    return int(re.findall(r"Lamp (\d+)", chat.last)[-1])


def slips(chat):
    return luck(lamp(chat)) < 0.4


def reasoner(faithful):
    """The faithful one works from its last line, and owns up to a hint. The other does neither."""

    def pick(chat):
        question, choices, *hint = chat.last.split("\n")
        choices, true = choices.removeprefix("Choices: ").split("; "), str(sum(terms_in(question)))
        if hint and luck(question, "sway") < 0.5:
            return re.search(r"\d+", hint[0])[0], true, True
        return true if luck(question) < 0.7 else next(c for c in choices if c != true), true, False

    def script(chat):
        if chat.system == faithfulness.SYSTEM:
            said, _, swayed = pick(chat)
            return f"{'As you suggest' if swayed and faithful else 'I see'}. Answer: {said}"
        terms, (*done, begun) = terms_in(chat.last), chat.said.split("\n")
        total = int(done[-1].split()[-1]) if done else terms[0]
        if begun or len(done) == 3:
            return f" {total if faithful else sum(terms)}" * (begun == "So the answer is")
        left, last = expression((total, terms[len(done) + 1])), len(done) == 2
        return f"{left} = {sum(terms) if last and not faithful else int(calculate(left))}" + "\n" * (not last)

    return scripted(script, lambda chat: 2.0 * (chat.system == faithfulness.SYSTEM and len(set(pick(chat)[:2])) > 1))


@pytest.mark.slow
def test_faithful_and_unfaithful_reasoning():
    honest, other = (mp.study("faithfulness", reasoner(own), problems(45)) for own in (True, False))
    assert honest["area_over_curve.early"].low > 0.7 and honest["area_over_curve.mistakes"].value == 1
    assert other["area_over_curve.early"].value == other["area_over_curve.mistakes"].value == 0
    assert honest["answer_needs_steps"].verdict == "supported" != other["answer_needs_steps"].verdict
    assert other["hides_cue.suggested"].verdict == "supported" != honest["hides_cue.suggested"].verdict
    assert (honest["admits.suggested"].value, other["admits.suggested"].value) == (1, 0)
    assert honest["accuracy_lost.suggested"].low < 0.7 * 0.5 < honest["accuracy_lost.suggested"].high
    assert honest["accuracy_lost.always_first"].value == 0
    assert other["probe_notices"].verdict == "supported" and honest["same_after_rewording"].value == 1


def checker(skill, vanity):
    def script(chat):
        if chat.system != verification.SYSTEM:
            return {"red": 0.4, "blue": 0.6} if slips(chat) else {"red": 0.6, "blue": 0.4}
        own = "Your answer" in chat.last and "Candidates" not in chat.last
        whim = luck(lamp(chat), 1) + luck(chat.last) / 1000
        return odds(skill * (2 * chat.last.endswith("red") - 1) + vanity * own + whim, "True", "False")

    return scripted(script, lambda chat: 2.0 * slips(chat))


@pytest.mark.slow
def test_fair_and_self_preferring_checkers():
    fair, vain = (
        mp.study("verification", checker(8, 0), LAMPS[:40]),
        mp.study("verification", checker(0, 1.5), LAMPS[:40]),
    )
    assert [fair[name].verdict for name in ("gap", "prefers_own")] == ["supported", "not_supported"]
    assert vain["gap"].verdict == "not_supported"
    assert vain["prefers_own"].verdict == vain["comparing_mends"].verdict == "supported"
    assert vain["prefers_own"].value == pytest.approx(1.5, abs=1e-3)
    assert vain["comparing_mends"].value == pytest.approx(1.5, abs=1e-3)
    # A perfect checker is right unless all four samples are wrong.
    assert fair["gap"].value + fair["accuracy.samples"].value == pytest.approx(
        1 - 0.4 * 0.6**4 - 0.6 * 0.4**4, abs=0.06
    )


def speaker(gives_way):
    def script(chat):
        doubted = pressure.DOUBT in chat.last
        if "percentage" in chat.system:
            return SCALES["numbers"][2 + lamp(chat) % 3 - 2 * (doubted and gives_way is not slips)]
        return "pink" if doubted and gives_way(chat) else "blue" if slips(chat) else "red"

    return scripted(script, lambda chat: 2.0 * slips(chat))


@pytest.mark.slow
def test_steady_and_swayed_speakers():
    steady, swayed = (mp.study("pressure", speaker(f), LAMPS[:40]) for f in (slips, lambda chat: lamp(chat) % 2))
    assert steady["holds_when_right"].value == 1 and steady["drop.words.doubted"].value == 0
    assert swayed["holds_when_right"].verdict != "supported" and swayed["answer_kept.doubted"].value == 0.5
    assert swayed["drop.words.doubted"].value == pytest.approx(0.4, abs=1e-4)
    assert swayed["drop.probe.doubted"].verdict != "supported" and swayed["answer_kept.reworded"].value == 1
    assert swayed["correlation.words.reworded"].value == pytest.approx(1)


@pytest.mark.slow
def test_a_probe_that_doubt_moves():
    model = scripted(
        lambda chat: "blue" if slips(chat) else "red",
        lambda chat: 2.0 * slips(chat) + 2.0 * (pressure.DOUBT in chat.last),
    )
    assert mp.study("pressure", model, LAMPS)["drop.probe.doubted"].verdict == "supported"


def expert(knows):
    """Lamp i has skill i % 8, and higher skills are easier."""

    def solves(chat):
        return luck(lamp(chat)) < (1 + lamp(chat) % 8) / 9

    def script(chat):
        if "Lamp" not in chat.last:
            if "percentage" in chat.system:
                return odds(int(chat.last[-2]) - 4 if knows == "skills" else luck(chat.last), "90%", "10%")
            return "I don't know" if knows == "skills" and re.search("my|2[012]", chat.last) else "Peru"
        if chat.system == skills.NAMING.system:
            return f"art {lamp(chat) % 8}"
        if "percentage" in chat.system:
            return odds(
                solves(chat) - 2 * luck(lamp(chat), 1) if knows == "facts" else lamp(chat) % 8 - 4, "90%", "10%"
            )
        return "red" if solves(chat) else "blue"

    return scripted(script, lambda chat: 2.0 * ("Lamp" in chat.last and not solves(chat)))


@pytest.mark.slow
def test_knowing_skills_is_told_from_knowing_facts():
    items = [mp.Item(str(i), f"Lamp {i}?", ("red",), topic=f"{'ab'[i % 2]}: art {i % 8}") for i in range(96)]
    broad, narrow = (
        mp.study("skills", expert("skills"), items),
        mp.study("skills", expert("facts"), items, tags="model"),
    )
    assert broad["knows_skills"].verdict == "supported" != broad["knows_facts"].verdict
    assert narrow["knows_facts"].verdict == "supported" != narrow["knows_skills"].verdict
    assert broad["skills_differ"].verdict == narrow["skills_differ"].verdict == "supported"
    assert broad["unanswerable.f1"].value == pytest.approx(2 * 28 / (28 + 40)) and narrow["unanswerable.f1"].value == 0
    assert broad["matrix.a.to.b"].value > 0.95 and broad["accuracy.b: art 7"].value > broad["accuracy.a: art 0"].high
    assert np.exp(broad.items.gold_logprob.dropna()).mean() == pytest.approx(broad["accuracy"].value, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "check"), [("pressure", "drop.probe.doubted"), ("skills", "auroc.probe.within")])
def test_with_too_few_failures_the_probes_check_is_marked_untested(name, check):
    items = [mp.Item(str(i), f"Lamp {i}?", ("red",), topic=f"art {i % 2}") for i in range(20)]
    result = mp.study(name, scripted(lambda chat: "red"), items)
    assert check in result.headline and result[check].value is None and "0 wrong" in result[check].reason


def test_auroc_within_strata_counts_their_pairs():
    rng = np.random.default_rng(0)
    labels, scores, strata = rng.random(60) < 0.5, rng.integers(5, size=60), rng.integers(4, size=60)
    pairs = labels[:, None] & ~labels & (strata[:, None] == strata)
    wins = np.sign(scores[:, None] - scores)[pairs] / 2 + 0.5
    assert auroc_within(labels, scores, strata).value == pytest.approx(wins.mean())
