import pytest
import torch

import metaprobe as mp
from metaprobe.engine.weights import removal
from tests import tiny

PROMPTS = ["One line.", "Another, longer line."]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "gptj"])
@pytest.mark.parametrize("tied", [True, False])
def test_orthogonalised_weights_equal_ablation_by_hooks(kind, tied):
    module, vector = tiny.build(kind, tie_word_embeddings=tied), tiny.vector(1)
    for name, weight in module.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.2)
    model = mp.load(module, tiny.tokenizer())
    before, edited = model.logits(PROMPTS), mp.orthogonalize(model, mp.Direction(vector, 0))
    torch.testing.assert_close(edited.logits(PROMPTS), model.logits(PROMPTS, removal(vector)), atol=2e-4, rtol=0)
    assert edited.generate(PROMPTS, 6) == model.generate(PROMPTS, 6, removal(vector))
    assert (tiny.forward(edited.module, [5, 6, 7])[1] @ vector).abs().max() < 1e-3
    assert (edited.logits(PROMPTS) - before).abs().max() > 0.05
    torch.testing.assert_close(model.logits(PROMPTS), before, atol=0, rtol=0)


def test_a_model_whose_norms_write_to_the_stream_is_refused():
    with pytest.raises(mp.InputError, match="cannot be orthogonalised"):
        mp.orthogonalize(tiny.model("gemma2"), tiny.vector(1))


def test_offloaded_weights_are_refused(tmp_path):
    tiny.build().save_pretrained(tmp_path)
    kept = [
        "lm_head",
        *(f"model.{n}" for n in ("embed_tokens", "norm", "rotary_emb", "layers.0", "layers.1", "layers.2")),
    ]
    model = mp.load(tmp_path, tiny.tokenizer(), device_map=dict.fromkeys(kept, "cpu") | {"model.layers.3": "disk"})
    with pytest.raises(mp.InputError, match="some are offloaded"):
        mp.orthogonalize(model, tiny.vector(1))
