"""`mp.load`: a name, a folder or an object, to a `Model`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.engine.model import Model
from metaprobe.engine.quantize import check_coverage, check_scheme, prepare, scheme_config
from metaprobe.engine.remote import RemoteScheduler
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.wrappers import made_by, unwrap
from metaprobe.errors import InputError, first_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    name_or_model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    device: str | None = None,
    device_map: Any = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    quantization_config: Any = None,
    revision: str | None = None,
    thinking: bool | None = None,
    chat: bool | None = None,
    trust_remote_code: bool = False,
    remote: bool | str = False,
    share: bool = True,
    cache: bool = True,
    distributed: bool = False,
    progress: bool = True,
) -> Model:
    """Load a causal language model.

    Args:
        name_or_model: A hub name or folder; or a Hugging Face, TransformerLens, nnsight or PEFT object, used as it is.
        tokenizer: A name or an object. By default, the model's.
        device, dtype: By default CUDA, then MPS, then the CPU; float32 on a CPU and the checkpoint's dtype elsewhere.
        quantize: "nf4" or "int8" rounds the weights as they load. It needs the `quantize` extra.
        quantization_config: Any other scheme: a configuration from transformers, or the dict that a run recorded.
        device_map, revision, trust_remote_code: As for `from_pretrained` in transformers.
        thinking: Passed to the chat template as `enable_thinking`.
        chat: Whether tasks are put to the model through its chat template, or as plain text.
        remote: Load no weights, and capture on NDIF.
        share, cache, progress: Whether to compute shared prefixes once, keep finished batches on disk, and show bars.
        distributed: Split batches over the launcher's processes, which must all make the same calls.
    """
    if isinstance(name_or_model, Model):
        return name_or_model
    named = isinstance(name_or_model, str | Path)
    hub = {"revision": revision, "trust_remote_code": trust_remote_code}
    if not named and any(
        option is not None for option in (device, device_map, dtype, quantize, quantization_config, revision)
    ):
        raise InputError("A loaded model is left as it is: set its device, dtype and quantisation before passing it.")
    check_scheme(quantize, quantization_config)
    name = str(name_or_model) if named else None
    if isinstance(tokenizer, str | Path) or (tokenizer is None and name):
        tokenizer = _tokenizer(str(tokenizer or name), hub)
    if remote and name:
        return Model(RemoteScheduler(name, tokenizer, remote), tokenizer, name, thinking, chat=chat)
    if name:
        module = _from_pretrained(name, device, device_map, dtype, quantize, quantization_config, hub)
    else:
        module, its_tokenizer = unwrap(name_or_model)
        name = getattr(module, "name_or_path", "") or type(module).__name__
        if tokenizer is None and its_tokenizer is None and not getattr(module, "name_or_path", ""):
            raise InputError("This model was not loaded from a checkpoint, so give its tokenizer too.")
        tokenizer = tokenizer or its_tokenizer or _tokenizer(name, hub)
    if module.get_output_embeddings() is None or module.config.is_encoder_decoder:
        raise InputError(f"{name} is not a causal language model.")
    traced = made_by(name_or_model, "nnsight")
    if remote:
        return Model(
            RemoteScheduler(name_or_model if traced else module, tokenizer, remote),
            tokenizer,
            name,
            thinking,
            chat=chat,
        )
    if traced and not name_or_model.dispatched:
        raise InputError("This nnsight model has no weights yet. Call its .dispatch(), or pass remote=True for NDIF.")
    prepare(module)
    scheduler = Scheduler(ModelLayout(module), share=share, cache=cache, distributed=distributed, progress=progress)
    return Model(scheduler, tokenizer, name, thinking, _commit(name, revision) if named else None, chat)


def load_like(model: Model, module: Any, name: str) -> Model:
    """Other weights, under this model's tokenizer and settings."""
    old = model._scheduler
    layout = ModelLayout(unwrap(module)[0])
    new = Scheduler(layout, share=old.share, cache=old.cache, distributed=old.world > 1, progress=old.progress)
    return Model(new, model.tokenizer, name, model.thinking, chat=model.chat)


def alone(model: Model) -> Model:
    """For a call that the other processes do not make."""
    scheduler = Scheduler(model._layout, share=model._scheduler.share, cache=False, distributed=False, progress=False)
    return (
        Model(scheduler, model.tokenizer, model.name, model.thinking, chat=model.chat) if model.processes > 1 else model
    )


def weights_hash(model: Model) -> str:
    return model._scheduler.identify().split()[0]


def _commit(name: str, revision: str | None) -> str | None:
    """The hub commit that was just loaded. A folder has none."""
    from huggingface_hub import try_to_load_from_cache

    config = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None


def choose_device(device: str | None) -> torch.device:
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        chosen = torch.device(str(device))
    except RuntimeError:
        raise InputError(f"Unknown device {device!r}. Use cpu, cuda, cuda:N or mps.") from None
    if chosen.type == "cuda" and chosen.index is None:
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))  # one GPU for each launched process
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if chosen.type != "cpu" and not (
        accelerator and accelerator.type == chosen.type and (chosen.index or 0) < torch.accelerator.device_count()
    ):
        raise InputError(f"The device {chosen} is not available on this machine.")
    return chosen


def _from_pretrained(
    name: str, device: str | None, device_map: Any, dtype: Any, quantize: str | None, config: Any, hub: dict[str, Any]
) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import set_tqdm_hook

    chosen = choose_device(device)
    if dtype in (None, "auto"):
        dtype = torch.float32 if chosen.type == "cpu" else "auto"  # half precision is far slower on most CPUs
    elif not isinstance(dtype := DTYPES.get(dtype, dtype), torch.dtype):
        raise InputError(f"Unknown dtype {dtype!r}. Use one of: {', '.join(DTYPES)}.")
    # The bar for reading weights shows only if that is slow; else it would bury a message about the input.
    before = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"delay": 5}))
    try:
        if quantize:
            saved = AutoConfig.from_pretrained(name, **hub).dtype if dtype == "auto" else dtype
            config = scheme_config(quantize, saved or torch.float32)
        hub = hub | ({"quantization_config": config} if config else {})
        module, info = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map=device_map or chosen, output_loading_info=True, **hub
        )
    except (OSError, ValueError) as error:
        raise _unloadable(name, error) from error
    finally:
        set_tqdm_hook(before)
    if missing := info["missing_keys"]:  # transformers fills them with random numbers
        raise InputError(f"{name} lacks weights that a causal language model needs, such as {min(missing)}.")
    if not getattr(module.config, "is_decoder", True) and "ForMaskedLM" in str(module.config.architectures):
        raise InputError(f"{name} is not a causal language model.")
    if quantize:
        check_coverage(module, name)
    return module


def _tokenizer(name: str, hub: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"Cannot load the model {name!r}: there is no such folder.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **hub)
    except (OSError, ValueError) as error:
        if base := adapter_base(name, hub["revision"]):
            return _tokenizer(base, hub | {"revision": None})
        raise _unloadable(name, error) from error
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} holds no tokenizer.")
    return tokenizer


def adapter_base(name: str, revision: str | None) -> str | None:
    """The model that a PEFT adapter was trained on. PEFT saves no tokenizer beside an adapter."""
    from transformers.utils import find_adapter_config_file

    with suppress(OSError, ValueError):
        if path := find_adapter_config_file(name, revision=revision):
            base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
            return base if base != name else None
    return None


def _unloadable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load the model {name!r}. Give a causal language model's hub name or folder; a gated one needs "
        f"HF_TOKEN. ({first_line(error)})"
    )
