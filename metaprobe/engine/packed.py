"""The quantised layers of a loaded module, told by what their weights hold."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from metaprobe.engine.sites import find_blocks, inference
from metaprobe.engine.wrappers import made_by
from metaprobe.errors import InputError

_LOGICAL = ("bitsandbytes", "torchao")  # their weights tell the shape that they had before rounding


def stored_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a weight: its codes and scales, or itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in stored_tensors(getattr(tensor, name))]
    return [tensor]


def _holds_codes(tensor: Tensor) -> bool:
    codes = (t.element_size() == 1 or not t.is_floating_point() for t in stored_tensors(tensor))
    return hasattr(tensor, "quant_state") or any(codes)


def packed_layers(module: nn.Module) -> Iterator[Any]:
    """The linear layers that are quantised."""
    for layer in module.modules():
        own = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        if hasattr(layer, "in_features") and any(map(_holds_codes, own)):
            yield layer


def is_packed(module: Any) -> bool:
    """Whether some weights are held as codes, which cannot be edited or trained."""
    return bool(getattr(module, "is_quantized", False)) or any(True for _ in packed_layers(module))


def frozen_weights(module: nn.Module) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, under which the copy shares the weights' memory and takes no gradient in them."""
    memo: dict[int, Any] = {}
    for weight in module.parameters():
        memo[id(weight)] = weight if _holds_codes(weight) else nn.Parameter(weight.data, requires_grad=False)
    for layer in packed_layers(module):  # bitsandbytes also refers to the codes and scales from the layer
        kept = (getattr(layer, "quant_state", None), getattr(getattr(layer, "state", None), "CB", None))
        memo |= {id(part): part for part in kept if part is not None}
    return memo


def check_coverage(module: Any, name: str) -> None:
    """A quantiser passes over the layers that it does not know, without a word."""
    blocks = find_blocks(module)[1]
    done = sum(layer.in_features * layer.out_features for layer in packed_layers(blocks))
    left = sum(weight.numel() for weight in blocks.parameters() if not _holds_codes(weight))
    if not done:
        raise InputError(f"This scheme quantises none of the layers of {name}. Try the other, or leave quantize out.")
    if left > done:
        warnings.warn(
            f"Only {done / (done + left):.0%} of the weights in the blocks of {name} were quantised. The quantiser "
            "passes over those outside linear layers, such as the experts of a mixture.",
            stacklevel=1,
        )


def misshapen(module: Any) -> list[tuple[str, Any, Any]]:
    """Each quantised weight that does not fit its layer, with both shapes. transformers checks only the others."""
    wrong = []
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and any(
            made_by(getattr(layer, "weight", None), package) for package in _LOGICAL
        ):
            found = tuple((getattr(layer.weight, "quant_state", None) or layer.weight).shape)
            if found != (expected := (layer.out_features, layer.in_features)):
                wrong.append((f"{name}.weight", found, expected))
    return wrong


def prepare(module: Any) -> None:
    """Keep quantised weights as they are while the model runs, and warn if its prompts affect one another."""
    layers = list(packed_layers(module))
    for layer in layers:
        # On some CPUs, bitsandbytes' first pass would rewrite the weights for a bfloat16 kernel that has no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if layers and _mixes_rows(layers[-1], module.dtype):
        warnings.warn(
            "This quantisation rounds a token by the other tokens of its batch, as LLM.int8 does, so a prompt's "
            'activations depend on its neighbours, by several per cent. quantize="int8" and "nf4" have no such effect.',
            stacklevel=1,
        )


def _mixes_rows(layer: Any, dtype: torch.dtype) -> bool:
    """Whether a token's output changes when the token beside it grows."""
    device = next(iter((*layer.parameters(), *layer.buffers()))).device
    if device.type == "meta":
        return False
    quiet = torch.linspace(-1, 1, layer.in_features).expand(1, 2, -1)
    loud = quiet * torch.tensor([[1.0], [64.0]])
    with inference(layer):
        first, second = (layer(x.to(device, dtype).contiguous())[0, 0].float() for x in (quiet, loud))
    return bool((first - second).norm() > 1e-3 * first.norm())  # some GPU kernels sum in no fixed order
