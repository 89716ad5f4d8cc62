"""The fully connected ReLU network in the NTK parameterization."""

from itertools import pairwise
from typing import TypeGuard, cast

import torch
from torch import Tensor, nn

from .. import _checks, _torch_compat


class ReLUNetwork(nn.Module):
    """``g_0 = x``, ``g_l = relu(W_l g_(l-1)) / sqrt(width)``, and the output ``w . g_depth``.

    Weights are standard normal. There is no bias and no gain, so each hidden layer halves the
    output's variance. Rows of shape ``(batch, in_features)`` give outputs of shape ``(batch,)``.

    Args:
        in_features: The length of a row.
        width: The units in each hidden layer.
        depth: The hidden layers; there are ``depth + 1`` weight matrices.
        generator: Draws the weights, on its own device; None is torch's global generator.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        depth: int = 1,
        *,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = _checks.count("in_features", in_features)
        self.width = _checks.count("width", width)
        self.depth = _checks.count("depth", depth)
        source = device if generator is None else generator.device
        sizes = [self.in_features, *[self.width] * self.depth, 1]
        self.layers = nn.ModuleList(
            linear_layer(
                torch.randn(rows, columns, generator=generator, device=source, dtype=dtype)
            )
            for columns, rows in pairwise(sizes)
        )
        self.to(device)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        *hidden, last = self.layers
        for layer in hidden:
            x = torch.relu(layer(x)) * self.width**-0.5
        output: Tensor = last(x)
        return output.squeeze(-1)

    def _check(self, x: Tensor) -> None:
        if x.ndim != 2 or x.shape[1] != self.in_features:
            raise ValueError(f"x must have shape (rows, {self.in_features}), got {tuple(x.shape)}")
        dtype = self._weights()[0].dtype
        if x.dtype != dtype and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(f"x has dtype {x.dtype}, but the network has dtype {dtype}")

    def _weights(self) -> list[Tensor]:
        return [cast(Tensor, layer.weight) for layer in self.layers]

    def _factors(self, x: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The outputs, and each layer's inputs and slopes.

        A slope is the output's derivative by the layer's result, so one row's gradient for the
        layer's weights is the outer product of its slope and its input.
        """
        self._check(x)
        *hidden, last = (weight.detach() for weight in self._weights())
        scale = self.width**-0.5
        inputs = [x]
        for weight in hidden:
            inputs.append(torch.relu(inputs[-1] @ weight.T) * scale)
        slopes = [x.new_ones(len(x), 1)]
        for weight, active in zip([last, *hidden[:0:-1]], inputs[:0:-1], strict=True):
            slopes.append((slopes[-1] @ weight) * (active > 0) * scale)
        return inputs[-1] @ last[0], list(zip(inputs, reversed(slopes), strict=True))


def is_plain(module: nn.Module) -> TypeGuard[ReLUNetwork]:
    """Whether the layer-wise formulas hold. A subclass or a swapped layer may do anything."""
    return (
        type(module) is ReLUNetwork
        and all(type(layer) is nn.Linear and layer.bias is None for layer in module.layers)
        and not any(map(_torch_compat.has_forward_hooks, module.modules()))
        and len(module._weights()[-1]) == 1
        and list(map(id, module._weights())) == list(map(id, module.parameters()))
    )


def linear_layer(weight: Tensor) -> nn.Linear:
    """A plain ``nn.Linear``, made without drawing random numbers."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer
