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
    module, copy = tiny.build("qwen3_5_text").to(dtype), resumed.Resumed._copy
    assert mp.load(module, tiny.tokenizer()).describe()["engine"].startswith("resumed")
    monkeypatch.setattr(resumed.Resumed, "_copy", lambda self, state, parents: copy(self, state, 0 * parents))
    assert "cannot be resumed" in mp.load(module, tiny.tokenizer()).describe()["engine"]


def test_a_layers_own_chunk_size_is_put_back():
    model = mp.load(build("mamba2"), tiny.tokenizer())
    model.sweep(PROMPTS[:1], ARMS[:2], 2)
    assert {block.mixer.chunk_size for block in model.module.backbone.layers} == {model.module.config.chunk_size}
