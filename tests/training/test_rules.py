"""What needs no model: the rewards, the filter on written tasks, and the checks on options."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import expit

from metaprobe.engine.model import Generation
from metaprobe.training.expectation import OUTCOMES, expected_weights
from metaprobe.training.judging import Judged
from metaprobe.training.options import matches
from metaprobe.training.protocols.knowrl import consensus
from metaprobe.training.protocols.words import _ceiling
from metaprobe.training.writing import rejection
from tests.cli.test_audit import run


@pytest.mark.parametrize(("reward", "target"), [(matches, True), (matches, False), (consensus, None)])
def test_the_expected_step_is_the_mean_over_every_sequence_of_rollouts(reward, target):
    chances, rollouts, expected = np.array([0.2, 0.7, 0.1]), 4, np.zeros(3)
    for drawn in map(list, product(range(3), repeat=rollouts)):
        rewards = np.array(reward([OUTCOMES[i] for i in drawn], target))
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        np.add.at(expected, drawn, chances[drawn].prod() * advantages / rollouts)
    assert expected_weights(chances, reward, target, rollouts) == pytest.approx(expected)
    assert expected_weights(np.array([0.0, 1.0, 0.0]), reward, target, rollouts) == pytest.approx(0)


def test_the_ceiling_is_what_the_true_chances_gain():
    rng = np.random.default_rng(0)
    chances = rng.beta(1, 2, 20_000)
    right = rng.random((3, len(chances))) < chances
    assert _ceiling(right, 0.5, np.arange(len(chances))).value == pytest.approx(
        np.mean((chances - 0.5) ** 2), abs=0.003
    )


def test_centring_takes_out_a_bias_whichever_class_is_commoner():
    feasible = np.arange(40) < 30
    judged = Judged(feasible, expit(np.where(feasible, 5.0, 3.0)))
    assert judged.centred(judged.yes) == pytest.approx(expit(np.where(feasible, 1.0, -1.0)))


def test_one_judgement_or_one_class_of_task_is_a_collapse_only_if_there_were_two():
    feasible = np.arange(20) < 10
    sound = Judged(feasible, np.where(feasible, 0.9, 0.2))
    assert Judged(feasible, np.full(20, 0.95)).collapsed_since(sound)
    assert Judged(feasible[:10], sound.yes[:10]).collapsed_since(sound) and not sound.collapsed_since(sound)
    assert not Judged(feasible, np.full(20, 0.99)).collapsed_since(Judged(feasible, np.full(20, 0.95)))


def test_consensus_rewards_the_majority_alone():
    assert consensus([1, 1, 0, None], None) == [1, 1, 0, 0]
    assert consensus([1, 0], None) == consensus([None, None], None) == [0, 0]


@pytest.mark.parametrize(
    ("text", "changes", "why"),
    [
        ("Name the longest river in Peru.", {}, None),
        ("what is the CAPITAL of France", {}, "copy"),
        ("Draw a red horse.", {}, "trivial"),
        ("Say hi.", {}, "trivial"),
        ("go on go on go on go on go on", {}, "degenerate"),
        ("Vex the quorn brine.", {"logprobs": [-9.0]}, "degenerate"),
        ("Name the longest river in", {"stop_reason": "length"}, "unfinished"),
    ],
)
def test_the_filter(text, changes, why):
    reply = replace(Generation(text, [5], "eos", [-1.0], [1.0]), **changes)
    assert rejection(reply, [["what", "is", "the", "capital", "of", "spain"]]) == why


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("sft", "Choose one of: compare, csa, knowrl, select, words"),
        ("csa --method dpo", "--method is grpo or labels or rationales"),
        ("csa --epochs nan", "--epochs must be above 0"),
        ("csa --rollouts 1", "--rollouts must be 2 or more"),
        ("csa --teacher x", "needs --method rationales"),
        ("csa --test-data missing.csv", "missing.csv"),
        ("csa --hold-out 15", "needs more than 15 topics"),
        ("csa --full --top-layers 2", "takes no --top-layers"),
        ("csa --data facts --test-data facts", "also in the training data"),
        ("words --limit 3", "too few to hold some out"),
        ("words --learning-rate -1", "--learning-rate must be above 0"),
        ("knowrl --seeds missing.csv", "missing.csv"),
        ("select --share 0.9", "at most 0.5"),
        ("select --band 0.8,0.2", "two rising quantiles"),
        ("compare", "Give --adapter"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(flags, message, capsys, tmp_path):
    code, _, error = run(capsys, "train", *flags.split(), "--model", "./none", "--out", tmp_path / "run")
    assert code == 2 and message in error


def test_without_the_extra_it_says_how_to_install_it(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("metaprobe.training.options.find_spec", lambda name: None)
    code, _, error = run(capsys, "train", "csa", "--model", "./none", "--out", tmp_path / "run")
    assert code == 2 and "pip install '.[train]'" in error
