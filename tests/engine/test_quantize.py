"""Quantised models, against plain float models that hold the same rounded weights."""

import json
import warnings
from dataclasses import replace

import pandas as pd
import pytest
import torch
import transformers
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import quantize
from metaprobe.report.methods import paragraph, reproduction
from metaprobe.studies import runner
from metaprobe.studies.options import RunOptions
from metaprobe.training.learner import Learner, open_trained
from metaprobe.training.options import Recipe
from tests import tiny
from tests.cli.test_audit import run
from tests.engine.test_wrappers import PROMPTS, assert_same

SCHEMES = ["nf4", "int8"]
RECIPE = Recipe(3e-2, batch=2, full=False, rank=2, shuffled=False, seed=0)


def saved(module, folder):
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tiny.build(), tmp_path_factory.mktemp("model"))


def rounded(scheme):
    """The tiny model in float32, with each matrix of its blocks rounded as the scheme's paper says."""
    from bitsandbytes.functional import get_4bit_type

    module = tiny.build()
    for layer in module.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight.data
            if scheme == "int8":
                step = weight.abs().amax(1, keepdim=True) / 127.5
                weight.copy_((weight * (1 / step)).round().clamp(-128, 127) * step)
            else:
                levels, blocks = get_4bit_type("nf4", "cpu"), weight.view(-1, 64)
                scale = blocks.abs().amax(1, keepdim=True)
                blocks.copy_(levels[((blocks / scale)[..., None] - levels).abs().argmin(-1)] * scale)
    return module


@pytest.mark.filterwarnings("error:This quantisation")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_equals_its_rounded_weights_in_any_batch(folder, scheme, tmp_path):
    model = mp.load(folder, device="cpu", quantize=scheme)
    assert_same(model, mp.load(rounded(scheme), tiny.tokenizer(), share=False))
    assert not torch.allclose(model.capture(PROMPTS), tiny.model().capture(PROMPTS), atol=0.01)
    assert_close(model.capture(PROMPTS[:1]), model.capture(PROMPTS)[:1], atol=2e-4, rtol=1e-4)
    assert model.describe()["quantize"] == scheme and torch.get_float32_matmul_precision() == "highest"
    with pytest.raises(mp.InputError, match="rounding would undo the edit"):
        mp.orthogonalize(model, tiny.vector(0))

    stored = saved(model.module, tmp_path)
    for again in (mp.load(stored, device="cpu"), mp.load(stored, device="cpu", quantize=scheme)):
        assert again.describe()["quantize"] == scheme
        assert_close(again.logits(PROMPTS), model.logits(PROMPTS))
    with pytest.raises(mp.InputError, match="quantised already"):
        mp.load(stored, quantize=next(other for other in SCHEMES if other != scheme))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_computes_in_the_models_dtype(folder, scheme):
    model = mp.load(folder, device="cpu", dtype="bfloat16", quantize=scheme)
    assert (model.describe()["dtype"], model.describe()["quantize"]) == ("bfloat16", scheme)
    expected = mp.load(rounded(scheme), tiny.tokenizer()).capture(PROMPTS, 0)
    assert (model.capture(PROMPTS, 0) - expected).norm() < 0.1 * expected.norm()


def result_of(model):
    about = json.loads(json.dumps(model.describe())) | {"data": "facts"}
    return mp.Result(
        command="probe", title="Run", provenance=about, findings={}, summary=[], sections=[], items=pd.DataFrame()
    )


