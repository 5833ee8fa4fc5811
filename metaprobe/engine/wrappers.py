"""From a TransformerLens, nnsight or PEFT object to the Hugging Face module that computes for it."""

import copy
from typing import Any

from torch import nn

from metaprobe.errors import InputError


def made_by(thing: Any, package: str) -> bool:
    """Asks without importing the package, which takes seconds and has side effects."""
    return any(base.__module__.partition(".")[0] == package for base in type(thing).__mro__)


def unwrap(model: Any, with_weights: bool = True) -> tuple[Any, Any]:
    """The module, and the wrapper's tokenizer if it has one. `with_weights` has an nnsight model load its own."""
    tokenizer = None
    if made_by(model, "transformer_lens"):
        if getattr(model, "compatibility_mode", False):
            raise InputError(
                "This TransformerLens bridge is in compatibility mode, which rewrites its weights, so its activations "
                "are not the checkpoint's. Boot a bridge without enable_compatibility_mode()."
            )
        model, tokenizer = model.original_model, model.tokenizer
    elif made_by(model, "nnsight"):
        if "vllm" in type(model).__module__:
            raise InputError("nnsight's vLLM backend cannot be hooked. Use nnsight.TransformersModel.")
        if with_weights and not getattr(model, "dispatched", True):
            model.dispatch()  # as its first trace would
        model, tokenizer = model._module, getattr(model, "tokenizer", None)
    if made_by(model, "peft"):
        if model.active_peft_config.is_prompt_learning:
            raise InputError("PEFT prompt and prefix tuning add tokens that have no position here; LoRA and IA3 work.")
        model = model.get_base_model()
    if not isinstance(model, nn.Module) or not hasattr(model, "config") or not hasattr(model, "get_input_embeddings"):
        raise InputError(
            f"Cannot load a {type(model).__name__}: give a Hugging Face causal LM, its name or its folder."
        )
    if any(made_by(part, "transformer_lens") for part in model.modules()):
        model = twin(model)
    return model, tokenizer


def twin(module: Any, made: dict[int, Any] | None = None) -> Any:
    """A new tree of modules on the same weights, without the components that a bridge put in the originals' place."""
    made = {} if made is None else made
    while made_by(module, "transformer_lens") and module._modules.get("_original_component") is not None:
        module = module._modules["_original_component"]
    if id(module) not in made:
        new = made[id(module)] = object.__new__(type(module))
        shared = ("_parameters", "_buffers")
        state = {k: copy.copy(v) if isinstance(v, dict) and k not in shared else v for k, v in vars(module).items()}
        state.pop("forward", None)  # an instance's own forward is bound to the old tree
        vars(new).update(state)
        new._modules.update({name: twin(m, made) for name, m in module._modules.items() if m is not None})
    return made[id(module)]
