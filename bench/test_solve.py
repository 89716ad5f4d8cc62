"""The solve against a copy, the FFT routes with cached spectra, and LAPACK."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.fft
import torch
from scipy.linalg import lapack

import lsops

PRIME = 2**24 - 3
SIZES = range(10, 28)


@dataclass
class Work:
    shape: tuple[int, ...]
    peers: tuple[str, ...] = ()
    sigma: float = 1.0
    order: int = 1
    dim: int = -1
    method: str = "auto"
    density: float = 1.0


EVERY_PEER = ("torch.fft", "scipy.fft", "spttrs")
WORK = {
    "solve, one row of 2^24": Work((2**24,), EVERY_PEER),
    "solve, 4096 rows of 4096": Work((4096, 4096), EVERY_PEER),
    "solve, one row of 2^27": Work((2**27,)),
    "solve, prime length": Work((PRIME,)),
    "solve, sigma 1e6": Work((2**24,), sigma=1e6),
    "solve, 2^18 rows of 64": Work((2**18, 64)),
    "solve, 2^21 rows of 8": Work((2**21, 8)),
    "solve, dim 0 of 4096 x 4096": Work((4096, 4096), dim=0),
    "solve, 99.9% zeros": Work((2**24,), density=1e-3),
    **{
        f"fft, order {order}": Work((2**24,), ("torch.fft",), order=order, method="fft")
        for order in (1, 2, 3)
    },
    **{f"fft, order {k}, prime length": Work((PRIME,), order=k, method="fft") for k in (1, 2, 3)},
    **{f"size {k}": Work((2**k,), ("torch.fft",) * (k <= 24)) for k in SIZES},
    **{f"fft size {k}": Work((2**k,), method="fft") for k in SIZES},
}


def spectrum(n, work, device):
    chords = 2 * torch.sin(math.pi / n * torch.arange(n // 2 + 1, dtype=torch.float64))
    return (1 / (1 + work.sigma * chords ** (2 * work.order))).to(device, torch.complex64)


def ours(x, out, work):
    options = {"order": work.order, "dim": work.dim, "method": work.method}
    return lambda: lsops.solve(x, work.sigma, out=out, **options)


def torch_fft(x, out, work):
    n = x.shape[-1]
    factors = spectrum(n, work, x.device)
    return lambda: torch.fft.irfft(torch.fft.rfft(x).mul_(factors), n)


def scipy_fft(x, out, work):
    n, workers = x.shape[-1], torch.get_num_threads()
    array, factors = x.numpy(), spectrum(n, work, "cpu").numpy()

    def call():
        transform = scipy.fft.rfft(array, workers=workers)
        transform *= factors
        return scipy.fft.irfft(transform, n, overwrite_x=True, workers=workers)

    return call


def spttrs(x, out, work):
    """Factored beforehand and without the corner correction, both in LAPACK's favour."""
    n = x.shape[-1]
    diagonal = np.full(n, 1 + 2 * work.sigma, np.float32)
    d, e, _ = lapack.spttrf(diagonal, np.full(n - 1, -work.sigma, np.float32))
    columns = x.numpy().reshape(-1, n).T
    columns += 1  # solved in place again and again, they must not decay into denormals
    return lambda: lapack.spttrs(d, e, columns, overwrite_b=True)


CONTENDERS = {
    "lsops": ours,
    "copy": lambda x, out, work: lambda: out.copy_(x),
    "torch.fft": torch_fft,
    "scipy.fft": scipy_fft,
    "spttrs": spttrs,
}


@pytest.mark.parametrize(
    ("name", "contender"),
    [
        (name, contender)
        for name, work in WORK.items()
        for contender in ("lsops", "copy", *work.peers)
        if not (name.startswith("fft size") and contender == "copy")
    ],
)
def test_solve(timed, device, name, contender):
    if device.type != "cpu" and contender in ("scipy.fft", "spttrs"):
        pytest.skip("a CPU peer")
    work = WORK[name]
    x = torch.randn(work.shape, device=device)
    if work.density < 1:
        x *= torch.rand_like(x) < work.density
    timed(name, contender, CONTENDERS[contender](x, torch.empty_like(x), work))


@pytest.mark.parametrize("contender", ["lsops", "torch.fft"])
def test_one_small_call(timed, device, contender):
    x = torch.randn(100, device=device)
    call = (lambda: lsops.solve(x)) if contender == "lsops" else torch_fft(x, None, Work((100,)))
    timed("solve, 100 elements", contender, call)
