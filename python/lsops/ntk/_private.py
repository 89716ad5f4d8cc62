"""Projected DP-SGD and DP-LSSGD. ``lsops.privacy`` samples, clips, adds noise and accounts."""

from collections.abc import Iterator
from typing import Any, cast

from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .. import _checks
from .._noise import NoiseStream
from ..privacy import PrivacyEngine
from ._data import checked_batch_size, checked_targets
from ._linear import LayerwiseLinearized
from ._network import is_plain
from ._orders import check_delta
from ._train import Callback, Descent, Trained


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
        grad_sample_mode: ``"ghost"``, ``"hooks"`` or ``"functorch"``. None takes ghost clipping
            for a ``ReLUNetwork`` or its linearization, and hooks otherwise.
        secure_mode: As for ``PrivacyEngine``.
        seed: For tests and studies only: whoever knows it can subtract the noise.
        callback: The model that it gets may hold raw traces of the batch; release only weights.
    """
    if (epsilon is None) == (noise_multiplier is None):
        raise ValueError(
            "give exactly one of epsilon and noise_multiplier, "
            f"got {epsilon!r} and {noise_multiplier!r}"
        )
    delta = check_delta(delta)
    if grad_sample_mode is None:
        known = is_plain(module) or type(module) is LayerwiseLinearized
        grad_sample_mode = "ghost" if known else "hooks"
    _checks.choice("grad_sample_mode", grad_sample_mode, ("ghost", "hooks", "functorch"))
    run = Descent(module, radius, steps, lr, sigma, order, output, seed)
    y = checked_targets(module, x, y)
    batch_size = checked_batch_size(batch_size, len(x))

    # One pass of this loader is the whole run. The engine puts its own sampler in its place.
    sampler = UniformWithReplacementSampler(
        num_samples=len(x), sample_rate=batch_size / len(x), steps=run.steps
    )
    criterion: Any = nn.MSELoss()
    options: dict[str, Any] = {
        "module": run.model,
        "optimizer": run.optimizer,
        "criterion": criterion,
        "data_loader": DataLoader(cast(Dataset[int], range(len(x))), batch_sampler=sampler),
        "max_grad_norm": _checks.positive("max_grad_norm", max_grad_norm),
        "grad_sample_mode": grad_sample_mode,
    }
    noise = None if seed is None else NoiseStream(seed, device=x.device)
    engine = PrivacyEngine(secure_mode=secure_mode, noise=noise)
    if noise_multiplier is not None:
        parts = engine.make_private(noise_multiplier=noise_multiplier, **options)
    else:
        target = _checks.positive("epsilon", epsilon)
        parts = engine.make_private_with_epsilon(
            target_epsilon=target, target_delta=delta, epochs=1, **options
        )
    model, optimizer, batches = parts[0], parts[1], parts[-1]
    if grad_sample_mode == "ghost":
        criterion = parts[2]
    optimizer.expected_batch_size = batch_size  # exactly, not as the rate rounds

    def losses() -> Iterator[Tensor]:
        for batch in batches:
            yield criterion(model(x[batch]).reshape(-1), y[batch]) / 2

    run.descend(optimizer, losses(), callback)
    return Trained(run.result(), engine.get_epsilon(delta), float(optimizer.noise_multiplier))
