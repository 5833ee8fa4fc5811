"""What needs no model: the rewards, the filter on written tasks, and the checks on options."""

from dataclasses import replace

import pytest

from metaprobe.engine.model import Generation
from metaprobe.training.protocols.knowrl import consensus
from metaprobe.training.writing import rejection
from tests.cli.test_audit import run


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
        ("csa --test-data facts", "also in the training data"),
        ("words --limit 3", "too few to hold some out"),
        ("words --learning-rate -1", "--learning-rate must be above 0"),
        ("knowrl --seeds missing.csv", "missing.csv"),
        ("select --share 0.9", "at most 0.5"),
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
