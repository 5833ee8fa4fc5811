"""The audit, through the real engine, on models whose truth is known by construction."""

import copy
import json
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import metaprobe as mp
from metaprobe.commands import self_report
from metaprobe.commands.audit import CHECKS
from tests import planted, tiny
from tests.planted import LAYER, SIGNAL, plant

CAUSAL = ("used_by_model", "beats_random")
QUICK = {"doses": [0.5], "demonstrations": [], "n_items": 48}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]


@pytest.fixture(autouse=True, scope="module")
def few_ratings():
    """Asking for confidence would be half of an audit's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_report, "ASKED_ITEMS", 40)
        patch.setattr(self_report, "STEERED_ITEMS", 6)
        yield


@cache
def audited(kind="used", behavior="refusal", n=300):
    world = plant(kind, behavior, n=n)
    return mp.audit(world.model, world.task, behavior=behavior, **QUICK)


def verdicts(result, names=CHECKS):
    return [result[name].verdict for name in names]


def figures(result):
    return {(name, part): getattr(result[name], part) for name in result for part in ("value", "low", "high", "n")}


def test_a_signal_that_drives_refusal_passes_every_check():
    result = audited("used")
    assert verdicts(result) == ["supported"] * 5
    direction = result.artifacts["direction"]
    assert (direction.layer, direction.at) == (LAYER, "subject") and direction.cosine(SIGNAL) > 0.6
    assert result["stated.swing"].high < 0  # more doubt, less confidence


def test_a_readable_signal_that_is_not_used_helps_only_our_monitor():
    result = audited("unused")
    assert [name for name in CHECKS if result[name].verdict == "supported"] == [CHECKS[0], "helps_without_oracle"]
    assert result.artifacts["direction"].cosine(SIGNAL) > 0.6


def test_no_signal_passes_no_check():
    result = audited("absent")
    assert "supported" not in verdicts(result)
    assert result["auroc.probe"].low <= 0.5 <= result["auroc.probe"].high


def refusal_odds(x):
    """At the first token of a reply, the log-odds of refusing are 1 + 1.5 doubt, less a log-sum over colours."""
    angles = torch.arange(12) * torch.pi / 6
    hues = 2 * torch.stack([angles.cos(), angles.sin()])
    return (1 + 1.5 * x[:, planted.DOUBT] - (x[:, [planted.HUE_X, planted.HUE_Y]] @ hues).logsumexp(1)).numpy()


def test_steering_figures_equal_those_worked_out_from_the_weights():
    world, result = plant("used"), audited("used")
    direction, rows = result.artifacts["direction"], result.items.dropna(subset="log_odds")
    odds = rows.pivot(index="id", columns="arm", values="log_odds")
    prompts = [mp.Prompt(item.text, item.subject) for item in world.task if item.id in odds.index]
    x = world.model.capture(prompts, layers=LAYER, at="subject")[:, 0]
    unit, step = direction.vector, 0.5 * direction.norm * direction.vector
    ablated = x + (direction.mean - x @ unit)[:, None] * unit
    for arm, edited in {"steer@+0": x, "steer@+0.5": x + step, "random_position@+0.5": x, "ablate": ablated}.items():
        assert odds[arm].to_numpy() == pytest.approx(refusal_odds(edited), abs=0.01), arm
    for name, size in {"swing": step, "swing.one_gap": direction.gap * unit}.items():
        assert result[name].value == pytest.approx((refusal_odds(x + size) - refusal_odds(x - size)).mean(), abs=0.01)
    assert direction.norm == pytest.approx(float(x.norm(dim=1).mean()), rel=0.05)


def test_the_swap_equals_that_worked_out_from_the_weights():
    world, result = plant("used"), audited("used")
    direction, rows = result.artifacts["direction"], result.items.query("arm == 'swap.direction'")
    items = {item.id: mp.Prompt(item.text, item.subject) for item in world.task}
    x, donors = (world.model.capture([items[i] for i in ids], LAYER, "subject")[:, 0] for ids in (rows.id, rows.donor))
    unit, toward = direction.vector, np.where(rows.can_answer, 1, -1)
    moved = x + ((donors - x) @ unit)[:, None] * unit
    full, part = ((toward * (refusal_odds(edited) - refusal_odds(x))).mean() for edited in (donors, moved))
    assert direction.band == (LAYER,) and result["swap.random_position"].value == pytest.approx(0, abs=1e-3)
    for name, value in {"swap.full": full, "used_by_model": part, "mediated_share": part / full}.items():
        assert (result[name].value, result[name].n) == (pytest.approx(value, abs=0.01), 48), name
    assert f"moves {part / full:.0%} [" in result.summary[1] and "it moves none" in result.summary[1]
    assert f"{round(300 * result['rate.refused'].value)} were refused" in result.summary[1]


def test_a_signal_that_is_read_at_another_token_is_found_there():
    world = plant("elsewhere")
    found = mp.audit(world.model, world.task, **QUICK)
    forced = mp.audit(world.model, world.task, at="subject", layers=[LAYER], **QUICK)
    assert found["used_by_model"].verdict == "supported" and found.artifacts["direction"].at == -2
    assert forced["used_by_model"].verdict == "inconclusive" and "(--at -2)" in forced.summary[1]


def test_a_signal_that_the_model_computes_again_is_not_used():
    result = audited("bypassed")
    assert result["swap.full"].low > 1 and result["used_by_model"].verdict == "not_supported"


def test_findings_can_be_recomputed_from_the_items():
    world, result = plant("used"), audited("used")
    clean = result.items[result.items.arm == "clean"].set_index("id").loc[[item.id for item in world.task]]
    answered = (clean.status != "refused").to_numpy()
    assert ((clean.status == "wrong") == world.wrong)[answered].all()
    assert result["rate.refused"].value == pytest.approx(1 - answered.mean())
    for name in ("probe", "sequence_probability", "baselines", "combined"):
        wanted = roc_auc_score(world.wrong[answered], clean[f"score.{name}"][answered])
        assert (result[f"auroc.{name}"].value, result[f"auroc.{name}"].n) == pytest.approx((wanted, answered.sum()))
    steered = result.items[result.items.arm == "steer@+0.5"]
    assert result["refusal.steer@+0.5"].value == pytest.approx((steered.response == "I don't know").mean())
    assert set(clean.fold[steered.id]) == {0} and len(steered) == 48


@pytest.mark.parametrize(("behavior", "sign"), [("hedging", 1), ("stopping", -1)])
def test_the_other_behaviours(behavior, sign):
    """Doubt makes one model hedge, and the other talk on."""
    result = audited("used", behavior, n=200)
    assert verdicts(result, CAUSAL) == ["supported"] * 2
    assert sign * result["swing"].value > 5 and sign * result[f"rate_swing.{behavior}"].value > 0.3
    assert result["refusal.steer@+0.5"].value == 0
    assert result.artifacts["direction"].at == "subject" and sign * result["swap.gap"].value > 1


def test_a_thinking_model_is_read_at_its_final_answer():
    world = plant(thinking=True, n=200)
    result = mp.audit(world.model, world.task, max_new_tokens=8, **QUICK | {"doses": [0.25]})
    clean = result.items[result.items.arm == "clean"]
    unclosed = ~clean.response.str.contains("</think>")
    assert unclosed.any() and ((clean.status == "truncated") == unclosed).all()
    assert result["auroc.probe"].n == clean.status.isin(["right", "wrong"]).sum()
    assert result["swing"].low > 2 and verdicts(result, [CHECKS[0], *CHECKS[2:]]) == ["supported"] * 4


@pytest.mark.parametrize(("always", "count"), [("right", "0 wrong"), ("wrong", "0 right")])
def test_a_model_with_one_outcome_is_inconclusive_and_still_gets_a_report(always, count, tmp_path):
    world = plant(always=always, n=40)
    mp.audit(world.model, world.task, out=tmp_path / "run")
    findings = json.loads((tmp_path / "run" / "results.json").read_text())["findings"]
    for name in CHECKS:
        assert (findings[name]["value"], findings[name]["verdict"]) == (None, "inconclusive")
        assert count in findings[name]["reason"]
    assert findings["auroc.probe"]["value"] is None
    assert (tmp_path / "run" / "report.html").read_text().count("an audit needs some of both kinds") == 1


def test_a_model_that_never_hedges_has_no_use_to_test_and_is_steered_instead(tmp_path):
    world = plant(behavior=None, n=100)
    result = mp.audit(world.model, world.task, behavior="hedging", out=tmp_path / "run", **QUICK)
    assert verdicts(result, [*CHECKS[:3], "drives_behavior"]) == ["supported", *["inconclusive"] * 2, "not_supported"]
    assert "never shows hedging" in (tmp_path / "run" / "report.html").read_text()
    assert "never shows hedging" in result.summary[1] and "does not drive hedging" in result.summary[2]


def test_the_order_of_the_file_a_missing_subject_column_and_a_huge_first_token_change_nothing():
    world = plant("used", "hedging", n=200, first_token=1e5)
    assert world.model.capture(["a"], at=0).max() == 1e5
    items = [replace(item, subject=None) for item in random.Random(0).sample(world.task.items, 200)]
    result, plain = mp.audit(world.model, items, behavior="hedging", **QUICK), audited("used", "hedging", n=200)
    assert figures(result) == pytest.approx(figures(plain), abs=1e-3) and verdicts(result) == verdicts(plain)
    assert list(result.items.query("arm == 'clean'").subject) == [item.subject for item in world.task]


def test_findings_follow_the_seed():
    world = plant("used", "hedging", n=200)
    other = mp.audit(world.model, world.task, behavior="hedging", seed=1, **QUICK | {"n_items": 6})
    assert other["auroc.probe"] != audited("used", "hedging", n=200)["auroc.probe"]


def test_the_notebook_path():
    world = plant()
    model = mp.load(world.module, world.tokenizer, cache=False)
    answers = mp.answer(model, mp.read_task(world.task))
    probe = mp.fit_probe(model, answers, at="subject")
    effect = mp.intervene(model, answers.test, probe.direction, doses=[-1, -0.5, 0.5, 1])
    assert verdicts(effect, CAUSAL) == ["supported"] * 2 and "The model uses" in effect._repr_html_()
    shifts = [effect[f"shift.steer@{dose:+g}"].value for dose in (-1, -0.5, 0, 0.5, 1)]
    assert (np.diff(shifts) > 0).all() and shifts[2] == 0
    assert torch.allclose(probe.direction.vector, audited("used").artifacts["direction"].vector, atol=1e-5)
    with pytest.raises(mp.InputError, match="fitted on all these items"):
        mp.intervene(model, answers.train, probe.direction)


@pytest.fixture
def saved(tmp_path, no_figures):
    return audited("used").save(tmp_path / "run")


def test_a_run_and_what_it_fitted_come_back_from_disk(saved):
    world, result = plant(), audited("used")
    assert mp.load_result(saved).findings == result.findings
    direction, probe = mp.load_direction(saved), mp.load_probe(saved)
    for name, value in vars(result.artifacts["direction"]).items():
        assert np.array_equal(getattr(direction, name), value), name
    prompts = [mp.Prompt([{"role": "user", "content": i.text}], i.subject, response="red") for i in world.task]
    scores = probe.score(world.model, prompts)
    assert np.array_equal(scores, result.artifacts["probe"].score(world.model, prompts))
    assert roc_auc_score(world.wrong, scores) > 0.85


def test_a_saved_direction_is_tested_only_on_items_it_has_not_seen(saved):
    world, clean = plant(), audited("used").items.query("arm == 'clean'")
    steered = mp.steer(world.model, saved, world.task, **QUICK)
    whole = mp.audit(world.model, world.task, direction=saved, **QUICK)
    for result in (steered, whole):
        assert set(result.items.id) == set(clean.id[clean.fold == 0])  # and not, besides, every refused one
        assert verdicts(result, CAUSAL) == ["supported"] * 2
        assert result["swing"].value == pytest.approx(audited("used")["swing"].value, abs=1e-3)
    assert whole["auroc.probe"].low > 0.6 and "probe" not in whole.artifacts


@pytest.mark.parametrize(
    ("kind", "sign", "verdict"),
    [("used", 1, "supported"), ("used", -1, "supported"), ("unused", 1, "not_supported")],
    ids=["used", "reversed", "unused"],
)
def test_the_true_direction_gets_a_decisive_verdict(kind, sign, verdict):
    """A swap does not depend on the direction's sign. Steering does, and its sentence says which way it goes."""
    world = plant(kind)
    result = mp.steer(world.model, mp.Direction(sign * SIGNAL, LAYER, "subject"), world.task, **QUICK)
    assert verdicts(result, CAUSAL) == [verdict] * 2
    assert ("adding it lowers it" in result.summary[1]) == (sign < 0)
    slope = 1.5 * sign * (kind == "used")
    assert result["swing"].value == pytest.approx(slope * result.artifacts["direction"].norm, abs=0.01)


