"""The noise kernels against `cryptography`'s ChaCha20 and the draws' definition."""

import numpy as np
import pytest
import torch

import lsops
import reference
from lsops import _cpu
from lsops._ops import scalar

MECHANISMS = ["gaussian", "laplace"]
WIDE = [torch.float32, torch.float64]


def draw(state, count, mechanism="gaussian", dtype=torch.float32, secure_mode=False):
    out = torch.full((count,), torch.nan, dtype=dtype, device=state.device)
    torch.ops.lsops.add_noise_([out], state, scalar(1), mechanism, secure_mode, False)
    return out


def assert_same_draws(found, expected, dtype):
    limit = 4e-6 if dtype == torch.float32 else 2e-14
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=limit)


@pytest.mark.parametrize("position", [0, 5, 2**32 - 3, 2**40])
@pytest.mark.parametrize("count", [0, 1, 8, 64, 1001])
def test_keystream_is_chacha20(backend, position, count):
    state = lsops.NoiseStream(7).state
    state[4:] = torch.tensor([2**33 + 9, position])
    blocks = -(-count // 8)
    expected = reference.keystream(state, blocks)[: 2 * count]
    words = torch.empty(count, dtype=torch.int64)
    _cpu.keystream(words, state)
    assert np.array_equal(words.numpy().view("<u4"), expected)
    assert state[5] == position + blocks


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("dtype", WIDE)
def test_draws_follow_their_definition(backend, dtype, mechanism):
    state = lsops.NoiseStream(1, device=backend).state
    state[5] = 2**32 - 40
    for count in [*range(1, 35), 127, 129, 4096, 8191, 8193, 50_001]:
        expected = reference.draws(state, count, mechanism, dtype)
        position = int(state[5]) + -(-count * dtype.itemsize // 64)
        assert_same_draws(draw(state, count, mechanism, dtype), expected, dtype)
        assert state[5] == position


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_tails_take_more_bits_from_the_companion(backend, mechanism):
    state = lsops.NoiseStream(2, device=backend).state
    words = reference.keystream(state, 2**18)
    radii = words[::2] if mechanism == "gaussian" else words >> 1
    place = int(radii.argmin()) * (len(words) // len(radii))
    state[5] = place // 16
    expected = reference.draws(state, 16, mechanism)
    pair = slice(place % 16, place % 16 + len(words) // len(radii))
    tail = -np.log((radii.min() + 0.5) / 2 ** (32 if mechanism == "gaussian" else 31))
    unrefined = np.sqrt(2 * tail) if mechanism == "gaussian" else tail
    assert abs(expected[pair].norm() - unrefined) > 1e-5, "this seed would not show the difference"
    assert_same_draws(draw(state, 16, mechanism), expected, torch.float32)


@pytest.mark.parametrize("dtype", WIDE)
def test_secure_mode_sums_four_draws(backend, dtype):
    state, twin = (lsops.NoiseStream(3, device=backend).state for _ in range(2))
    four = sum(draw(twin, 9001, dtype=dtype).double() for _ in range(4))
    assert_same_draws(draw(state, 9001, dtype=dtype, secure_mode=True), four.cpu() / 2, dtype)
    assert torch.equal(state, twin)


@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.parametrize("dtype", WIDE)
def test_a_lag_subtracts_the_earlier_draws(backend, dtype, secure_mode):
    state, twin = (lsops.NoiseStream(3, device=backend).state for _ in range(2))
    earlier = draw(twin, 9001, dtype=dtype, secure_mode=secure_mode)
    state[5] = twin[5] = 2**34
    expected = draw(twin, 9001, dtype=dtype, secure_mode=secure_mode).double() - earlier
    found = torch.zeros_like(earlier)
    torch.ops.lsops.add_noise_([found], state, scalar(1), secure_mode=secure_mode, lag=2**34)
    assert_same_draws(found, expected.cpu(), dtype)
    assert torch.equal(state, twin)


@pytest.mark.parametrize("lag", [-1, 3])
def test_a_lag_within_the_call_is_refused(backend, lag):
    values, state = torch.zeros(64, device=backend), lsops.NoiseStream(device=backend).state
    with pytest.raises(ValueError, match="lag must be"):
        torch.ops.lsops.add_noise_([values], state, scalar(1), lag=lag)
    assert not values.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_adds_in_float32_and_rounds_once(backend, dtype):
    state, twin = (lsops.NoiseStream(4, device=backend).state for _ in range(2))
    values = torch.randn(9001, device=backend).to(dtype)
    expected = (values.float() + draw(twin, 9001)).to(dtype)
    torch.ops.lsops.add_noise_([values], state, scalar(1))
    assert torch.equal(values, expected)


def test_a_list_takes_consecutive_draws(backend):
    state, twin = (lsops.NoiseStream(5, device=backend).state for _ in range(2))
    kinds = [(5, torch.float32), (0, torch.float32), (9000, torch.float64), (17, torch.float32)]
    tensors = [torch.ones(n, dtype=dtype, device=backend) for n, dtype in kinds]
    torch.ops.lsops.add_noise_(tensors, state, scalar(0.25))
    for tensor, (n, dtype) in zip(tensors, kinds, strict=True):
        assert torch.equal(tensor, 1 + 0.25 * draw(twin, n, dtype=dtype))


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_same_bits_at_any_thread_count(set_threads, mechanism):
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(draw(lsops.NoiseStream(6).state, 300_007, mechanism))
    assert all(torch.equal(result, results[0]) for result in results)
