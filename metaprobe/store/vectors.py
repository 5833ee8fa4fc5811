"""One vector, in a file that another tool wrote."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from metaprobe.errors import InputError

_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": lambda path: torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32, casting="same_kind")),
    ".safetensors": load_file,
    ".pt": lambda path: torch.load(path, map_location="cpu", weights_only=True),
}


def is_vector_file(source: str | Path) -> bool:
    """Whether it names a tensor file, other than the one of a saved direction."""
    path = Path(source).expanduser()
    saved = path.name == "direction.safetensors" and path.with_suffix(".json").exists()
    return path.suffix.lower() in _READERS and not saved and not path.is_dir()


def read_vector(source: str | Path) -> torch.Tensor:
    """The file's one vector, which may be the only entry of a dictionary and may have dimensions of size 1."""
    path = Path(source).expanduser()
    try:
        held = _READERS[path.suffix.lower()](path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not plain tensors, and anything else could run code as it loads. Save the vector alone, with "
            "torch.save(tensor, FILE)."
        ) from error
    except Exception as error:  # each reader has its own ways to fail on a damaged file
        raise InputError(f"{path} cannot be read as a {path.suffix} file: {error}") from error
    if isinstance(held, dict):
        if len(held) != 1:
            names = ", ".join(map(str, list(held)[:5]))
            raise InputError(f"{path} holds {len(held)} entries ({names}). Save the one vector to steer with.")
        (held,) = held.values()
    if not isinstance(held, torch.Tensor) or held.squeeze().ndim != 1:
        what = f"a tensor of shape {tuple(held.shape)}" if isinstance(held, torch.Tensor) else type(held).__name__
        raise InputError(f"{path} holds {what}, and a direction is one vector. Save the one layer's row.")
    return held.squeeze()
