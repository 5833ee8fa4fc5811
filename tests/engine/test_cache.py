import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import progress, schedule, storage
from metaprobe.store.cache import batch_folder
from tests import tiny

PROMPTS = ["Shared start. One", "xyz!", "Shared start. Another one", "abc?", "Shared start. Two", "q"]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def fresh(module=None, **options):
    return mp.load(module or tiny.build(), tiny.tokenizer(), **options)


def cached(model, call):
    with model.stage("test"):
        return call(model)


def capture(model, **options):
    return model.capture(**{"prompts": PROMPTS, "layers": [1, 3], "batch_size": 2} | options)


def reference(module, layers=(1, 3)):
    return torch.stack([tiny.forward(module, tiny.model().tokenizer(p).input_ids)[1][-1, layers] for p in PROMPTS])


def numbers(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


def test_a_hit_runs_no_batch_and_gives_the_same_bits(computed):
    def work(model):
        arms = [[], [mp.Steer(tiny.vector(0), 1, -1)]]
        swept = [numbers(arm) for arm in model.sweep(PROMPTS, arms, 4, temperature=1.0, batch_size=4)]
        scores = model.score([mp.Prompt(p, response=" a") for p in PROMPTS], arms)
        return capture(model).tolist(), swept, scores, model.logits(PROMPTS).tolist()

    expected = work(fresh())
    assert not batch_folder().exists()  # only a stage uses the cache
    assert cached(fresh(cache=False), work) == expected
    assert not batch_folder().exists()
    assert cached(fresh(), work) == expected
    computed.clear()
    assert cached(fresh(), work) == expected
    assert computed == []


def test_only_new_prompts_and_arms_are_computed(computed):
    model, arms = fresh(), [[], [mp.Steer(tiny.vector(0), 1, -1)]]
    asked = ["A new one", *PROMPTS[:1:-1], PROMPTS[3], "and another"]  # some dropped, reordered, repeated and added

    def work(model, prompts, arms):
        swept = model.sweep(prompts, arms, 4, stop_ids=range(0, 258, 3), batch_size=4)
        replies = [reply.logprobs for arm in swept for reply in arm]
        return replies, model.capture(prompts, at="all", batch_size=4), model.logits(prompts)

    expected = work(model, asked, arms)
    cached(model, lambda m: work(m, PROMPTS, arms[:1]))
    computed.clear()
    assert_close(cached(fresh(), lambda m: work(m, asked, arms)), expected, **CLOSE)
    assert sum(computed) == (len(asked) + 2) + 2 + 2


def test_the_number_of_threads_is_not_in_the_key(computed):
    module, threads = tiny.build(), torch.get_num_threads()
    head = module.lm_head.forward
    module.lm_head.forward = lambda x: head(x) * (1 + 1e-6 * torch.get_num_threads())  # as a BLAS may round
    expected = cached(fresh(module), capture)
    computed.clear()
    torch.set_num_threads(threads + 1)
    try:
        assert torch.equal(cached(fresh(module), capture), expected)
        assert torch.get_num_threads() == threads + 1
    finally:
        torch.set_num_threads(threads)
    assert computed == []


def test_no_request_gets_another_requests_activations():
    v, w = tiny.vector(0), tiny.vector(1)
    edits = [
        [mp.Steer(v, 0, -2)],
        [mp.Steer(v + 1e-3 * w, 0, -2)],
        [mp.Steer(v, 1, -2)],
        [mp.Steer(v, 0, -1)],
        [mp.Steer(v, 0, -2, site="attn_out")],
        [mp.Steer(v, 0, "all")],
        [mp.Steer(v, 0, "generated")],
        [mp.Patch(v, 0, -2)],
        [mp.Patch(v, 0, -2, direction=w)],
        [mp.Ablate(v, 0, -2)],
        [mp.Ablate(w, 0, -2)],
        [mp.Ablate(v, 0, -2, mean=1.0)],
        [mp.Steer(v, 0, -2), mp.Ablate(v + w, 0, -2)],
        [mp.Ablate(v + w, 0, -2), mp.Steer(v, 0, -2)],
    ]
    requests = [{}, {"prompts": ["abd"]}, {"at": -2}, {"layers": [3, 1]}, {"layers": [1, 2]}, {"site": "mlp_out"}]
    requests = [{"prompts": ["abc"]} | request for request in (*requests, *({"edits": e} for e in edits))]
    model = fresh()
    expected = [capture(model, **request).tolist() for request in requests]
    expected_again = cached(model, lambda m: [capture(m, **request).tolist() for request in requests])
    assert expected_again == expected
    # Until something is generated, "generated" is the last token; every other request has numbers of its own.
    assert len({repr(found) for found in expected}) == len(requests) - 1
    assert len(os.listdir(batch_folder())) == len(requests)


def test_no_request_gets_another_requests_replies():
    changes = [{}, {"seed": 1}, {"temperature": 3.0}, {"top_p": 0.1}, {"max_new_tokens": 3}, {"stop_ids": range(200)}]

    def work(model):
        return [numbers(model.generate(PROMPTS, **{"max_new_tokens": 4, "temperature": 1.0} | c)) for c in changes]

    expected = work(fresh())
    assert len(set(map(repr, expected))) == len(changes)
    assert cached(fresh(), work) == expected


@pytest.mark.parametrize("change", ["weight", "dtype", "window", "tokenizer", "hook"])
def test_a_changed_model_never_gets_the_old_ones_numbers(change):
    module = tiny.build("mistral")
    model = fresh(module)
    old = cached(model, capture)
    # Where it can, each change escapes the short forward pass that is part of the key.
    if change == "weight":
        module.get_input_embeddings().weight.data[model.tokenizer("q").input_ids[-1], 0] += 0.01
    elif change == "dtype":
        module.bfloat16()
    elif change == "window":
        module.config.sliding_window = 7
    elif change == "tokenizer":
        model.tokenizer.add_bos_token = False
    else:
        tiny.blocks(module)[0].register_forward_hook(lambda _, __, out: out + (out.shape[1] > 20))
    new = cached(model, capture)
    assert not torch.equal(new, old)
    assert torch.equal(new, capture(model))


@pytest.mark.slow
def test_an_adapter_is_in_the_key(computed):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.build(), config)
    adapted.add_adapter("other", config)
    model, seen = fresh(adapted), []

    def check():
        seen.append(cached(model, capture))
        assert_close(seen[-1], reference(model.module), **CLOSE)
        assert not any(torch.allclose(seen[-1], earlier, **CLOSE) for earlier in seen[:-1])

    check()
    with adapted.disable_adapter():
        check()
    adapted.set_adapter("other")
    check()
    layer = tiny.blocks(model.module)[0].mlp.up_proj
    layer.set_scale("other", 2.0)
    check()
    layer.lora_B["other"].weight.data += 0.1
    check()
    computed.clear()
    assert torch.equal(cached(model, capture), seen[-1])
    assert computed == []


