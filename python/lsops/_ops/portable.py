"""Plays a native module on a device that has none, with torch's operators.

Like any other, it may decline a call, and it declines every step that would smooth or draw. The
CPU's module draws its noise, and checks the arguments of its steps.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .. import _checks, _torch_compat
from .._native import CPU
from . import spectral, staging
from .arguments import AdamRule, Noise, Operands, SgdRule, Source


def fft_fits(sigma: float, order: int, float64: bool) -> bool:
    return True


def _check(written: Sequence[Tensor], read: Sequence[Tensor] = (), may_meet: bool = False) -> None:
    tensors = [*written, *read]
    for tensor in tensors:
        _checks.dense("a tensor", tensor)
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"a tensor is on the device {tensor.device}, but all tensors of a call must be on "
                "one device"
            )
    for tensor in written:
        if tensor.dtype not in _checks.FLOATS:
            raise TypeError(f"a tensor has dtype {tensor.dtype}; expected floating-point numbers")
        CPU.require_writable("a tensor", tensor.shape, tensor.stride())
    if not may_meet:
        _require_apart(written, read)


def _require_apart(written: Sequence[Tensor], read: Sequence[Tensor]) -> None:
    kinds = (written, True), (read, False)
    ranges = [
        (*_range(each), writes) for tensors, writes in kinds for each in tensors if each.numel()
    ]
    last_end = last_written_end = (0, 0)
    for begin, end, writes in sorted(ranges):
        if begin < (last_end if writes else last_written_end):
            raise ValueError("two tensors overlap in memory, and one of them is written")
        last_end, last_written_end = max(last_end, end), end if writes else last_written_end


def _range(tensor: Tensor) -> tuple[tuple[int, int], tuple[int, int]]:
    """Strided views may interleave, so only their first element is known to be theirs.

    On other devices than CUDA's, an address has a meaning only within its own storage.
    """
    space, begin = 0, tensor.data_ptr()
    if not tensor.is_cuda:
        space, begin = id(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    size = tensor.nbytes if tensor.permute(axes).is_contiguous() else 1
    return (space, begin), (space, begin + size)


def _blank(tensor: Tensor) -> Tensor:
    """One like it on the CPU. Memory that is never touched costs nothing."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def solve(
    x: Tensor,
    out: Tensor,
    sigma: float,
    order: int,
    dim: int,
    fft: bool,
    reflect: bool = False,
    sigmas: Tensor | None = None,
) -> bool:
    _check([out], [x], may_meet=True)
    strength = _checks.nonnegative("sigma", sigma) if sigmas is None else sigmas
    if x.numel() and (sigma or sigmas is not None):
        x = spectral.solve(x, strength, order, [dim], "reflect" if reflect else "periodic")
    out.copy_(x if x.dtype != out.dtype else x.clone())  # they may overlap
    return True


def whittaker(y: Tensor, weights: Tensor, sigmas: Tensor, out: Tensor, *options: int) -> bool:
    result = _blank(out)
    is_done = CPU.whittaker(y.cpu(), weights.cpu(), sigmas.cpu(), result, *options)  # type: ignore[arg-type]
    out.copy_(result)
    return is_done


def smooth(tensors: Sequence[Tensor], *settings: object) -> bool:
    _check(tensors)
    return False


def add_noise(tensors: Sequence[Tensor], noise: Noise, accumulate: bool) -> bool:
    _check(tensors, [noise.stream])
    state, dtypes = noise.stream.cpu(), (staging.math_dtype(each.dtype) for each in tensors)
    draws = [
        staging.large_empty(tensor.numel(), dtype, state.device)
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    ]
    if not CPU.add_noise(draws, noise._replace(stream=state), False):
        raise RuntimeError("lsops could not draw noise on the CPU")
    noise.stream.copy_(state)  # first, so that no failure leaves these draws to be used again
    for tensor, own in zip(tensors, draws, strict=True):
        (tensor.add_ if accumulate else tensor.copy_)(own.view(tensor.shape).to(tensor.device))
    return True