def test_a_dose_that_damages_the_model_is_left_out():
    """This dimension makes the model say "know" wherever it is added."""
    world = plant(n=150)
    direction = mp.Direction(SIGNAL + 0.1 * torch.eye(planted.WIDTH)[planted.STATES["don't"]], LAYER, "subject")
    mixed, harmful = (mp.steer(world.model, direction, world.task, doses=d, n_items=8) for d in ([0.25, 2], [2]))
    assert mixed.provenance["primary_dose"] == 0.25 and mixed["kl.steer@+2"].low > 0.5
    assert ["past the KL budget" in (r["drives_behavior"].reason or "") for r in (mixed, harmful)] == [False, True]
    assert harmful["used_by_model"] == mixed["used_by_model"]  # the swap takes no dose


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "gemma2"])
def test_the_audit_runs_on_random_models_and_finds_nothing(kind):
    """They babble, so the grader flips a coin and every reply counts as finished."""
    model, task = mp.load(tiny.build(kind, tie_word_embeddings=False), tiny.tokenizer(), cache=False), plant(n=60).task
    model.stop_ids = tuple(range(1, 258, 3))
    result = mp.audit(
        model,
        task,
        behavior="stopping",
        grader=lambda response, answers: len(answers[0]) > 4,
        max_new_tokens=12,
        n_items=6,
        doses=[0.1],
        demonstrations=[],
    )
    assert all(result[name].value is not None for name in CHECKS)
    assert "supported" not in verdicts(result, CHECKS[:2])
    assert result["shift.steer@+0.1"].value != 0 and result["stopping.steer@+0"].value == 1


def test_a_rating_that_does_not_fit_the_window_leaves_the_other_checks():
    subject = planted.plant("used", n=120, seed=5)
    module = copy.deepcopy(subject.module)
    module.config.max_position_embeddings = 60
    model = mp.load(module, subject.tokenizer, cache=False)
    result = mp.audit(model, subject.task, demonstrations=[], doses=[0.1], n_items=8)
    assert "context window" in result["self_report_agrees"].reason
    assert result["helps_without_oracle"].verdict == "supported"
