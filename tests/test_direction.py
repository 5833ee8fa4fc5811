import numpy as np
import pytest
import torch

import metaprobe as mp

X = torch.from_numpy(np.random.default_rng(0).standard_normal((120, 8))).float()


def test_scale_and_gap_on_a_worked_example():
    x = torch.tensor([[3.0, 4], [6, 8], [0, 5], [0, 0]])
    found = mp.Direction([2.0, 0], 0).measured(x, np.array([True, True, False, False]))
    assert (found.vector.tolist(), found.norm, found.mean, found.gap) == ([1, 0], 5, 2.25, 4.5)


def test_shuffled_controls_are_unit_vectors_that_lie_where_the_data_vary():
    x = 100 + X * torch.tensor([10.0, 1, 1, 1, 0, 0, 0, 0])
    shuffled = mp.Direction(X[0], 0).measured(x, np.arange(120) < 30).shuffled
    assert shuffled.norm(dim=1).numpy() == pytest.approx(1)
    assert shuffled[:, 4:].abs().max() < 1e-4 and shuffled[:, 0].abs().median() > 0.9
    assert 0.35 < (shuffled[:, 0] > 0).float().mean() < 0.65


def test_labels_that_follow_groups_are_shuffled_by_group():
    """Dimension 0 is as variable as the others, but a fit to group labels sees ten times the noise there."""
    groups, x = np.arange(120) // 10, X.clone()
    x[:, 0] = X[groups, 0] / X[groups, 0].std()
    direction, labels = mp.Direction(X[0], 0), groups % 2 == 0
    by_item, by_group = (direction.measured(x, labels, groups=g).shuffled[:, 0].square().mean() for g in (None, groups))
    assert by_item < 0.2 < 0.35 < by_group


def test_pairs_with_one_label_of_each_kind_are_shuffled_too():
    labels = np.arange(120) % 2 == 0
    x = X + 5 * torch.from_numpy(labels)[:, None] * torch.eye(8)[0]
    shuffled = mp.Direction(X[0], 0).measured(x, labels, groups=np.arange(120) // 2).shuffled
    assert 0.35 < (shuffled[:, 0] > 0).float().mean() < 0.65


@pytest.mark.parametrize("vector", [[0.0, 0.0], [1.0, float("nan")], [[1.0, 2.0]]])
def test_a_vector_with_no_direction_is_refused(vector):
    with pytest.raises(mp.InputError, match="one finite, non-zero vector"):
        mp.Direction(vector, 0)
