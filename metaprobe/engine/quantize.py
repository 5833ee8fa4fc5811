"""Models whose weights are stored in fewer bits."""

import json
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from metaprobe.engine.sites import find_blocks, inference
from metaprobe.engine.wrappers import made_by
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


def stored_quantization(config: Any) -> dict[str, Any] | None:
    """How a checkpoint with this configuration is quantised already."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next((settings(stored) for stored in found if stored), None)


def choose_quantization(
    name: str, stored: Mapping[str, Any] | None, quantize: str | None, given: Any, dtype: torch.dtype
) -> dict[str, Any]:
    """The arguments of `from_pretrained`. transformers would pass over a request that it cannot meet."""
    from transformers import GgufConfig
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoQuantizationConfig

    if stored is None:
        if quantize:
            given = scheme_config(quantize, dtype)
        elif isinstance(given, Mapping):
            given = AutoQuantizationConfig.from_dict(dict(given))
        return {} if given is None else {"quantization_config": given}
    method = stored.get("quant_method")
    if quantize and quantize != _scheme(stored, dtype):
        raise InputError(f"{name} is quantised already, with {method}. Leave out quantize, or give the original model.")
    if method == "gguf":  # packed, it would need kernels from the hub, and an attention that the engine cannot share
        return {"quantization_config": GgufConfig(dequantize=True) if given is None else given}
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING and not {"load_in_4bit", "load_in_8bit"} & set(stored):
        raise InputError(f"{name} is quantised in a way that transformers does not read ({method or 'unnamed'}).")
    # A dict is what a run recorded of this checkpoint. An object may hold options for loading it.
    if isinstance(given, Mapping) and given.get("quant_method") != method:
        raise InputError(f"{name} is quantised already, with {method}. Leave out quantization_config.")
    return {} if given is None or isinstance(given, Mapping) else {"quantization_config": given}


def _scheme(recorded: Mapping[str, Any], dtype: torch.dtype) -> str | None:
    """The name of the scheme with these settings, if one has them."""
    usable = (
        name for name, package in PACKAGES.items() if package == recorded.get("quant_method") and find_spec(package)
    )
    return next((name for name in usable if recorded == settings(scheme_config(name, dtype))), None)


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
    if hasattr(module, "gguf_file"):
        return {"quantization": "gguf"}
    if (
        recorded := stored_quantization(module.config)
    ) is None:  # a library may have been applied to the loaded module, which leaves no configuration
        packages = {type(getattr(layer, "weight", layer)).__module__.partition(".")[0] for layer in _packed(module)}
        return {"quantization": ", ".join(sorted(packages))} if packages else {}
    method, scheme = recorded.get("quant_method"), _scheme(recorded, module.dtype)
    return {"quantization": method} | ({"quantize": scheme} if scheme else {"quantization_config": recorded})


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


def _is_ours(layer: nn.Module) -> bool:
    """Whether one of the two packages that are tested here quantised it."""
    return any(made_by(getattr(layer, "weight", None), package) for package in PACKAGES.values())


def is_packed(module: Any) -> bool:
    """Whether some weights are held as codes, which cannot be edited or trained."""
    return bool(getattr(module, "is_quantized", False)) or any(True for _ in _packed(module))


def why_not_trainable(module: Any, full: bool) -> str | None:
    """None if an adapter can be trained on the module, or with `full` all its weights."""
    if full and describe_quantization(module):
        return "--full cannot change quantised weights. Leave it out, to train an adapter."
    if not is_packed(module):
        return None
    quantizer, layers = getattr(module, "hf_quantizer", None), list(_packed(module))
    if (quantizer and not quantizer.is_trainable) or not all(isinstance(layer, nn.Linear) for layer in layers):
        return "Its quantisation takes no adapter here. Give the original model, with --quantize nf4 or int8."
    if any(getattr(getattr(layer, "quant_state", None), "packing_format_for_cpu", False) for layer in layers):
        return "bitsandbytes has repacked its weights for a kernel with no gradient. Load it again."
    return None


def frozen_weights(module: nn.Module) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, under which the copy shares the weights' memory and takes no gradient in them."""
    memo: dict[int, Any] = {}
    for weight in module.parameters():
        memo[id(weight)] = weight if _is_packed(weight) else nn.Parameter(weight.data, requires_grad=False)
    for layer in _packed(module):  # bitsandbytes also refers to the codes and scales from the layer
        kept = (getattr(layer, "quant_state", None), getattr(getattr(layer, "state", None), "CB", None))
        memo |= {id(part): part for part in kept if part is not None}
    return memo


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


def misshapen(module: Any) -> list[tuple[str, Any, Any]]:
    """Each quantised weight that does not fit its layer, with both shapes. transformers checks only the others."""
    wrong = []
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and _is_ours(layer):
            found = tuple((getattr(layer.weight, "quant_state", None) or layer.weight).shape)
            if found != (expected := (layer.out_features, layer.in_features)):
                wrong.append((f"{name}.weight", found, expected))
    return wrong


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
