"""Many L2 logistic regressions on one matrix, solved together.

Each column has its own training rows, scaling, penalty and stopping point, and is untouched by the others. The
matrix is shared, so a whole layer's folds and penalties cost a few dozen matrix products.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

_NEWTON_STEPS, _CG_STEPS, _HALVINGS = 40, 60, 20


def centred(x: Float[Tensor, "item width"]) -> Float[Tensor, "item width"]:
    """A mere shift, which keeps float32 accurate beside huge activations. One wild test row would drag a mean away."""
    return x - x[:: max(len(x) // 32, 1)].median(0).values


def fit_logistic(
    x: Float[Tensor, "item width"],
    labels: Float[Tensor, " item"],
    masks: Float[Tensor, "item column"],
    c: Float[Tensor, " column"],
    start: Float[Tensor, "width_and_bias column"] | None = None,
    tolerance: float = 2e-3,
) -> tuple[Float[Tensor, "item column"], Float[Tensor, "width_and_bias column"]]:
    """Scikit-learn's objective on features standardised over each column's training rows, by Newton's method.

    Returns every item's logit less the intercept, and the solution, which can `start` the next layer.
    """
    x, y = centred(x), labels[:, None]
    counts = masks.sum(0).clamp(min=1)
    mean, square = x.T @ masks / counts, x.square().T @ masks / counts
    variance = square - mean.square()
    scale = torch.where(variance > 1e-5 * square, variance.rsqrt(), 0)  # a constant feature gets no weight
    penalty = torch.cat([(1 / c).expand(x.shape[1], -1), torch.full_like(c, 1e-6)[None]])

    def forward(w: Tensor) -> Tensor:
        raw = w[:-1] * scale
        return x @ raw + (w[-1] - (raw * mean).sum(0))

    def backward(r: Tensor) -> Tensor:
        total = r.sum(0, keepdim=True)
        return torch.cat([(x.T @ r - mean * total) * scale, total])

    def loss(w: Tensor, z: Tensor) -> Tensor:
        return (masks * (softplus(z) - y * z)).sum(0) + (penalty * w.square()).sum(0) / 2

    w, z = torch.zeros_like(penalty), torch.zeros_like(masks)
    enough = tolerance * backward(masks * (0.5 - y)).norm(dim=0)
    if start is not None:
        w = torch.where(loss(start, forward(start)) < loss(w, z), start, w)
        z = forward(w)
    for _ in range(_NEWTON_STEPS):
        p = z.sigmoid()
        gradient = backward(masks * (p - y)) + penalty * w
        size = gradient.norm(dim=0)
        if not (active := size > enough).any():
            break
        curvature = masks * p * (1 - p)
        # Conjugate gradients, only as far as this step deserves.
        step, residual = torch.zeros_like(w), -gradient * active
        search, energy = residual.clone(), residual.square().sum(0)
        goal = torch.maximum(0.1 * size, enough / 2).square()
        for _ in range(_CG_STEPS):
            if not (going := energy > goal).any():
                break
            bent = backward(curvature * forward(search)) + penalty * search
            length = torch.where(going, energy / (search * bent).sum(0), 0)
            step, residual = step + length * search, residual - length * bent
            energy, before = residual.square().sum(0), energy
            search = torch.where(going, residual + energy / before * search, 0)
        move, length, current = forward(step), torch.ones_like(c), loss(w, z)
        for _ in range(_HALVINGS):
            if not (worse := loss(w + length * step, z + length * move) > current * (1 + 1e-6)).any():
                break
            length = torch.where(worse, length / 2, length)
        w, z = w + length * step, z + length * move
    return z - w[-1], w
