"""A module's first-order expansion in its parameters."""

import copy
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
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


def for_training(model: nn.Module, x: Tensor) -> Tensor:
    """``model(x)``, for a caller that needs only its gradient in the parameters."""
    output: Tensor = model.to_first_order(x) if type(model) is _General else model(x)
    return output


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
        weights, offsets = self._tensors()
        with evaluating(self.base):
            pair = jvp(lambda at: functional_call(self.base, at, (x,)), (weights,), (offsets,))
        output: Tensor = pair[0] + pair[1]
        return output

    def to_first_order(self, x: Tensor) -> Tensor:
        """The same outputs and gradients in the offsets, by functions that one pass can clip.

        The gradient in an offset is the module's own in that weight. So an ordinary pass carries
        the gradients, and forward mode adds only a constant. Other derivatives are not the same.
        """
        weights, offsets = self._tensors()
        with evaluating(self.base):
            with torch.no_grad(), forward_ad.dual_level():
                duals = {k: forward_ad.make_dual(weights[k], offsets[k].detach()) for k in weights}
                change = forward_ad.unpack_dual(functional_call(self.base, duals, (x,))).tangent
            moved = {k: weights[k] + (offsets[k] - offsets[k].detach()) for k in weights}
            output: Tensor = functional_call(self.base, moved, (x,))
        return output if change is None else output + change

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        weights = {name: attrgetter(name)(self.base) for name in self._offsets}
        return weights, {name: getattr(self, offset) for name, offset in self._offsets.items()}
