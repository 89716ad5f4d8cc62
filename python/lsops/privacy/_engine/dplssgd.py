"""The paper's optimizer in one class."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..._noise import NoiseStream
from ...optim._sgd import LSSGD
from .optimizer import PrivateOptimizer


class DPLSSGD(PrivateOptimizer):
    """Differentially private Laplacian smoothing SGD: ``PrivateOptimizer`` around ``LSSGD``.

    The arguments up to ``maximize`` are ``LSSGD``'s, and the rest ``PrivateOptimizer``'s.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float | Tensor = 0,
        dampening: float | Tensor = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        sigma: float | Tensor = 1.0,
        order: int = 1,
        layerwise: bool = True,
        dim: int | Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        boundary: str = "periodic",
        maximize: bool = False,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        mechanism: str = "gaussian",
        strategy: str = "noise_then_smooth",
        secure_mode: bool = False,
        noise: NoiseStream | None = None,
    ) -> None:
        rule = (lr, momentum, dampening, weight_decay, nesterov)
        super().__init__(
            LSSGD(
                params,
                *rule,
                sigma=sigma,
                order=order,
                layerwise=layerwise,
                dim=dim,
                shape=shape,
                boundary=boundary,
                maximize=maximize,
            ),
            noise_multiplier=noise_multiplier,
            max_grad_norm=max_grad_norm,
            expected_batch_size=expected_batch_size,
            loss_reduction=loss_reduction,
            mechanism=mechanism,
            strategy=strategy,
            secure_mode=secure_mode,
            noise=noise,
        )
