import pytest
import torch
import transformers

import metaprobe as mp
from metaprobe.engine.load import weights_hash
from tests import tiny


def quantised(folder, kind):
    from torchao.quantization import Int8WeightOnlyConfig

    config = {
        "nf4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
        "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
    }[kind]()
    options = {"quantization_config": config, "device_map": "cpu", "dtype": torch.bfloat16}
    return mp.load(transformers.AutoModelForCausalLM.from_pretrained(folder, **options), tiny.tokenizer())


SCALES = {
    "nf4": lambda layer: layer.weight.quant_state.absmax,
    "int8": lambda layer: layer.state.SCB,
    "torchao": lambda layer: layer.weight.scale,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCALES)
def test_the_scales_of_quantised_weights_are_in_the_caches_key(kind, tmp_path):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao")
    tiny.build(hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=1).save_pretrained(tmp_path)
    model = quantised(tmp_path, kind)
    before = weights_hash(model)
    assert weights_hash(model) == before == weights_hash(quantised(tmp_path, kind))
    SCALES[kind](tiny.blocks(model.module)[0].mlp.up_proj).view(-1)[0] *= 2
    assert weights_hash(model) != before