def flip(path, _):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "truncated": lambda path, _: os.truncate(path, path.stat().st_size - 8),
    "emptied": lambda path, _: os.truncate(path, 0),
    "swapped": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_batch_and_no_other_is_computed_again(damage, computed):
    model = tiny.model()
    expected = cached(model, capture)
    DAMAGE[damage](*sorted(batch_folder().iterdir())[:2])
    computed.clear()
    for _ in range(2):  # the first mends it
        assert torch.equal(cached(model, capture), expected)
        assert computed == [2]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_capture_says_so_and_the_same_call_mends_it(damage, tmp_path, computed):
    expected = capture(tiny.model(), out=tmp_path).load()
    DAMAGE[damage](*sorted(tmp_path.glob("*.safetensors"))[:2])
    with pytest.raises(mp.InputError, match=r"damaged\. Run the same call again"):
        mp.load_activations(tmp_path).load()
    computed.clear()
    assert torch.equal(capture(tiny.model(), out=tmp_path).load(), expected)
    assert computed == [2]


def test_a_damaged_manifest_is_refused_and_the_same_call_mends_it(tmp_path):
    expected, path = capture(tiny.model(), out=tmp_path).load(), tmp_path / "activations.json"
    whole = path.read_bytes()
    reordered, relabelled = json.loads(whole), json.loads(whole) | {"layers": [3, 1]}
    reordered["shards"][0]["rows"].reverse()
    for damaged in (whole[:-9], b"\xff" + whole, b"[]", *(json.dumps(x).encode() for x in (reordered, relabelled))):
        path.write_bytes(damaged)
        with pytest.raises(mp.InputError, match="missing or damaged"):
            mp.load_activations(tmp_path)
        assert torch.equal(capture(tiny.model(), out=tmp_path).load(), expected)
    path.write_text(json.dumps(json.loads(whole) | {"format": 2}))
    for call in (mp.load_activations, lambda out: capture(tiny.model(), out=out)):
        with pytest.raises(mp.InputError, match="newer metaprobe"):
            call(tmp_path)


