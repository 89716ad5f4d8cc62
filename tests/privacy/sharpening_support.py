"""``strategy="sharpen"``'s step from dense matrices, and a model to take it on."""

import numpy as np
import torch
from run_support import clip, unit_gradients
from scipy import linalg
from torch import nn
from torch.utils.data import TensorDataset

import dense
from lsops.optim import LSSGD, spatial_groups


def filters(optimizer, model):
    """For each of the model's parameters, what multiplies its flat gradient by P."""
    found = {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            found[param] = dense_filter(param.shape, group) if group["sigma"] else torch.clone
    return [found[param] for param in model.parameters()]


def dense_filter(own, group):
    shape = (-1,) if group["dim"] is None else group["shape"] or own
    sizes, dims = torch.empty(own).view(shape).shape, np.atleast_1d(group["dim"] or 0).tolist()
    rough = dense.roughness([sizes[dim] for dim in dims], group["order"], group["boundary"])
    a = np.eye(len(rough)) + group["sigma"] * rough
    root = linalg.sqrtm(a / np.diag(a).mean()).real  # which SciPy 1.15 gives as complex
    p, last = torch.from_numpy(root), [*range(-len(dims), 0)]

    def apply(gradient):
        grids = gradient.view(sizes).movedim(dims, last)
        return (grids.flatten(last[0]) @ p).view(grids.shape).movedim(last, dims).flatten()

    return apply


def filtered(ps, pieces):
    return [p(piece) for p, piece in zip(ps, pieces, strict=True)]


def by_parameter(model, vector):
    return vector.split([param.numel() for param in model.parameters()])


def definition(model, optimizer, data, loss, bound, units=None, order=2):
    ps, gradients = filters(optimizer, model), unit_gradients(model, data, loss, units=units)
    total = sum(clip(filtered(ps, gradient), bound, order) for gradient in gradients)
    return torch.cat(filtered(ps, by_parameter(model, total)))


def images(*shape, size=9):
    return TensorDataset(torch.randn(size, *shape, dtype=torch.float64), torch.arange(size) % 3)


def cnn():
    """Its first kernel's gradients are dense, and its second's are left as factors."""
    layers = nn.Conv2d(2, 6, (3, 2)), nn.Tanh(), nn.Conv2d(6, 20, 3, 2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(120, 24), nn.Tanh(), nn.Linear(24, 3)).double()


def spatial(model, data, kind=LSSGD, **options):
    return kind(spatial_groups(model, data[:1][0]), **{"lr": 1, "sigma": 10, **options})
