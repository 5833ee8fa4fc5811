import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import resumed
from tests import tiny
from tests.architectures.build import build

COMMON = "Answer in one word, as the examples do. " * 3
PROMPTS = [COMMON + question for question in ("Where is Lyon?", "Where is Oslo?", "Who wrote Emma, then?")]
ARMS = [[mp.Steer(tiny.vector(i), 1, -3)] for i in range(10)]


def tokens_fed(model, work):
    counts, embedding = [], model.module.get_input_embeddings()
    embedding.forward = lambda ids, real=embedding.forward: counts.append(ids.numel()) or real(ids)
    try:
        return work(model), sum(counts)
    finally:
        del embedding.forward


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "gptj"])
def test_a_sweep_runs_the_common_prefix_once_and_each_prompt_once(kind):
    model = mp.load(tiny.build(kind), tiny.tokenizer(), progress=False)
    assert model.describe()["engine"].startswith("resumed: ")
    swept, fed = tokens_fed(model, lambda m: m.sweep(PROMPTS, ARMS, 3, stop_ids=[]))
    before_edits = sum(len(prompt) - len(COMMON) - 3 for prompt in PROMPTS)
    assert fed <= 1 + len(COMMON) + before_edits + len(PROMPTS) * len(ARMS) * (3 + 2)
    for prompt, reply in zip(model.encode(PROMPTS), swept[4], strict=True):
        changes = [(1, tiny.adding(tiny.vector(4), len(prompt.ids) - 3))]
        tokens, logprobs = tiny.greedy(model.module, list(prompt.ids), 3, changes)
        assert (reply.token_ids, reply.logprobs) == (tokens, pytest.approx(logprobs, abs=5e-4))


def test_arms_are_one_lane_below_their_edit():
    model, lanes = mp.load(tiny.build("qwen3_5_text"), tiny.tokenizer(), progress=False), {1: [], 2: []}
    model.describe()
    for layer, seen in lanes.items():
        mlp = tiny.blocks(model.module)[layer].mlp
        mlp.forward = lambda x, real=mlp.forward, seen=seen: seen.append(len(x)) or real(x)
    model.sweep(PROMPTS[:1], ARMS, 1)
    assert (lanes[1][-1], lanes[2][-1]) == (1, len(ARMS))


def test_replies_of_unequal_length_share_their_prompt_and_a_capture_stops_at_its_layer():
    model = mp.load(tiny.build("qwen3_5_text"), tiny.tokenizer(), progress=False)
    model.describe()
    answered = [mp.Prompt(PROMPTS[0], response=reply) for reply in (" France", " Norway, I think", " Fr")]
    (scores,), fed = tokens_fed(model, lambda m: m.score(answered))
    assert fed < 1.3 * len(PROMPTS[0])
    for prompt, score in zip(model.encode(answered), scores, strict=True):
        logp = tiny.forward(model.module, prompt.ids)[0].log_softmax(-1)
        expected = [float(logp[i - 1, prompt.ids[i]]) for i in range(prompt.n_prompt, len(prompt.ids))]
        assert score.logprobs == pytest.approx(expected, abs=5e-4)
    tiny.blocks(model.module)[2].forward = lambda *_, **__: pytest.fail("a layer past the capture ran")
    model.capture(["one", "two words"], layers=1)


def test_a_model_that_drops_its_state_unless_it_gets_one_token_is_fed_one_at_a_time():
    """Zamba's logits are off by under 0.1% then, which comparing them would let pass."""
    model = mp.load(build("zamba"), tiny.tokenizer(), progress=False)
    assert model._scheduler.route.resumption.stepwise
    assert not tiny.model("qwen3_5_text")._scheduler.route.resumption.stepwise
    prompts = [COMMON + word for word in ("one", "two", "six", "fee")]
    ours, fed = tokens_fed(model, lambda m: m.logits(prompts))
    assert fed == 1 + len(COMMON) + 3 * len(prompts)
    expected = [model.module(torch.tensor([prompt.ids])).logits[0, -1] for prompt in model.encode(prompts)]
    assert_close(ours, torch.stack(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_sees_rows_resumed_from_anothers_state(dtype, monkeypatch):
    module, select = tiny.build("qwen3_5_text").to(dtype), resumed._select
    assert mp.load(module, tiny.tokenizer()).describe()["engine"].startswith("resumed")
    monkeypatch.setattr(resumed, "_select", lambda state, lanes, chosen: select(state, lanes, 0 * chosen))
    assert "cannot be resumed" in mp.load(module, tiny.tokenizer()).describe()["engine"]


def test_a_layers_own_chunk_size_is_put_back():
    model = mp.load(build("mamba2"), tiny.tokenizer())
    model.sweep(PROMPTS[:1], ARMS[:2], 2)
    assert {block.mixer.chunk_size for block in model.module.backbone.layers} == {model.module.config.chunk_size}


def test_as_many_arms_as_heads_do_not_pass_for_them():
    """MPT hands its blocks a bias with a row for each head."""
    module = build("mpt")
    ours, plain = (mp.load(module, tiny.tokenizer(), share=share) for share in (True, False))
    found, expected = (m.score(PROMPTS[:1], ARMS[: module.config.n_heads], last=2) for m in (ours, plain))
    assert_close([arm[0].logprobs for arm in found], [arm[0].logprobs for arm in expected], atol=1e-4, rtol=0)
