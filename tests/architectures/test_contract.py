"""The contract over architectures. `experiments/architectures.py` runs it on all of them."""

import warnings
from datetime import date

import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine import tree
from tests import tiny
from tests.architectures import table
from tests.architectures.build import KINDS, NOT_BUILT, THRESHOLD, build
from tests.architectures.contract import PROMPTS, check

DOCUMENTED = table.read()
ROTATING = 12
# Each holds a mechanism that no other does: shared keys, a length threshold, sinks, blocks that are run twice,
# chunked attention, a scan whose layer holds its chunks' size, and a cache that needs positions.
ALWAYS = ["gemma4_text", "phi3:LongRoPE", "gpt_oss", "hrm_text", "llama4_text", "falcon_h1", "bamba"]


def load(module, **options):
    return mp.load(module, tiny.tokenizer(), **options)


def forgetting_positions():
    """A model whose cache is wrong: it numbers the tokens of each pass from 0."""
    module = tiny.build("gptj")
    forward = module.forward
    module.forward = lambda input_ids, position_ids=None, **rest: forward(
        input_ids, position_ids=torch.arange(input_ids.shape[1])[None], **rest
    )
    return module


def test_the_table_lists_every_type_that_transformers_registers():
    assert sorted(DOCUMENTED) == KINDS, "run experiments/architectures.py"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALWAYS)
def test_an_architecture_is_exact_or_refused(kind):
    assert table.cells(check(build(kind))) == DOCUMENTED[kind]


@pytest.mark.slow
@pytest.mark.parametrize("slot", range(ROTATING))
def test_todays_dozen_are_exact_or_refused(slot):
    kinds = [kind for kind in DOCUMENTED if kind not in NOT_BUILT]
    kind = kinds[(date.today().toordinal() * ROTATING + slot) % len(kinds)]
    print(f"python experiments/architectures.py {kind}")
    assert table.cells(check(build(kind))) == DOCUMENTED[kind]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text:E2B", "gemma4_text:E4B", "gemma3n_text"])
def test_the_self_check_sees_shared_keys_mishandled_and_never_indexes_out_of_range(kind, monkeypatch):
    module, beside, select = build(kind), tree.Tree.beside, torch.index_select
    assert load(module).describe()["engine"] == "shared"

    def forgetful(self, at_stage, argument):
        return argument if hasattr(argument, "keys") else beside(self, at_stage, argument)

    def checked(pool, dim, index, **options):
        if index.max() >= pool.shape[dim]:
            pytest.fail("an index is out of range, which on CUDA would end the process")
        return select(pool, dim, index, **options)

    monkeypatch.setattr(tree.Tree, "beside", forgetful)
    monkeypatch.setattr(torch, "index_select", checked)
    assert load(module).describe()["engine"].startswith("resumed")


def test_the_self_check_sees_a_fault_in_one_late_layer(monkeypatch):
    cross = tree.Tree.cross

    def swapped(self, at_stage, hidden):
        hidden = cross(self, at_stage, hidden)
        return hidden.flip(1) if at_stage == 2 * 10 + 1 and at_stage in self._splits else hidden

    monkeypatch.setattr(tree.Tree, "cross", swapped)
    assert "laid out" in load(tiny.build(num_hidden_layers=12)).describe()["engine"]


@pytest.mark.slow
def test_in_bfloat16_the_self_check_tells_rounding_from_a_fault(monkeypatch):
    assert load(build("gemma4_text:E4B", torch.bfloat16)).describe()["engine"] == "shared"  # it magnifies rounding
    module = tiny.build()
    module.lm_head.bias = torch.nn.Parameter(torch.full((258,), 100.0))  # as in Pythia, the mean dwarfs the rest
    module.to(torch.bfloat16)
    assert load(module).describe()["engine"] == "shared"
    monkeypatch.setattr(tree.Tree, "cross", lambda *given, cross=tree.Tree.cross: cross(*given).flip(1))
    assert "laid out" in load(module).describe()["engine"]


def test_a_prompt_past_the_length_threshold_does_not_change_its_neighbours():
    model = load(build("phi3:LongRoPE"))
    alone = model.capture(["Lyon"])
    with pytest.warns(UserWarning, match=f"may pass {THRESHOLD} tokens"):
        assert_close(model.capture(["Lyon", "x" * 100])[:1], alone)


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.filterwarnings("ignore:This model takes the plain path")
def test_watching_across_the_length_threshold_gives_what_generating_does(rewinds):
    model, drafts = load(build("phi3:LongRoPE")), {}

    def decide(steps, _):
        drafts.update({step.row: step.draft for step in steps})
        return {}

    list(model.watch(PROMPTS, decide, layers=1, max_new_tokens=4, stop_ids=[], rewinds=rewinds))
    for row, reply in enumerate(model.generate(PROMPTS, 4, stop_ids=[])):
        assert [scores[0] for scores in drafts[row].scores] == pytest.approx(reply.logprobs, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_offers_the_same_sites(dtype):
    with pytest.raises(mp.InputError, match="attn_out is not available"):
        load(build("granite", dtype)).capture(PROMPTS, site="attn_out")
    for kind in ("llama", "gpt_neox", "cohere"):  # they add their parts in three different orders
        model = load(build(kind, dtype))
        pre, *parts, post = (model.capture(PROMPTS, site=s) for s in ("resid_pre", "attn_out", "mlp_out", "resid_post"))
        assert (sum(parts) - (post - pre)).norm() < 0.02 * (post - pre).norm()


@pytest.mark.filterwarnings("ignore:This model takes the plain path")
def test_a_model_whose_cache_is_wrong_is_decoded_without_it():
    module = forgetting_positions()
    with pytest.warns(UserWarning, match="own cache"):
        (reply,) = load(module).generate(PROMPTS[:1], 4)
    tokens, logprobs = tiny.greedy(module, tiny.tokenizer()(PROMPTS[0]).input_ids, 4)
    assert (reply.token_ids, reply.logprobs) == (tokens, pytest.approx(logprobs, abs=1e-4))


def test_falling_back_is_said_once_with_its_cost_and_asking_for_the_plain_path_is_silent():
    model, prompts = load(forgetting_positions()), ["a" * 98 + last for last in "wxyz"]
    # 400 tokens against 99 + 4, where those four attend to twice as many keys as the average one.
    with pytest.warns(UserWarning, match=r"attention interface.*copy of its cache.* 3\.8 times the work"):
        model.capture(prompts)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.capture(prompts)
        load(tiny.build(), share=False).capture(prompts)
        load(tiny.build("gptj")).capture(prompts)


@pytest.mark.parametrize("top_p", [0.5, 1.0])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_random_draw_of_zero_does_not_choose_its_token(top_p, zero, monkeypatch):
    model, draw = tiny.model(), torch.Tensor.exponential_
    unlikeliest = int(model.logits(PROMPTS[:1])[0].argmin())
    expected = model.generate(PROMPTS[:1], 1, temperature=1.0, top_p=top_p)

    def as_on_mps(self, **options):
        draw(self, **options)[unlikeliest] = zero
        return self

    monkeypatch.setattr(torch.Tensor, "exponential_", as_on_mps)
    assert model.generate(PROMPTS[:1], 1, temperature=1.0, top_p=top_p) == expected
