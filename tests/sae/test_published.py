"""SAEs in the formats that others publish, from local files, against what their own libraries define."""

import json
import shutil

import pytest
import sae_lens
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file
from torch.testing import assert_close

import metaprobe as mp
from tests import planted, planted_sae, tiny
from tests.sae.test_dictionary import _module, _states

SIZE, K, TEXT = 48, 5, "Some ordinary text."


def sparsify_folder(folder, width=tiny.WIDTH, dtype=torch.float32, more=None, **options):
    """Writes the two files of sparsify's `save_to_disk`, and returns the weights."""
    torch.manual_seed(0)
    shapes = {"encoder.weight": (SIZE, width), "encoder.bias": (SIZE,), "W_dec": (SIZE, width), "b_dec": (width,)}
    weights = {name: torch.randn(shape).to(dtype) for name, shape in (shapes | (more or {})).items()}
    config = {"expansion_factor": 32, "normalize_decoder": True, "num_latents": SIZE, "k": K, "d_in": width}
    folder.mkdir(parents=True)
    (folder / "cfg.json").write_text(json.dumps(config | options))
    save_file(weights, folder / "sae.safetensors")
    return {name: tensor.float() for name, tensor in weights.items()}


def recomputed(weights, x):
    """The latents and the reconstruction."""
    raw = ((x - weights["b_dec"]) @ weights["encoder.weight"].T + weights["encoder.bias"]).relu()
    latents = raw * (raw >= raw.sort(dim=1).values[:, -K, None])
    return latents, latents @ weights["W_dec"] + weights["b_dec"]


def output_of(model, name):
    """By a hook of our own on the module, as sparsify takes it."""
    seen = []
    with model.module.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out)), torch.no_grad():
        model.module(torch.tensor([model.encode([TEXT])[0].ids]))
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0]


@pytest.mark.parametrize(
    ("kind", "folder", "module", "site", "layer"),
    [
        ("llama", "layers.1", "model.layers.1", "resid_post", 1),
        ("llama", "layers.3.mlp", "model.layers.3.mlp", "mlp_out", 3),
        ("llama", "layers.2.self_attn/seed1", "model.layers.2.self_attn", "attn_out", 2),
        ("llama", "layers.0.mlp.down_proj", "model.layers.0.mlp.down_proj", "mlp_out", 0),
        ("llama", "embed_tokens", "model.embed_tokens", "resid_pre", 0),
        ("llama", "language_model.layers.3", "model.layers.3", "resid_post", 3),
        ("gpt2", "h.2.attn", "transformer.h.2.attn", "attn_out", 2),
        ("gemma2", "layers.1.post_feedforward_layernorm", "model.layers.1.post_feedforward_layernorm", "mlp_out", 1),
    ],
)
def test_a_sparsify_sae_reads_the_module_that_its_folder_names(kind, folder, module, site, layer, tmp_path):
    model, weights = tiny.model(kind), sparsify_folder(tmp_path / folder)
    sae = mp.load_sae(tmp_path / folder, model)
    assert (sae.site, sae.layer, sae.size) == (site, layer, SIZE)
    x = model.capture([TEXT], sae.layer, "prompt", sae.site)[0][:, 0]
    assert_close((sae.encode(x), sae.reconstruct(x)), recomputed(weights, output_of(model, module)), atol=1e-3, rtol=0)


def test_half_precision_is_widened_and_a_saved_copy_is_the_same(tmp_path):
    weights, x = sparsify_folder(tmp_path / "layers.1.mlp", dtype=torch.bfloat16), _states()
    sae = mp.load_sae(tmp_path / "layers.1.mlp", tiny.model())
    assert_close(sae.encode(x), recomputed(weights, x)[0])
    again = mp.load_sae(sae.save(tmp_path / "copy"), tiny.model())
    assert (again.site, again.layer) == ("mlp_out", 1) and again.encode(x).equal(sae.encode(x))


@pytest.mark.parametrize(("kind", "hook"), [("llama", "model.layers.1"), ("gpt2", "transformer.h.1")])
def test_a_sae_lens_sae_may_name_a_module(kind, hook):
    sae = mp.load_sae(_module(hook_name=hook, model_class_name="AutoModelForCausalLM"), tiny.model(kind))
    assert (sae.site, sae.layer) == ("resid_post", 1)


