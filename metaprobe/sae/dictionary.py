"""A sae-lens SAE, with what its metadata says about where and how to apply it."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from scipy import sparse
from torch import Tensor

from metaprobe.engine.model import Model
from metaprobe.errors import InputError, first_line
from metaprobe.sae import sparsify
from metaprobe.sae.hook_names import locate

_NORMALISATIONS = ("none", "layer_norm", "constant_norm_rescale")  # those that sae-lens applies to each row itself
_SCALER = "activation_scaler.json"  # where a checkpoint of sae-lens's trainer keeps its norm scaling
_ROWS = 512  # encoded at once: a dense batch of a million latents must fit in memory


class SAE:
    """Takes and returns the model's raw activations. Make one with `mp.load_sae`; `.module` is the sae-lens object."""

    def __init__(self, module: Any, name: str, model: Model) -> None:
        self.module, self.name = module, name
        about = module.cfg.metadata
        if hasattr(module.cfg, "d_out"):
            raise InputError(f"{name} is a transcoder, which does not rebuild its own input. Give an SAE.")
        if about.hook_head_index is not None:
            raise InputError(f"The SAE {name} reads one attention head, and only a whole site can be used.")
        try:
            self.site, self.layer = locate(str(about.hook_name), model)
        except InputError as error:
            raise InputError(f"The SAE {name} reads {about.hook_name!r}. {error}") from None
        if module.cfg.d_in != model.width:
            raise InputError(f"The SAE {name} has width {module.cfg.d_in}, but {model.name} has width {model.width}.")
        if module.cfg.normalize_activations not in _NORMALISATIONS:
            raise InputError(
                f"The SAE {name} was trained on rescaled activations ({module.cfg.normalize_activations}), and the "
                "scale is not in its weights. Load it with sae-lens, fold the scale in, as with its "
                ".fold_activation_norm_scaling_factor(factor), and save it again."
            )
        self.size = int(module.cfg.d_sae)
        # TransformerLens centres what blocks write only where a LayerNorm would remove the mean anyway.
        asked = (about.model_from_pretrained_kwargs or {}).get("center_writing_weights")
        self.centred = bool(asked) and any(isinstance(m, torch.nn.LayerNorm) for m in model.module.modules())
        tokenizer = model.tokenizer
        missing = about.prepend_bos and tokenizer.bos_token and tokenizer("a").input_ids[0] != tokenizer.bos_token_id
        self.lead: str = tokenizer.bos_token if missing else ""  # what plain text must start with
        self.made_for: str | None = about.model_name

    def __repr__(self) -> str:
        return f"SAE({self.name!r}, site={self.site!r}, layer={self.layer}, latents={self.size})"

    @torch.no_grad()
    def encode(self, x: Float[Tensor, "item width"]) -> Float[Tensor, "item latent"]:
        """Each latent's activation on each row of `x`."""
        latents: Tensor = self.module.encode((x.float().cpu() - self._offset(x)).to(self.module.W_dec.device))
        return latents.to_dense().float().cpu()

    def encode_sparse(self, x: Float[Tensor, "item width"]) -> sparse.csr_array:
        """As `encode`, in a sparse matrix, for many rows."""
        return sparse.vstack([sparse.csr_array(self.encode(rows).numpy()) for rows in x.split(_ROWS)], format="csr")

    def reconstruct(self, x: Float[Tensor, "item width"]) -> Float[Tensor, "item width"]:
        """`x` after encoding and decoding."""
        return torch.cat([self._decode(self.encode(rows)) + self._offset(rows) for rows in x.split(_ROWS)])

    def shift(
        self, x: Float[Tensor, "item width"], latent: int | Sequence[int] | slice, value: float | Tensor
    ) -> Float[Tensor, "item width"]:
        """What to add to `x` to set a `latent` to `value`, keeping the others and the reconstruction error.

        Several latents take one value, or `[item, latent]` of them.
        """
        before = self._decode(self.encode(x))
        latents = self.encode(x)  # a normalising SAE decodes once for each encoding
        latents[:, latent] = value
        return self._decode(latents) - before

    def directions(self, latents: Sequence[int]) -> Float[Tensor, "latent width"]:
        """The decoder rows of `latents`, at unit length."""
        return torch.nn.functional.normalize(self.module.W_dec[list(latents)].detach().float().cpu(), dim=1)

    def link(self, latent: int) -> str | None:
        """The Neuronpedia page of `latent`, if the SAE has one."""
        page = self.module.cfg.metadata.neuronpedia_id
        return f"https://www.neuronpedia.org/{page}/{latent}" if page else None

    def save(self, folder: str | Path) -> Path:
        """Write the SAE to `folder` in sae-lens's format."""
        return Path(self.module.save_model(folder)[0]).parent

    @torch.no_grad()
    def _decode(self, latents: Tensor) -> Tensor:
        decoded: Tensor = self.module.decode(latents.to(self.module.W_dec))
        return decoded.float().cpu()

    def _offset(self, x: Tensor) -> Tensor | float:
        return x.float().mean(-1, keepdim=True).detach().cpu() if self.centred else 0.0


def load_sae(source: Any, model: Model) -> SAE:
    """Load a sparse autoencoder, and check its width and layer against `model`.

    `source` is a sae-lens folder or object, a sparsify folder, a run folder that holds an SAE, or a published one:
    sae-lens's `release:id`, or `owner/repository:folder` on the hub.
    """
    if not isinstance(source, str | Path):
        return SAE(source.module, source.name, model) if isinstance(source, SAE) else SAE(source, "in memory", model)
    folder, name = Path(source).expanduser(), str(source)
    release, _, sae_id = name.partition(":")
    if not folder.is_dir() and not sae_id:
        raise InputError(f"There is no SAE folder {name}. Name a published one as release:id.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\s*This SAE has non-empty")  # about centring, which `SAE` does
            module = _from_folder(folder) if folder.is_dir() else _published(release, sae_id)
    except Exception as error:  # sae-lens's loaders raise many kinds
        raise InputError(f"Cannot load the SAE {name}: {first_line(error)}") from error
    return SAE(module.to(model.describe()["device"]).eval(), name, model)


def _from_folder(folder: Path) -> Any:
    import sae_lens

    folder = folder / "sae" if (folder / "sae").is_dir() else folder
    if not (folder / sparsify.CONFIG).exists():
        inside = ", ".join(sorted(path.parent.name for path in folder.glob(f"*/{sparsify.CONFIG}")))
        raise InputError(f"it holds no {sparsify.CONFIG}." + (f" Give one of its folders: {inside}." if inside else ""))
    if sparsify.is_sparsify(folder):
        return sae_lens.SAE.load_from_disk(folder, converter=sparsify.convert)
    module = sae_lens.SAE.load_from_disk(folder, dtype="float32")
    unfolded = module.cfg.normalize_activations == "expected_average_only_in" and (folder / _SCALER).exists()
    if unfolded and (factor := json.loads((folder / _SCALER).read_bytes())["scaling_factor"]):
        module.fold_activation_norm_scaling_factor(factor)
    return module


def _published(release: str, sae_id: str) -> Any:
    import sae_lens

    if "/" in release and (folder := sparsify.download(release, sae_id)):
        return _from_folder(folder)
    return sae_lens.SAE.from_pretrained(release, sae_id, dtype="float32")
