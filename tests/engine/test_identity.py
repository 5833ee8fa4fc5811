"""What counts as the same model."""

import copy

import pytest
import torch
import transformers

import metaprobe as mp
from metaprobe.engine import checksums
from metaprobe.engine.fingerprint import compare, fingerprint
from metaprobe.engine.load import weights_hash
from tests import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 80, "head_dim": 16, "num_hidden_layers": 2, "attention_bias": True}
SCALES = {
    "nf4": lambda layer: layer.weight.quant_state.absmax,
    "llm.int8": lambda layer: layer.state.SCB,
    "int8": lambda layer: layer.weight.scale,
}


def load(module, tokenizer=None, **options):
    return mp.load(module, tokenizer or tiny.tokenizer(), **options)


def differences(old, new):
    kept = fingerprint(old) if isinstance(old, mp.Model) else old
    return list(compare("It", "old", kept, new).differences)


def tuned(module, size, names=("",)):
    """A copy in which the weights with one of these `names` have moved by this share of their size."""
    module = copy.deepcopy(module)
    for name, weight in module.named_parameters():
        if any(part in name for part in names):
            weight.data += size * weight.data.square().mean().sqrt() * torch.randn_like(weight)
    return module


def quantised(folder, kind):
    llm_int8 = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    return load(str(folder), dtype="bfloat16", **llm_int8 if kind == "llm.int8" else {"quantize": kind})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_sees_any_bit_any_exchange_and_any_sign(dtype, monkeypatch):
    monkeypatch.setattr(checksums, "_CHUNK", 2**17)
    x = torch.randn(701, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    edited = [-x, x.flip(0), x[[1, 0, *range(2, 701)]], x[:, [*range(4, 8), *range(4), *range(8, 512)]]]
    for place in (0, 2**17 - 1, 2**17, 200_003, x.numel() - 1):
        edited.append(x.clone())
        edited[-1].view(-1)[place : place + 1].view(torch.uint8)[0] ^= 1
    assert len({checksums.checksum(y) for y in (x, *edited)}) == len(edited) + 1
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:]
    assert checksums.checksum(shifted) == checksums.checksum(x.T.contiguous().T) == checksums.checksum(x)


def test_a_fingerprint_is_the_one_that_is_stored_in_users_files():
    """If this fails, every saved probe refuses its own model."""
    module = tiny.build()
    for weight in module.parameters():
        weight.data = (torch.arange(weight.numel()) % 251 / 64).view_as(weight)
    found = fingerprint(load(module))
    stored = ["a6ce1e7a4b90c511", "3f559afa3e2de8ec", "f231061d838fa172", "72b004655f46708e", "e887f0d62a926bf7"]
    assert [*found.describe().values(), found.weights.rounded["bfloat16"], found.weights.form] == stored


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba"])
@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16, torch.float16])
def test_another_precision_is_noted_and_a_slight_fine_tune_in_it_is_not_taken_for_it(kind, saved):
    module = tiny.build(kind, num_hidden_layers=2).to(saved).float()
    base, other = load(module), tuned(module, 1e-3)
    assert differences(base, load(copy.deepcopy(module))) == []
    halves = [load(copy.deepcopy(module).to(dtype)) for dtype in (torch.bfloat16, torch.float16)]
    for half in halves:
        assert differences(base, half) == differences(half, base) == ["precision"]
        assert differences(base, load(copy.deepcopy(other).to(half.module.dtype))) == ["weights"]
    assert differences(*halves) == ["rounding" if saved == torch.float32 else "precision"]
    assert differences(halves[0], load(tuned(module, 1e-2).half())) == ["weights"]


def test_one_last_bit_edited_through_data_is_seen_and_so_is_its_undoing():
    model = load(tiny.build())
    kept, bits = fingerprint(model), tiny.blocks(model.module)[2].mlp.up_proj.weight.data.view(torch.int32)
    bits[5, 7] ^= 1
    assert differences(kept, model) == ["weights"]
    bits[5, 7] ^= 1
    assert differences(kept, model) == []
    blocks = tiny.blocks(model.module)
    blocks[0], blocks[1] = blocks[1], blocks[0]
    assert differences(kept, model) == ["weights"]


def test_a_further_tensor_counts_even_if_another_has_its_bytes():
    module = tiny.build()
    kept, block = fingerprint(load(module)), tiny.blocks(module)[0]
    block.register_buffer("further", block.input_layernorm.weight.detach().clone())
    assert differences(kept, load(module)) == ["weights"]


