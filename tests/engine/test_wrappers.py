import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from tests import tiny

PROMPTS = ["Shared start. One", "Shared start. Another one", "xyz!", "abc?"]
ARMS = [[], [mp.Steer(tiny.vector(0), 1, -2)], [mp.Ablate(tiny.vector(1), site="attn_out")]]
IDS = torch.tensor([[0, 70, 71, 72]])


def assert_same(model, expected):
    assert model.describe()["engine"] == "shared"
    for site in ("resid_pre", "attn_out", "mlp_out", "resid_post"):
        assert_close(model.capture(PROMPTS, site=site), expected.capture(PROMPTS, site=site), atol=2e-4, rtol=1e-4)
    assert model.sweep(PROMPTS, ARMS, 4) == expected.sweep(PROMPTS, ARMS, 4)


def state(module):
    parts = [
        (n, type(m), m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for n, m in module.named_modules()
    ]
    return parts, module.config._attn_implementation, module(IDS).logits.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.SHARED[:4])
def test_a_transformer_lens_bridge(kind, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    module = tiny.build(kind)
    module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    bridge = TransformerBridge.boot_transformers(str(tmp_path), hf_model=module, tokenizer=tiny.tokenizer())
    before = state(bridge.original_model)
    model = mp.load(bridge)
    assert_same(model, tiny.model(kind))
    assert state(bridge.original_model) == before
    theirs = bridge.run_with_cache(torch.tensor([model.encode(["abc"])[0].ids]))[1]["blocks.2.hook_mlp_out"]
    assert_close(model.capture(["abc"], 2, "all", "mlp_out")[0][:, 0], theirs[0], atol=2e-4, rtol=1e-4)
    bridge.enable_compatibility_mode()
    with pytest.raises(mp.InputError, match="compatibility mode"):
        mp.load(bridge)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_nnsight_model(kind):
    from nnsight import TransformersModel

    traced = TransformersModel(tiny.build(kind), tokenizer=tiny.tokenizer(), task="text-generation")
    before = state(traced._module)
    assert_same(mp.load(traced), tiny.model(kind))
    assert state(traced._module) == before


def test_a_peft_model_equals_its_merged_weights():
    import peft

    config = peft.LoraConfig(
        target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5
    )
    adapted = peft.get_peft_model(tiny.build(), config)
    model = mp.load(adapted, tiny.tokenizer())
    assert not torch.allclose(model.capture(PROMPTS), tiny.model().capture(PROMPTS), atol=0.01)
    with adapted.disable_adapter():
        assert_same(model, tiny.model())
    merged = peft.get_peft_model(tiny.build(), config).merge_and_unload()
    assert_same(model, mp.load(merged, tiny.tokenizer()))
    prompted = peft.get_peft_model(tiny.build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(mp.InputError, match="prompt and prefix tuning"):
        mp.load(prompted, tiny.tokenizer())


@pytest.mark.parametrize("own_tokenizer", [True, False])
def test_an_adapter_folder_loads_on_its_base(tmp_path, own_tokenizer):
    import peft

    base, folder = tiny.build(), tmp_path / "adapter"
    base.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(folder if own_tokenizer else tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(folder)
    model = mp.load(folder, device="cpu")
    assert_same(model, mp.load(adapted.merge_and_unload(), tiny.tokenizer()))
    assert not torch.allclose(model.capture(PROMPTS), tiny.model().capture(PROMPTS), atol=0.01)


@pytest.fixture
def folder(tmp_path):
    tiny.build("gpt2").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_remote_capture_equals_local_and_refuses_the_rest(folder):
    local, remote = tiny.model("gpt2"), mp.load(folder, remote="local")
    before = state(local.module)
    for options in ({"layers": [2, 0]}, {"at": "prompt", "site": "resid_pre"}):
        expected = local.capture(PROMPTS, **options)
        assert_close(remote.capture(PROMPTS, **options), expected, atol=2e-4, rtol=1e-4)
        assert_close(local.capture(PROMPTS, remote="local", **options), expected, atol=2e-4, rtol=1e-4)
    assert state(local.module) == before
    for call, message in [
        (lambda: remote.generate(PROMPTS), "cannot generate"),
        (lambda: remote.capture(PROMPTS, edits=ARMS[1]), "cannot apply edits"),
        (lambda: remote.capture(PROMPTS, site="mlp_out"), "cannot capture mlp_out"),
    ]:
        with pytest.raises(mp.InputError, match=message):
            call()


def test_a_folder_loads_in_float32_and_over_a_device_map(folder):
    assert_same(mp.load(folder, device="cpu"), tiny.model("gpt2"))
    # Disk stands in for a second GPU: accelerate moves those blocks' inputs and weights by the same hooks.
    places = dict.fromkeys(["lm_head", *(f"transformer.{n}" for n in ("wte", "wpe", "ln_f", "h.0", "h.1"))], "cpu")
    split = mp.load(folder, device_map=places | {"transformer.h.2": "disk", "transformer.h.3": "disk"})
    with split.stage("test"):
        assert_same(split, tiny.model("gpt2"))
    tiny.build("gpt2").bfloat16().save_pretrained(folder)
    assert mp.load(folder, device="cpu").describe()["dtype"] == "float32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float13"}, "Unknown dtype"),
        ({"device": "abacus"}, "Unknown device"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(mp.InputError, match=message):
        mp.load(folder, **options)


def test_what_is_not_a_model_is_refused(tmp_path):
    for thing in (tmp_path / "nowhere", tmp_path, 3):
        with pytest.raises(mp.InputError, match="Cannot load"):
            mp.load(thing)


def test_an_nnsight_model_with_no_weights_yet_loads_them(folder):
    from nnsight import TransformersModel

    traced = TransformersModel(str(folder), tokenizer=tiny.tokenizer(), task="text-generation")
    assert not traced.dispatched
    assert_same(mp.load(traced), tiny.model("gpt2"))


@pytest.mark.slow
def test_a_bridge_that_adds_a_bos_says_so(folder):
    from transformer_lens.model_bridge import TransformerBridge

    bare = tiny.tokenizer()
    bare.backend_tokenizer.post_processor = None
    bare.save_pretrained(folder)
    bridge, named = TransformerBridge.boot_transformers(str(folder)), mp.load(folder, device="cpu")
    with pytest.warns(UserWarning, match="puts <s> before plain text"):
        assert mp.load(bridge).encode(["abc"])[0].ids == (0, *named.encode(["abc"])[0].ids)
    assert_same(mp.load(bridge, folder), named)
    assert not named.describe()["adds_bos"] and mp.load(bridge, bridge.tokenizer).describe()["adds_bos"]


@pytest.mark.slow
def test_ndif_gets_the_revision_and_one_job_and_its_refusal_is_a_message(folder, monkeypatch):
    from nnsight.intervention.backends import local, remote
    from nnsight.modeling import huggingface

    def serve(backend, tracer):
        keys.append(backend.model_key)
        model._scheduler.traced.dispatch()
        local.LocalSimulationBackend(model._scheduler.traced)(tracer)

    def refuse(*_):
        raise remote.RemoteError("No such key.")

    monkeypatch.setitem(huggingface._ID_CACHE, str(folder), str(folder))  # else nnsight asks the hub
    monkeypatch.setattr(remote.RemoteBackend, "__call__", serve)
    model, keys = mp.load(folder, remote=True, revision="step1000"), []
    prompts = [*PROMPTS, *("y" * n for n in (9, 2, 7))]
    expected = tiny.model("gpt2").capture(prompts, [3, 1], "all")
    assert_close(model.capture(prompts, [3, 1], "all"), expected, atol=2e-4, rtol=1e-4)
    assert len(keys) == 1 and '"revision": "step1000"' in keys[0] and model.describe()["revision"] == "step1000"
    assert_close(model.capture(prompts, [3, 1], "all", batch_size=4), expected, atol=2e-4, rtol=1e-4)
    assert len(keys) == 3
    monkeypatch.setattr(remote.RemoteBackend, "__call__", refuse)
    with pytest.raises(mp.InputError, match=r"NDIF did not run this capture.*No such key"):
        model.capture(PROMPTS)
    with pytest.raises(mp.InputError, match="quantised, adapted or unsaved"):
        mp.load(folder, quantize="nf4").capture(PROMPTS, remote=True)
