"""A module's first-order expansion in its parameters."""

import copy
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.func import functional_call, jvp

from ._data import check_unhooked, evaluating, trainable
from ._network import ReLUNetwork, is_plain, linear_layer


def linearize(module: nn.Module) -> nn.Module:
    """The model ``f(x; W) + <grad f(x; W), D>`` around a copy of the module's present weights W.

    Its trainable parameters are the offsets D. They start at zero, and have the order and shapes
    of the module's trainable parameters. The module is expanded in evaluation mode.
    """
    check_unhooked(module)
    return LayerwiseLinearized(module) if is_plain(module) else _General(module)


class LayerwiseLinearized(nn.Module):
    """The offsets are linear layers on the network's own activations, so one pass clips them."""

    def __init__(self, network: ReLUNetwork) -> None:
        super().__init__()
        trainable(network)
        self.base = copy.deepcopy(network).requires_grad_(False)
        self.offsets = nn.ModuleList(
            linear_layer(torch.zeros_like(weight)).requires_grad_(weight.requires_grad)
            for weight in network._weights()
        )

    def forward(self, x: Tensor) -> Tensor:
        output, factors = self.base._factors(x)
        for offset, (inputs, slopes) in zip(self.offsets, factors, strict=True):
            output = output + (offset(inputs) * slopes).sum(-1)
        return output


class _General(nn.Module):
    """One forward-mode product a call."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        params = trainable(module)
        self.base = copy.deepcopy(module).requires_grad_(False).eval()
        self._offsets = {name: f"offset_{index}" for index, name in enumerate(params)}
        for name, offset in self._offsets.items():
            self.register_parameter(offset, nn.Parameter(torch.zeros_like(params[name])))

    def forward(self, x: Tensor) -> Tensor:
        weights = {name: attrgetter(name)(self.base) for name in self._offsets}
        offsets = {name: getattr(self, offset) for name, offset in self._offsets.items()}
        with evaluating(self.base):
            pair = jvp(lambda at: functional_call(self.base, at, (x,)), (weights,), (offsets,))
        output: Tensor = pair[0] + pair[1]
        return output
