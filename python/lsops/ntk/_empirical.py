"""The empirical neural tangent kernel.

Each parameter tensor adds one term to the kernel. A term is the elementwise product of the Gram
matrices of a few factors: the tensor's Jacobian alone, or a linear layer's inputs and slopes.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

from .. import _checks
from ._data import check_pair, check_unhooked, evaluating, first_output, trainable
from ._network import ReLUNetwork, is_plain

MAX_MEMORY = 1 << 28

_Factors = list[tuple[Tensor, ...]]


def empirical_kernel(
    module: nn.Module, x: Tensor, other: Tensor | None = None, *, max_memory: int = MAX_MEMORY
) -> Tensor:
    """The inner products of the output's gradients by the trainable parameters.

    A ``ReLUNetwork`` is done layer by layer, with no Jacobian. Any other module goes through
    ``torch.func``, in evaluation mode. No derivative flows through the result.

    Args:
        module: Maps a batch of rows to one tensor.
        x: The rows.
        other: The columns' rows; None means ``x``.
        max_memory: Bytes for the chunks in work, beside the result and a general module's own
            activations.

    Returns:
        Shape ``(len(x), len(other))`` for one output a row, and ``(len(x), len(other), k, k)``
        for k of them.
    """
    return kernel_terms(module, x, other, max_memory, summed=True)[0]


@torch.no_grad()
def kernel_terms(
    module: nn.Module, x: Tensor, other: Tensor | None, max_memory: int, *, summed: bool
) -> Tensor:
    """The kernel of each trainable tensor, or their sum alone, stacked along the first axis."""
    check_pair(x, other)
    max_memory = _checks.count("max_memory", max_memory)
    params = trainable(module)
    first = first_output(module, x)
    outputs = first.numel()

    factors: Callable[[Tensor], _Factors]
    if is_plain(module):
        factors = partial(_layer_factors, module)
        row_size = (2 * module.depth + 2) * module.width
    else:
        check_unhooked(module)
        factors = partial(_jacobians, module, params)
        row_size = outputs * sum(param.numel() for param in params.values())
    chunk = _chunk_rows(max_memory, row_size, outputs, first.element_size())

    columns = x if other is None else other
    result = first.new_zeros(1 if summed else len(params), len(x), outputs, len(columns), outputs)
    with evaluating(module):
        for i in range(0, len(x), chunk):
            left = factors(x[i : i + chunk])
            for j in range(i if other is None else 0, len(columns), chunk):
                block = result[:, i : i + chunk, :, j : j + chunk]
                if other is None and i == j:
                    _add_terms(block, left, left)
                    continue
                _add_terms(block, left, factors(columns[j : j + chunk]))
                if other is None:
                    result[:, j : j + chunk, :, i : i + chunk] = block.permute(0, 3, 4, 1, 2)
    return result[:, :, 0, :, 0] if outputs == 1 else result.transpose(2, 3)


def _chunk_rows(max_memory: int, row_size: int, outputs: int, itemsize: int) -> int:
    """Rows such that two chunks of factors, a copy of one and three Gram blocks fit."""
    linear, square = 3 * row_size * itemsize, 3 * outputs**2 * itemsize
    if max_memory < linear + square:
        raise ValueError(
            f"max_memory must be at least {linear + square} bytes for this module, got {max_memory}"
        )
    return (math.isqrt(linear**2 + 4 * square * max_memory) - linear) // (2 * square)


def _add_terms(block: Tensor, left: _Factors, right: _Factors) -> None:
    for index, (ours, theirs) in enumerate(zip(left, right, strict=True)):
        term = reduce(Tensor.mul_, (a @ b.T for a, b in zip(ours, theirs, strict=True)))
        block[index if len(block) > 1 else 0] += term.view(block.shape[1:])


def _layer_factors(network: ReLUNetwork, x: Tensor) -> _Factors:
    pairs = zip(network._weights(), network._factors(x)[1], strict=True)
    return [factors for weight, factors in pairs if weight.requires_grad]


def _jacobians(module: nn.Module, params: dict[str, Tensor], x: Tensor) -> _Factors:
    def output(values: dict[str, Tensor], row: Tensor) -> Tensor:
        result: Tensor = functional_call(module, values, (row[None],))
        return result.reshape(-1)

    values = {name: param.detach() for name, param in params.items()}
    jacobians = vmap(jacrev(output), in_dims=(None, 0))(values, x)
    return [(part.reshape(part.shape[0] * part.shape[1], -1),) for part in jacobians.values()]