def test_names_of_tensors_a_padding_token_and_offloading_change_nothing(tmp_path):
    module, tokenizer = tiny.build(), tiny.tokenizer()
    kept = fingerprint(load(module))
    module.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    spread = load(str(tmp_path), device_map=places | {"model.layers": "disk"})
    assert any(weight.is_meta for weight in spread.module.parameters()) and differences(kept, spread) == []
    model = load(module, tokenizer)
    for block in tiny.blocks(module):
        block.mlp.up_proj = torch.nn.Sequential(block.mlp.up_proj)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert differences(kept, model) == []


def test_the_tokenizer_the_template_and_its_options_count():
    module, template = tiny.build(), tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
    kept = fingerprint(load(module, tiny.tokenizer(template)))
    no_bos, worded = tiny.tokenizer(template), tiny.tokenizer(template)
    no_bos.add_bos_token = False
    worded.add_tokens(["Paris"])
    assert differences(kept, load(module, worded)) == ["tokenizer"]
    assert differences(kept, load(module, no_bos)) == []  # the template writes its own
    assert differences(load(module, chat=False), load(module, no_bos, chat=False)) == ["tokenizer"]
    plain_text = fingerprint(load(module), asks=False)
    assert differences(plain_text, load(module, no_bos)) == ["tokenizer"]
    assert differences(plain_text, load(module, tiny.tokenizer(template))) == []
    rare = tiny.tokenizer(template + "{% if 'Paris' in messages[-1].content %}!{% endif %}")
    assert differences(kept, load(module, rare)) == ["template"]
    for options, expected in (
        ({"chat": False}, ["template"]),
        ({"thinking": True}, ["template"]),
        ({"thinking": False}, []),
    ):
        assert differences(kept, load(module, tiny.tokenizer(template), **options)) == expected


@pytest.mark.slow
def test_an_adapter_counts_while_it_is_switched_on():
    import peft

    base, config = fingerprint(load(tiny.build())), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.build(), config)
    model = load(adapted)
    kept = fingerprint(model)
    assert differences(base, model) == differences(base, load(copy.deepcopy(adapted).bfloat16())) == ["weights"]
    with adapted.disable_adapter():
        assert (differences(base, model), differences(kept, model)) == ([], ["weights"])
    adapted.add_adapter("idle", config)
    assert differences(kept, model) == []
    tiny.blocks(model.module)[0].self_attn.q_proj.set_scale("default", 2.0)
    assert differences(kept, model) == ["weights"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This quantisation rounds")
@pytest.mark.parametrize("kind", SCALES)
def test_a_quantised_model_is_its_checkpoint_and_no_fine_tune_of_it(kind, tmp_path):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao")
    module = tiny.build(**WIDE)
    for block in tiny.blocks(module):
        block.self_attn.k_proj.bias.data.normal_(0, 30)
    module.save_pretrained(tmp_path)
    model = quantised(tmp_path, kind)
    kept, key = fingerprint(model), weights_hash(model)
    assert differences(kept, model) == differences(kept, quantised(tmp_path, kind)) == []
    assert differences(load(module), model) == differences(kept, load(module)) == ["rounding"]
    doubled = copy.deepcopy(module)
    tiny.blocks(doubled)[1].mlp.up_proj.weight.data *= 2
    for other in (tuned(module, 0.02, ["q_proj.weight", "v_proj.weight"]), tuned(module, 1e-3, ["embed"]), doubled):
        assert differences(load(other), model) == ["weights"]
    SCALES[kind](tiny.blocks(model.module)[0].mlp.up_proj).view(-1)[0] *= 2
    assert differences(kept, model) == ["weights"] and weights_hash(model) != key


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This bridge's tokenizer")
def test_wrappers_keep_the_weights_and_a_remote_model_cannot_be_checked(tmp_path):
    nnsight, bridge = pytest.importorskip("nnsight"), pytest.importorskip("transformer_lens.model_bridge")
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_bos_token = False  # as in GPT-2, which the bridge changes
    tiny.build("gpt2").save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model = mp.load(tmp_path)
    kept = fingerprint(model)
    bridged = mp.load(bridge.TransformerBridge.boot_transformers(str(tmp_path), device="cpu"))
    assert fingerprint(bridged).weights == kept.weights
    assert differences(kept, bridged) == ["tokenizer"]
    traced = nnsight.TransformersModel(tiny.build("gpt2"), tokenizer=copy.deepcopy(tokenizer), task="text-generation")
    assert differences(kept, mp.load(traced)) == []
    remote = mp.load(str(tmp_path), remote="local")
    assert list(compare("It", model.name, kept, remote).differences) == ["remote"]
    assert list(compare("It", "another", fingerprint(load(tiny.build())), remote).differences)[:1] == ["name"]
