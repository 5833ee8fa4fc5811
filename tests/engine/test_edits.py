import random

import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import ancestry, batching, logits, resumed, tree
from tests import tiny

PROMPTS = ["Shared start. One", "Shared start. Another one", "xyz!", "Shared start. Two"]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def ids(text):
    return tiny.model().tokenizer(text).input_ids


def where(at, n):
    return {"last": n - 1, "prompt": slice(0, n), "generated": slice(n - 1, None), "all": slice(None), -3: n - 3}[at]


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_cached_steering_equals_a_full_recompute_at_every_step(kind):
    model = tiny.model(kind)
    specs = [(0, -3), (2, -3), (1, "generated"), (3, "last"), (2, "all"), (1, "prompt")]
    arms = [[], *([mp.Steer(tiny.vector(i), layer, at)] for i, (layer, at) in enumerate(specs))]
    swept = model.sweep(PROMPTS[:3], arms, max_new_tokens=5)
    assert len({tuple(arm[0].logprobs) for arm in swept}) == len(arms)
    for i, replies in enumerate(swept, -1):
        for prompt, reply in zip(PROMPTS, replies, strict=False):
            n = len(ids(prompt))
            changes = [(specs[i][0], tiny.adding(tiny.vector(i), where(specs[i][1], n)))] if i >= 0 else []
            tokens, logprobs = tiny.greedy(model.module, ids(prompt), 5, changes)
            assert reply.token_ids == tokens
            assert reply.logprobs == pytest.approx(logprobs, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_the_faster_paths_equal_the_plain_one_on_random_requests(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setitem(tree.PASS_TOKENS, "cpu", rng.choice([5, 30, 1000]))
    monkeypatch.setitem(batching.BUDGETS, "cpu", (rng.choice([40, 4096]), 448))
    monkeypatch.setitem(resumed.PASS_COST, "cpu", rng.choice([0, 32]))
    monkeypatch.setitem(ancestry.CHAIN, "cpu", rng.choice([4, 128]))
    monkeypatch.setattr(ancestry, "TRUNK", rng.choice([1, 2, 16]))
    monkeypatch.setattr(ancestry, "BOUGH", rng.choice([1, 2**13]))
    monkeypatch.setattr(logits, "FEWEST_TOKENS", rng.choice([7, 128]))
    monkeypatch.setitem(logits.PIECE, "cpu", 0)
    kinds = [*tiny.SHARED, *tiny.RESUMED]
    kind = kinds[seed % len(kinds)]
    sites = ["resid_pre", "resid_post"] if kind == "mamba" else ["resid_pre", "attn_out", "mlp_out", "resid_post"]
    prompts = ["ab" * rng.randrange(8) + "".join(rng.choices("abc", k=rng.randint(3, 9))) for _ in range(6)]

    def edit():
        make = rng.choice([mp.Steer, mp.Ablate, mp.Patch])
        at = rng.choice([-1, -2, 1, [1, -1], "prompt", "generated", "all"])
        site = rng.choice(sites)
        return make(tiny.vector(rng.randrange(2)), rng.randrange(tiny.DEPTH), at, site=site)

    arms = [[edit() for _ in range(rng.randrange(4))] for _ in range(5)] + [[[edit()] for _ in prompts]]
    fast, plain = tiny.model(kind), tiny.model(kind, share=False)
    # Many stop tokens, so that rows finish at different steps.
    options = {"temperature": rng.choice([0, 1]), "stop_ids": range(0, 258, 7), "max_new_tokens": 7}
    for ours, theirs in zip(fast.sweep(prompts, arms, **options), plain.sweep(prompts, arms, **options), strict=True):
        assert ours == theirs
        for a, b in zip(ours, theirs, strict=True):
            assert a.logprobs == pytest.approx(b.logprobs, abs=5e-4)
    options = {"layers": [0, 2], "at": "all", "site": rng.choice(sites)}
    for arm in arms[-2:]:
        assert_close(fast.capture(prompts, edits=arm, **options), plain.capture(prompts, edits=arm, **options), **CLOSE)
    answered = [mp.Prompt(prompts[0], response=reply) for reply in ("a", "ab", "abc", "cab", "ccccccc")]
    ours, theirs = ([s.logprobs for arm in m.score(answered, arms[:3]) for s in arm] for m in (fast, plain))
    assert_close(ours, theirs, atol=5e-4, rtol=0)


@pytest.mark.parametrize("kind", tiny.SHARED[:4])
def test_edited_minus_clean_is_the_vector_inside_the_mask_and_zero_outside(kind):
    model = tiny.model(kind)
    prompts = [
        mp.Prompt(p, subject=s, response=" ok") for p, s in zip(PROMPTS, ["One", "start", "xy", "Two"], strict=True)
    ]
    edits = [[mp.Steer(tiny.vector(0), 1, "subject")], [mp.Steer(tiny.vector(1), 1, "subject")], [], []]
    edits[3] = [mp.Steer(tiny.vector(3), 1, "generated")]
    clean, edited = model.capture(prompts, 1, "all"), model.capture(prompts, 1, "all", edits=edits)
    for row, positions in enumerate([[17], [12], [], [17, 18, 19, 20]]):
        expected = torch.zeros_like(clean[row])
        expected[positions] = tiny.vector(row)
        assert_close(edited[row] - clean[row], expected, **CLOSE)


@pytest.mark.parametrize("kind", tiny.SHARED[:4])
def test_a_self_patch_changes_nothing_and_a_full_patch_restores_the_source(kind):
    model = tiny.model(kind)
    targets, sources = ["abcd", "abcdefg"], ["wxyz", "tuvwxyz"]
    own = mp.Patch(model.capture(targets, 1, -2), 1, -2)
    assert_close(model.logits(targets, [own]), model.logits(targets), **CLOSE)
    full = mp.Patch(model.capture(sources, 0, "prompt", "resid_pre"), 0, "prompt", site="resid_pre")
    assert_close(model.logits(targets, [full]), model.logits(sources), **CLOSE)
    assert not torch.allclose(model.logits(targets), model.logits(sources), atol=0.01)


def test_projections_are_set_and_the_rest_is_kept():
    model, unit = tiny.model(), tiny.vector(0) / tiny.vector(0).norm()
    clean = model.capture(PROMPTS, 1)[:, 0]
    for edit, level in [
        (mp.Ablate(3 * unit, 1, "last"), torch.zeros(4)),
        (mp.Ablate(unit, 1, "last", mean=clean.mean(0)), (clean @ unit).mean().expand(4)),
        (mp.Ablate(unit, 1, "last", mean=2.0), torch.full((4,), 2.0)),
        (mp.Patch(clean.flip(0), 1, direction=3 * unit), clean.flip(0) @ unit),
    ]:
        expected = clean + (level - clean @ unit)[:, None] * unit
        assert_close(model.capture(PROMPTS, 1, edits=[edit])[:, 0], expected, **CLOSE)
    assert (torch.cat(model.capture(PROMPTS, at="all", edits=[mp.Ablate(unit)])) @ unit).abs().max() < 1e-4


def test_edits_apply_in_the_order_given():
    v = tiny.vector(0)
    steer, ablate = mp.Steer(v, 1), mp.Ablate(v, 1)
    found = tiny.model().capture(["a", "a"], 1, edits=[[steer, ablate], [ablate, steer]])[:, 0] @ v
    assert found.tolist() == pytest.approx([0, float(v @ v)], abs=1e-3)


def test_a_hook_that_never_fires_raises():
    model = mp.load(tiny.build(), tiny.tokenizer(), share=False)
    model.module.config.num_hidden_layers = 2  # the model now skips its last blocks
    with pytest.raises(RuntimeError, match="layer 3 never ran"):
        model.generate(PROMPTS, 2, [mp.Steer(tiny.vector(0), 3)])


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_the_model_is_as_before_after_an_error(error, monkeypatch):
    module = tiny.build("gpt2")
    before = tiny.forward(module, ids("abc"))[0]
    model = mp.load(module.train(), tiny.tokenizer())
    assert_close(model.logits(["abc"])[0], before[-1], **CLOSE)  # dropout is off while we run

    def state():
        parts = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()]
        return parts, module.config._attn_implementation

    def fail(*_):
        raise error

    expected = state()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(tiny.blocks(module)[2].mlp, "forward", fail)
        model.generate(PROMPTS, 3, [mp.Steer(tiny.vector(0), 1)])
    assert state() == expected
    assert module.training
    assert torch.equal(tiny.forward(module.eval(), ids("abc"))[0], before)


def test_anothers_hook_that_assumes_a_layout_takes_the_plain_path():
    model = mp.load(tiny.build(), tiny.tokenizer())
    assert model.describe()["engine"] == "shared"
    tiny.blocks(model.module)[1].register_forward_hook(lambda _, __, out: out + out[:, -1:])
    assert model.describe()["engine"].startswith("plain")
    expected = torch.stack([tiny.forward(model.module, ids(p))[0][-1] for p in PROMPTS])
    assert_close(model.logits(PROMPTS), expected, **CLOSE)
