import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

import metaprobe as mp
from metaprobe.sae import quality
from tests import tiny

TEXTS = [f"Line {i} of some ordinary text." for i in range(6)]
KINDS = {"Standard": {}, "JumpReLU": {}, "TopK": {"k": 5}}


def _module(kind="Standard", normalize="none", **metadata):
    about = SAEMetadata(**{"hook_name": "blocks.1.hook_resid_post"} | metadata)
    config = getattr(sae_lens, f"{kind}SAEConfig")(
        tiny.WIDTH, 64, normalize_activations=normalize, metadata=about, **KINDS[kind]
    )
    torch.manual_seed(0)
    module = getattr(sae_lens, f"{kind}SAE")(config)
    for name, weight in module.named_parameters():
        weight.data = torch.randn_like(weight).abs() if name == "threshold" else 0.3 * torch.randn_like(weight)
    return module


def _states(n=700):
    return 1 + 2 * torch.randn(n, tiny.WIDTH, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("normalize", ["none", "layer_norm", "constant_norm_rescale"])
def test_encodings_equal_sae_lens_and_a_shift_moves_one_latent(kind, normalize, tmp_path):
    module, x = _module(kind, normalize), _states()
    module.save_model(tmp_path)
    sae = mp.load_sae(tmp_path, tiny.model())
    with torch.no_grad():
        latents, rebuilt = module.encode(x), module(x)
    assert 0 < (latents > 0).float().mean() < 0.9
    np.testing.assert_allclose(sae.encode_sparse(x).toarray(), latents, atol=1e-5)
    np.testing.assert_allclose(sae.reconstruct(x), rebuilt, atol=1e-4)
    scale = {
        "none": torch.ones(len(x)),
        "layer_norm": x.std(1),
        "constant_norm_rescale": x.norm(dim=1) / tiny.WIDTH**0.5,
    }
    expected = (scale[normalize] * (3 - latents[:, 7]))[:, None] * module.W_dec[7].detach()
    np.testing.assert_allclose(sae.shift(x, 7, 3.0), expected, atol=1e-4)
    some, donors = [2, 7, 40], latents.flip(0)
    expected = (scale[normalize][:, None] * (donors - latents))[:, some] @ module.W_dec[some].detach()
    np.testing.assert_allclose(sae.shift(x, some, donors[:, some]), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_centred_sae_reads_what_transformer_lens_would_give_it():
    from transformer_lens.model_bridge import TransformerBridge

    module, model = _module(model_from_pretrained_kwargs={"center_writing_weights": True}), tiny.model("gpt2")
    bridge = TransformerBridge.boot_transformers("gpt2", hf_model=tiny.build("gpt2"), tokenizer=tiny.tokenizer())
    bridge.enable_compatibility_mode(disable_warnings=True)
    with torch.no_grad():
        cache = bridge.run_with_cache(torch.tensor([model.encode(TEXTS)[0].ids]))[1]
        expected = module.encode(cache["blocks.1.hook_resid_post"][0])
    x = model.capture(TEXTS[:1], 1, "prompt")[0][:, 0]
    np.testing.assert_allclose(mp.load_sae(module, model).encode(x), expected, atol=1e-3)
    assert not torch.allclose(module.encode(x), expected, atol=1e-2)
    assert not mp.load_sae(module, tiny.model("llama")).centred


def test_a_bos_is_added_only_where_the_sae_wants_one_and_the_tokenizer_gives_none():
    bare = tiny.tokenizer()
    bare.backend_tokenizer.post_processor = None
    assert mp.load_sae(_module(prepend_bos=True), mp.load(tiny.build(), bare)).lead == "<s>"
    assert mp.load_sae(_module(prepend_bos=True), tiny.model()).lead == ""
    assert mp.load_sae(_module(prepend_bos=False), mp.load(tiny.build(), bare)).lead == ""


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("blocks.1.attn.hook_z", "Only a block's"),
        ("hook_embed", "Only a block's"),
        ("blocks.9.hook_mlp_out", "out of range"),
    ],
)
def test_a_wrong_site_is_refused(hook, message):
    with pytest.raises(mp.InputError, match=message):
        mp.load_sae(_module(hook_name=hook), tiny.model())


@pytest.mark.parametrize("site", ["resid_pre", "resid_post"])
def test_quality_equals_a_plain_recompute(site):
    model, module = tiny.model(), _module("TopK", hook_name=f"blocks.{2 - (site == 'resid_post')}.hook_{site}")
    sae = mp.load_sae(module, model)
    found = quality.assess(
        model, sae, TEXTS, quality.read_passages(model, TEXTS, site, sae.layer), _states(9), np.arange(9)
    )

    def splice(hidden):
        return torch.cat([hidden[:1], module(hidden[1:])])

    states, added = [], []
    for prompt in model.encode(TEXTS):
        (clean, hidden), (spliced, _) = (tiny.forward(model.module, prompt.ids, c) for c in ([], [(1, splice)]))
        losses = [torch.nn.functional.cross_entropy(z[:-1], torch.tensor(prompt.ids[1:])) for z in (clean, spliced)]
        states.append(hidden[1:, 1])
        added.append(float(losses[1] - losses[0]))
    x = torch.cat(states)
    explained = 1 - (x - module(x).detach()).square().sum() / (x - x.mean(0)).square().sum()
    assert found["variance_explained.text"].value == pytest.approx(float(explained), abs=1e-3)
    assert found["loss_added"].value == pytest.approx(np.mean(added), abs=1e-3)
    assert found["l0.text"].value == 5


@pytest.mark.slow
def test_the_gemma_scope_recipe_runs_on_a_stand_in(tmp_path, monkeypatch, no_figures):
    """A random Gemma of the real width, and weights in Gemma Scope's file format, read by sae-lens's own loader."""
    from sae_lens.loading import pretrained_sae_loaders as loaders

    rng, asked, real = np.random.default_rng(0), [], loaders.get_gemma_2_config_from_hf
    shapes = {"W_enc": (2304, 32), "W_dec": (32, 2304), "b_enc": (32,), "b_dec": (2304,), "threshold": (32,)}
    np.savez(tmp_path / "params.npz", **{name: np.abs(rng.normal(0, 0.02, shape)) for name, shape in shapes.items()})
    monkeypatch.setattr(loaders, "hf_hub_download", lambda **where: asked.append(where) or tmp_path / "params.npz")
    monkeypatch.setattr(loaders, "get_gemma_2_config_from_hf", lambda *a, **k: real(*a, **k) | {"d_sae": 32})
    tiny.build("gemma2", hidden_size=2304, num_hidden_layers=2).save_pretrained(tmp_path / "gemma")
    tiny.tokenizer().save_pretrained(tmp_path / "gemma")
    (tmp_path / "text.txt").write_text("\n".join(f"Line {i} of ordinary text." for i in range(20)))
    flags = {"model": "gemma", "chat-model": "gemma", "corpus": "text.txt", "out": "run", "layers": "1", "limit": "12"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["recipe", *(f"--{name}={value}" for name, value in flags.items())])
    runpy.run_path(Path(__file__).parents[2] / "experiments" / "gemma_scope.py", run_name="__main__")
    assert {where["repo_id"] for where in asked} == {"google/gemma-scope-2b-pt-res"}
    assert mp.load_result("run")["sae.l0.text"].value > 0
    sae = mp.load_sae("gemma-scope-2b-pt-res-canonical:layer_1/width_16k/canonical", mp.load("gemma"))
    assert sae.link(7) == "https://www.neuronpedia.org/gemma-2-2b/1-gemmascope-res-16k/7"
