"""The first screen: its sentence, facts, questions and terms."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import metaprobe as mp
from metaprobe.report import Check, Result, Section
from metaprobe.report.methods import reproduction
from metaprobe.report.overview import overview
from metaprobe.report.page import render_page
from metaprobe.report.terms import TERMS
from metaprobe.stats.estimate import Estimate, decide, not_tested
from metaprobe.studies.catalog import STUDIES
from metaprobe.training.catalog import METHODS
from tests.report.test_views import ODD, SHOWN, Page, printed

YES, NO, SLIGHT, REVERSED, OPEN = (
    decide(Estimate((low + high) / 2, low, high, 100), "rate")
    for low, high in ((0.1, 0.3), (-0.01, 0.01), (0.005, 0.015), (-0.3, -0.1), (-0.1, 0.3))
)


def of(*estimates, claims=("fly", "swim", "dig"), **more):
    findings = dict(zip("abc", estimates, strict=False))
    checks = {n: Check(f"Can it {c}?", "furlongs", "a brick", c) for n, c in zip(findings, claims, strict=False)}
    return Result("study", "T", {}, findings, [], [], pd.DataFrame(), headline=list(findings), checks=checks, **more)


@pytest.mark.parametrize(
    ("estimates", "sentence"),
    [
        ((YES, NO, SLIGHT), "The model does fly, does not swim, and does dig but only negligibly."),
        ((OPEN, REVERSED), "The model may or may not fly, and does not swim."),
        ((YES, OPEN, not_tested("Dry.")), "The model does fly; 2 other questions are left open."),
        ((not_tested("Give it wings."),) * 3, "Nothing could be tested."),
    ],
)
def test_the_sentence_follows_the_verdicts(estimates, sentence):
    assert overview(of(*estimates)).sentence == sentence


def test_a_check_reads_as_a_question_with_its_answer_unit_and_comparator_before_any_key(tmp_path):
    counts = {"model": "owner/m", "data": "quiz", "items": 1200, "replies": {"right": 1100, "wrong": 100}}
    result = mp.load_result(replace(of(YES, REVERSED), provenance=counts).save(tmp_path))
    page = " ".join(" ".join(Page(render_page(result)).texts).split())
    for view in (page, " ".join(printed(result).split())):
        assert re.search(
            r"does fly.*owner/m.*quiz, 1,200 items.*1,100 right, 100 wrong, 0 refused.*Can it fly\? Yes.*"
            r"0\.200 \[0\.100, 0\.300\] furlongs; compared with a brick.*Can it swim\? No, the reverse.*supported",
            view,
        )


def test_one_reason_for_every_check_is_given_once():
    hopeless = of(*[not_tested("Give it wings.")] * 3)
    assert printed(hopeless).count("Give it wings.") == 1
    assert render_page(replace(hopeless, summary=["It stopped. Give it wings."])).count("Give it wings.") == 1


def test_a_term_is_defined_once_where_it_first_appears():
    sections = [Section("One", "Its AUROC."), Section("Two", "Ablation lowers the AUROC, as in a harmless farm.")]
    top, one, two = re.split(r'<section id="section-\d">', render_page(replace(of(YES), sections=sections)))
    defined = [[term for term, meaning in TERMS.items() if f"<i>{term}</i>" in part] for part in (top, one, two)]
    assert defined == [[], ["AUROC"], ["ablation"]]


def test_the_glossary_has_every_term_that_a_report_defines():
    glossary = (Path(__file__).parents[2] / "docs" / "glossary.md").read_text()
    entries = " ".join(re.findall(r"(?m)^\| ([^|]+)", glossary))
    assert [term for term in TERMS if term.removesuffix("ed").removesuffix("s") not in entries] == []


def test_every_bundled_check_has_a_unit_and_a_comparator():
    for catalog in (STUDIES, METHODS):
        for name in catalog.summaries():
            checks = catalog.module(name).CHECKS.values()
            assert all(check.question.endswith("?") and check.unit and check.against for check in checks), name
            assert any(check.claim for check in checks), name


def test_a_checks_words_stay_text():
    result = replace(of(YES), checks={"a": Check(ODD, ODD, ODD, ODD)})
    for html in (render_page(result), result._repr_html_()):
        assert sum(text.count(SHOWN) for text in Page(html).texts) == 4
    assert "\x1b" not in printed(result)


@pytest.mark.parametrize(
    ("command", "line", "options", "pinned"),
    [
        ("audit", "audit --out x", {}, "audit --model o/m --revision c0ffee --data facts --seed 0"),
        (
            "probe",
            "probe --revision=main --data in/a.csv --limit 9",
            {"data": "in/a.csv", "revision": "main"},
            "probe --limit 9 --model o/m --revision c0ffee --seed 0 --data in/a.csv",
        ),
        ("study skills", "study skills", {}, "study skills --model o/m --revision c0ffee --seed 0"),
        ("scorecard", "scorecard --runs a,b", {"runs": ["a", "b"]}, "scorecard --runs a,b"),
    ],
)
def test_the_command_to_reproduce_pins_what_the_defaults_stood_for(command, line, options, pinned):
    about = {"model": "o/m", "revision": "c0ffee", "data": "facts", "seed": 0, "options": options}
    result = replace(of(), command=command, provenance=about | {"command_line": f"metaprobe {line}"})
    assert reproduction(result) == f"metaprobe {pinned}"
