import pytest
import torch
from scipy.stats import chisquare

import metaprobe as mp
from tests import tiny

PROMPTS = ["Shared start. One", "Shared start. Another one", "xyz!"]


@pytest.mark.parametrize("kind", tiny.SHARED[:4])
def test_greedy_equals_transformers_generate_and_stops_alike(kind):
    module, tokenizer = tiny.build(kind), tiny.tokenizer()
    first = tiny.greedy(module, tokenizer(PROMPTS[0]).input_ids, 3)[0]
    module.generation_config.eos_token_id = [1, first[-1]]
    replies = mp.load(module, tokenizer).generate(PROMPTS, 8)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        said = module.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
        stopped = said[-1] in (1, first[-1])
        assert reply.token_ids == (said[:-1] if stopped else said)
        assert reply.stop_reason == ("eos" if stopped else "length")
        assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
    assert replies[0].stop_reason == "eos"


def test_sampling_follows_the_whole_distribution_with_no_hidden_top_k():
    model = tiny.model()
    p = (model.logits(["abc"])[0].double() / 2).softmax(-1)
    replies = model.sample(["abc"], 5000, max_new_tokens=1, temperature=2.0, stop_ids=[])[0]
    counts = torch.bincount(torch.tensor([r.token_ids[0] for r in replies]), minlength=len(p))
    assert chisquare(counts, p * 5000).pvalue > 0.01
    assert (counts > 0).sum() > 200


def test_top_p_keeps_the_smallest_set_that_reaches_it():
    model = tiny.model()
    p, order = model.logits(["abc"])[0].softmax(-1).sort(descending=True)
    top_p = float(p[:2].sum() + p[2] / 2)
    replies = model.sample(["abc"], 200, max_new_tokens=1, top_p=top_p, stop_ids=[])[0]
    assert {r.token_ids[0] for r in replies} == set(order[:3].tolist())


def test_sampling_is_seeded_per_item():
    model = tiny.model()
    together = model.generate(PROMPTS, 6, temperature=1.0, seed=3)
    assert [model.generate([p], 6, temperature=1.0, seed=3)[0] for p in PROMPTS] == together
    assert model.generate(PROMPTS, 6, temperature=1.0, seed=4) != together
    zero = [mp.Steer(torch.zeros(tiny.WIDTH), 1)]
    assert model.sweep(PROMPTS, [[], zero], 6, temperature=1.0, seed=3) == [together, together]


@pytest.mark.parametrize("share", [True, False])
def test_teacher_forced_scores_equal_a_plain_forward(share):
    model = tiny.model("gpt2", share)
    prompts = [mp.Prompt(p, response=" yes") for p in PROMPTS]
    whole, closing = model.score(prompts, stopping=True)[0], model.score(prompts, last=2)[0]
    for prompt, scores, short in zip(PROMPTS, whole, closing, strict=True):
        ids = model.tokenizer(prompt + " yes").input_ids
        logp = tiny.forward(model.module, ids)[0].double().log_softmax(-1)
        expected = [float(logp[i - 1, ids[i]]) for i in range(-4, 0)]
        assert scores.logprobs == pytest.approx(expected, abs=1e-4)
        assert short.logprobs == pytest.approx(expected[-2:], abs=1e-4)
        assert scores.entropies == pytest.approx((-(logp.exp() * logp).sum(-1))[-5:-1].tolist(), abs=1e-4)
        assert scores.stop_log_odds == pytest.approx(float(logp[-1, 1].exp().logit()), abs=1e-4)
        assert short.stop_log_odds is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shares_and_returns_float32(dtype):
    model = mp.load(tiny.build().to(dtype), tiny.tokenizer())
    assert model.describe()["engine"] == "shared"
    found, expected = model.capture(PROMPTS, site="attn_out"), tiny.model().capture(PROMPTS, site="attn_out")
    assert found.dtype == torch.float32
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_accelerator_agrees_with_the_cpu(device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    model, arms = mp.load(tiny.build().to(device), tiny.tokenizer()), [[], [mp.Steer(tiny.vector(0), 1, -2)]]
    assert model.describe()["engine"] == "shared"
    torch.testing.assert_close(model.capture(PROMPTS), tiny.model().capture(PROMPTS), atol=1e-3, rtol=1e-3)
    assert model.sweep(PROMPTS, arms, 5) == tiny.model().sweep(PROMPTS, arms, 5)
    assert model.sample(PROMPTS, 2, 5) == model.sample(PROMPTS, 2, 5, batch_size=1)
