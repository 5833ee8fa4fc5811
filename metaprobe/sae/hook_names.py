"""From the name of what an SAE reads to a site and layer of the model."""

import re
from functools import partial

import torch
from torch import Tensor, nn

from metaprobe.engine.model import Model
from metaprobe.engine.sites import Hooks, ModelLayout, inference
from metaprobe.errors import InputError

_TRANSFORMER_LENS = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|resid_post|attn_out|mlp_out)")
_WRAPPERS = {"model", "language_model"}  # what transformers calls the text model, inside one class or another


def locate(hook: str, model: Model) -> tuple[str, int]:
    """The site and layer of a TransformerLens hook, or of the output of the module that has this name."""
    if named := _TRANSFORMER_LENS.fullmatch(hook):
        return named[2], model.layers(int(named[1]), named[2])[0]
    layout = model._layout
    modules = {_bare(name, layout): module for name, module in layout.module.named_modules()}
    if (module := modules.get(_bare(hook, layout))) is None:
        raise InputError(
            "Only a block's resid_pre, resid_post, attn_out or mlp_out can be used, and this names neither one of "
            f"those nor a module of {model.name}, whose blocks are {layout.path}.0 to {len(layout.blocks) - 1}."
        )
    for layer, block in enumerate(layout.blocks):
        if module is block:
            return "resid_post", layer
        if module in block.modules():
            for site in ("attn_out", "mlp_out"):
                branch = layout.branch(site, model.layers(layer, site)[0])
                if module in branch.modules() and _gives(layout, module, branch, "after"):
                    return site, layer
    if module is layout.module.get_input_embeddings() and _gives(layout, module, layout.blocks[0], "before"):
        return "resid_pre", 0
    raise InputError(
        f"In {model.name}, that module's output is neither the residual stream nor what a block adds to it. A norm or "
        "a scale may come between them."
    )


def _bare(name: str, layout: ModelLayout) -> str:
    """Without the modules that enclose the blocks: `model.layers.1` is `layers.1` to sparsify."""
    enclosing, parts = _WRAPPERS | set(layout.path.split(".")[:-1]), name.split(".")
    while len(parts) > 1 and parts[0] in enclosing:
        parts.pop(0)
    return ".".join(parts)


def _gives(layout: ModelLayout, module: nn.Module, other: nn.Module, side: str) -> bool:
    """Whether the output of `module` is the hidden state "before" or "after" `other`, on a few tokens."""
    seen: dict[str, Tensor] = {}

    def keep(role: str, x: Tensor) -> Tensor:
        seen[role] = x.flatten().to("cpu", copy=True)
        return x

    with Hooks() as hook, inference(layout.module):
        hook.after(module, partial(keep, "module"))
        getattr(hook, side)(other, partial(keep, "other"))
        layout.module(input_ids=torch.arange(3, 7, device=layout.device)[None], use_cache=False)
    return "module" in seen and seen["module"].equal(seen["other"])
