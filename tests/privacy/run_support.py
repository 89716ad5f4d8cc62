"""The definition of a step in plain autograd, and a noiseless step of a run to compare with it."""

import copy
import warnings
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, default_collate

from lsops.privacy import Plan, PrivateRun


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).double()


def unit_gradients(model, records, loss, collate=None, units=None):
    """For each unit, its gradient for each parameter."""
    owned = defaultdict(list)
    for index in range(len(records)):
        owned[index if units is None else units[index]].append(records[index])
    found = []
    for own in owned.values():
        twin = copy.deepcopy(model)
        loss(twin, (collate or default_collate)(copy.deepcopy(own))).mean().backward()
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in twin.parameters())
        found.append([grad.to_dense().double().flatten() for grad in grads])
    return found


def clip(gradient, bound, order=2):
    if isinstance(bound, list):
        return torch.cat([clip([g], b, order) for g, b in zip(gradient, bound, strict=True)])
    whole = torch.cat(gradient)
    norm = float(whole.norm(order))
    factor = 1 / (norm + 0.01) if bound is None else min(1, bound / (norm + 1e-6))
    return whole * factor if whole.isfinite().all() else torch.zeros_like(whole)


def definition(model, records, loss, bound, collate=None, units=None, order=2):
    gradients = unit_gradients(model, records, loss, collate, units)
    return sum(clip(gradient, bound, order) for gradient in gradients)


class Stepped(NamedTuple):
    total: torch.Tensor
    warnings: list[str]


def one_step(model, records, loss, bound, collate=None, units=None, plan=None, **options):
    """The clipped sum over all units, on a copy of the model."""
    model, size = copy.deepcopy(model), len(records if units is None else set(units))
    plan = Plan(
        noise_multiplier=0, delta=1e-5, batch_size=size, steps=1, max_grad_norm=bound, **plan or {}
    )
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        run = PrivateRun(
            model, optimizer, records, loss, plan, collate_fn=collate, units=units, **options
        )
        assert list(run) == [1]
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    total = torch.cat([grad.flatten() for grad in grads]).double() * size
    return Stepped(total, [str(each.message) for each in seen])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 24), nn.Tanh(), *middle, nn.Linear(24, 3)).double()


def table(size=12):
    return TensorDataset(torch.randn(size, 6, dtype=torch.float64), torch.arange(size) % 3)


def each(out, y):
    return functional.cross_entropy(out, y, reduction="none")


def classify(model, batch):
    return each(model(batch[0]), batch[1])


def as_a_whole(model, batch):
    return classify(model, batch).mean()


def sentences(size=10):
    return [torch.randint(1, 20, (2 + 3 * place % 7,)) for place in range(size)]


def pad_right(rows):
    return pad_sequence(rows, batch_first=True)


def pad_left(rows):
    return pad_sequence(rows, batch_first=True, padding_side="left")


class Tagger(nn.Module):
    """Each token's scores depend on its position, and on the tokens before it."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(16, 8)
        self.head = nn.Linear(8, 20)
        self.double()

    def forward(self, ids):
        hidden = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head((hidden * (ids > 0)[..., None]).cumsum(1).tanh())


def token_losses(model, ids):
    losses = functional.cross_entropy(model(ids).mT, ids, reduction="none", ignore_index=0)
    return losses.sum(1) / (ids > 0).sum(1)


def counting(size, plan, wrap=lambda model: model, **options):
    """A run in which record i's gradient is e_i, so that each step shows which it has used."""
    model = wrap(nn.Linear(size, 1, bias=False).double())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    plan = Plan(**{"noise_multiplier": 0, "delta": 1e-5, "max_grad_norm": 2, **plan})
    data, (weight,) = torch.eye(size, dtype=torch.float64), model.parameters()
    run = PrivateRun(model, optimizer, data, lambda m, x: m(x), plan, **options)
    return run, (weight.grad[0] * plan.batch_size for _ in run)


def block_covariance(lengths):
    """Over the steps of such blocks, for the noise sqrt(n - j) (z_j - z_(j-1))."""
    roots = [torch.arange(n, 0, -1).double().sqrt()[:, None] for n in lengths]
    mixes = [root * (torch.eye(len(root)) - torch.ones(len(root) - 1).diag(-1)) for root in roots]
    return torch.block_diag(*(mix @ mix.T for mix in mixes))


def start(model=None, optimizer=None, data=None, loss=classify, options=None, **plan):
    """A small run, with its model and optimizer."""
    model = mlp() if model is None else model
    optimizer = (optimizer or torch.optim.Adam)(model.parameters(), lr=0.01)
    plan.setdefault("noise_multiplier", None if "epsilon" in plan else 1.5)
    plan.setdefault("steps", None if "epochs" in plan else 8)
    plan = Plan(**{"delta": 1e-5, "batch_size": 10, **plan})
    data = table(40) if data is None else data
    return PrivateRun(model, optimizer, data, loss, plan, **options or {}), model, optimizer
