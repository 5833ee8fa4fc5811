"""Schemes that store weights in fewer bits: choosing one, and recording it."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from metaprobe.engine.packed import is_packed, packed_layers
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
    return next((_settings(stored) for stored in found if stored), None)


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
    for name, package in PACKAGES.items():
        installed = package == recorded.get("quant_method") and find_spec(package)
        if installed and recorded == _settings(scheme_config(name, dtype)):
            return name
    return None


def _settings(config: Any) -> dict[str, Any]:
    """A quantisation's configuration as JSON's types."""
    values = config if isinstance(config, Mapping) else config.to_dict()
    return dict(json.loads(json.dumps(values, default=str)))


def describe_quantization(module: Any) -> dict[str, Any]:
    """What a run records of how the module's weights are quantised; nothing if they are not.

    "quantization" names the method. "quantize" or "quantization_config" is the option of `mp.load` that repeats it.
    """
    if hasattr(module, "gguf_file"):
        return {"quantization": "gguf"}
    recorded = stored_quantization(module.config)
    if recorded is None:  # a library may have been applied to the loaded module, which leaves no configuration
        packages = {
            type(getattr(layer, "weight", layer)).__module__.partition(".")[0] for layer in packed_layers(module)
        }
        return {"quantization": ", ".join(sorted(packages))} if packages else {}
    method, scheme = recorded.get("quant_method"), _scheme(recorded, module.dtype)
    return {"quantization": method} | ({"quantize": scheme} if scheme else {"quantization_config": recorded})


def why_not_trainable(module: Any, full: bool) -> str | None:
    """None if an adapter can be trained on the module, or with `full` all its weights."""
    if full and describe_quantization(module):
        return "--full cannot change quantised weights. Leave it out, to train an adapter."
    if not is_packed(module):
        return None
    quantizer, layers = getattr(module, "hf_quantizer", None), list(packed_layers(module))
    if (quantizer and not quantizer.is_trainable) or not all(isinstance(layer, nn.Linear) for layer in layers):
        return "Its quantisation takes no adapter here. Give the original model, with --quantize nf4 or int8."
    if any(getattr(getattr(layer, "quant_state", None), "packing_format_for_cpu", False) for layer in layers):
        return "bitsandbytes has repacked its weights for a kernel with no gradient. Load it again."
    return None
