import pytest
import torch

import metaprobe as mp
from metaprobe.engine.patterns import attention_to
from metaprobe.engine.sites import ModelLayout
from tests import tiny

NAMES = ["Al", "Bea", "Cosimo", "Di"] * 5  # more than a batch
PROMPTS = [mp.Prompt(f"Say: who is {name}{'?' * (1 + i % 3)}", subject=name) for i, name in enumerate(NAMES)]
PUSHES = torch.stack([tiny.vector(i) for i in range(len(NAMES))])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mistral", "gptj", "bloom"])
@pytest.mark.parametrize(("layer", "site"), [(1, "resid_post"), (2, "resid_pre")])
def test_weights_equal_those_of_one_whole_prompt_at_a_time(kind, layer, site):
    model, eager = tiny.model(kind), tiny.build(kind, attn_implementation="eager")
    prompts, before = model.encode(PROMPTS), model.module.config._attn_implementation
    weights = attention_to(ModelLayout(model.module), prompts, "subject", PUSHES, layer, site)
    assert model.module.config._attn_implementation == before

    for prompt, push, found in zip(prompts, PUSHES, weights, strict=True):
        (key,) = prompt.positions("subject")

        def add(_, __, output, push=push, key=key):
            (output if isinstance(output, torch.Tensor) else output[0])[0, key] += push

        with tiny.blocks(eager)[1].register_forward_hook(add), torch.no_grad():
            whole = eager(torch.tensor([prompt.ids]), output_attentions=True, use_cache=False).attentions
        torch.testing.assert_close(found, torch.stack([p[0, :, -1, key] for p in whole]), atol=1e-4, rtol=1e-3)


def test_a_model_whose_cache_is_wrong_is_read_without_it(monkeypatch):
    model = tiny.model("gptj")
    layout, prompts = ModelLayout(model.module), model.encode(PROMPTS)
    expected, forward = (
        attention_to(layout, prompts, "subject", PUSHES, 1, "resid_post"),
        model.module.base_model.forward,
    )

    def forgetful(ids, **rest):
        return forward(ids, position_ids=torch.arange(ids.shape[1])[None], **rest)

    monkeypatch.setattr(model.module.base_model, "forward", forgetful)
    torch.testing.assert_close(attention_to(layout, prompts, "subject", PUSHES, 1, "resid_post"), expected)


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "qwen3_5_text"])
def test_a_model_with_blocks_that_do_not_attend_is_refused(kind):
    model = tiny.model(kind)
    with pytest.raises(mp.InputError, match="attention weights"):
        attention_to(ModelLayout(model.module), model.encode(PROMPTS), "subject", PUSHES, 1, "resid_post")
