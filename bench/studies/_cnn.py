"""Tramer and Boneh's tanh network, trained privately from scratch.

The pixels' range, the clip bound and the momentum are theirs (arXiv:2011.11660).
"""

from typing import Any

import torch
from torch import nn

import lsops
from examples.support import models
from examples.support.data import SCALE, SHIFT, Split
from examples.support.training import accuracy, train_private

from ._context import Context

MAX_GRAD_NORM = 0.1
MOMENTUM = 0.9


def unit_pixels(split: Split) -> Split:
    """The same images with pixels from 0 to 1."""
    return Split((split.images * SCALE + SHIFT) / 255, split.labels)


def param_groups(model: nn.Module, spatial: bool) -> list[dict[str, Any]]:
    """Every tensor as a flat ring, or with ``spatial`` only the axes that run across the image."""
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if spatial:
        groups = lsops.optim.spatial_groups(model, next(model.parameters()).new_zeros(1, 1, 28, 28))
    return [{**group, "momentum": MOMENTUM} for group in groups]


def train(
    context: Context,
    *,
    run: int | None,
    epsilon: float,
    epochs: int,
    batch_size: int,
    lr: float,
    sigma: float = 0.0,
    spatial: bool = False,
) -> dict[str, float]:
    """The test accuracy after training on every image; for ``run=None``, validation accuracy."""
    data = context.data
    fit, held_out = (data.fit, data.validation) if run is None else (data.train, data.test)
    seed = context.seed_for("cnn", run)  # methods share their start, their batches and their noise
    torch.manual_seed(seed)
    # A CPU pools several times faster with the channels last.
    model = models.tanh_cnn().to(context.device, memory_format=torch.channels_last)
    outcome = train_private(
        model,
        unit_pixels(fit),
        sigma=sigma,
        lr=lr,
        epsilon=epsilon,
        epochs=epochs,
        batch_size=batch_size,
        max_grad_norm=MAX_GRAD_NORM,
        groups=param_groups(model, spatial),
        seed=seed,
    )
    return {
        "accuracy": accuracy(model, unit_pixels(held_out)),
        "epsilon": outcome.epsilon,
        "noise_multiplier": outcome.noise_multiplier,
    }
