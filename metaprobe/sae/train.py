"""Training a TopK SAE on captured activations, with sae-lens's trainer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from metaprobe import __version__
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.sae.dictionary import SAE
from metaprobe.store.cache import batch_folder
from metaprobe.store.shards import ShardError, checksum, read_shard, write_shard

BATCH = 256
TASK_SHARE = 1 / 8  # of each batch. The rest is ordinary text
_OUTLIER = 10  # times the median norm: attention sinks, which would take the whole loss


@dataclass(frozen=True)
class Recipe:
    latents: int = 512
    k: int = 16
    steps: int = 1000

    def __post_init__(self) -> None:
        if not 1 <= self.k <= self.latents or self.steps < 1:
            raise InputError("An SAE needs 1 ≤ --sae-k ≤ --sae-latents, and --sae-steps of 1 or more.")


def train_sae(
    model: Model,
    site: str,
    layer: int,
    ordinary: Float[Tensor, "token width"],
    task: Float[Tensor, "row width"],
    recipe: Recipe,
    seed: int,
) -> SAE:
    """The result is cached under a hash of the very activations that it was trained on, so it is never stale."""
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata

    metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_{site}", model_name=model.name, prepend_bos=False)
    config = sae_lens.TopKTrainingSAEConfig(d_in=model.width, d_sae=recipe.latents, k=recipe.k, metadata=metadata)
    about = (checksum(ordinary), checksum(task), recipe, seed, __version__, sae_lens.__version__)
    kept, weights = batch_folder() / f"{xxhash.xxh3_128_hexdigest(repr(about).encode())}.safetensors", None
    with suppress(ShardError):  # missing or damaged: train it
        weights = read_shard(kept) if model.caches else None
    if weights is None:
        with model.bar("Training an SAE", recipe.steps, recipe.steps * recipe.latents * model.width / 3e7) as advance:
            weights = _fit(config, (ordinary, task), recipe.steps, seed, model.describe()["device"], advance)
        with suppress(ShardError):  # a full disk costs only the reuse
            if model.caches:
                write_shard(kept, weights)
    module = sae_lens.SAE.from_dict(config.get_inference_sae_cfg_dict())
    module.load_state_dict(weights)
    return SAE(module.to(model.describe()["device"]), "trained", model)


def _fit(
    config: Any, pools: tuple[Tensor, Tensor], steps: int, seed: int, device: str, advance: Callable[[float], None]
) -> dict[str, Tensor]:
    from sae_lens import TopKTrainingSAE
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training import sae_trainer

    usual = torch.cat(pools).norm(dim=1).median()
    scale = float(config.d_in**0.5 / usual.clamp(min=1e-12))
    ordinary, task = (scale * pool[pool.norm(dim=1) <= _OUTLIER * usual].to(device) for pool in pools)
    sizes = (BATCH - int(TASK_SHARE * BATCH), int(TASK_SHARE * BATCH))

    def batches() -> Iterator[Tensor]:
        while True:
            advance(1)
            yield torch.cat([x[torch.randint(len(x), (n,))] for x, n in zip((ordinary, task), sizes, strict=True)])

    schedule = {"lr": 1e-3, "lr_end": 1e-5, "lr_decay_steps": steps // 3, "dead_feature_window": 200}
    # It has no option to hide its bar, which would garble ours and leave a dead widget in a notebook.
    no_bar = patch.object(sae_trainer, "tqdm", partial(sae_trainer.tqdm, disable=True))
    with torch.random.fork_rng([]), torch.enable_grad(), no_bar:
        torch.default_generator.manual_seed(seed)  # every draw is the CPU's, and a GPU's own state is the user's
        sae = TopKTrainingSAE(config)
        sae.b_dec.data = ordinary.mean(0).cpu()
        sae_trainer.SAETrainer(SAETrainerConfig(steps * BATCH, BATCH, device=device, **schedule), sae, batches()).fit()
    sae.cpu().fold_activation_norm_scaling_factor(scale)
    weights = {name: tensor.detach().clone() for name, tensor in sae.state_dict().items()}
    sae.process_state_dict_for_saving_inference(weights)
    return {name: tensor.contiguous() for name, tensor in weights.items()}
