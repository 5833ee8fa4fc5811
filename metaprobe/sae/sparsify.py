"""SAEs from EleutherAI's sparsify, as sae-lens objects.

sae-lens has a converter too, but it guesses the site from a few names, and in 6.57 it encodes without `b_dec`.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from metaprobe.errors import InputError

CONFIG, WEIGHTS = "cfg.json", "sae.safetensors"
_RUN = "config.json"  # of the training run, beside the folders of its SAEs
_REFUSED = {
    "transcode": "is a transcoder, which does not rebuild its own input",
    "skip_connection": "has a skip connection, so its latents do not carry the whole reconstruction",
    "signed": "picks its latents by absolute value, which sparsify itself no longer does",
}


def is_sparsify(folder: Path) -> bool:
    """sae-lens gives its configuration the same file name, and always writes `d_sae` there."""
    return "d_sae" not in _read(folder / CONFIG)


def download(repository: str, hookpoint: str) -> Path | None:
    """The folder of one SAE of a hub repository, or None if it is not sparsify's."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(repository, f"{hookpoint}/{CONFIG}")).parent
    if not is_sparsify(folder):
        return None
    hf_hub_download(repository, f"{hookpoint}/{WEIGHTS}")
    with suppress(EntryNotFoundError):
        hf_hub_download(repository, _site_folder(Path(hookpoint)).with_name(_RUN).as_posix())
    return folder


def convert(folder: Path, *_: Any, **__: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration and weights of the same SAE in sae-lens, for its `load_from_disk`."""
    from sae_lens import TopKSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    site = _site_folder(folder.absolute())
    run = _read(site.with_name(_RUN)) if site.with_name(_RUN).exists() else {}
    config = _read(folder / CONFIG)
    for option, fault in _REFUSED.items():
        if config.get(option) or run.get(option):  # older releases kept `transcode` with the run
            raise InputError(f"it {fault}.")
    if (activation := config.get("activation", "topk")) != "topk":
        raise InputError(f"its activation is {activation!r}, and only sparsify's 'topk' can be used.")

    weights = load_file(folder / WEIGHTS)
    size, width = weights["W_dec"].shape if "W_dec" in weights else (0, 0)
    shapes = {"encoder.weight": (size, width), "encoder.bias": (size,), "W_dec": (size, width), "b_dec": (width,)}
    if (held := {name: tuple(tensor.shape) for name, tensor in weights.items()}) != shapes:
        raise InputError(f"{WEIGHTS} should hold {', '.join(shapes)}, of sizes that agree. It holds {held}.")
    if type(k := config.get("k")) is not int or not 1 <= k <= size:
        raise InputError(f"k in {CONFIG} must be a whole number from 1 to {size}, not {k!r}.")

    metadata = SAEMetadata(hook_name=site.name, model_name=run.get("model"), prepend_bos=False)
    converted = TopKSAEConfig(d_in=width, d_sae=size, k=k, apply_b_dec_to_input=True, metadata=metadata)
    encoder = {"W_enc": weights.pop("encoder.weight").T.contiguous(), "b_enc": weights.pop("encoder.bias")}
    return converted.to_dict(), weights | encoder


def _site_folder(folder: Path) -> Path:
    """The folder that is named after the module that the SAE reads. A run of several seeds has one more level."""
    return folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a JSON object ({error}).") from error
