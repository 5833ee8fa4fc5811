"""Entities and an SAE for the models of `planted`. Latent 0 is doubt, latent 1 its opposite, and the rest is noise."""

import numpy as np
import pandas as pd
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

from tests import planted

UNKNOWN, KNOWN, SET, SIZE = 0, 1, 8, 128
CORPUS = [" ".join(np.random.default_rng(i).choice([*planted.COLOURS, "know", "indeed"], 12)) for i in range(24)]


def entities(subject):
    """The model gives one colour whatever is asked, so it gets both attributes right or neither."""
    rows = [(item.subject, ["gem", "bird"][i % 2], *item.answers * 2) for i, item in enumerate(subject.task)]
    return pd.DataFrame(rows, columns=["entity", "type", "colour", "shade"])


def sae(layer=planted.LAYER, **metadata):
    about = SAEMetadata(**{"hook_name": f"blocks.{layer}.hook_resid_post"} | metadata)
    module = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=planted.WIDTH, d_sae=SIZE, metadata=about))
    rows = torch.randn(SIZE, planted.WIDTH, generator=torch.Generator().manual_seed(0))
    rows[:, : planted.NOISE] = 0
    rows[UNKNOWN], rows[KNOWN] = planted.SIGNAL, -planted.SIGNAL
    module.W_dec.data = torch.nn.functional.normalize(rows, dim=1)
    module.W_enc.data = module.W_dec.data.T.contiguous()
    module.b_enc.data.fill_(-0.01)
    return module


def spread(dimension=planted.DOUBT):
    """An SAE whose first `SET` latents share that dimension, half on each side of zero. Each reads some noise too."""
    module = sae()
    axis, signs = torch.eye(planted.WIDTH)[dimension], torch.tensor([1.0, -1.0]).repeat(SET // 2)[:, None]
    module.W_enc.data[:, :SET] = (signs * axis + 0.3 * module.W_dec.data[-SET:]).T
    module.W_dec.data[:SET] = signs * axis / (SET // 2)
    return module
