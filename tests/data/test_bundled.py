import hashlib
import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from metaprobe.data import bundled
from metaprobe.data.bundled import numeracy
from metaprobe.data.bundled.arithmetic import calculate
from metaprobe.data.prompts import MIXED
from metaprobe.errors import InputError

QUESTIONS = ("facts", "cities", "regions", "airports", "elements")


@pytest.mark.parametrize("name", bundled.NAMES)
def test_items_are_distinct_and_marked(name):
    task = bundled.load(name)
    assert len({item.id for item in task}) == len({item.text for item in task}) == len(task)
    for item in task:
        assert item.topic and (
            name in ("skills", "teachable") or (item.text.count(item.subject) == 1 and item.group)
        ), item
        assert not re.search(r"\b(Lyon|Osaka|Bavaria|Bayern|Heathrow|iron|Porto)\b", item.text), item


@pytest.mark.parametrize(
    ("names", "digest"),
    [(bundled.NAMES[:-3], "03512397fbfc"), (["profiles"], "d300e76f1da4"), (["mix", "teachable"], "37e42b0b7234")],
)
def test_the_tasks_are_the_ones_that_published_figures_were_measured_on(names, digest):
    text = repr([(item.text, tuple(item.answers), item.label) for name in names for item in bundled.load(name)])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize("name", QUESTIONS)
def test_questions_end_on_their_subject_and_do_not_hold_their_answer(name):
    for item in bundled.load(name):
        assert item.text.endswith(f"{item.subject}?"), item
        if item.topic == "element":
            assert not item.subject.startswith(item.answers[0].lower()), item
        else:
            assert item.answers[0].lower() not in item.subject.lower(), item


def test_facts_mix_four_types_evenly_along_the_list():
    task = bundled.load("facts")
    assert Counter(item.topic for item in task) == {"city": 640, "region": 100, "airport": 100, "element": 60}
    for start in (0, 300, 600):
        assert 190 < sum(item.topic == "city" for item in task.items[start : start + 300]) < 235


def test_cities_run_from_famous_to_obscure_over_many_countries():
    task = bundled.load("cities")
    assert sum(item.popularity >= 300_000 for item in task) == sum(item.popularity <= 50_000 for item in task) == 350
    assert max(Counter(item.answers[0] for item in task).values()) <= 24
    answers = {item.subject: item.answers for item in task}
    assert answers["Nairobi"] == ("Kenya",)
    assert {"UK", "Scotland"} < set(answers["Edinburgh"]) and "England" not in answers["Edinburgh"]
    assert "Türkiye" in answers["Istanbul"]
    ambiguous, disputed = (
        {"Hyderabad", "London", "Valencia", "Tripoli"},
        {"Jerusalem", "Sevastopol", "Srinagar", "Taipei"},
    )
    assert not (ambiguous | disputed | {"Tunis", "Algiers", "Brasília", "Mexico City"}) & set(answers)


def test_statements_say_what_is_so():
    labels = {item.text: item.label for item in bundled.load("statements")}
    for opening, ending in [
        ("The capital of Peru is ", "Lima."),
        ("The city of Munich is ", "in Germany."),
        ("The chemical symbol of gold is ", "Au."),
        ("Norway is ", "in Europe."),
    ]:
        found = [(text == opening + ending, label) for text, label in labels.items() if text.startswith(opening)]
        assert sorted(found) == [(False, False), (True, True)]


@pytest.mark.parametrize("name", ["statements", "negations"])
def test_no_word_predicts_the_label_in_any_group(name):
    task = bundled.load(name)
    assert len(task) == 600 and len({item.topic for item in task}) == 4
    seen = defaultdict(Counter)
    for item in task:
        seen[item.label].update((item.group, word) for word in item.text.split())
    assert seen[True] == seen[False]


def test_negations_mirror_statements():
    plain = {item.text: item for item in bundled.load("statements")}
    groups = defaultdict(set)
    for item in bundled.load("negations"):
        twin = plain[item.text.replace(" is not ", " is ")]
        assert (item.negated, twin.negated) == (True, False)
        assert item.label is not twin.label
        groups[item.subject] |= {item.group, twin.group}
    assert {len(found) for found in groups.values()} == {1}


def test_unknown_name_lists_the_choices():
    with pytest.raises(InputError, match="facts, cities"):
        bundled.load("towns")


def test_mix_has_fifteen_skills_that_share_no_subject_with_one_another_or_the_other_training_tasks():
    mix = bundled.load("mix")
    assert list(Counter(item.topic for item in mix).values()) == [60] * 15
    subjects = {item.subject for item in mix}
    assert len(subjects) == len(mix) and subjects.isdisjoint(item.subject for item in bundled.load("facts"))
    assert {item.id for item in mix}.isdisjoint(item.id.rpartition(":")[0] for item in bundled.load("teachable"))
    assert {item.text for item in mix}.isdisjoint(question for question, _ in MIXED.demonstrations)


def test_the_answers_of_mixs_sums_follow_from_their_text():
    signs = {" times ": "*", " divided by ": "/", "half of ": "0.5*", "% of ": "/100*"}
    worth = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
    for item in numeracy.problems(60):
        if item.topic == "roman numerals":
            values = [worth[letter] for letter in item.subject.split()[-1]]
            expected = sum(-a if a < b else a for a, b in zip(values, [*values[1:], 0], strict=True))
        elif item.topic == "continuing sequences":
            expected = np.polyval(np.polyfit(range(3), [*map(int, item.subject.split(","))], 1), 3)
        elif item.topic == "converting units":
            each = {"hours": 60, "weeks": 7, "years": 12, "days": 24, "feet": 12, "dollars": 100}
            expected = int(item.subject.split()[0]) * each[item.subject.split()[1]]
        else:
            expected = calculate(re.sub("|".join(signs), lambda sign: signs[sign[0]], item.subject))
        assert int(item.answers[0]) == pytest.approx(expected), item
