"""Fitted things on disk: `KIND.json` for the description and `KIND.safetensors` for the numbers."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from metaprobe.errors import InputError
from metaprobe.store.runs import writing_to
from metaprobe.store.shards import save_tensors
from metaprobe.store.staging import locked, staged

# The model's fingerprint came with format 2 of a probe and a monitor, and format 3 of a direction. Format 2 of a
# direction adds its band of layers, and format 3 of a monitor its scope and token probes.
FORMATS = {"probe": 2, "monitor": 3, "direction": 3}
T = TypeVar("T")


def save_artifact(
    folder: str | Path, kind: str, fields: Mapping[str, Any], save_beside: Callable[[Path], object] | None = None
) -> Path:
    """Write the artifact to `folder`, with whatever `save_beside` writes: all of it or none."""
    folder = Path(folder).expanduser()
    if (folder / f"{kind}.json").exists():
        raise InputError(f"{folder} already holds a {kind}. Choose another folder.")
    tensors = {name: value.contiguous() for name, value in fields.items() if isinstance(value, Tensor)}
    about = {"format": FORMATS[kind]} | {name: value for name, value in fields.items() if name not in tensors}
    with writing_to(folder), locked(folder), staged(folder, last=f"{kind}.json") as stage:
        save_tensors(stage / f"{kind}.safetensors", tensors)
        (stage / f"{kind}.json").write_text(json.dumps(about, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        if save_beside:
            save_beside(stage)
    return folder


def load_artifact(source: str | Path, kind: str, make: Callable[..., T]) -> T:
    """`source` is the artifact's folder, either of its files, or a run folder that holds it."""
    source = Path(source).expanduser()
    inside = [source / folder / f"{kind}.json" for folder in ("", kind, "probe")]
    places = [source.with_suffix(".json")] if source.is_file() else inside
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"There is no saved {kind} in {source}.")
    try:
        about = json.loads(path.read_bytes())
        if (version := about.pop("format")) > (newest := FORMATS[kind]):
            raise InputError(f"{path} has format {version}, and this version reads up to {newest}. Upgrade metaprobe.")
        return make(**about, **load_file(path.with_suffix(".safetensors")))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, SafetensorError) as error:
        raise InputError(f"{path} is not a readable {kind}: {error}") from error
