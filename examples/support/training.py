"""Private training through ``lsops.privacy.PrivateRun``, and evaluation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import lsops

from .data import Split

DELTA = 1e-5


@dataclass(frozen=True)
class Outcome:
    lr: float
    noise_multiplier: float
    epsilon: float  # spent
    step_seconds: float  # the mean wall-clock time from drawing a batch to the update


def accuracy(model: nn.Module, split: Split) -> float:
    """The share of right answers, in percent."""
    with torch.no_grad():
        guesses = torch.cat([model(images).argmax(1) for images in split.images.split(500)])
    return 100 * int((guesses == split.labels).sum()) / len(split)


def loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """One cross entropy for each image."""
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels, reduction="none")


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """A whole number, so that a curve has a point after each epoch. The rate is one over this."""
    return math.ceil(examples / batch_size)


def suggested_lr(sigma: float, noise_std: float, steps: int) -> float:
    """A first rate for softmax regression, from public numbers only; see docs/choosing-sigma.md.

    It fixes how far the noise alone moves a weight in the whole run. ``noise_std`` is that of the
    mean gradient, before smoothing.
    """
    return 0.12 / (noise_std * math.sqrt(steps * lsops.variance_factor(sigma)))


def train_private(
    model: nn.Module,
    split: Split,
    *,
    sigma: float,
    lr: float | None,
    epsilon: float,
    epochs: int,
    batch_size: int,
    delta: float = DELTA,
    max_grad_norm: float = 1.0,
    adam: bool = False,
    groups: Sequence[dict[str, Any]] | None = None,
    seed: int | None = None,
    after_epoch: Callable[[], object] = lambda: None,
) -> Outcome:
    """Train in place, with a rate that falls to zero.

    ``lr=None`` takes ``suggested_lr``. ``groups`` are the optimizer's param groups, if the model
    needs more than a sigma. A seed makes the run repeatable, and so not private.
    """
    per_epoch = steps_per_epoch(len(split), batch_size)
    batch_size = len(split) // per_epoch
    plan = lsops.privacy.Plan(
        epsilon=epsilon,
        delta=delta,
        batch_size=batch_size,
        size=batch_size * per_epoch,  # for a rate of exactly 1 / per_epoch
        steps=epochs * per_epoch,
        max_grad_norm=max_grad_norm,
    )
    kind = lsops.optim.LSAdam if adam else lsops.optim.LSSGD
    optimizer = kind(groups or model.parameters(), sigma=sigma)
    noise = lsops.NoiseStream(seed)
    run = lsops.privacy.PrivateRun(model, optimizer, split.dataset(), loss, plan, noise=noise)
    if lr is None:
        lr = suggested_lr(sigma, run.noise_multiplier * max_grad_norm / batch_size, len(run))
    for group in optimizer.param_groups:
        group["lr"] = lr
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(run))

    device = split.images.device
    seconds, start = 0.0, _clock(device)
    for step in run:
        seconds += _clock(device) - start
        scheduler.step()
        if step % per_epoch == 0:
            after_epoch()
        start = _clock(device)
    return Outcome(lr, run.noise_multiplier, run.report().epsilon, seconds / len(run))


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
