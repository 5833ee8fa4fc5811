import pytest
import torch

from metaprobe.sae.train import Recipe, train_sae
from tests import tiny


@pytest.mark.slow
def test_planted_atoms_are_recovered_at_the_activations_own_scale_beside_a_sink():
    generator = torch.Generator().manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(24, tiny.WIDTH, generator=generator), dim=1)
    picked = torch.randint(24, (4000, 2), generator=generator)
    x = 30 + (atoms[picked] * (100 + 100 * torch.rand(4000, 2, 1, generator=generator))).sum(1)
    sinks = torch.full((40, tiny.WIDTH), 1e4)
    sae = train_sae(tiny.model(), "resid_post", 1, torch.cat([x[:3000], sinks]), x[3000:3500], Recipe(48, 2, 900), 0)
    held_out = x[3500:]
    assert (held_out - sae.reconstruct(held_out)).square().sum() < 0.15 * (held_out - x.mean(0)).square().sum()
    assert (atoms @ sae.directions(range(48)).T).amax(1).median() > 0.95
