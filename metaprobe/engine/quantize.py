"""Models whose weights are stored in fewer bits."""

import json
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from metaprobe.engine.sites import find_blocks, inference
from metaprobe.errors import InputError

# Both round the weights alone. LLM.int8 also rounds activations, by a rule that looks at the whole batch.
PACKAGES = {"nf4": "bitsandbytes", "int8": "torchao"}


def check_scheme(quantize: str | None, quantization_config: Any) -> None:
    if quantize is None:
        return
    if quantization_config is not None:
        raise InputError("Give quantize or quantization_config, not both.")
    if not isinstance(quantize, str) or quantize not in PACKAGES:
        raise InputError(f"quantize is nf4 or int8, not {quantize!r}. For another scheme, give a quantization_config.")
    if not find_spec(PACKAGES[quantize]):
        raise InputError(f"Quantising to {quantize} needs {PACKAGES[quantize]}: install metaprobe's `quantize` extra.")


def scheme_config(quantize: str, dtype: torch.dtype) -> Any:
    """The transformers configuration of a named scheme, for a model that computes in `dtype`."""
    from transformers import BitsAndBytesConfig, TorchAoConfig

    if quantize == "nf4":
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    from torchao.quantization import Int8WeightOnlyConfig

    return TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))  # else the whole process moves to TF32


def settings(config: Any) -> dict[str, Any]:
    """A quantisation's configuration as JSON's types."""
    plain: dict[str, Any] = json.loads(
        json.dumps(config if isinstance(config, Mapping) else config.to_dict(), default=str)
    )
    return plain


def describe_quantization(module: Any) -> dict[str, Any]:
    """What a run records of how the module's weights are quantised; nothing if they are not.

    "quantization" names the method. "quantize" or "quantization_config" is the option of `mp.load` that repeats it.
    """
    config = getattr(module.config, "quantization_config", None)
    if config is None:  # a library may have been applied to the loaded module, which leaves no configuration
        packages = {type(getattr(layer, "weight", layer)).__module__.partition(".")[0] for layer in _packed(module)}
        return {"quantization": ", ".join(sorted(packages))} if packages else {}
    recorded = settings(config)
    method = recorded.get("quant_method")
    for name, package in PACKAGES.items():
        if package == method and find_spec(package) and recorded == settings(scheme_config(name, module.dtype)):
            return {"quantization": method, "quantize": name}
    return {"quantization": method, "quantization_config": recorded}


def stored_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a weight: its codes and scales, or itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in stored_tensors(getattr(tensor, name))]
    return [tensor]


def _is_packed(tensor: Tensor) -> bool:
    codes = (t.element_size() == 1 or not t.is_floating_point() for t in stored_tensors(tensor))
    return hasattr(tensor, "quant_state") or any(codes)


def _packed(module: nn.Module) -> Iterator[Any]:
    """The linear layers that are quantised."""
    for layer in module.modules():
        own = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        if hasattr(layer, "in_features") and any(map(_is_packed, own)):
            yield layer


def check_coverage(module: Any, name: str) -> None:
    """A quantiser passes over the layers that it does not know, without a word."""
    blocks = find_blocks(module)[1]
    done = sum(layer.in_features * layer.out_features for layer in _packed(blocks))
    left = sum(weight.numel() for weight in blocks.parameters() if not _is_packed(weight))
    if not done:
        raise InputError(f"This scheme quantises none of the layers of {name}. Try the other, or leave quantize out.")
    if left > done:
        warnings.warn(
            f"Only {done / (done + left):.0%} of the weights in the blocks of {name} were quantised. The quantiser "
            "passes over those outside linear layers, such as the experts of a mixture.",
            stacklevel=1,
        )


def prepare(module: Any) -> None:
    """Keep quantised weights as they are while the model runs, and warn if its prompts affect one another."""
    layers = list(_packed(module))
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
        first, second = (layer(x.to(device, dtype).contiguous())[0, 0] for x in (quiet, loud))
    return not torch.equal(first, second)
