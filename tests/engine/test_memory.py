import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import logits, memory, schedule
from metaprobe.engine.decode import run_batch
from metaprobe.engine.states import state_tensors
from tests import tiny
from tests.architectures.build import build

PROMPTS = [f"{word} and so on" for word in ("one", "two", "six", "ten")]
ARMS = [[mp.Steer(tiny.vector(i), 2, -2)] for i in range(4)]


@pytest.mark.parametrize("kind", ["qwen3", "gemma4_text:31B", "deepseek_v3"])
def test_the_plan_knows_what_a_trees_keys_and_values_take(kind, monkeypatch):
    model, found = mp.load(tiny.build(kind, head_dim=16) if kind == "qwen3" else build(kind), tiny.tokenizer()), []

    def measured(runner):
        planned, outputs = memory.state_bytes(runner, model._scheduler.route), run_batch(runner)
        found.append((planned, sum(pool.nbytes for pool in runner.memory._stored.values())))
        return outputs

    monkeypatch.setattr(schedule, "run_batch", measured)
    model.generate(PROMPTS, 5, stop_ids=[])
    ((planned, allocated),) = found
    assert planned == allocated


def test_the_plan_knows_what_recurrent_states_take():
    model = tiny.model("qwen3_5_text")
    route, cache = model._scheduler.route, model.module(torch.ones(3, 50, dtype=torch.long)).past_key_values
    keys_and_values = 2 * 2 * 2 * 8 * 4  # two layers, of two heads of eight float32
    assert route.token_bytes == keys_and_values
    assert 3 * (50 * route.token_bytes + route.row_bytes) == sum(state.nbytes for _, state in state_tensors(cache))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_batch_is_divided_before_it_would_exhaust_what_is_free(kind, monkeypatch, computed):
    model = tiny.model(kind)
    expected = model.sweep(PROMPTS, ARMS, 4)
    assert computed == [16]
    monkeypatch.setattr(memory, "free_bytes", lambda _: 500_000)
    assert model.sweep(PROMPTS, ARMS, 4) == expected
    assert sum(computed[1:]) == 16 and 1 < max(computed[1:]) < 16


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_scoring_holds_only_a_piece_of_the_logits(kind, share, monkeypatch):
    monkeypatch.setitem(logits.PIECE, "cpu", 0)
    module = tiny.build(kind, **({"final_logit_softcapping": 2.0} if kind == "gemma2" else {}))
    module.set_attn_implementation("eager")
    model, sizes = mp.load(module, tiny.tokenizer(), share=share, progress=False), []
    prompt = mp.Prompt("Count:", response=" one two three" * 40)
    (ids,) = (encoded.ids for encoded in model.encode([prompt]))
    logp = tiny.forward(module, ids)[0].log_softmax(-1)[6:-1]
    module.lm_head.forward = lambda x, real=module.lm_head.forward: sizes.append(x[..., 0].numel()) or real(x)
    ((scores,),) = model.score([prompt])
    assert max(sizes) <= logits.FEWEST_TOKENS < len(scores.logprobs) / 4
    assert_close(torch.tensor(scores.logprobs), logp[range(len(logp)), ids[7:]], atol=5e-4, rtol=0)
    assert_close(torch.tensor(scores.entropies), -(logp.exp() * logp).sum(-1), atol=5e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_logits_come_in_pieces_under_torchs_inference_mode_too(kind, monkeypatch):
    expected = tiny.model(kind).logits(PROMPTS)
    monkeypatch.setitem(logits.PIECE, "cpu", 0)
    monkeypatch.setattr(logits, "FEWEST_TOKENS", 1)
    with torch.inference_mode():
        assert_close(mp.load(tiny.model(kind).module, tiny.tokenizer()).logits(PROMPTS), expected, atol=1e-4, rtol=0)