@pytest.mark.parametrize(
    ("kind", "folder", "options", "message"),
    [
        ("llama", "layers.1.mlp", {"transcode": True}, "is a transcoder"),
        ("llama", "layers.1.mlp", {"skip_connection": True}, "skip connection"),
        ("llama", "layers.1.mlp", {"more": {"W_skip": (tiny.WIDTH, tiny.WIDTH)}}, "It holds .*W_skip"),
        ("llama", "layers.1", {"more": {"b_dec": (1,)}}, "sizes that agree"),
        ("llama", "layers.1", {"activation": "groupmax"}, "'groupmax'"),
        ("llama", "layers.1", {"signed": True}, "absolute value"),
        ("llama", "layers.1", {"k": "5"}, "whole number from 1 to 48"),
        ("llama", "layers.1", {"width": 8}, "has width 8"),
        ("llama", "layers.4", {}, r"blocks are model\.layers\.0 to 3"),
        ("llama", "renamed", {}, "reads 'renamed'"),
        ("llama", "vision_tower.layers.1", {}, "nor a module"),
        ("llama", "layers.1.input_layernorm", {}, "neither the residual stream"),
        ("llama", "layers.1.self_attn.q_proj", {}, "neither the residual stream"),
        ("gemma2", "layers.1.mlp", {}, "A norm or a scale"),  # a norm follows it
        ("gpt2", "wte", {}, "neither the residual stream"),  # positions are added to it
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(kind, folder, options, message, tmp_path):
    sparsify_folder(tmp_path / folder, **options)
    with pytest.raises(mp.InputError, match=message):
        mp.load_sae(tmp_path / folder, tiny.model(kind))


def test_the_training_runs_folder_names_its_saes_and_its_kind(tmp_path):
    sparsify_folder(tmp_path / "layers.1.mlp")
    with pytest.raises(mp.InputError, match=r"Give one of its folders: layers\.1\.mlp"):
        mp.load_sae(tmp_path, tiny.model())
    (tmp_path / "config.json").write_text('{"transcode": true}')
    with pytest.raises(mp.InputError, match="is a transcoder"):
        mp.load_sae(tmp_path / "layers.1.mlp", tiny.model())


def test_either_format_loads_from_the_hub_and_only_its_own_files_are_fetched(tmp_path, monkeypatch):
    hub, cache, x = tmp_path / "hub", tmp_path / "fetched", _states()
    weights, _ = (sparsify_folder(hub / f"layers.{layer}") for layer in (1, 2))
    _module().save_model(hub / "lens")

    def download(repo_id, filename, **_):
        if repo_id != "owner/saes" or not (hub / filename).exists():
            raise EntryNotFoundError(f"No {filename}")
        (cache / filename).parent.mkdir(exist_ok=True, parents=True)
        return shutil.copy(hub / filename, cache / filename)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_close(mp.load_sae("owner/saes:layers.1", tiny.model()).encode(x), recomputed(weights, x)[0])
    assert [path.name for path in cache.iterdir()] == ["layers.1"]
    (hub / "config.json").write_text('{"model": "owner/model"}')
    assert mp.load_sae("owner/saes:layers.2", tiny.model()).made_for == "owner/model"
    monkeypatch.setattr(sae_lens.SAE, "from_pretrained", lambda _, name, **__: sae_lens.SAE.load_from_disk(hub / name))
    assert_close(mp.load_sae("owner/saes:lens", tiny.model()).encode(x), _module().encode(x))


@pytest.mark.parametrize("kind", ["Standard", "JumpReLU", "TopK"])
def test_norm_scaling_is_honoured_where_it_was_kept_and_else_refused(kind, tmp_path):
    from sae_lens.training.activation_scaler import ActivationScaler

    module, x = _module(kind, "expected_average_only_in"), _states()
    module.save_model(tmp_path)
    for source in (module, tmp_path):
        with pytest.raises(mp.InputError, match=r"expected_average_only_in.*not in its weights"):
            mp.load_sae(source, tiny.model())
    ActivationScaler(0.25).save(str(tmp_path / sae_lens.constants.ACTIVATION_SCALER_CFG_FILENAME))
    sae = mp.load_sae(tmp_path, tiny.model())
    assert_close((sae.encode(x), sae.reconstruct(x)), (module.encode(0.25 * x), module(0.25 * x) / 0.25))


@pytest.mark.slow
def test_features_finds_the_planted_latent_in_a_sparsify_run(tmp_path):
    subject, lens = planted.plant(behavior=None, n=100), planted_sae.sae()
    weights = {
        "encoder.weight": lens.W_dec.clone(),
        "encoder.bias": lens.b_enc,
        "W_dec": lens.W_dec,
        "b_dec": lens.b_dec,
    }
    for layer in (0, 1):
        sparsify_folder(tmp_path / f"layers.{layer}", k=planted_sae.SIZE)
        save_file(weights, tmp_path / f"layers.{layer}" / "sae.safetensors")
    options = {"sae": f"{tmp_path}/layers.{{layer}}", "layers": [0, 1], "corpus": planted_sae.CORPUS, "n_items": 0}
    found = mp.features(subject.model, planted_sae.entities(subject), **options).provenance["latent.unknown"]
    assert (found["layer"], found["index"]) == (planted.LAYER, planted_sae.UNKNOWN)