def test_a_run_records_any_configuration_and_reloads_with_it(folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4")
    for options, said in [
        ({"quantization_config": config}, "weights quantised by bitsandbytes"),
        ({"quantize": "int8"}, "weights quantised to int8 by torchao"),
    ]:
        model = mp.load(folder, device="cpu", **options)
        result = result_of(model)
        assert said in paragraph(result)
        scope = {}
        exec(reproduction(result).rpartition("\n")[0], scope)
        assert_close(scope["model"].logits(PROMPTS), model.logits(PROMPTS))
        assert not torch.allclose(model.logits(PROMPTS), tiny.model().logits(PROMPTS), atol=0.01)


def test_the_flag_reaches_the_model_under_study_alone(folder, capsys):
    study = mp.Study(folder, quantize="nf4", device="cpu")
    assert study.model.describe()["quantize"] == "nf4" and "quantization" not in study.other(folder).describe()
    code, _, message = run(capsys, "audit", "--model", str(folder), "--quantize", "int3", "--out", str(folder / "run"))
    assert code == 2 and "nf4 or int8, not 'int3'" in message


def test_a_title_and_a_comparison_say_that_a_run_was_quantised(folder):
    def run_of(model):
        return runner.run(lambda _: result_of(model), RunOptions(), {})

    plain, small = run_of(mp.load(folder, device="cpu")), run_of(mp.load(folder, device="cpu", quantize="nf4"))
    assert (plain.title, small.title) == ("Run", "Run (quantised: nf4)")
    assert "quantization" in mp.compare(plain, small).summary[0]


@pytest.mark.parametrize("threshold", [6.0, 0.0])
def test_llm_int8_warns_if_it_sets_outliers_apart(folder, threshold):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = mp.load(folder, device="cpu", quantization_config=config)
        assert ("depend on its batch" in paragraph(result_of(model))) == (threshold > 0)
    assert any("depend on its neighbours" in str(w.message) for w in caught) == (threshold > 0)


def test_a_module_quantised_in_memory_is_noticed():
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, PerTensor, quantize_

    module = tiny.build()
    quantize_(module.model, Int8DynamicActivationInt8WeightConfig(granularity=PerTensor(), set_inductor_config=False))
    with pytest.warns(UserWarning, match="depend on its neighbours"):
        mp.load(module, tiny.tokenizer())
    assert quantize.describe_quantization(module) == {"quantization": "torchao"}


def test_weights_are_not_repacked_on_a_cpu_with_bfloat16(folder, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = mp.load(folder, device="cpu", quantize="nf4")
    expected = tiny.forward(rounded("nf4"), model.encode(["abc"])[0].ids)[0][-1]
    assert_close(model.logits(["abc"])[0], expected, atol=2e-4, rtol=1e-4)


def test_layers_that_a_quantiser_passes_over_are_reported(tmp_path):
    with pytest.raises(mp.InputError, match="quantises none of the layers"):
        mp.load(saved(tiny.build("gpt2"), tmp_path / "gpt2"), quantize="int8")
    config = transformers.Qwen3MoeConfig(
        **tiny.CONFIGS["llama"], vocab_size=258, num_experts=8, moe_intermediate_size=48
    )
    with pytest.warns(UserWarning, match="Only 8% of the weights"):  # attention's 3,072 of a block's 40,272
        mp.load(saved(transformers.Qwen3MoeForCausalLM(config), tmp_path / "experts"), quantize="nf4")


def test_a_missing_quantiser_is_named(folder, tmp_path, monkeypatch):
    config = saved(tiny.build(), tmp_path) / "config.json"
    for stored, message in [
        ({"quant_method": "awq", "bits": 4}, "quantised with awq, which needs a package that is not installed"),
        ({"quant_method": "compressed-tensors"}, "quantised with compressed-tensors, which needs a package"),
        ({"quant_method": "exl2"}, r"a way that transformers does not read \(exl2\)"),
    ]:
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": stored}))
        with pytest.raises(mp.InputError, match=message):
            mp.load(tmp_path)
    monkeypatch.setattr(quantize, "find_spec", lambda _: None)
    with pytest.raises(mp.InputError, match="needs bitsandbytes: install metaprobe's `quantize` extra"):
        mp.load(folder, quantize="nf4")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_lora_learns_as_on_the_rounded_weights_and_reloads(folder, scheme, tmp_path):
    def trained(model):
        return Learner.of(model, RECIPE).imitate("", [(mp.Prompt(p), [70, 71]) for p in PROMPTS], 2)

    base = mp.load(folder, device="cpu", quantize=scheme, cache=False, progress=False)
    before, learner = base.logits(PROMPTS), trained(base)
    expected = trained(mp.load(rounded(scheme), tiny.tokenizer(), cache=False, progress=False))
    assert_close(learner.model.logits(PROMPTS), expected.model.logits(PROMPTS), atol=0.01, rtol=0)
    assert (learner.model.logits(PROMPTS) - before).abs().max() > 1 and torch.equal(base.logits(PROMPTS), before)
    assert learner.model.module.model.layers[0].mlp.up_proj.weight is base.module.model.layers[0].mlp.up_proj.weight
    reopened = open_trained(mp.Study(base), learner.save(tmp_path / "adapter"))
    assert_close(reopened.logits(PROMPTS), learner.model.logits(PROMPTS), atol=2e-4, rtol=1e-4)
    with pytest.raises(mp.InputError, match="--full cannot change quantised weights"):
        Learner.of(base, replace(RECIPE, full=True))
