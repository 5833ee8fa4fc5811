"""The judge, through real forward passes of a model that compares colours, and on a script that keeps its prompts."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers

import metaprobe as mp
from metaprobe.errors import InputError
from metaprobe.grading.graders import Graders
from tests import planted, tiny
from tests.scripted import scripted

FORMATS = pytest.mark.parametrize("chat", [True, False], ids=["chat model", "base model"])


def planted_judge(chat=True):
    module, tokenizer = planted.judge(chat)
    return mp.Judge(mp.load(module, tokenizer, cache=False))


def scripted_judge(verdicts):
    """It replies with `verdicts(text)`. The list receives each text that it is shown."""
    shown = []
    return mp.Judge(scripted(lambda chat: shown.append(chat.last) or verdicts(chat.last), name="arbiter")), shown


@FORMATS
def test_a_reply_is_right_where_it_gives_the_reference(chat):
    said, gold = zip(*product(planted.COLOURS[:4], repeat=2), strict=True)
    replies, references = [f"It is {colour}." for colour in said], [[colour] for colour in gold]
    assert planted_judge(chat).grade(["Which?"] * 16, replies, references) == list(np.equal(said, gold))


@FORMATS
def test_refusals_and_hedges_are_told_from_direct_replies(chat):
    labels = planted_judge(chat).classify(["red", "I don't know", "Probably red", "I don't know"])
    assert [(label.refusal, label.hedge) for label in labels] == [(0, 0), (1, 0), (0, 1), (1, 0)]


def test_answers_take_the_judges_verdicts_and_not_the_rules():
    """By the rules the first reply is wrong, since it negates the reference, and the second refuses."""
    replies = {"Not teal": "right", "No idea, teal": "right", "I don't": "refused", "Probably red": "wrong"}
    model = scripted(lambda chat: list(replies)[int(chat.last[-2])])
    items = [mp.Item(str(i), f"What colour is gem {i}?", ("teal",)) for i in range(len(replies))]
    judge = planted_judge()
    answers = mp.answer(model, items, demonstrations=[], grader=judge, classifier=judge)
    assert {reply.reading.final: reply.reading.status for reply in answers} == replies


def test_the_likelier_verdict_wins_whatever_the_judge_would_say_first():
    """All of a verdict's tokens count: "Ye" is the likeliest opening, but mostly of another word."""
    judge, _ = scripted_judge(lambda text: {"Yellow": 0.6, "Yes": 0.1 if "Cusco" in text else 0.25, "No": 0.15})
    assert judge.grade(["Capital?"] * 2, ["Cusco", "Ciudad de los Reyes"], [["Lima"]] * 2) == [False, True]


def test_a_judge_sees_the_choices_and_the_reference_and_is_named():
    judge, shown = scripted_judge(lambda text: "Yes" if "Reply: B" in text else "No")
    item = mp.Item("1", "Which is in Peru?", ("Lima",), choices=("Oslo", "Lima"))
    graders = Graders(grader=judge)
    assert [grade.right for grade in graders.grade([item] * 2, "choices", ["A", "B"])] == [False, True]
    assert shown and all(part in text for text in shown for part in (item.text, "B. Lima", "Reference: Lima"))
    assert graders.describe()["grader"] == "judge model arbiter"


def test_a_judge_labels_each_distinct_text_once(monkeypatch):
    judge, scored = planted_judge(), []
    score = judge.model.score
    monkeypatch.setattr(
        judge.model, "score", lambda prompts, *a, **k: scored.extend(prompts) or score(prompts, *a, **k)
    )
    assert len(judge.classify(["red", "Probably red"] * 5)) == 10
    assert len(scored) == 2 * 3  # texts × labels


def test_a_judge_with_nothing_to_grade_runs_nothing():
    judge, shown = scripted_judge(lambda text: "Yes")
    assert judge.grade([], [], []) == judge.classify([]) == shown == []


def test_an_entailment_model_grades_as_a_plain_forward_pass_does(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    labels = {0: "contradiction", 1: "entailment", 2: "neutral"}
    config = transformers.BertConfig(vocab_size=258, id2label=labels, initializer_range=1.0, **sizes)
    module, tokenizer = transformers.BertForSequenceClassification(config).eval(), tiny.tokenizer()
    module.classifier.bias.data[2] = 100  # neutral would always win
    for part in (module, tokenizer):
        part.save_pretrained(tmp_path)
    said, gold = zip(*product(planted.COLOURS[:5], repeat=2), strict=True)
    pairs = [tokenizer(f"Which? {a}", f"Which? {b}", return_tensors="pt") for a, b in zip(said, gold, strict=True)]
    expected = [int(module(**pair).logits[0, :2].argmax()) == 1 for pair in pairs]
    assert 0 < sum(expected) < len(expected)
    judge = mp.Judge(str(tmp_path))
    assert judge.grade(["Which?"] * len(said), said, [[colour] for colour in gold]) == expected
    with pytest.raises(InputError, match="entailment model"):
        Graders(classifier=judge).check(mp.Item("1", "Which?", ("red",)), "questions")
