"""What ``lsops.whittaker`` takes and refuses, and how it agrees with other packages."""

import re

import numpy as np
import pytest
import torch

import lsops
import precise
from optional import require

Y = np.random.default_rng(0).normal(size=(4, 30))
WEIGHTS = np.random.default_rng(1).uniform(0.1, 2, Y.shape)
NAN = np.nan


def expected(y, sigma=5.0, weights=1.0):
    lines = zip(np.asarray(y, float), np.broadcast_to(weights, np.shape(y)), strict=True)
    return np.stack([precise.banded(line, sigma, w) for line, w in lines])


def assert_same(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-13)


@pytest.mark.parametrize("sigma", [6.25, 1600, 129600])
def test_order_2_is_the_hodrick_prescott_filter(sigma):
    gdp = require("statsmodels.datasets.macrodata").load().data["realgdp"]
    _, trend = require("statsmodels.tsa.filters.hp_filter").hpfilter(gdp, sigma)
    np.testing.assert_allclose(lsops.whittaker(gdp, sigma), trend, rtol=1e-9)


def test_the_example(tmp_path, capsys):
    require("matplotlib")
    require("statsmodels")
    require("examples.fill_gaps").main(str(tmp_path / "picture.png"))
    output = capsys.readouterr().out
    assert "filled 59 of 2284 weeks" in output
    assert float(re.search(r"(\S+) ppm", output)[1]) < 0.5
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def read_only(array):
    return np.broadcast_to(array, array.shape)


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), offset=1).reshape(array.shape)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert",
    [
        read_only,
        unaligned,
        np.asfortranarray,
        np.ma.array,
        np.ndarray.tolist,
        lambda a: a.astype(">f8"),
        lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
        lambda a: torch.tensor(a.T.copy()).T,
        lambda a: torch.tensor(a.repeat(2, 1))[:, ::2],
        lambda a: torch.tensor(-1j * a).conj().imag,
        lambda a: torch.from_numpy(unaligned(a)),
    ],
)
def test_any_layout(convert):
    sigmas = np.arange(1.0, 5)
    y, weights, sigma = convert(Y.copy()), convert(WEIGHTS.copy()), convert(sigmas[None])[0]
    result = lsops.whittaker(y, sigma, weights=weights)
    assert type(result) is (torch.Tensor if torch.is_tensor(y) else np.ndarray)
    assert np.asarray(result).flags.carray
    assert_same(result, [precise.banded(*line) for line in zip(Y, sigmas, WEIGHTS, strict=True)])
    assert np.array_equal(y.tolist() if torch.is_tensor(y) else y, Y)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int16, np.uint8, bool])
def test_an_array_is_solved_in_float64_and_rounded_once(dtype):
    y = (abs(Y) * 9 // 2).astype(dtype)
    result = lsops.whittaker(y, 1e10, weights=WEIGHTS.astype(np.float32))
    assert result.dtype == (dtype if y.dtype.kind == "f" else np.float64)
    wanted = expected(y, 1e10, WEIGHTS.astype(np.float32))
    np.testing.assert_allclose(result, wanted, max(np.finfo(result.dtype).eps, 1e-13))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.bool])
def test_a_tensor_is_solved_in_float64_and_rounded_once(device, dtype):
    y = torch.tensor(abs(Y) * 9 // 2, device=device).to(dtype)
    result = lsops.whittaker(y, torch.tensor(5), weights=WEIGHTS > 0.5)
    assert result.dtype == (dtype if dtype.is_floating_point else torch.float32)
    wanted = torch.tensor(expected(y.tolist(), weights=1.0 * (WEIGHTS > 0.5)))
    torch.testing.assert_close(result.cpu(), wanted.to(result.dtype))


def test_every_way_to_mark_a_gap_gives_the_same():
    gap = WEIGHTS < 0.6
    wanted = expected(Y, weights=WEIGHTS * ~gap)
    masked = np.ma.array(np.where(gap, 999, Y), mask=gap)
    for y, weights in [
        (np.where(gap, NAN, Y), WEIGHTS),
        (masked, WEIGHTS),
        (list(masked), WEIGHTS),
        (np.ma.masked_invalid(np.where(gap, np.inf, Y)), WEIGHTS),
        (np.where(gap, -np.inf, Y), WEIGHTS * ~gap),
        (masked.data, np.ma.array(np.where(gap, -1, WEIGHTS), mask=gap)),
    ]:
        result = lsops.whittaker(y, 5, weights=weights)
        assert type(result) is np.ndarray
        assert_same(result, wanted)
    assert (masked.data[gap] == 999).all()
    assert_same(lsops.whittaker(np.ma.masked_equal([1, 999, 3, 4, 999], 999), 5), [1, 2, 3, 4, 5])


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_masked_tensor():
    y = torch.masked.masked_tensor(torch.tensor(Y), torch.tensor(WEIGHTS > 0.6))
    assert_same(lsops.whittaker(y, 5), expected(Y, weights=1.0 * (WEIGHTS > 0.6)))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3)])
