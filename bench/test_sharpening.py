"""A run's whole iteration on the tanh CNN, with and without sharpening."""

import pytest
import torch
from torch.utils.data import TensorDataset

import lsops
from examples.support import models, training


@pytest.mark.parametrize("contender", ["lsops", "not sharpened"])
@pytest.mark.parametrize("batch", [256, 2048])
def test_sharpened_iteration(timed, device, batch, contender):
    model = models.tanh_cnn().to(device, memory_format=torch.channels_last)
    images = torch.rand(batch, 1, 28, 28, device=device)
    data = TensorDataset(images, torch.randint(10, (batch,), device=device))
    strategy, sigma = ("sharpen", 10) if contender == "lsops" else ("noise_then_smooth", 0)
    groups = lsops.optim.spatial_groups(model, images[:1]) if sigma else model.parameters()
    optimizer = lsops.optim.LSSGD(groups, momentum=0.9, sigma=sigma)
    plan = lsops.privacy.Plan(
        noise_multiplier=1, delta=1e-5, batch_size=batch, steps=10**6, strategy=strategy
    )
    steps = iter(lsops.privacy.PrivateRun(model, optimizer, data, training.loss, plan))
    timed(f"iteration, tanh CNN, batch {batch}, sharpened", contender, lambda: next(steps))
