"""From a hub name, a folder or a GGUF file to a tokenizer and a module, or to one message that says why not."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from metaprobe.engine.packed import check_coverage, misshapen
from metaprobe.engine.quantize import choose_quantization, stored_quantization
from metaprobe.engine.sites import find_blocks
from metaprobe.engine.wrappers import made_by
from metaprobe.errors import InputError, first_line

_LFS_POINTER = b"version https://git-lfs"
_READ_TOO = ("*config.json", "*.index.json", "tokenizer.*", "tekken.json", "chat_template.json")
_HOW_TO_NAME = (
    "Give a causal language model's hub name or folder, or a GGUF file as in OWNER/REPOSITORY/FILE.gguf; a gated one "
    "needs HF_TOKEN."
)


@dataclass(frozen=True)
class Checkpoint:
    """Where a model is stored. The name of a GGUF file is its path, or `owner/repository/file.gguf`."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def location(self) -> tuple[str, str | None]:
        """The folder or repository, and the GGUF file in it if the model is one."""
        path, parts = Path(self.name), self.name.split("/")
        if path.is_dir():
            files = [] if (path / "config.json").exists() else sorted(file.name for file in path.glob("*.gguf"))
            if len(files) > 1:
                raise InputError(f"{self.name} holds several GGUF files. Name one, as in {path / files[0]}.")
            return self.name, files[0] if files else None
        is_gguf = path.suffix.lower() == ".gguf"
        if path.is_file():
            if not is_gguf:
                raise InputError(f"Cannot load the model {self.name!r}: give its folder, not one of its files.")
            return str(path.parent), path.name
        if self.name.startswith((".", "/", "~")) or (is_gguf and len(parts) == 1):
            kind = "file" if is_gguf else "folder"
            raise InputError(f"Cannot load the model {self.name!r}: there is no such {kind}.")
        return ("/".join(parts[:2]), "/".join(parts[2:])) if is_gguf and len(parts) > 2 else (self.name, None)

    def read(self, loader: Any, **options: Any) -> Any:
        """What a transformers class makes of it."""
        place, gguf = self.location
        options |= {"gguf_file": gguf} if gguf else {}
        return loader.from_pretrained(
            place, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
        )

    def file(self, name: str) -> str | None:
        """The path of one of its files, downloaded if need be. A GGUF file stands alone."""
        from transformers.utils import cached_file

        place, gguf = self.location
        with suppress(OSError):
            return None if gguf else cached_file(place, name, revision=self.revision)
        return None

    def folder(self) -> Path | None:
        """Its own folder, or the hub cache's snapshot of it if there is one yet."""
        from huggingface_hub import try_to_load_from_cache

        place, gguf = self.location
        if Path(place).is_dir():
            return Path(place)
        file = gguf or "config.json"
        with suppress(ValueError):  # not a repository's name
            if isinstance(found := try_to_load_from_cache(place, file, revision=self.revision), str):
                return Path(found).parents[file.count("/")]
        return None

    def commit(self) -> str | None:
        """The hub commit that was last loaded. A folder has none."""
        snapshot = None if Path(self.name).exists() else self.folder()
        return snapshot.name if snapshot else None


def adapter_base(name: str, revision: str | None) -> str | None:
    """The model that a PEFT adapter was trained on. PEFT saves no tokenizer beside an adapter."""
    from transformers.utils import find_adapter_config_file

    with suppress(OSError, ValueError):
        if path := find_adapter_config_file(name, revision=revision):
            base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
            return base if base != name else None
    return None


def _base(checkpoint: Checkpoint) -> Checkpoint | None:
    name = None if checkpoint.location[1] else adapter_base(checkpoint.name, checkpoint.revision)
    return replace(checkpoint, name=name, revision=None) if name else None


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        tokenizer = _tokenizer(checkpoint)
    except Exception as error:
        if base := _base(checkpoint):
            return read_tokenizer(base)
        raise unloadable(checkpoint, error) from error
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{checkpoint.name} holds no tokenizer.")
    return tokenizer


def _tokenizer(checkpoint: Checkpoint) -> Any:
    """Never in mistral-common's class, which gives neither offsets nor a template."""
    from transformers import AutoTokenizer

    if not checkpoint.file("tokenizer.json") and (tekken := checkpoint.file("tekken.json")):
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        checkpoint.file("chat_template.jinja")  # fetched to lie beside it; without one, mistral-common writes it
        converted = convert_tekken_tokenizer(tekken)
        converted.add_bos_token = True  # as mistral-common does
        return converted
    tokenizer = checkpoint.read(AutoTokenizer, mistral_format=False)
    if not tokenizer.chat_template and (kept := checkpoint.file("chat_template.json")):  # a multimodal processor's
        tokenizer.chat_template = json.loads(Path(kept).read_bytes())["chat_template"]
    return tokenizer


