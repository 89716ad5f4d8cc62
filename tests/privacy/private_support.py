"""Small private training set-ups, and plain-torch references for them."""

import warnings
from types import SimpleNamespace

import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lsops
import reference
from lsops.privacy import PrivacyEngine, PrivateOptimizer

MODES = ["one_pass", "hooks"]
MECHANISMS = ["gaussian", "laplace"]
STRATEGIES = ["noise_then_smooth", "smooth_then_noise"]


def parameters(*shapes, dtype=torch.float32, device="cpu"):
    return [nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in shapes]


def private(inner, **options):
    defaults = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "expected_batch_size": 1}
    return PrivateOptimizer(inner, **{**defaults, **options})


def give(params, samples):
    for param, piece in zip(params, samples, strict=True):
        param.grad_sample = None if piece is None else piece.detach()


def random_samples(params, batch=5):
    return [torch.randn(batch, *param.shape).to(param) for param in params]


def zero_samples(params, batch=1):
    return [param.new_zeros((batch, *param.shape)) for param in params]


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1).double().cpu() for tensor in tensors])


def clipped_sum(samples, bound, mechanism="gaussian"):
    """The flat float64 sum of the examples, each scaled down to the bound."""
    if isinstance(bound, list):
        pairs = zip(samples, bound, strict=True)
        return torch.cat([clipped_sum([piece], own, mechanism) for piece, own in pairs])
    rows = torch.cat([piece.double().cpu().flatten(1) for piece in samples], dim=1)
    norms = rows.norm(2 if mechanism == "gaussian" else 1, dim=1, keepdim=True)
    return (rows * (bound / (norms + 1e-6)).clamp(max=1)).sum(0)


def smooth_each(samples, sigma, order=1):
    rows = reference.solve(samples.flatten(1), sigma, order).astype(float)
    return torch.from_numpy(rows).reshape(samples.shape)


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))


def dataset(size=40):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(size, 2, 4, 4, generator=generator)
    return TensorDataset(images, torch.randint(3, (size,), generator=generator))


def lssgd(params):
    return lsops.optim.LSSGD(params, lr=0.1, momentum=0.9)


def setup(engine=None, model=None, optimizer=lssgd, loader=None, device="cpu", **options):
    """``make_private`` on the same small model and data every time."""
    torch.manual_seed(0)
    engine = engine or PrivacyEngine()
    model = (network() if model is None else model).to(device)
    options = {"max_grad_norm": 1.0, **options}
    calibrated = "target_epsilon" in options
    if not calibrated:
        options.setdefault("noise_multiplier", 1.0)
    module, optimizer, *criterion, loader = (
        engine.make_private_with_epsilon if calibrated else engine.make_private
    )(
        module=model,
        optimizer=optimizer(model.parameters()),
        data_loader=DataLoader(dataset(), batch_size=8) if loader is None else loader,
        **options,
    )
    return SimpleNamespace(
        engine=engine,
        model=module if isinstance(module, nn.Module) else model,
        hooks=module,
        optimizer=optimizer,
        criterion=criterion[0] if criterion else options.get("criterion", nn.CrossEntropyLoss()),
        loader=loader,
        device=device,
    )


def opacus_engine(**options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Secure RNG")
        return opacus.PrivacyEngine(**options)


def backward(run, batch):
    run.optimizer.zero_grad()
    inputs, targets = (tensor.to(run.device) for tensor in batch)
    run.criterion(run.model(inputs), targets).backward()


def train(run, batches):
    for batch in batches:
        backward(run, batch)
        run.optimizer.step()


def weights(run):
    return flat(run.model.parameters())


def steps_counted(run):
    return sum(steps for _, _, steps in run.engine.accountant.history)
