"""Calls of the operators that between them take every route through the kernels.

A case runs on a device and yields each tensor that it changed, beside the expected values. Tensors
reach the device and come back by plain copies, so that no kernel of torch's has to be loaded.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _solve, _whittaker
from .._ops import products, scalar
from .._ops.staging import math_dtype
from . import answers
from .answers import Array

Results = Iterator[tuple[str, Tensor, Array]]  # what it is, what was found, what was expected
Case = functools.partial[Results]


class Filter(NamedTuple):
    sigma: float
    order: int = 1


class Noise(NamedTuple):
    mechanism: str
    secure_mode: bool = False
    lag: int = 0


class Route(NamedTuple):
    """All that decides a step's way through the kernels, but for its update rule."""

    dtype: torch.dtype
    smoothing: Filter
    noise: Noise | None
    joined: bool = False
    channels_last: bool = False


_WIDE = (torch.float32, torch.float64)
_DTYPES = (*_WIDE, torch.bfloat16, torch.float16)
_FILTERS = (Filter(0), Filter(1), Filter(1e5), Filter(2, 2))  # none, halos, carries and FFT
_NOISES = (
    Noise("gaussian"),
    Noise("gaussian", secure_mode=True),
    Noise("laplace"),
    Noise("gaussian", lag=1 << 34),
    Noise("gaussian", secure_mode=True, lag=1 << 34),
)
_NOISE_SCALE = 1.5
_GRAD_SCALE = 0.5

# A ring with full tiles between its ends, a single tile, and two short ones.
_SHAPES = ((15, 63, 3, 3), (16, 16, 4, 4), (1, 5, 7, 1), (1, 1, 1, 1))
_SIZES = tuple(math.prod(shape) for shape in _SHAPES)
_MANY = (3,) * 260  # more than one launch holds

