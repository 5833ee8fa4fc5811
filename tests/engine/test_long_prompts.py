"""Prompts long enough for the shared path's own ways with trunks, passages and runs, at their default sizes."""

import random

import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import ancestry, attention, tree
from tests import tiny

_rng = random.Random(0)
SYSTEM, *PASSAGES = ("".join(_rng.choices("abcdefgh", k=n)) for n in (40, 560, 150, 70))
PROMPTS = [SYSTEM + passage + question for passage in PASSAGES for question in (" who?", " and when?")] + [SYSTEM]


@pytest.mark.parametrize("merges", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_passages_and_their_questions_equal_a_recompute(kind, merges, monkeypatch):
    monkeypatch.setitem(tree.PASS_TOKENS, "cpu", 600)
    monkeypatch.setattr(attention, "MERGING_DEVICES", {"cpu"} if merges else set())
    monkeypatch.setattr(attention, "MOST_SCORES", 2**16)
    module = tiny.build(kind, **({} if kind == "llama" else {"sliding_window": 100}))
    module.set_attn_implementation("eager")  # transformers' other kernels leave out Gemma's cap
    for name, weight in module.named_parameters():
        if name.endswith("sinks"):
            weight.data = torch.linspace(0, 6, len(weight))
    model, vectors = mp.load(module, tiny.tokenizer()), [tiny.vector(i) for i in range(12)]
    assert model.describe()["engine"] == "shared"
    encoded = model.encode(PROMPTS)
    for prompt, states in zip(encoded, model.capture(PROMPTS, at="all"), strict=True):
        assert_close(states, tiny.forward(module, prompt.ids)[1], atol=2e-3, rtol=1e-3)
    swept = model.sweep(PROMPTS, [[mp.Steer(vector, 1, -3)] for vector in vectors], 2, stop_ids=[])
    for prompt, reply in zip(encoded, swept[5], strict=True):
        tokens, logprobs = tiny.greedy(module, list(prompt.ids), 2, [(1, tiny.adding(vectors[5], len(prompt.ids) - 3))])
        assert (reply.token_ids, reply.logprobs) == (tokens, pytest.approx(logprobs, abs=1e-3))


def test_a_long_prompt_needs_no_mask_and_arms_read_their_passage_in_place(monkeypatch):
    model, fetched, fetch = tiny.model(), [], attention.Memory.fetch
    model.describe()

    def counting(self, pool, index, role):
        fetched.append(0 if isinstance(index, slice) else index.numel())
        return fetch(self, pool, index, role)

    monkeypatch.setattr(attention.Memory, "fetch", counting)
    monkeypatch.setitem(tree.PASS_TOKENS, "cpu", 2 * ancestry.CHAIN["cpu"])
    model.generate(PROMPTS[:1], 3)
    assert set(fetched) == {0}
    model.sweep(PROMPTS[:1], [[mp.Steer(tiny.vector(i), 0, -1)] for i in range(8)], 3)
    assert 0 < max(fetched) < len(PROMPTS[0]) / 2


def test_the_last_mlp_runs_only_on_tokens_that_are_read():
    model, counts = mp.load(tiny.build(), tiny.tokenizer()), []
    model.describe()
    mlp = tiny.blocks(model.module)[2].mlp
    mlp.forward = lambda x, real=mlp.forward: counts.append(x.shape[1]) or real(x)
    found = model.capture(PROMPTS[-2:], layers=2)
    assert counts == [3]  # and one that is always there
    assert_close(
        found[0, 0], tiny.forward(model.module, model.encode(PROMPTS[-2:])[0].ids)[1][-1, 2], atol=1e-3, rtol=0
    )