def test_nothing_to_smooth(device, shape):
    assert lsops.whittaker(np.ones(shape), 1, weights=np.ones(shape)).shape == shape
    y = torch.ones(shape, device=device, requires_grad=True)
    sigma = torch.ones(shape[:-1], device=device, requires_grad=True)
    lsops.whittaker(y, sigma).sum().backward()
    assert y.grad.shape == shape
    assert not sigma.grad.any()


def test_numbers_may_be_numpy_scalars_or_tensors():
    for number in np.float32(5), np.array([5]), torch.tensor([[5.0]]):
        result = lsops.whittaker(Y[0], number, order=np.int64(2), weights=2, dim=np.int8(0))
        assert_same(result, expected(Y, 2.5)[0])


def test_a_large_result_is_an_ordinary_tensor():
    y = torch.ones(2**12, 2**10, dtype=torch.float64, requires_grad=True)
    result = lsops.whittaker(y, 1.0).mul_(2)
    assert torch.allclose(result, 2 * y)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": changed(WEIGHTS, (2, 7), -1)}, ValueError, r"weights\[2, 7\] .* got -1.0"),
        ({"weights": changed(WEIGHTS[0], 7, NAN)}, ValueError, r"weights\[7\] .* got nan"),
        ({"weights": -1}, ValueError, "weights must be finite"),
        ({"weights": np.ones(4)}, ValueError, r"does not broadcast .* the shape \(30,\)"),
        ({"weights": np.ones(4), "dim": 0}, ValueError, r"share have the shape \(4, 1\)"),
        ({"weights": np.ones((2, 4, 30))}, ValueError, "does not broadcast"),
        ({"weights": WEIGHTS * 1j}, TypeError, "weights must hold real numbers"),
        ({"weights": torch.ones(30, device="meta")}, ValueError, "weights is on meta"),
        ({"weights": changed(WEIGHTS, 3, 0)}, ValueError, r"y\[3, :\] has too few .* 0 of 30"),
        ({"weights": 1e-200}, ValueError, "a weight of at least 1e-100"),
        ({"y": changed(Y, np.s_[1:, 9], NAN), "dim": 0}, ValueError, r"y\[:, 9\] .* use order=1"),
        ({"y": [1.0, NAN], "order": 3}, ValueError, "1 of 2, where order 3 needs 2"),
        ({"y": changed(Y, (1, 4), NAN), "sigma": 0}, ValueError, r"y\[1, :\] .* sigma 0.0 needs"),
        ({"y": changed(Y, (1, 4), np.inf)}, ValueError, r"y\[1, 4\] is inf; .* make it NaN"),
        ({"y": changed(Y, (1, 4), -np.inf), "dim": 0}, ValueError, r"y\[1, 4\] is -inf"),
        ({"y": Y * 1e300, "weights": 1e20}, ValueError, r"y\[0, :\] overflows"),
        ({"y": Y * 1j}, TypeError, "y must hold real numbers"),
        ({"y": 1.0}, ValueError, "at least one axis"),
        ({"sigma": -1}, ValueError, "sigma must be finite"),
        ({"sigma": 1e101}, ValueError, r"sigma must .* at most 1e\+100"),
        ({"sigma": [1, 1, np.inf, 1]}, ValueError, r"sigma\[2\] .* got inf"),
        ({"sigma": [1, 1, 1, -1e-9]}, ValueError, r"sigma\[3\] .* got -1e-09"),
        ({"sigma": np.ma.masked_equal([1, 2, 3, 4], 2)}, ValueError, r"sigma\[1\]"),
        ({"sigma": np.ones(30)}, ValueError, r"does not broadcast to \(4,\): y's shape"),
        ({"sigma": None}, TypeError, "sigma must hold real numbers"),
        ({"order": 4}, ValueError, "order must be an integer from 1 to 3"),
        ({"order": 2.0}, ValueError, "order must be an integer"),
        ({"dim": 2}, IndexError, "dim must be from -2 to 1"),
        ({"dim": (0, 1)}, TypeError, "dim must be one integer"),
    ],
)
def test_bad_arguments(convert, options, error, message):
    options = {"y": Y, "sigma": 1.0, **options}
    with pytest.raises(error, match=message):
        lsops.whittaker(convert(options.pop("y")), **options)


def test_an_array_cannot_carry_a_gradient():
    with pytest.raises(TypeError, match="y must be a tensor"):
        lsops.whittaker(Y, 1.0, weights=torch.ones(30, requires_grad=True))


def test_a_sparse_tensor_is_refused():
    with pytest.raises(TypeError, match="y is sparse"):
        lsops.whittaker(torch.eye(4).to_sparse(), 1.0)
