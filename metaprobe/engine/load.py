"""`mp.load`: a name, a folder or an object, to a `Model`."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.engine.model import Model
from metaprobe.engine.packed import prepare
from metaprobe.engine.pretrained import Checkpoint, read_module, read_tokenizer, with_offsets
from metaprobe.engine.quantize import check_scheme
from metaprobe.engine.remote import RemoteScheduler
from metaprobe.engine.schedule import Scheduler
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.wrappers import made_by, unwrap
from metaprobe.errors import InputError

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
        name_or_model: A hub name, folder or GGUF file; or a Hugging Face, TransformerLens, nnsight or PEFT object.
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
    checkpoint = _checkpoint(name_or_model, revision, trust_remote_code)
    quantized = quantize is not None or quantization_config is not None
    if not checkpoint and (quantized or any(option is not None for option in (device, device_map, dtype, revision))):
        raise InputError("A loaded model is left as it is: set its device, dtype and quantisation before passing it.")
    if remote and quantized:
        raise InputError("A remote model runs as the service holds it, so it cannot be quantised.")
    check_scheme(quantize, quantization_config)
    source = checkpoint if tokenizer is None else _checkpoint(tokenizer, revision, trust_remote_code)
    if source:
        tokenizer = read_tokenizer(source)
    if checkpoint and remote:
        tokenizer = with_offsets(tokenizer)
        scheduler: Scheduler = RemoteScheduler(checkpoint, tokenizer, remote)
        return Model(scheduler, tokenizer, checkpoint.name, thinking, checkpoint.commit() or revision, chat)
    if checkpoint:
        chosen = choose_device(device)
        module = read_module(checkpoint, device_map or chosen, _dtype(dtype, chosen), quantize, quantization_config)
        name = checkpoint.name
    else:
        module, its_tokenizer = unwrap(name_or_model, with_weights=not remote)
        name = getattr(module, "name_or_path", "") or type(module).__name__
        if tokenizer is None:
            tokenizer = _own_tokenizer(name_or_model, module, its_tokenizer, trust_remote_code)
    if module.get_output_embeddings() is None or module.config.is_encoder_decoder:
        raise InputError(f"{name} is not a causal language model.")
    tokenizer = with_offsets(tokenizer)
    if remote:
        scheduler = RemoteScheduler(name_or_model if made_by(name_or_model, "nnsight") else module, tokenizer, remote)
    else:
        prepare(module)
        scheduler = Scheduler(ModelLayout(module), share=share, cache=cache, distributed=distributed, progress=progress)
    return Model(scheduler, tokenizer, name, thinking, checkpoint.commit() if checkpoint else None, chat)


def _checkpoint(name: Any, revision: str | None, trust_remote_code: bool) -> Checkpoint | None:
    return Checkpoint(os.path.expanduser(name), revision, trust_remote_code) if isinstance(name, str | Path) else None


def _dtype(dtype: Any, device: torch.device) -> torch.dtype | str:
    if dtype in (None, "auto"):
        return torch.float32 if device.type == "cpu" else "auto"  # half precision is far slower on most CPUs
    if not isinstance(chosen := DTYPES.get(dtype, dtype), torch.dtype):
        raise InputError(f"Unknown dtype {dtype!r}. Use one of: {', '.join(DTYPES)}.")
    return chosen


def _own_tokenizer(wrapper: Any, module: Any, wrapped: Any, trust_remote_code: bool) -> Any:
    """The tokenizer of a loaded model: its wrapper's, or else its checkpoint's."""
    name = getattr(module, "name_or_path", "")
    if wrapped is None:
        if not name:
            raise InputError("This model was not loaded from a checkpoint, so give its tokenizer too.")
        return read_tokenizer(Checkpoint(name, None, trust_remote_code))
    if made_by(wrapper, "transformer_lens"):
        _warn_of_added_bos(wrapped, Checkpoint(wrapped.name_or_path or name, None, trust_remote_code))
    return wrapped


def _warn_of_added_bos(tokenizer: Any, checkpoint: Checkpoint) -> None:
    with suppress(InputError):  # there is nothing to compare it with
        if checkpoint.name and tokenizer("a")["input_ids"][1:] == read_tokenizer(checkpoint)("a")["input_ids"]:
            warnings.warn(
                f"This bridge's tokenizer puts {tokenizer.bos_token} before plain text and the checkpoint's does not, "
                f"so their activations differ. To run as the checkpoint does, pass tokenizer={checkpoint.name!r}.",
                stacklevel=4,
            )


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
