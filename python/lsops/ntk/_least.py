"""The least loss of a linearized model within a ball.

Gradient steps keep tensor l's offset in the span of the rows' gradients J_l, as J_l^T a_l. With
K_l = J_l J_l^T, it moves the outputs by K_l a_l and has the squared length a_l . K_l a_l. So
projected SGD runs on the coefficients a_l, at a cost that does not depend on the width.

A batch only corrects the gradient of the residuals as they were last seen (SAGA), so its noise
dies out, and a constant rate reaches the optimum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import _checks
from ._data import checked_batch_size, checked_targets, trainable
from ._empirical import MAX_MEMORY, kernel_terms
from ._linear import linearize

_MOMENTUM = 0.9


@dataclass(frozen=True)
class LeastLoss:
    """The least loss lies between ``lower_bound`` and ``loss``, which ``model`` attains."""

    model: nn.Module
    loss: float
    lower_bound: float


def least_loss(
    module: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    radius: float,
    steps: int = 1000,
    batch_size: int | None = None,
    seed: int = 0,
    max_memory: int = MAX_MEMORY,
) -> LeastLoss:
    """The least mean of ``(f(x) - y)^2 / 2`` over ``linearize(module)`` within the ball.

    Not private. It holds one ``len(x)`` by ``len(x)`` kernel for each trainable tensor; for more
    rows than that allows, give ``linearize(module)`` to ``projected_sgd``.

    Args:
        module: Gives one number a row. It is left as it was.
        x: The rows.
        y: One target a row.
        radius: Of each tensor's offset, in the Frobenius norm.
        steps: Of projected SGD with momentum, whose rate follows from the kernel.
        batch_size: Rows a step; None takes them all, which needs the fewest steps.
        seed: Chooses the batches.
        max_memory: As in ``empirical_kernel``.
    """
    radius = _checks.positive("radius", radius)
    steps = _checks.count("steps", steps)
    y = checked_targets(module, x, y)
    batch_size = checked_batch_size(len(x) if batch_size is None else batch_size, len(x))
    generator = torch.Generator().manual_seed(_checks.count("seed", seed, minimum=0))

    kernels = kernel_terms(module, x, None, max_memory, summed=False).double()
    model = linearize(module)
    with torch.enable_grad():
        outputs = model(x).reshape(-1)
    errors = (outputs.detach() - y).double()
    coefficients = _descend(kernels, errors, radius, steps, batch_size, generator)

    for offset, weights in zip(trainable(model).values(), coefficients, strict=True):
        (value,) = torch.autograd.grad(
            outputs, offset, weights.to(y), retain_graph=True, materialize_grads=True
        )
        with torch.no_grad():  # the kernel's rounding may have left it a little outside
            offset.copy_(value * (radius / value.double().norm()).clamp(max=1).to(value))
    with torch.no_grad():
        residuals = (model(x).reshape(-1) - y).double()
    loss = float(residuals.square().mean() / 2)
    return LeastLoss(model, loss, min(loss, _dual_bound(kernels, errors, residuals, radius)))


def _descend(
    kernels: Tensor,  # (tensors, n, n)
    errors: Tensor,  # (n,): the residuals at the centre
    radius: float,
    steps: int,
    batch_size: int,
    generator: torch.Generator,
) -> Tensor:
    """The coefficients, of shape (tensors, n)."""
    n = len(errors)
    whole = batch_size == n
    total = kernels.sum(0)
    # The Frobenius norm bounds the largest eigenvalue, and is close to it for these kernels.
    # A batch adds curvature of its own, which momentum multiplies.
    sampling = total.diagonal().max() * (1 / batch_size - 1 / n) / (1 - _MOMENTUM)
    curvature = float(total.norm() / n + sampling)
    state = ahead = kernels.new_zeros(2, *kernels.shape[:2])  # a_l and K_l a_l
    seen = torch.zeros_like(state)  # each row's last residual r, and K_l r
    for step in range(steps if curvature > 0 else 0):
        batch = slice(None) if whole else torch.randperm(n, generator=generator)[:batch_size]
        change = (errors + ahead[1].sum(0) - seen[0, 0])[batch]
        news = torch.zeros_like(state)
        news[0][:, batch], news[1] = change, change @ kernels[:, batch]
        moved = ahead - (seen / n + news / batch_size) / curvature
        seen += news
        moved *= radius / moved.prod(0).sum(1, keepdim=True).clamp(min=radius**2).sqrt()
        momentum = step / (step + 3) if whole else _MOMENTUM  # Nesterov's
        state, ahead = moved, moved + momentum * (moved - state)
    return state[0]


def _dual_bound(kernels: Tensor, errors: Tensor, residuals: Tensor, radius: float) -> float:
    """Any residual r in the ball has r.v >= errors.v - radius sum_l |J_l^T v|, for every v."""
    reach = (residuals @ kernels @ residuals).clamp(min=0).sqrt().sum()
    margin = float(errors @ residuals - radius * reach)
    return margin**2 / (2 * len(errors) * float(residuals @ residuals)) if margin > 0 else 0.0
