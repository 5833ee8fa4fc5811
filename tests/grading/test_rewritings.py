"""Seeded properties: how a reply is dressed never changes its grade, and what it says always does."""

import calendar
import random

import pytest

import metaprobe as mp

NAMES = ["Lisbon", "Ana Roe", "Jupiter", "Marie Curie", "Kilimanjaro", "Tokyo", "Neptune", "Ada Lovelace"]
CHOICES = ["iron", "bees' wax", "wet clay", "granite"]


def number(rng):
    n = rng.choice([rng.randrange(3, 100), rng.randrange(3000, 10**6)])
    written = rng.choice([str(n), f"{n:,}", f"{n}.0"])
    return str(n), written, rng.choice([f"-{written}", str(n + 1), f"{n}.5"])


def fraction(rng):
    above, below = rng.choice([1, 3, 7, 9]), rng.choice([4, 5, 8, 20])
    written = rng.choice([f"{above}/{below}", rf"\frac{{{above}}}{{{below}}}", str(above / below)])
    return rng.choice([rf"\frac{{{above}}}{{{below}}}", str(above / below)]), written, f"-{written}"


def formula(rng):
    n = rng.randrange(2, 9)
    sign, other = rng.choice([(">", "<"), ("+", "-"), ("<", r"\le"), ("-", "+")])
    return f"x {sign} {n}", rng.choice([f"x {sign} {n}", f"x{sign}{n}"]), f"x {other} {n}"


def date(rng):
    year, month, day = rng.randrange(1700, 2020), rng.randrange(1, 13), rng.randrange(1, 28)
    name = calendar.month_name[month]
    forms = [f"{{}} {name} {year}", f"{name} {{}}, {year}", f"{year}-{month:02}-{{:02}}"]
    return rng.choice(forms).format(day), rng.choice(forms).format(day), rng.choice(forms).format(day + 1)


def verdict(rng):
    said, other = rng.sample(rng.choice([["yes", "no"], ["true", "false"]]), 2)
    return said, rng.choice([said, said.title()]), other.title()


def letter(rng):
    said, other = rng.sample("ABCD", 2)
    return said, said, other


def name(rng):
    said, other = rng.sample(NAMES, 2)
    return said, said, other


def blood_group(rng):
    group, (sign, other) = rng.choice(["O", "A", "B", "AB"]), rng.sample("+-", 2)
    return group + sign, group + sign, group + other


MARKUP = ["{}", "**{}**", "*{}*", "`{}`", r"\boxed{{{}}}", r"$\boxed{{{}}}$", r"\({}\)"]
UNITS = ["", " apples", " km", " cm^2", r" \text{ dollars}", " square metres"]
FRAMES = ["{}", "{}.", "The answer is {}.", "Answer: {}", "**Final Answer:** {}", "## Answer\n\n{}", "So it is {}."]
AFTER = [
    "",
    "\n\nThis is because 2 of 3 agree.",
    "\nNote that step 2 is optional.",
    "\n\nI hope this helps!",
]
NEXT = ["", "\n\nQuestion: What comes next?\nAnswer: {}", "\nQ: And then?\nA: {}", "\n\nWhat is the next one?\n#### {}"]


def dressed(rng, make, said, decoy):
    text = rng.choice(MARKUP).format(said) + (rng.choice(UNITS) if make is number else "")
    return rng.choice(FRAMES).format(text) + rng.choice(AFTER) + rng.choice(NEXT).format(decoy)


@pytest.mark.parametrize("make", [number, fraction, formula, date, verdict, letter, name, blood_group])
def test_a_rewriting_keeps_the_grade_and_a_changed_answer_turns_it(make):
    rng = random.Random(make.__name__)
    for _ in range(150):
        reference, same, changed = make(rng)
        options = {"choices": CHOICES} if make is letter and rng.random() < 0.5 else {}
        # The made-up question's answer is always the one that would turn the grade.
        right, wrong = dressed(rng, make, same, changed), dressed(rng, make, changed, same)
        assert mp.explain_grade(right, reference, **options) == mp.Grade(True), (reference, right)
        assert mp.explain_grade(wrong, reference, **options) == mp.Grade(False), (reference, wrong)


def test_a_worked_solution_is_graded_by_its_result_and_by_none_of_its_steps():
    rng = random.Random(0)
    for _ in range(100):
        a, b, c = rng.sample(range(11, 99), 3)
        steps = [f"{a} + {b} = {a + b}", rf"{a + b} \times {c} = {(a + b) * c}"]
        head = rng.choice(["", "### Step {}\n", "#### Step {}: work\n", "**Step {}:** ", "{}. "])
        lines = [head.format(i) + rng.choice(["{}", r"\[ {} \]", "${}$"]).format(s) for i, s in enumerate(steps, 1)]
        ending = rng.choice(["", "\nTherefore she has {} pens after 2 days.", "\n#### {}", "\n\nShe has **{}** pens."])
        reply = "\n".join(lines) + ending.format((a + b) * c)
        grades = {n: mp.explain_grade(reply, str(n)) for n in (1, 2, a, b, c, a + b, (a + b) * c)}
        assert grades == {n: mp.Grade(n == (a + b) * c) for n in grades}, reply
