"""Projected DP-SGD and DP-LSSGD. A ``PrivateRun`` samples, clips, adds noise and accounts."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .. import _checks
from .._noise import NoiseStream
from ..privacy import Plan, PrivateRun
from ._data import checked_batch_size, checked_targets
from ._linear import for_training
from ._train import Callback, Descent, Trained, row_losses


def projected_dp_sgd(
    module: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    radius: float,
    steps: int,
    batch_size: int,
    lr: float,
    max_grad_norm: float,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    sigma: float = 0.0,
    order: int = 1,
    output: str = "average",
    grad_sample_mode: str | None = None,
    secure_mode: bool = False,
    seed: int | None = None,
    callback: Callback | None = None,
) -> Trained:
    """``projected_sgd`` with Poisson batches, clipped gradients and Gaussian noise.

    The result is (epsilon, delta)-private for one added or removed row, and so are all the
    iterates together: smoothing, projecting and averaging only process the noisy sums. The number
    of rows is taken to be public, and the module's weights must not depend on the rows. The
    arguments not listed here are ``projected_sgd``'s.

    Args:
        batch_size: The expected size: each row joins with chance ``batch_size / len(x)``.
        max_grad_norm: The bound on each row's gradient of ``(f(x) - y)^2 / 2``.
        delta: Between 0 and 1.
        epsilon: What to spend at most. Give either this or ``noise_multiplier``.
        noise_multiplier: The noise's standard deviation, in units of ``max_grad_norm``.
        sigma: 0 gives DP-SGD, and more gives DP-LSSGD.
        grad_sample_mode: Has no effect, since the run chooses how to clip.
        secure_mode: As for ``PrivateRun``.
        seed: For tests and studies only: whoever knows it can subtract the noise.
    """
    descent = Descent(module, radius, steps, lr, sigma, order, output, seed)
    y = checked_targets(descent.model, x, y)  # a pass may leave its row on the module
    plan = Plan(
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        delta=_checks.probability("delta", delta),
        batch_size=checked_batch_size(batch_size, len(x)),
        steps=descent.steps,
        max_grad_norm=_checks.positive("max_grad_norm", max_grad_norm),
    )
    run = PrivateRun(
        descent.model,
        descent.optimizer,
        TensorDataset(x.detach(), y),
        _losses,
        plan,
        noise=NoiseStream(seed),
        secure_mode=secure_mode,
    )
    descent.follow(run, callback)
    return Trained(descent.result(), run.report().epsilon, run.noise_multiplier)


def _losses(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    x, y = batch
    return row_losses(for_training(model, x), y)
