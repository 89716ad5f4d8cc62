"""Wide ReLU networks through their neural tangent kernel, and what privacy costs them."""

from ._ball import Ball
from ._empirical import empirical_kernel
from ._least import LeastLoss, least_loss
from ._limit import infinite_width_kernel
from ._linear import linearize
from ._network import ReLUNetwork
from ._orders import excess_risk_order, noise_order, width_advice
from ._private import projected_dp_sgd
from ._regression import kernel_regression
from ._train import Trained, projected_sgd

__all__ = [
    "Ball",
    "LeastLoss",
    "ReLUNetwork",
    "Trained",
    "empirical_kernel",
    "excess_risk_order",
    "infinite_width_kernel",
    "kernel_regression",
    "least_loss",
    "linearize",
    "noise_order",
    "projected_dp_sgd",
    "projected_sgd",
    "width_advice",
]
