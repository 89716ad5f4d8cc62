"""Runs a model in one-pass mode, and gives the reference: one backward pass for each example."""

import contextlib
import warnings
from types import SimpleNamespace

import pytest
import torch
from private_support import clipped_sum
from torch import nn
from torch.utils.data import DataLoader

import lsops

SIZE = 5  # the batch size, which the models also use for as many other sizes as they can


class Net(nn.Module):
    """A model from a function of the model and its inputs, and named layers or parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *args, **kwargs):
        return self._forward(self, *args, **kwargs)


def score(output):
    """One loss for each example, in which every element of the output matters."""
    output = getattr(output, "logits", getattr(output, "last_hidden_state", output))
    rows = output.reshape(len(output), -1)
    weights = torch.arange(rows.shape[1], device=rows.device).to(rows).cos() + 0.3
    return ((rows + 0.5).square() * weights).sum(1)


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def rows_of(inputs, rows):
    if isinstance(inputs, dict):
        return {name: tensor[rows] for name, tensor in inputs.items()}
    return [tensor[rows] for tensor in inputs]


def size_of(inputs):
    return len(next(iter(inputs.values() if isinstance(inputs, dict) else inputs)))


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def default_losses(model, inputs):
    return score(call(model, inputs))


def example_gradients(model, inputs, losses=default_losses):
    """For each trainable parameter of a plain model, the examples' gradients."""
    params, found = trainable(model), []
    for index in range(size_of(inputs)):
        loss = losses(model, rows_of(inputs, slice(index, index + 1))).sum()
        grads = torch.autograd.grad(loss, params, materialize_grads=True)
        found.append([grad.to_dense() for grad in grads])
    return [torch.stack(column).double() for column in zip(*found, strict=True)]


def private(
    model, mode="one_pass", data=range(SIZE), batch=SIZE, optimizer=None, collate=None, **options
):
    """A run without noise, whose step leaves the weights alone unless ``optimizer`` is given."""
    engine = lsops.privacy.PrivacyEngine()
    optimizer = optimizer or (lambda params: lsops.optim.LSSGD(params, lr=0, sigma=0))
    module, optimizer, *criterion, loader = engine.make_private(
        module=model,
        optimizer=optimizer(trainable(model)),
        data_loader=DataLoader(data, batch, collate_fn=collate),
        grad_sample_mode=mode,
        **{"noise_multiplier": 0.0, "max_grad_norm": 1.0, **options},
    )
    return SimpleNamespace(
        engine=engine,
        model=module if isinstance(module, nn.Module) else model,
        hooks=module,
        optimizer=optimizer,
        criterion=criterion[0] if criterion else None,
        loader=loader,
    )


@contextlib.contextmanager
def own_batches():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*epsilon does not hold")
        yield


def summed(run):
    return torch.cat([param.summed_grad.flatten().cpu().double() for param in run.optimizer.params])


def clipped(run, inputs, losses=default_losses):
    """The clipped sum of one step on these inputs."""
    run.optimizer.zero_grad()
    each = losses(run.model, inputs)
    (each.mean() if run.optimizer.loss_reduction == "mean" else each.sum()).backward()
    assert all(param.grad is None for param in run.model.parameters())
    with own_batches():
        run.optimizer.step()
    return summed(run)


def assert_exact(model, inputs, losses=default_losses, tolerance=1e-9, **options):
    """The clipped sum is the reference's, for the whole batch, smaller ones and one example."""
    samples = [
        each.flatten(1) if each.ndim > 1 else each[:, None]
        for each in example_gradients(model, inputs, losses)
    ]
    norms = torch.cat(samples, 1).norm(dim=1)
    bound = norms.median().item()
    assert norms.min() < bound < norms.max() or len(norms) < 3
    run = private(model, max_grad_norm=bound, **options)
    for rows in slice(None), slice(1, None), slice(2), slice(1):
        expected = clipped_sum([each[rows] for each in samples], bound)
        if len(samples[0][rows]):
            found = clipped(run, rows_of(inputs, rows), losses)
            assert (found - expected).norm() <= tolerance * bound
    return run


def assert_refused(run, backward, message):
    before = [param.clone() for param in run.model.parameters()]
    with own_batches(), pytest.raises((ValueError, RuntimeError), match=message):  # noqa: PT012
        backward()
        run.optimizer.step()
    with own_batches(), pytest.raises((ValueError, RuntimeError)):
        run.optimizer.step()  # as a script that catches the error might
    assert run.engine.steps == 0
    assert all(map(torch.equal, run.model.parameters(), before))
