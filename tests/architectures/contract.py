"""What the engine owes every architecture: the numbers of a plain recompute, or a refusal that names it.

The recompute runs one whole sequence at a time, with no cache, and with hooks of its own.
"""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import torch

import metaprobe as mp
from metaprobe.engine import ancestry, logits, resumed
from tests import tiny

# Two part late, one is inside every window, and one passes the length threshold while it is answered.
PROMPTS = ["The city of Lyon is in", "The city of Oslo is in", "Lyon", "The city is in"]
STEPS = 4
TOLERANCE = 1e-3  # in log-probability, and as a share of an activation's length


@dataclass(frozen=True)
class Outcome:
    path: str  # "shared", "resumed", "plain" or "refused"
    reason: str = ""
    branches: bool = False  # whether attn_out and mlp_out are offered
    error: float = 0.0  # the largest difference from the recompute


def recompute(module, blocks, ids, changes=()):
    """Log-probabilities `[token, vocabulary]` and each block's output `[token, layer, width]`."""
    states = []

    def hook(layer, output):
        hidden = (output if torch.is_tensor(output) else output[0]).clone()
        stream = hidden[0] if hidden.ndim == 3 else hidden[0, 0]
        for at, change in changes:
            if at == layer:
                stream.copy_(change(stream))
        states.append(stream.clone())
        return hidden if torch.is_tensor(output) else type(output)([hidden, *output[1:]])

    with ExitStack() as hooks, torch.no_grad():
        for layer, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(lambda _, __, output, layer=layer: hook(layer, output)))
        output = module(input_ids=torch.tensor([list(ids)]), use_cache=False)
    return output.logits[0].log_softmax(-1), torch.stack(states, 1)


def relative(got, expected):
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def capture_error(model, blocks):
    """Of every token at every layer; of an early token alone; and of one that is read while a reply is scored."""
    states = [recompute(model.module, blocks, p.ids)[1] for p in model.encode(PROMPTS)]
    errors = [relative(got, state) for got, state in zip(model.capture(PROMPTS, at="all"), states, strict=True)]
    errors.append(relative(model.capture(PROMPTS, at=2), torch.stack([state[2] for state in states])))
    answered = [mp.Prompt(prompt, response=" France") for prompt in PROMPTS]
    scores, recorded = model.record(answered, [2])
    for prompt, score, got in zip(model.encode(answered), scores, recorded.load(), strict=True):
        logp, state = recompute(model.module, blocks, prompt.ids)
        expected = [logp[i - 1, prompt.ids[i]] for i in range(prompt.n_prompt, len(prompt.ids))]
        errors += [relative(got, state[2]), float((torch.tensor(score.logprobs) - torch.tensor(expected)).abs().max())]
    return max(errors)


def sweep_error(model, blocks):
    """Of the replies under no edit, and under opposite edits at early and late layers."""
    layers = sorted({0, 5 * len(blocks) // 8, len(blocks) - 2})
    sizes = recompute(model.module, blocks, model.encode(PROMPTS)[0].ids)[1][-3].abs().mean(-1)
    vector = torch.randn(model.width, generator=torch.Generator().manual_seed(0))
    edits = [(layer, sign * sizes[layer] * vector) for layer in layers for sign in (1, -1)[: 1 + (layer > 0)]]
    replies = model.sweep(PROMPTS, [[], *([mp.Steer(v, layer, [-3, -1])] for layer, v in edits)], STEPS, stop_ids=[])
    assert len({arm[0].logprobs[0] for arm in replies}) > 2, "the edits change nothing, so they would test nothing"
    errors = []
    for arm, edit in zip(replies, [None, *edits], strict=True):
        for prompt, reply in zip(model.encode(PROMPTS), arm, strict=True):
            changes = [(edit[0], tiny.adding(edit[1], [len(prompt.ids) - 3, len(prompt.ids) - 1]))] if edit else []
            for step in (0, STEPS - 1):
                logp = recompute(model.module, blocks, [*prompt.ids, *reply.token_ids[:step]], changes)[0][-1]
                errors += [abs(logp[reply.token_ids[step]] - reply.logprobs[step]), logp.max() - reply.logprobs[step]]
    return float(max(errors))


def branch_error(model):
    """Of attn_out plus mlp_out, as a share of what a block adds. None if those sites are refused."""
    try:
        attention, mlp = (model.capture(PROMPTS, site=site) for site in ("attn_out", "mlp_out"))
    except mp.InputError as error:
        assert "is not available" in str(error)
        return None
    return relative(attention + mlp, model.capture(PROMPTS) - model.capture(PROMPTS, site="resid_pre"))


def check(module):
    """The module's outcome. Sizes are lowered, so that these short prompts take the shortcuts of long ones."""
    with (
        patch.object(ancestry, "TRUNK", 2),
        patch.dict(ancestry.CHAIN, cpu=12),
        patch.dict(resumed.PASS_COST, cpu=2),
        patch.object(logits, "FEWEST_TOKENS", 16),
        patch.dict(logits.PIECE, cpu=0),
    ):
        return _outcome(module)


def _outcome(module):
    """On the path that it takes and on the plain one. Raises if it breaks the contract."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            model = mp.load(module, tiny.tokenizer(), progress=False)
            path, _, reason = model.describe()["engine"].partition(": ")
            model.capture(PROMPTS)
        except mp.InputError as error:
            assert module.config.model_type in str(error) or type(module).__name__ in str(error), str(error)
            return Outcome("refused", str(error))
        blocks = model._layout.blocks
        models = [model, mp.load(module, tiny.tokenizer(), share=False)] if path != "plain" else [model]
        errors = {
            f"{f.__name__}, {m.describe()['engine']}": f(m, blocks)
            for m in models
            for f in (capture_error, sweep_error)
        }
        branches = branch_error(model)
    errors["branches"] = branches or 0.0
    assert max(errors.values()) < TOLERANCE, errors
    notices = sum("plain path" in str(warning.message) for warning in said)
    assert notices == (path == "plain" or model._scheduler.threshold is not None)
    if path == "resumed" and model._scheduler.route.resumption.stepwise:
        reason += ", and goes on one token at a time"
    if path == "plain" and any("own cache" in str(warning.message) for warning in said):
        reason += ", or generate with it"
    return Outcome(path, reason, branches is not None, max(errors.values()))
