"""The optimizers' step alone, on gradients that are already there."""

import functools

import pytest
import torch
from opacus.optimizers import DPOptimizer

import lsops
from bench.shapes import RESNETS
from examples.support import models
from lsops.optim._feed import Feed

SGD_VARIANTS = {
    "layerwise=False": {"layerwise": False},
    "channels_last, momentum": {"momentum": 0.9},
    "order 2": {"order": 2},
    "order 3": {"order": 3},
}
PRIVATE = {
    "logistic regression": (models.logistic, 256),
    "LeNet-5": (models.lenet5, 256),
    "MLP": (models.mlp, 64),
    "ResNet-18": (None, 64),
}


def parameters(shapes, device):
    return [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]


def with_gradients(shapes, device, channels_last=False):
    params = parameters(shapes, device)
    for param in params:
        if channels_last and param.ndim == 4:
            param.data = param.data.contiguous(memory_format=torch.channels_last)
        param.grad = torch.randn_like(param)
    return params


@pytest.mark.parametrize("contender", ["lsops", "fused SGD"])
@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("model", RESNETS)
def test_step(timed, device, model, momentum, contender):
    params = with_gradients(RESNETS[model], device)
    if contender == "lsops":
        optimizer = lsops.optim.LSSGD(params, momentum=momentum)
    else:
        optimizer = torch.optim.SGD(params, momentum=momentum, fused=True)
    timed(f"LSSGD.step, {model}{', momentum' if momentum else ''}", contender, optimizer.step)


@pytest.mark.parametrize("contender", ["lsops", "fused SGD"])
@pytest.mark.parametrize("variant", SGD_VARIANTS)
def test_sgd_variants(timed, device, variant, contender):
    options = SGD_VARIANTS[variant]
    if contender == "lsops":
        params = with_gradients(RESNETS["ResNet-18"], device, "channels_last" in variant)
        optimizer = lsops.optim.LSSGD(params, **options)
    else:  # on contiguous tensors, where it is fastest
        params = with_gradients(RESNETS["ResNet-18"], device)
        optimizer = torch.optim.SGD(params, momentum=options.get("momentum", 0), fused=True)
    timed(f"LSSGD.step, ResNet-18, {variant}", contender, optimizer.step)


@pytest.mark.parametrize("contender", ["lsops", "fused Adam"])
@pytest.mark.parametrize("source", ["", ", noise", ", noise, .grad kept"])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_step(timed, device, name, source, contender):
    params = with_gradients(RESNETS["ResNet-18"], device)
    if contender != "lsops":
        step = getattr(torch.optim, name)(params, fused=True).step
    elif not source:
        step = getattr(lsops.optim, f"LS{name}")(params).step
    else:  # all that a private step does once it has its clipped sums
        stream = lsops.NoiseStream(device=device)
        sums, streams = {p: p.grad for p in params}, {stream.device: stream.state}
        feed = Feed(sums, 1 / 64, streams, noise_scale=1.0, keep_grad="kept" in source)
        step = functools.partial(getattr(lsops.optim, f"LS{name}")(params).step_from, feed)
    timed(f"LS{name}.step, ResNet-18{source}", contender, step)


@pytest.mark.parametrize("contender", ["lsops", "independent"])
@pytest.mark.parametrize("name", ["LSSGD", "LSAdam"])
def test_correlated_step(timed, device, name, contender):
    params, stream = with_gradients(RESNETS["ResNet-18"], device), lsops.NoiseStream(device=device)
    sums, streams = {p: p.grad for p in params}, {stream.device: stream.state}
    feed = Feed(sums, 1 / 64, streams, noise_scale=1.0, lag=(contender == "lsops") << 34)
    step = functools.partial(getattr(lsops.optim, name)(params).step_from, feed)
    timed(f"{name}.step, ResNet-18, correlated", contender, step)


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