@contextmanager
def full_disk():
    """The system itself fails each write after 100 bytes, as it does when a disk fills."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_costs_the_cache_and_stops_a_capture_to_disk(tmp_path):
    model, out = tiny.model(), tmp_path / "out"
    expected = capture(model)
    with pytest.warns(UserWarning, match="Going on without the cache"), full_disk():
        found = cached(model, capture)
    assert torch.equal(found, expected)
    with pytest.raises(mp.InputError, match=f"Cannot write to {out}"), full_disk():
        capture(model, out=out)
    assert os.listdir(batch_folder()) == os.listdir(out) == []
    assert torch.equal(capture(model, out=out).load(), expected)


def test_a_capture_on_disk_reads_back_in_prompt_order_with_no_model(tmp_path):
    model = tiny.model()
    capture(model, layers=[3, 0], out=tmp_path / "last")
    found = mp.load_activations((tmp_path / "last").rename(tmp_path / "moved"))
    assert (found.shape, found.layers, found.site) == ((6, 2, tiny.WIDTH), (3, 0), "resid_post")
    assert_close(found.load(), reference(model.module, [3, 0]), **CLOSE)
    assert_close(found.layer(0), reference(model.module, 0), **CLOSE)
    with pytest.raises(mp.InputError, match="Layer 1 was not captured"):
        found.layer(1)

    capture(model, at="all", out=tmp_path / "all")
    found = mp.load_activations(tmp_path / "all")
    for prompt, tokens in zip(PROMPTS, found.load().split(found.counts), strict=True):
        assert_close(tokens, tiny.forward(model.module, model.tokenizer(prompt).input_ids)[1][:, [1, 3]], **CLOSE)


def test_a_finished_capture_is_never_replaced_by_another(tmp_path):
    expected = capture(tiny.model(), out=tmp_path).load()
    for other in ({"at": -2}, {"prompts": PROMPTS[::-1]}):
        with pytest.raises(mp.InputError, match="holds another capture"):
            capture(tiny.model(), out=tmp_path, **other)
    with pytest.raises(mp.InputError, match="no prompts"):
        capture(tiny.model(), out=tmp_path, prompts=[])
    assert torch.equal(mp.load_activations(tmp_path).load(), expected)


def test_what_was_captured_under_anothers_hook_is_not_reused_without_it(tmp_path):
    model = fresh(share=False)
    with tiny.blocks(model.module)[0].register_forward_hook(lambda _, __, out: out + (out.shape[1] > 20)):
        capture(model, out=tmp_path)
    (tmp_path / "activations.json").unlink()  # as if it had been killed
    assert_close(capture(model, out=tmp_path).load(), reference(model.module), **CLOSE)


def test_1e5_survives_and_a_non_finite_value_is_not_stored(tmp_path):
    huge = {"layers": [1], "edits": [mp.Patch(torch.full([tiny.WIDTH], 100_001.0), 1)]}
    for _ in range(2):
        assert cached(tiny.model(), lambda m: capture(m, **huge)).unique().tolist() == [100_001.0]
    assert capture(tiny.model(), out=tmp_path / "out", **huge).load().unique().tolist() == [100_001.0]
    shutil.rmtree(batch_folder())
    with pytest.raises(mp.InputError, match="non-finite value at resid_post of layer 1"):
        cached(fresh(tiny.build().half()), lambda m: capture(m, **huge))
    assert not batch_folder().exists()


def test_two_runs_that_write_the_same_batches_at_once_both_finish(monkeypatch, computed):
    real, together = storage.write_shard, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(storage, "write_shard", lambda *a: (together.wait(), real(*a)))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda model: cached(model, capture), [fresh(), fresh()]))
    for activations in (*found, cached(fresh(), capture)):
        assert_close(activations, reference(tiny.build()), **CLOSE)
    assert len(computed) == 6
    assert len(os.listdir(batch_folder())) == 3


def test_long_work_prints_its_time_and_disk_before_it_starts(tmp_path, capsys, monkeypatch):
    real, printed = schedule.run_batch, []
    monkeypatch.setattr(schedule, "run_batch", lambda runner: printed.append(capsys.readouterr().err) or real(runner))
    monkeypatch.setattr(schedule.Scheduler, "seconds", lambda *_: 10 * progress.ESTIMATE_SECONDS)
    tiny.model().capture([f"{i} is a number" for i in range(100)], out=tmp_path)
    assert printed[0].startswith("Reading: about 5 min, and 51.2 kB of disk.")  # 100 × 4 layers × 32 × 4 bytes
