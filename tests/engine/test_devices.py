import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine.load import choose_device
from tests import tiny

PROMPTS = [f"{word} and so on" for word in ("one", "only", "two", "three", "four", "five", "six")]
ARMS = [[], [mp.Steer(tiny.vector(0), 1, -2)], [mp.Ablate(tiny.vector(1))]]
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def assert_same(model, expected):
    for site in ("resid_post", "mlp_out"):
        assert_close(
            model.capture(PROMPTS, at="all", site=site), expected.capture(PROMPTS, at="all", site=site), **CLOSE
        )
    assert_close(model.logits(PROMPTS, ARMS[1]), expected.logits(PROMPTS, ARMS[1]), **CLOSE)
    assert model.sweep(PROMPTS, ARMS, 4) == expected.sweep(PROMPTS, ARMS, 4)


@pytest.fixture
def folder(tmp_path):
    tiny.build().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def cuda_runs_out():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def cpu_runs_out():
    torch.empty(2**60, dtype=torch.uint8)


def python_runs_out():
    raise MemoryError


def cramped(tokens, run_out, monkeypatch, share=True):
    """A model whose third block runs out of memory on more than this many tokens, and how often it has."""
    model, failures = mp.load(tiny.build(), tiny.tokenizer(), share=share), []
    model.describe()
    mlp = tiny.blocks(model.module)[2].mlp
    real = mlp.forward

    def forward(x):
        if x[..., 0].numel() > tokens:
            failures.append(x.shape)
            run_out()
        return real(x)

    monkeypatch.setattr(mlp, "forward", forward)
    return model, failures


@pytest.mark.slow
@pytest.mark.parametrize(("run_out", "share"), [(cuda_runs_out, True), (cpu_runs_out, False), (python_runs_out, True)])
def test_batches_shrink_when_memory_runs_out(run_out, share, monkeypatch):
    model, failures = cramped(35, run_out, monkeypatch, share)
    assert model.sample(PROMPTS, 3, 4) == tiny.model().sample(PROMPTS, 3, 4)
    assert_same(model, tiny.model())
    assert failures


def test_a_shortage_is_remembered_within_a_call_and_no_longer(monkeypatch, computed):
    model, failures = cramped(35, cuda_runs_out, monkeypatch)
    model.capture([f"{letter} is a letter" for letter in "abcdefghijklmnop"], batch_size=4)
    assert len(failures) == 1
    computed.clear()
    model.capture(list("abcdefgh"))
    assert computed == [8]


def test_one_prompt_that_does_not_fit_is_a_clear_error_and_other_errors_pass(monkeypatch):
    with pytest.raises(mp.InputError, match="One prompt alone does not fit"):
        cramped(8, cuda_runs_out, monkeypatch)[0].capture(PROMPTS)
    model, failures = cramped(8, lambda: torch.ones(2) @ torch.ones(3), monkeypatch)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        model.capture(PROMPTS)
    assert len(failures) == 1


def test_device_map_auto(folder):
    model = mp.load(folder, device_map="auto")
    assert model.describe()["engine"] == "shared"
    assert_same(model, tiny.model())


@cuda
def test_cuda_is_chosen_and_its_cache_is_its_own(folder, computed):
    assert choose_device(None) == torch.device("cuda:0")
    model = mp.load(folder)
    assert model.describe()["device"] == "cuda:0"
    assert_same(model, tiny.model())
    for user, batches in ((mp.load(folder, device="cpu"), 1), (model, 1), (model, 0)):
        computed.clear()
        with user.stage("test"):
            assert user.capture(PROMPTS).device.type == "cpu"
        assert len(computed) == batches


@cuda
def test_cuda_keeps_the_checkpoints_dtype(folder):
    tiny.build().bfloat16().save_pretrained(folder)
    model, expected = mp.load(folder), tiny.model().capture(PROMPTS)
    assert (model.describe()["dtype"], model.describe()["engine"]) == ("bfloat16", "shared")
    assert (model.capture(PROMPTS) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_over_two_gpus(folder):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"], 0)
    places |= dict.fromkeys(["model.layers.2", "model.layers.3", "model.norm", "lm_head"], 1)
    model = mp.load(folder, device_map=places)
    assert model.describe()["engine"] == "shared"
    assert_same(model, tiny.model())
