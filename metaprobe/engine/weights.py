"""Removing a direction from a copy of the weights."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from metaprobe.engine.edits import Ablate
from metaprobe.engine.load import load
from metaprobe.engine.model import Model
from metaprobe.engine.packed import is_packed
from metaprobe.engine.sites import Hooks, ModelLayout, inference
from metaprobe.errors import InputError

_NO_PLAIN_WRITER = "something other than a plain matrix, such as a norm or an adapter, writes to its residual stream"


def removal(vector: Tensor) -> list[Ablate]:
    """The hooks that `orthogonalize` equals: nothing that writes to the residual stream writes along `vector`."""
    return [Ablate(vector, 0, site="resid_pre"), Ablate(vector, site="attn_out"), Ablate(vector, site="mlp_out")]


def orthogonalize(model: Model, direction: Any) -> Model:
    """A copy of `model` whose embeddings, attention and MLPs cannot write along `direction`, a `Direction` or vector.

    The copy is checked against ablation by hooks. A model where no such edit exists is refused.
    """
    if is_packed(model.module):
        raise _refusal(model.name, "they are quantised, and rounding would undo the edit")
    if any(weight.is_meta for weight in model.module.parameters()):
        raise _refusal(model.name, "some are offloaded, where no edit reaches them")
    vector = torch.as_tensor(getattr(direction, "vector", direction)).detach().float().cpu()
    probe = ["A short line of text."]
    expected = model.logits(probe, removal(vector))
    module, unit = copy.deepcopy(model.module), vector / vector.norm()
    head = module.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())  # a tied unembedding must go on reading the direction
    module.config.tie_word_embeddings = False
    for writer in _writers(ModelLayout(module), model.name):
        for name, weight in writer.named_parameters():
            rows = weight.data.T if isinstance(writer, nn.Linear) and name == "weight" else weight.data
            along = unit.to(rows.device)
            rows.copy_(rows.float() - (rows.float() @ along)[..., None] * along)
    edited = load(module, model.tokenizer, thinking=model.thinking, chat=model.chat)
    edited.name = f"{model.name}, orthogonalised"
    tolerance = max(1e-3, 16 * torch.finfo(module.dtype).eps)
    if (edited.logits(probe) - expected).norm() > tolerance * expected.norm():
        raise _refusal(model.name)
    return edited


def _writers(layout: ModelLayout, name: str) -> list[Any]:
    """The embeddings, and in each branch the matrix whose output is the branch's."""
    outputs: dict[Any, Tensor] = {}
    branches = [layout.branch(site, n) for site in ("attn_out", "mlp_out") for n in range(len(layout.blocks))]
    matrices = {b: [m for m in b.modules() if type(m).__name__ in ("Linear", "Conv1D")] for b in branches}

    def keep(part: nn.Module, x: Tensor) -> Tensor:
        outputs[part] = x.clone()
        return x

    with Hooks() as hook, inference(layout.module):
        for part in {*branches, *(m for inner in matrices.values() for m in inner)}:
            hook.after(part, partial(keep, part))
        layout.module(input_ids=torch.arange(3, 7, device=layout.device)[None], use_cache=False)
    writers = [m for m in layout.module.modules() if isinstance(m, nn.Embedding) and m.embedding_dim == layout.width]
    for branch, inner in matrices.items():
        last = [m for m in outputs if m in inner and torch.equal(outputs[m].flatten(), outputs[branch].flatten())]
        if not last:
            raise _refusal(name)
        writers.append(last[-1])
    return writers


def _refusal(name: str, reason: str = _NO_PLAIN_WRITER) -> InputError:
    return InputError(
        f"The weights of {name} cannot be orthogonalised: {reason}. Use mp.Ablate at attn_out and mlp_out, which has "
        "the intended effect."
    )