def clip_sum(
    sums: Sequence[Tensor],
    grad_samples: Sequence[Tensor],
    bounds: float | Sequence[float],
    l1: bool,
    accumulate: bool,
    automatic: bool,
) -> bool:
    _check(sums, grad_samples)
    for index, (total, each) in enumerate(zip(sums, grad_samples, strict=False)):
        if each.shape[1:] != total.shape or each.ndim != total.ndim + 1:
            raise ValueError(
                f"grad_samples[{index}] has shape {tuple(each.shape)}, but its sum has "
                f"{tuple(total.shape)}"
            )
        if len(each) != len(grad_samples[0]):
            raise ValueError(
                f"grad_samples[{index}] has batch size {len(each)}, but grad_samples[0] has "
                f"{len(grad_samples[0])}"
            )
    none = [_blank(each[:0]) for each in grad_samples]
    CPU.clip_sum(list(map(_blank, sums)), none, bounds, l1, True, automatic)
    for total in () if accumulate else sums:
        total.zero_()
    power, first = 1 if l1 else 2, sums[0]
    for chunk in staging.example_chunks(grad_samples):
        rows = [each.reshape(len(each), each.shape[1:].numel()) for each in chunk]
        rows = [each.to(staging.math_dtype(each.dtype)) for each in rows]
        powers = torch.stack([_sum_of_powers(each, power) for each in rows])
        norms = powers.sum(0).expand_as(powers) if isinstance(bounds, float) else powers
        norms = norms ** (1 / power)
        factors = norms.new_tensor(bounds).view(-1, 1) / (norms + (0.01 if automatic else 1e-6))
        factors = (factors if automatic else factors.clamp(max=1)).nan_to_num(0)
        factors *= norms.isfinite().all(0)
        for total, each, own in zip(sums, rows, factors, strict=True):
            if each.dtype is torch.float32:  # a denormal could round up
                own = own.where(own >= torch.finfo(each.dtype).tiny, 0)
            own = own.to(each.dtype).to(first.device)[:, None]
            total.add_((each * own).where(own != 0, 0).sum(0).view(total.shape))
    return True


def _sum_of_powers(rows: Tensor, power: int) -> Tensor:
    """In float64. Each row is divided by its largest value, so that float32 cannot overflow."""
    if not rows.numel():
        return staging.float64(rows.sum(1))
    sizes = rows.abs()
    largest = sizes.amax(1).clamp(min=1)
    shares = sizes.div_(largest[:, None]).pow_(power).sum(1)
    return staging.float64(shares) * staging.float64(largest) ** power


def _is_served(name: str, operands: Operands, source: Source, rule: SgdRule | AdamRule) -> bool:
    """Check a step, and say whether it is its rule alone."""
    params, grads, states, noisy = operands
    written = [*params, *(each for kind in states for each in kind), *(noisy or ())]
    _check(written, grads if source.noise is None else [*grads, source.noise.stream])
    own, given, kept, *rest = ([*map(_blank, k)] for k in (params, grads, noisy or (), *states))
    noise = source.noise and source.noise._replace(stream=_blank(source.noise.stream))
    blanks = Operands(own, given, rest, None if noisy is None else kept)
    getattr(CPU, name)(blanks, source._replace(noise=noise), rule, True)
    return not source.sigma and source.noise is None and noisy is None


@contextlib.contextmanager
def _widened(operands: Operands, source: Source) -> Iterator[list[list[Tensor]]]:
    """The parameters, the scaled gradients and the states in the math type, to be written back."""
    written = [operands.params, *operands.states]
    wide = [[each.to(staging.math_dtype(each.dtype)) for each in kind] for kind in written]
    grads = [grad.to(param.dtype) for grad, param in zip(operands.grads, wide[0], strict=True)]
    yield [wide[0], list(_torch_compat.foreach_mul(grads, source.grad_scale)), *wide[1:]]
    for kind, results in zip(written, wide, strict=True):
        for tensor, result in zip(kind, results, strict=True):
            if result is not tensor:
                tensor.copy_(result)


def sgd_step(operands: Operands, source: Source, rule: SgdRule, check_only: bool = False) -> bool:
    if not _is_served("sgd_step", operands, source, rule) or check_only:
        return False
    options = {**rule._asdict(), "maximize": source.maximize}
    fresh = options.pop("first_step") or [False] * len(operands.params)
    with _widened(operands, source) as (params, grads, buffers):
        used = [
            None if is_fresh or not rule.momentum else buffers[i]
            for i, is_fresh in enumerate(fresh)
        ]
        sgd(params, grads, used, **options)
        for buffer, result in zip(buffers, used, strict=False):
            if result is not None and result is not buffer:
                buffer.copy_(result)
    return True


def adam_step(operands: Operands, source: Source, rule: AdamRule, check_only: bool = False) -> bool:
    if not _is_served("adam_step", operands, source, rule) or check_only:
        return False
    options = {**rule._asdict(), "maximize": source.maximize, "amsgrad": bool(operands.states[2])}
    options["decoupled_weight_decay"] = options.pop("decoupled")
    steps = list(torch.tensor(options.pop("steps_taken"), dtype=torch.float64, device="cpu"))
    with _widened(operands, source) as (params, grads, averages, squares, largest):
        adam(params, grads, averages, squares, largest, steps, **options)
    return True
