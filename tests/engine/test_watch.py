import pytest
import torch
from torch.testing import assert_close

import metaprobe as mp
from metaprobe.engine.watch import Order
from tests import tiny

PROMPTS, CAP = ["one and so on", "only this", "only this", "two"], 9
MODELS = [("gpt2", True), ("gemma2", True), ("llama", False), ("mamba", True)]


def watch(model, order_for, **options):
    last, seen = {}, {}

    def decide(steps, activations):
        for step, activation in zip(steps, activations, strict=True):
            last[step.row], seen[step.row, tuple(step.continued.token_ids[:-1])] = step, activation
        return {step.row: order for step in steps if (order := order_for(step))}

    for _ in model.watch(PROMPTS, decide, layers=[1, 3], max_new_tokens=CAP, stop_ids=[], **options):
        assert torch.is_grad_enabled()
    return [last[row].draft for row in range(len(PROMPTS))], seen


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), MODELS)
def test_watching_alone_changes_no_token_and_sees_each_tokens_activation(kind, share):
    model = tiny.model(kind, share)
    drafts, seen = watch(model, lambda step: None, rewinds=False)
    assert [d.token_ids for d in drafts] == [g.token_ids for g in model.generate(PROMPTS, CAP, stop_ids=[])]
    for (row, said), activation in seen.items():
        states = tiny.forward(model.module, [*model.encode(PROMPTS)[row].ids, *said])[1]
        assert_close(activation, states[-1, [1, 3]], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), MODELS)
@pytest.mark.parametrize("at", ["generated", 2])
def test_a_rewound_and_edited_row_equals_a_recompute_and_leaves_the_others(kind, share, at):
    model, vector, done = tiny.model(kind, share), tiny.vector(3, 3.0), set()

    def order_for(step):
        if len(step.draft.token_ids) == 6 and step.row == 1 and not done:
            done.add(1)
            return Order(draft=step.draft.head(3), edits=[mp.Steer(vector, 1, at)])
        return Order(stop=True) if step.row == 3 and len(step.draft.token_ids) == 2 else None

    drafts, _ = watch(model, order_for)
    clean = [g.token_ids for g in model.generate(PROMPTS, CAP, stop_ids=[])]
    head = [*model.encode(PROMPTS)[1].ids, *clean[1][:3]]
    where = slice(len(head) - 1, None) if at == "generated" else at
    rest, logprobs = tiny.greedy(model.module, head, CAP - 3, [(1, tiny.adding(vector, where))], stop=())
    assert [d.token_ids for d in drafts] == [clean[0], clean[1][:3] + rest, clean[2], clean[3][:2]]
    assert [s[0] for s in drafts[1].scores[3:]] == pytest.approx(logprobs, abs=1e-3)
    assert rest != clean[1][3:] or (kind, at) == ("mamba", 2) or kind == "gemma2"


@pytest.mark.parametrize(("kind", "share"), MODELS[:3])
def test_a_draft_that_was_set_aside_can_be_taken_up_again(kind, share):
    model, kept, state = tiny.model(kind, share), {}, {}

    def order_for(step):
        if len(step.draft.token_ids) == 5 and state.get(step.row) is None:
            kept[step.row], state[step.row] = step.continued, "sampling"
            return Order(draft=step.draft.head(1), temperature=50.0)
        if len(step.draft.token_ids) == 7 and state.get(step.row) == "sampling":
            state[step.row] = step.draft.token_ids[:6] != kept[step.row].token_ids
            return Order(draft=kept[step.row], temperature=0.0)
        return None

    drafts, _ = watch(model, order_for)
    assert all(differed is True for differed in state.values())
    assert [d.token_ids for d in drafts] == [g.token_ids for g in model.generate(PROMPTS, CAP, stop_ids=[])]
