import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from tests import tiny

PROMPTS = ["Shared start. One", "Shared start. Another, longer one", "x", "Shared start. One", "Shared start. On"]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def ids(text):
    return tiny.model().tokenizer(text).input_ids


@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_resid_post_is_each_blocks_raw_output(kind):
    model = tiny.model(kind)
    assert model.describe()["engine"].startswith("resumed" if kind in (*tiny.RESUMED, "bloom") else "shared")
    expected = [tiny.forward(model.module, ids(p))[1] for p in PROMPTS]
    for found, wanted in zip(model.capture(PROMPTS, at="all"), expected, strict=True):
        assert_close(found, wanted, **CLOSE)
    assert_close(model.capture(PROMPTS, layers=[2, 0], at=-2), torch.stack([e[-2, [2, 0]] for e in expected]), **CLOSE)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_batch_size_order_and_padding_side_change_nothing(kind, side):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    model = mp.load(tiny.build(kind), tokenizer)
    together = model.capture(PROMPTS)
    assert_close(model.capture(PROMPTS[::-1], batch_size=2).flip(0), together, **CLOSE)
    assert_close(torch.cat([model.capture([p]) for p in PROMPTS]), together, **CLOSE)
    assert model.generate(PROMPTS[::-1], 5, batch_size=2)[::-1] == model.generate(PROMPTS, 5)


@pytest.mark.parametrize("kind", [*tiny.SHARED, "gptj"])
def test_attention_and_mlp_sum_to_the_residual(kind):
    model = tiny.model(kind)
    pre, attn, mlp, post = (model.capture(PROMPTS, site=s) for s in ("resid_pre", "attn_out", "mlp_out", "resid_post"))
    assert_close(pre + attn + mlp, post, **CLOSE)
    # An edit of the MLP's output cannot reach attention's, which tells the two apart.
    edit = [mp.Steer(tiny.vector(0), 1, "last", site="mlp_out")]
    assert_close(model.capture(PROMPTS, 1, site="attn_out", edits=edit)[:, 0], attn[:, 1], **CLOSE)
    assert_close(model.capture(PROMPTS, 1, edits=edit)[:, 0], post[:, 1] + tiny.vector(0), **CLOSE)


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_site_that_does_not_sum_is_refused_by_name(kind):
    with pytest.raises(mp.InputError, match="attn_out is not available"):
        tiny.model(kind).capture(PROMPTS, site="attn_out")


def test_captures_hold_no_graph_and_own_their_storage():
    model = tiny.model()
    for found in (model.capture(PROMPTS, layers=[1]), *model.capture(PROMPTS, at="prompt")):
        assert found.dtype == torch.float32
        assert not found.requires_grad
        assert found.untyped_storage().nbytes() == found.numel() * 4


def test_nothing_is_computed_twice_or_past_what_is_read():
    model = mp.load(tiny.build(), tiny.tokenizer())
    seen = {}

    def count(name):
        return lambda _, args: seen.update({name: seen.get(name, 0) + args[0].shape[1]})

    for layer, block in enumerate(tiny.blocks(model.module)):
        block.mlp.register_forward_pre_hook(count(layer))
    model.module.lm_head.register_forward_pre_hook(count("head"))
    assert model.describe()["engine"] == "shared"

    seen.clear()
    model.capture(["abcdX..", "abcdY.."], layers=[1], at=-3)
    assert seen == {0: 7, 1: 7}  # BOS, abcd, X and Y

    seen.clear()
    model.sweep(["abcdX.", "abcdY."], [[mp.Steer(tiny.vector(i), 1, -2)] for i in range(3)], max_new_tokens=1)
    assert seen == {0: 9, 1: 9, 2: 5 + 12, 3: 5 + 12, "head": 6}

    seen.clear()
    model.sample(["abcd"], 8, max_new_tokens=1)
    assert seen == {0: 5, 1: 5, 2: 5, 3: 5, "head": 1}


def test_a_non_finite_value_names_its_layer():
    model = mp.load(tiny.build(), tiny.tokenizer())
    model.describe()
    tiny.blocks(model.module)[2].mlp.down_proj.weight.data[0, 0] = torch.inf
    for call in (model.capture, model.generate):
        with pytest.raises(mp.InputError, match="layer 2"):
            call(PROMPTS)


def test_record_equals_generating_and_then_capturing():
    model = tiny.model()
    replies, found = model.record(PROMPTS, ["prompt", "last", "response"], max_new_tokens=4)
    assert replies == model.generate(PROMPTS, 4)
    for prompt, reply, (mean, last, newest) in zip(PROMPTS, replies, found.load().split(3), strict=True):
        n = len(ids(prompt))
        states = tiny.forward(model.module, ids(prompt) + reply.token_ids[:3])[1]
        assert_close(
            torch.stack([mean, last, newest]), torch.stack([states[:n].mean(0), states[n - 1], states[-1]]), **CLOSE
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [4]}, "layers 0 to 3"),
        ({"site": "resid_mid"}, "Unknown site"),
        ({"at": "subject"}, "'subject' is unknown"),
        ({"at": "answer"}, "'answer' is unknown"),
        ({"at": 2}, "outside a prompt of 2 tokens"),
        ({"edits": [mp.Steer(torch.ones(5), 1)]}, "width is 32"),
        ({"edits": [mp.Steer(torch.ones(2, 32), 1)]}, "for 2 prompts"),
        ({"edits": [mp.Ablate(torch.zeros(32))]}, "length zero"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(mp.InputError, match=message):
        tiny.model().capture(PROMPTS, **options)


def test_the_context_window_is_enforced():
    with pytest.raises(mp.InputError, match="context window is 1,024"):
        tiny.model("gpt2").generate(["a" * 1000], max_new_tokens=30)


def test_a_capture_takes_small_batches_unless_they_would_repeat_a_long_prefix(computed):
    model, tails = tiny.model(), [f"{i:03} and so forth" for i in range(200)]
    model.capture(tails)
    assert len(computed) == 3  # about 3,000 distinct tokens
    computed.clear()
    model.capture(["x" * 200 + tail for tail in tails])
    assert computed == [200]
