"""Private training through ``lsops.privacy.PrivacyEngine``, and evaluation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import lsops

from .data import Split

DELTA = 1e-5


@dataclass(frozen=True)
class Outcome:
    lr: float
    noise_multiplier: float
    epsilon: float  # spent, by the engine's accountant
    step_seconds: float  # the mean wall-clock time of forward, backward and step


def accuracy(model: nn.Module, split: Split) -> float:
    """The share of right answers, in percent."""
    with torch.no_grad():
        guesses = torch.cat([model(images).argmax(1) for images in split.images.split(500)])
    return 100 * int((guesses == split.labels).sum()) / len(split)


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
    device = split.images.device
    inner = lsops.optim.LSAdam if adam else lsops.optim.LSSGD
    indices: Any = range(len(split))
    engine = lsops.privacy.PrivacyEngine()
    private_model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=inner(groups or model.parameters(), sigma=sigma),
        data_loader=DataLoader(indices, batch_size=batch_size, collate_fn=split.batch),
        target_epsilon=epsilon,
        target_delta=delta,
        epochs=epochs,
        max_grad_norm=max_grad_norm,
        grad_sample_mode="one_pass",
        noise=lsops.NoiseStream(seed, device=device),
    )
    steps = epochs * len(loader)
    if lr is None:
        noise_std = optimizer.noise_multiplier * max_grad_norm / optimizer.expected_batch_size
        lr = suggested_lr(sigma, noise_std, steps)
    for group in optimizer.param_groups:
        group["lr"] = lr
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    seconds = 0.0
    for _ in range(epochs):
        for images, labels in loader:
            images, labels = images.to(device), labels.to(device)
            start = _clock(device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(private_model(images), labels).backward()
            optimizer.step()
            seconds += _clock(device) - start
            scheduler.step()
        after_epoch()
    return Outcome(lr, optimizer.noise_multiplier, engine.get_epsilon(delta), seconds / steps)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