_SGD_RULES: tuple[dict[str, Any], ...] = (
    {"lr": 0.5, "momentum": 0.9, "dampening": 0.2},
    {"lr": 0.5, "weight_decay": 0.1},
    {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
)
_ADAM = {"lr": 0.5, "beta1": 0.8, "beta2": 0.9, "eps": 0.01}
_ADAM_RULES: tuple[dict[str, Any], ...] = (
    _ADAM,
    {**_ADAM, "weight_decay": 0.1, "decoupled_weight_decay": True},
    {**_ADAM, "weight_decay": 0.1, "amsgrad": True},
)


class _Inputs:
    """Repeatable tensors, each with a float64 copy of its values. No global generator is used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._random = np.random.default_rng(0)

    def values(self, shape: int | tuple[int, ...], least: float = -1) -> Array:
        return self._random.uniform(least, 3, shape)

    def tensor(
        self, values: Array, dtype: torch.dtype, channels_last: bool = False
    ) -> tuple[Tensor, Array]:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        rounded = torch.from_numpy(values).to(dtype).contiguous(memory_format=layout)
        return rounded.to(self._device, copy=True), rounded.double().numpy()

    def tensors(
        self, arrays: list[Array], dtype: torch.dtype, channels_last: bool = False
    ) -> tuple[list[Tensor], list[Array]]:
        pairs = [self.tensor(values, dtype, channels_last) for values in arrays]
        return [tensor for tensor, _ in pairs], [values for _, values in pairs]

    def rings(self, sizes: tuple[int, ...], dtype: torch.dtype) -> tuple[list[Tensor], list[Array]]:
        return self.tensors([self.values(size) for size in sizes], dtype)

    def weights(
        self, dtype: torch.dtype, channels_last: bool, least: float = -1
    ) -> tuple[list[Tensor], list[Array]]:
        """Tensors like a convolution's, with their values flattened."""
        arrays = [self.values(shape, least) for shape in _SHAPES]
        tensors, arrays = self.tensors(arrays, dtype, channels_last)
        return tensors, [values.ravel() for values in arrays]

    def stream(self) -> Tensor:
        words = [*np.frombuffer(answers.KEY, "<i8").tolist(), answers.STREAM_ID, answers.POSITION]
        return torch.tensor(words, dtype=torch.int64, device=self._device)


def _expected_noise(
    noise: Noise, sizes: tuple[int, ...], dtype: torch.dtype
) -> tuple[list[Array], Array]:
    """Each tensor's noise, and the stream's position afterwards."""
    draws, bits = 4 if noise.secure_mode else 1, 8 * math_dtype(dtype).itemsize
    noises, position = answers.noise(sizes, noise.mechanism, draws, bits)
    if noise.lag:
        earlier, _ = answers.noise(sizes, noise.mechanism, draws, bits, -noise.lag)
        noises = [own - other for own, other in zip(noises, earlier, strict=True)]
    return [_NOISE_SCALE * values for values in noises], np.array([position], np.float64)


def solve(
    device: torch.device,
    dtype: torch.dtype,
    smoothing: Filter,
    shape: tuple[int, int, int],
    in_place: bool = False,
) -> Results:
    inputs = _Inputs(device)
    x, values = inputs.tensor(inputs.values(shape), dtype)
    out = x if in_place else None
    result = _solve.solve(x, smoothing.sigma, order=smoothing.order, dim=1, out=out)
    yield "the solution", result, answers.solve(values, *smoothing, axis=1)


def solve_free_ends(device: torch.device, dtype: torch.dtype, size: int, each: bool) -> Results:
    inputs = _Inputs(device)
    x, values = inputs.tensor(inputs.values((3, size)), dtype)
    sigmas = [0.0, 1.0, 1e5] if each else [30.0] * 3
    result = _solve.solve(x, sigmas if each else sigmas[0], boundary="reflect")
    rings = np.concatenate([values, values[:, ::-1]], axis=1)
    rows = [answers.solve(ring, sigma, 1)[:size] for ring, sigma in zip(rings, sigmas, strict=True)]
    yield "the solution", result, np.stack(rows)


def whittaker(device: torch.device, order: int, lines: int, dim: int) -> Results:
    """Lines of several of a GPU's blocks, with gaps, weights and a sigma each."""
    inputs = _Inputs(device)
    values, weights = inputs.values((2, lines, 37), least=0.5)
    values[:, [0, 15, 16]] = np.nan
    sigmas = inputs.values(lines, least=0.5)
    laid_out = [np.moveaxis(array, 1, dim) for array in (values, weights)]
    (y, w), _ = inputs.tensors(laid_out, torch.float64)
    result = _whittaker.whittaker(y, sigmas, order=order, weights=w, dim=dim)
    rows = [answers.whittaker(*line, order) for line in zip(values, sigmas, weights, strict=True)]
    yield "the solution", result, np.stack(rows, 1 - dim)


def smooth_grids(device: torch.device, dtype: torch.dtype) -> Results:
    inputs = _Inputs(device)
    x, values = inputs.tensor(inputs.values((500, 3, 3)), dtype)
    torch.ops.lsops.smooth_([x], scalar(2.0), dim=[1, 2])
    eigenvalues = np.array([0, 3, 3])  # of -L on a ring of 3
    spectrum = np.fft.fft2(values) / (1 + 2.0 * (eigenvalues[:, None] + eigenvalues))
    yield "the solution", x, np.fft.ifft2(spectrum).real


def smooth_in_place(device: torch.device, dtype: torch.dtype, smoothing: Filter) -> Results:
    tensors, before = _Inputs(device).rings(_SIZES, dtype)
    torch.ops.lsops.smooth_(tensors, scalar(smoothing.sigma), smoothing.order)
    for tensor, values in zip(tensors, before, strict=True):
        yield "the solution", tensor, answers.solve(values, *smoothing)


def add_noise(
    device: torch.device,
    dtype: torch.dtype,
    noise: Noise,
    accumulate: bool = True,
    sizes: tuple[int, ...] = _SIZES,
) -> Results:
    inputs = _Inputs(device)
    (tensors, before), stream = inputs.rings(sizes, dtype), inputs.stream()
    scale = scalar(_NOISE_SCALE)
    torch.ops.lsops.add_noise_(tensors, stream, scale, accumulate=accumulate, **noise._asdict())
    noises, position = _expected_noise(noise, sizes, dtype)
    yield "the stream's position", stream[-1:], position
    for tensor, values, draws in zip(tensors, before, noises, strict=True):
        yield "the noisy tensor", tensor, values * accumulate + draws


def clip(
    device: torch.device,
    dtype: torch.dtype,
    mechanism: str,
    batch: int,
    sizes: tuple[int, ...],
    per_layer: bool = False,
    accumulate: bool = False,
    automatic: bool = False,
) -> Results:
    inputs = _Inputs(device)
    scales = np.logspace(1, -5, batch)[:, None]  # some examples are clipped, and some are not
    arrays = [scales * inputs.values((batch, size)) for size in sizes]
    if batch > 4:
        arrays[0][1:4, -1] = np.nan, -np.inf, min(1e30, torch.finfo(dtype).max)
    samples, values = inputs.tensors(arrays, dtype)
    sums, before = inputs.rings(sizes, math_dtype(dtype))
    bound = 30.0 if mechanism == "gaussian" else 1000.0
    if per_layer:
        bounds = [bound / k for k in range(1, len(sizes) + 1)]
        pairs = zip(values, bounds, strict=True)
        expected = [answers.clipped_sums([own], limit, mechanism)[0] for own, limit in pairs]
    else:
        expected = answers.clipped_sums(values, bound, mechanism, automatic)
    limits = torch.tensor(bounds if per_layer else bound, dtype=torch.float64, device="cpu")
    torch.ops.lsops.clip_sum_(sums, samples, limits, mechanism, accumulate, automatic)
    for total, old, new in zip(sums, before, expected, strict=True):
        yield "the clipped sum", total, old * accumulate + new


def layer_norm(device: torch.device, dtype: torch.dtype, centred: bool) -> Results:
    inputs = _Inputs(device)
    (grad, x), (grads, values) = inputs.tensors([*inputs.values((2, 3, 131, 70))], dtype)
    found = torch.ops.lsops.norm_grad_samples(grad, x, None, 0.1, centred)
    values = values - centred * values.mean(2, keepdims=True)
    normalized = values / np.sqrt(np.square(values).mean(2, keepdims=True) + 0.1)
    yield "the weight's gradients", found[0], (grads * normalized).sum(1)
    yield "the bias's gradients", found[1], grads.sum(1)


def split(device: torch.device, size: int) -> Results:
    inputs = _Inputs(device)
    arrays = inputs.values((6, size))
    arrays[4, -1] = np.nan
    x, values = inputs.tensor(arrays, torch.bfloat16)
    scales, factors = inputs.tensor(np.array([0.3, 0, 1.7]), torch.float32)
    high, excess = (each.cpu().double() for each in products.split_scaled(x, scales))
    expected = np.nan_to_num(values) * np.tile(factors, 2)[:, None]
    yield "the two halves' difference", (high - excess).float(), expected


class _Step:
    """What the update rules' cases share: parameters, and gradients to add noise to and smooth."""

    def __init__(self, device: torch.device, route: Route) -> None:
        dtype, smoothing, noise, joined, channels_last = route
        inputs = _Inputs(device)
        self.like_params = functools.partial(inputs.weights, dtype, channels_last)
        self.params, self.param_values = self.like_params()
        self.keywords: dict[str, Any] = {
            "sigma": scalar(smoothing.sigma),
            "order": smoothing.order,
            "layerwise": not joined,
            "grad_scale": scalar(_GRAD_SCALE),
        }
        self._position = None
        if noise is None:
            self.grads, values = self.like_params()
        else:
            self.grads, values = inputs.weights(math_dtype(dtype), channels_last=False)
            noises, self._position = _expected_noise(noise, _SIZES, dtype)
            values = [grad + draws for grad, draws in zip(values, noises, strict=True)]
            self.keywords.update(noise._asdict())
            self.keywords.update(stream=inputs.stream(), noise_scale=scalar(_NOISE_SCALE))
        self.noisy = [_GRAD_SCALE * grad for grad in values]
        if joined:
            ring = answers.solve(np.concatenate(self.noisy), *smoothing)
            self.smoothed = np.split(ring, np.cumsum(_SIZES[:-1]))
        else:
            self.smoothed = [answers.solve(grad, *smoothing) for grad in self.noisy]

    def add_rule(self, rule: dict[str, Any]) -> None:
        for name, value in rule.items():
            self.keywords[name] = value if isinstance(value, bool) else scalar(value)

    def results(self, states: list[list[Tensor]], expected: list[list[Array]]) -> Results:
        """``states`` has a list for each kind of state, and ``expected`` one for each parameter."""
        if self._position is not None:
            yield "the stream's position", self.keywords["stream"][-1:], self._position
        for index, (param, *state) in enumerate(expected):
            yield "the parameter", self.params[index], param
            for tensors, values in zip(states, state, strict=True):
                yield "the optimizer's state", tensors[index], values


def sgd(device: torch.device, route: Route, rule: dict[str, Any]) -> Results:
    step = _Step(device, route)
    buffers, before = step.like_params()
    fresh = [index == 1 for index in range(len(_SIZES))]
    step.add_rule(rule)
    torch.ops.lsops.sgd_step_(step.params, step.grads, buffers, first_step=fresh, **step.keywords)
    expected = [
        answers.sgd(step.param_values[i], grad, None if fresh[i] else before[i], **rule)
        for i, grad in enumerate(step.smoothed)
    ]
    yield from step.results([buffers] if "momentum" in rule else [], expected)


def adam(device: torch.device, route: Route, rule: dict[str, Any]) -> Results:
    step, rule = _Step(device, route), dict(rule)
    kinds = [step.like_params(), step.like_params(least=0.1)]
    if rule.pop("amsgrad", False):
        kinds.append(step.like_params(least=0.1))
    states = [tensors for tensors, _ in kinds]
    taken = range(len(_SIZES))
    counts = [torch.tensor(count, dtype=torch.float32, device="cpu") for count in taken]
    kept = None if route.noise is None else step.like_params()[0]
    step.add_rule(rule)
    operands = step.params, step.grads, *[*states, []][:3], counts
    torch.ops.lsops.adam_step_(*operands, noisy_grads=kept, **step.keywords)
    expected = [
        answers.adam(step.param_values[i], grad, [own[i] for _, own in kinds], taken[i] + 1, **rule)
        for i, grad in enumerate(step.smoothed)
    ]
    yield from step.results(states, expected)
    for tensor, values in zip(kept or (), step.noisy, strict=False):
        yield "the noisy gradient", tensor, values


def _cases(function: Callable[..., Results], **choices: Any) -> list[Case]:
    """A case for each combination of the arguments' choices."""
    return [
        functools.partial(function, **dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
    ]


def _steps(noises: tuple[Noise | None, ...]) -> dict[str, list[Case]]:
    """Each update rule on each route, while the noises and the rules' options take turns."""
    halos = _FILTERS[1]
    ways: list[dict[str, Any]] = [
        *({"dtype": dtype, "smoothing": smoothing} for dtype in _WIDE for smoothing in _FILTERS),
        *({"dtype": dtype, "smoothing": halos} for dtype in _DTYPES[2:]),
        {"dtype": torch.float32, "smoothing": halos, "joined": True},
        {"dtype": torch.float32, "smoothing": halos, "channels_last": True},
    ]
    routes = [Route(noise=noise, **way) for way, noise in zip(ways, itertools.cycle(noises))]
    return {
        function.__name__: [
            functools.partial(function, route=route, rule=rule)
            for route, rule in zip(routes, itertools.cycle(rules))
        ]
        for function, rules in ((sgd, _SGD_RULES), (adam, _ADAM_RULES))
    }


def private_parts() -> dict[str, list[Case]]:
    """The cases that take each route of the kernels that clip or draw noise."""
    mechanisms, gaussian = ("gaussian", "laplace"), _NOISES[:1]
    layers = (4200, 513, 7)  # several partial norms, unaligned examples and less than one vector
    on_layers = functools.partial(_cases, clip, sizes=[layers])
    return {
        "noise": [
            *_cases(add_noise, dtype=_WIDE, noise=_NOISES),
            *_cases(add_noise, dtype=_DTYPES, noise=gaussian, accumulate=[False]),
            *_cases(add_noise, dtype=_WIDE[:1], noise=gaussian, sizes=[_MANY]),
        ],
        "clip": [
            *on_layers(dtype=_DTYPES, mechanism=mechanisms, batch=[9]),
            *on_layers(dtype=_WIDE, mechanism=mechanisms[:1], batch=[0, 3], accumulate=[True]),
            *on_layers(dtype=_WIDE, mechanism=mechanisms[:1], batch=[9], per_layer=[True]),
            *on_layers(dtype=_WIDE, mechanism=mechanisms[:1], batch=[9], automatic=[True]),
            *_cases(clip, dtype=_WIDE, mechanism=mechanisms[:1], batch=[300], sizes=[(50, 3)]),
            *_cases(clip, dtype=_WIDE[:1], mechanism=mechanisms[:1], batch=[3], sizes=[_MANY]),
        ],
        "terms": [
            *_cases(layer_norm, dtype=_DTYPES, centred=(True, False)),
            *_cases(split, size=(4200, 7)),
        ],
        **_steps(_NOISES),
    }


def all_parts() -> dict[str, list[Case]]:
    """Those cases, and the rest of the routes."""
    filters = _FILTERS[1:]
    # A long ring, whole tiles, short rings, very short ones, and strided rings in and over a tile.
    shapes = ((1, 19683, 1), (2, 4096, 1), (9, 100, 1), (40, 5, 1), (2, 20, 3), (1, 700, 17))
    steps = [_steps((noise,)) for noise in (None, *_NOISES[:4])]
    return {
        "solve": [
            *_cases(solve, dtype=_DTYPES, smoothing=filters, shape=shapes),
            *_cases(solve, dtype=_WIDE, smoothing=filters, shape=shapes[:1], in_place=[True]),
            *_cases(smooth_in_place, dtype=_DTYPES, smoothing=filters),
            *_cases(solve_free_ends, dtype=_WIDE, size=(50, 5000), each=(False, True)),
            *_cases(smooth_grids, dtype=_WIDE),
        ],
        "whittaker": _cases(whittaker, order=(1, 2, 3), lines=(1, 260), dim=(0, 1)),
        **private_parts(),
        **{rule: [case for some in steps for case in some[rule]] for rule in steps[0]},
    }
