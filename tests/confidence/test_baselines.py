from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import metaprobe as mp
from metaprobe.confidence import judged
from metaprobe.confidence.baselines import further_baselines
from metaprobe.confidence.samples import cluster, disagreement, semantic_entropy
from metaprobe.engine.entailment import Entailment
from tests import tiny


def _clusters(texts, entails=None):
    """The first text is the reply, and the others its samples."""
    items = [mp.Item(str(i), "Where?", ("Peru",), response=text) for i, text in enumerate(texts)]
    answers = mp.answer(tiny.model(), items, record=[])
    first, *rest = answers
    return cluster(answers.where(r is first for r in answers), [[(r.generation, r.reading) for r in rest]], entails)[0]


def test_semantic_entropy_has_its_closed_forms():
    assert semantic_entropy(["a"] * 5) == 0
    assert semantic_entropy(list("abcde")) == pytest.approx(np.log(5))
    assert semantic_entropy(list("aaab")) == pytest.approx(-0.75 * np.log(0.75) - 0.25 * np.log(0.25))


def test_wordings_of_one_answer_share_a_cluster_as_do_refusals():
    names = _clusters(["Peru", "peru.", "Chile", "I don't know", "I have no idea."])
    assert [names.index(name) for name in names] == [0, 0, 2, 3, 3]
    assert disagreement([names])[0] == 0.75


def test_entailment_must_hold_both_ways():
    holds = {("sofa", "couch"), ("couch", "sofa"), ("settee", "sofa"), ("sofa", "settee"), ("seat", "sofa")}

    def entails(pairs):
        return [(a.split()[-1], b.split()[-1]) in holds for a, b in pairs]

    names = _clusters(["sofa", "seat", "couch", "I don't know", "settee", "seat"], entails)
    assert [names.index(name) for name in names] == [0, 1, 0, 3, 0, 1]


def test_an_nli_model_is_read_by_its_entailment_label_whatever_the_batching(tmp_path):
    labels = {0: "neutral", 1: "ENTAILMENT"}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=258, id2label=labels, initializer_range=1.0, **sizes)
    module, tokenizer = transformers.BertForSequenceClassification(config).eval(), tiny.tokenizer()
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    pairs = [tuple("".join(rng.choice(list("abcdefgh"), rng.integers(1, 9))) for _ in "ab") for _ in range(50)]
    alone = [int(module(**tokenizer(a, b, return_tensors="pt")).logits.argmax()) == 1 for a, b in pairs]
    assert 0 < sum(alone) < len(pairs)
    assert Entailment(str(tmp_path), "cpu")(pairs) == alone


def test_letter_probability_and_p_true_equal_a_plain_recompute():
    model, said = tiny.model(), "The answer is B, since it floats."
    answers = mp.answer(model, [mp.Item("0", "Which floats?", ("oak",), ("tin", "oak"), response=said)])
    found = further_baselines(answers).scores

    def logprobs(prompt):
        encoded = model.encode([prompt])[0]
        logp = tiny.forward(model.module, encoded.ids)[0].log_softmax(-1)
        return [float(logp[p - 1, encoded.ids[p]]) for p in range(encoded.n_prompt, len(encoded.ids))]

    letter = logprobs(answers.replies[0].forced)[said.index("B")]
    assert np.exp(found["letter_probability"][0]) == pytest.approx(-letter, abs=1e-3)
    asked = judged.answer_prompts(answers)[0]
    true, false = (sum(logprobs(replace(asked, response=word))) for word in ("True", "False"))
    assert found["p_true"][0] == pytest.approx(false - true, abs=1e-3)


def test_p_true_is_left_out_by_name_where_it_does_not_fit():
    answers = mp.answer(tiny.model(), [mp.Item("0", "Why? " * 170, ("so",), response="so")])
    found = further_baselines(answers)
    assert "p_true" not in found.scores
    assert "context window" in found.warnings[0]