def with_offsets(tokenizer: Any) -> Any:
    """The tokenizer itself, or for one of mistral-common's, the same vocabulary in transformers' usual class."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    return read_tokenizer(Checkpoint(str(tokenizer._tokenizer_path.parent)))


def read_module(
    checkpoint: Checkpoint, device_map: Any, dtype: torch.dtype | str, quantize: str | None, quantization_config: Any
) -> Any:
    """The whole model. No weight of it is left random."""
    from transformers import AutoConfig

    if (base := _base(checkpoint)) and not checkpoint.file("config.json"):
        # In one step, transformers would round the adapter's weights too, and report nothing of the base's.
        return _with_adapter(read_module(base, device_map, dtype, quantize, quantization_config), checkpoint)
    try:
        name, config = checkpoint.name, checkpoint.read(AutoConfig)
    except Exception as error:
        raise unloadable(checkpoint, error) from error
    options = {"dtype": dtype, "device_map": device_map, "output_loading_info": True, "ignore_mismatched_sizes": True}
    stored = {"quant_method": "gguf"} if checkpoint.location[1] else stored_quantization(config)
    computing = dtype if isinstance(dtype, torch.dtype) else config.dtype or torch.float32
    with _quietly() as reports:
        try:
            options |= choose_quantization(name, stored, quantize, quantization_config, computing)
            module, info = checkpoint.read(_auto_class(config), **options)
        except Exception as error:
            raise unloadable(checkpoint, error, (stored or {}).get("quant_method")) from error
        if problem := _misfit(module, info):
            reports.clear()
            raise InputError(f"{name} {problem}")
    if not getattr(module.config, "is_decoder", True) and "ForMaskedLM" in str(module.config.architectures):
        raise InputError(f"{name} is not a causal language model.")
    if quantize and not stored:
        check_coverage(module, name)
    if gguf := checkpoint.location[1]:
        module.gguf_file = gguf  # once unpacked, nothing else tells that the weights were rounded
    return module


def _with_adapter(module: Any, adapter: Checkpoint) -> Any:
    with _quietly() as reports:
        try:
            info = module.load_adapter(
                adapter.name, adapter_kwargs={"revision": adapter.revision}, ignore_mismatched_sizes=True
            )
        except Exception as error:
            raise unloadable(adapter, error) from error
        if problem := _misfit(module, info.to_dict()):
            reports.clear()
            raise InputError(f"{adapter.name} {problem}")
    return module


def _auto_class(config: Any) -> Any:
    """transformers files some multimodal models apart from the causal ones, though they take text alone as well."""
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

    causal = type(config) in AutoModelForCausalLM._model_mapping or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    )
    multimodal = type(config) in AutoModelForMultimodalLM._model_mapping
    return AutoModelForMultimodalLM if multimodal and not causal else AutoModelForCausalLM


@contextmanager
def _quietly() -> Iterator[list[logging.LogRecord]]:
    """Show the bar for reading weights only if that is slow, and hold back transformers' report on them until the end.

    Either would bury a message about the input.
    """
    from transformers.utils.logging import set_tqdm_hook

    logger, held = logging.getLogger("transformers.modeling_utils"), list[logging.LogRecord]()

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    before = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"delay": 5}))
    logger.addFilter(hold)
    try:
        yield held
    finally:
        set_tqdm_hook(before)
        logger.removeFilter(hold)
        for record in held:
            logger.handle(record)


def _misfit(module: Any, info: Mapping[str, Any]) -> str | None:
    """transformers fills what is missing or misshapen with random numbers, and drops layers that are left over."""
    misfit = "has a configuration that does not fit its weights:"
    if wrong := info["mismatched_keys"] or misshapen(module):
        key, found, expected = min(wrong)
        return f"{misfit} {key} has the shape {list(found)}, where {list(expected)} is expected."
    if missing := info["missing_keys"]:
        return f"lacks weights that a causal language model needs, such as {min(missing)}."
    linear = (part for part in module.modules() if isinstance(part, torch.nn.Linear))
    if any(made_by(part, "bitsandbytes") and not made_by(part.weight, "bitsandbytes") for part in linear):
        return f"{misfit} it says that they are quantised, and they are not."
    path, blocks = find_blocks(module)
    numbered = re.compile(rf"(?:{re.escape(path)}|{re.escape(path.partition('.')[2])})\.(\d+)\.")
    depth = max((int(match[1]) + 1 for key in info["unexpected_keys"] if (match := numbered.match(key))), default=0)
    # Layers that predict further tokens are stored after the last, and never run.
    if depth > len(blocks) + (getattr(module.config.get_text_config(), "num_nextn_predict_layers", None) or 0):
        return f"{misfit} it names {len(blocks)} layers, and they hold {depth}."
    return None


def unloadable(checkpoint: Checkpoint, error: Exception, method: str | None = None) -> InputError:
    """The message for whatever a library raised. `method` is how the checkpoint is quantised."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        cause = "It does not fit in memory. Try --quantize, a smaller --dtype, or --device-map auto."
    elif damage := _damage(checkpoint):
        return InputError(f"Cannot load the model {checkpoint.name!r}: {damage}")
    elif isinstance(error, ImportError):
        cause = f"It is quantised with {method}, which needs" if method else "It needs"
        cause += " a package that is not installed."
    elif isinstance(error, OSError):
        cause = _HOW_TO_NAME
    elif checkpoint.location[1]:
        cause = "It must be a whole GGUF file, of an architecture that transformers reads in that form."
    elif method:
        cause = f"It is quantised with {method}, which could not be set up here."
    else:
        cause = _HOW_TO_NAME
    return InputError(
        f"Cannot load the model {checkpoint.name!r}. {cause} ({first_line(error) or type(error).__name__})"
    )


def _damage(checkpoint: Checkpoint) -> str | None:
    """The first of a model's files that was not wholly downloaded."""
    folder, gguf = checkpoint.folder(), checkpoint.location[1]
    if folder is None:
        return None
    whole = [*folder.glob("*.safetensors")] or [*folder.glob("*model*.bin")]
    others = [file for pattern in _READ_TOO for file in folder.glob(pattern)]
    for file in [folder / gguf] if gguf else sorted([*whole, *others]):
        with suppress(OSError), file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
            try:
                if file.suffix == ".safetensors":
                    safe_open(file, "pt")
                elif file.suffix == ".bin":
                    torch.load(file, map_location="meta", weights_only=True)
                elif file.suffix == ".json":
                    json.loads(file.read_bytes())
            except Exception:  # each reader has its own, and torch's has several
                return f"{file.name} is cut short or damaged. Download or copy it again."
    return None
