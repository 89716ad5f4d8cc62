"""The optimizers' step alone, on gradients that are already there."""

import pytest
import torch
from opacus.optimizers import DPOptimizer

import lsops
from bench.shapes import RESNETS
from examples.support import models

PRIVATE = {
    "logistic regression": (models.logistic, 256),
    "LeNet-5": (models.lenet5, 256),
    "MLP": (models.mlp, 64),
    "ResNet-18": (None, 64),
}


def parameters(shapes, device):
    return [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]


@pytest.mark.parametrize("contender", ["lsops", "fused SGD"])
@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("model", RESNETS)
def test_step(timed, device, model, momentum, contender):
    params = parameters(RESNETS[model], device)
    for param in params:
        param.grad = torch.randn_like(param)
    if contender == "lsops":
        optimizer = lsops.optim.LSSGD(params, momentum=momentum)
    else:
        optimizer = torch.optim.SGD(params, momentum=momentum, fused=True)
    timed(f"LSSGD.step, {model}{', momentum' if momentum else ''}", contender, optimizer.step)


@pytest.mark.parametrize("contender", ["lsops", "Opacus", "one read"])
@pytest.mark.parametrize("model", PRIVATE)
def test_private_step(timed, device, model, contender):
    build, batch = PRIVATE[model]
    shapes = RESNETS[model] if build is None else [p.shape for p in build().parameters()]
    params = parameters(shapes, device)
    work = f"DPLSSGD.step, {model}, batch {batch}"
    if contender == "one read":
        everything = torch.ones(batch * sum(param.numel() for param in params), device=device)
        timed(work, contender, everything.sum)
        return

    samples = [torch.empty(batch, *shape, device=device).uniform_(-1, 1) for shape in shapes]
    privacy = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": batch}
    if contender == "lsops":
        optimizer = lsops.privacy.DPLSSGD(params, **privacy)
    else:
        optimizer = DPOptimizer(torch.optim.SGD(params, fused=True), **privacy)

    def backward():
        optimizer.zero_grad(set_to_none=True)
        for param, sample in zip(params, samples, strict=True):
            param.grad_sample = sample.detach()

    timed(work, contender, optimizer.step, backward)
