"""What lsops.solve takes, and what it refuses."""

import numpy as np
import pytest
import torch

import lsops
import reference
from reference import assert_solves


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)
    result = memory[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


WRITABLE_ARRAYS = [
    lambda a: a.copy(),
    lambda a: a.T,
    lambda a: a[::2, 3::2],
    lambda a: a[::-1, ::-1],
    lambda a: a[:1][::-1],
    lambda a: a.astype(a.dtype.newbyteorder()),
    unaligned,
]
ODD_ARRAYS = [*WRITABLE_ARRAYS, lambda a: np.broadcast_to(a[0], a.shape), read_only]
WRITABLE_TENSORS = [
    lambda t: t,
    lambda t: t.T,
    lambda t: t[::2, 3::2],
    lambda t: t[1:],
    torch._neg_view,
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("view", ODD_ARRAYS)
def test_an_odd_array_gives_what_a_clean_copy_gives(view, dtype):
    x = view(np.random.default_rng(0).normal(size=(41, 75)).astype(dtype))
    clean = np.array(x, dtype=dtype, order="C")
    result = lsops.solve(x)
    assert result.dtype == dtype
    assert result.flags.c_contiguous
    assert np.array_equal(result, lsops.solve(clean))
    assert np.array_equal(x, clean)


@pytest.mark.parametrize("view", WRITABLE_ARRAYS)
def test_an_odd_array_as_out(view):
    x = view(np.random.default_rng(0).normal(size=(41, 75)))
    expected = reference.solve(x, 2)
    assert lsops.solve(x, 2, out=x) is x
    assert np.abs(x - expected).max() < 1e-13


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("view", [*WRITABLE_TENSORS, lambda t: t[0].expand(5, -1)])
def test_an_odd_tensor(device, view, dim):
    x = view(torch.randn(41, 75, device=device))
    result = lsops.solve(x, dim=dim)
    assert result.is_contiguous()
    assert_solves(result, x.resolve_neg(), 1, dim=dim)


@pytest.mark.parametrize("view", WRITABLE_TENSORS)
def test_an_odd_tensor_as_out(device, view):
    x = view(torch.randn(41, 75, device=device))
    before, version = x.clone(), x._version
    assert lsops.solve(x, out=x) is x
    assert x._version > version
    assert_solves(x.resolve_neg(), before, 1)


def test_an_unaligned_tensor():
    x = torch.frombuffer(bytearray(401), dtype=torch.float32, offset=1)
    x.numpy()[:] = np.arange(100)
    assert_solves(lsops.solve(x), torch.arange(100.0), 1)


@pytest.mark.parametrize("method", ["thomas", "fft"])
@pytest.mark.parametrize("shift", [-5000, -1, 1, 5000])
def test_out_may_overlap_x(device, shift, method):
    memory = torch.randn(40_000, device=device)
    x, out = memory[5000:35_000], memory[5000 + shift : 35_000 + shift]
    before = x.clone()
    lsops.solve(x, method=method, out=out)
    assert_solves(out, before, 1)


def test_out_may_be_the_transpose_of_x():
    x = np.random.default_rng(0).normal(size=(70, 70))
    expected = reference.solve(x.T, 1)
    assert np.abs(lsops.solve(x.T, out=x) - expected).max() < 1e-13


@pytest.mark.parametrize("shape", [(), (0,), (1,), (0, 5), (5, 0)])
def test_scalars_and_empty_arrays(device, shape):
    x = torch.randn(shape, device=device)
    assert torch.equal(lsops.solve(x), x)
    assert torch.equal(lsops.solve(x * 1j), x * 1j)
    assert np.array_equal(lsops.solve(x.cpu().numpy()), x.cpu().numpy())


@pytest.mark.parametrize(
    "x", [[1, 0, 0, 1], np.array([1, 0, 0, 1], np.int8), [True, False, False, True]]
)
def test_lists_and_integers_become_float64(x):
    result = lsops.solve(x)
    assert result.dtype == np.float64
    assert np.abs(result - reference.solve([1, 0, 0, 1], 1)).max() < 1e-15


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_integer_tensors_take_the_default_dtype(device, dtype):
    x = torch.tensor([1, 0, 0, 1], dtype=dtype, device=device)
    assert_solves(lsops.solve(x), x.float(), 1)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("view", [lambda z: z, torch.conj, torch.t])
def test_complex_parts_are_solved_alike(device, view, dim):
    x = view(torch.randn(40, 90, dtype=torch.complex128, device=device))
    conjugate_out = torch.empty(x.shape, dtype=x.dtype, device=device).conj()
    for result in (lsops.solve(x, dim=dim), lsops.solve(x, dim=dim, out=conjugate_out)):
        assert_solves(result.real, x.real, 1, dim=dim)
        assert_solves(result.imag.resolve_neg(), x.imag.resolve_neg(), 1, dim=dim)


def test_numbers_may_be_numpy_scalars_or_tensors():
    x = torch.randn(50)
    expected = lsops.solve(x, 2.0, order=2)
    assert torch.equal(lsops.solve(x, np.float32(2), order=np.int64(2), dim=np.int64(0)), expected)
    assert torch.equal(lsops.solve(x, torch.tensor(2), order=2), expected)


@pytest.mark.parametrize("convert", [torch.clone, np.array, lambda x: x.to("meta")])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sigma": -1}, ValueError, "sigma must be finite and at least 0, got -1"),
        ({"sigma": float("nan")}, ValueError, "sigma.*nan"),
        ({"sigma": float("inf")}, ValueError, "sigma.*inf"),
        ({"sigma": "1"}, TypeError, "sigma must be a real number"),
        ({"boundary": "zero"}, ValueError, "boundary must be one of"),
        ({"order": 0}, ValueError, "order must be an integer from 1 to 8, got 0"),
        ({"order": 9}, ValueError, "order.*9"),
        ({"order": 1.5}, ValueError, r"order.*1\.5"),
        ({"dim": 2}, IndexError, "dim must be from -2 to 1"),
        ({"method": "lu"}, ValueError, "method must be one of"),
        ({"method": "thomas", "order": 2}, ValueError, "order 1 only"),
    ],
)
@pytest.mark.filterwarnings("ignore:__array__")
def test_bad_arguments(convert, options, error, message):
    with pytest.raises(error, match=message):
        lsops.solve(convert(torch.ones(2, 3)), **options)


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (torch.ones(3), torch.ones(4), ValueError, "shape"),
        (torch.ones(3), torch.ones(3).double(), TypeError, "dtype"),
        (torch.ones(3), np.ones(3, np.float32), TypeError, "out must be one"),
        (torch.ones(3), torch.ones(3, device="meta"), ValueError, "meta"),
        (torch.ones(3), torch.ones(1).expand(3), ValueError, "expanded"),
        (torch.ones(3, requires_grad=True), torch.ones(3), RuntimeError, "gradient"),
        (np.ones(3), read_only(np.ones(3)), ValueError, "read-only"),
        (np.ones(3), np.ones(3, int), TypeError, "dtype"),
        (np.ones(3), torch.ones(3), TypeError, "must be an array"),
        (torch.ones(3).to_sparse(), None, TypeError, "sparse"),
        (torch.ones(3).to(torch.float8_e5m2), None, TypeError, "float8"),
        (["a"], None, TypeError, "dtype"),
        (None, None, TypeError, "dtype"),
    ],
)
def test_bad_arrays(x, out, error, message):
    with pytest.raises(error, match=message):
        lsops.solve(x, out=out)


def test_masked_values_are_refused_and_not_smoothed_in():
    x = np.ma.masked_equal([1.0, 999.0, 3.0], 999)
    for masked in x, [x.data, x]:
        with pytest.raises(ValueError, match=r"lsops\.whittaker fills them in"):
            lsops.solve(masked)
    with pytest.raises(ValueError, match="sigma has masked values"):
        lsops.solve(np.ones((3, 5)), x)
    assert np.array_equal(lsops.solve(np.ma.array(x.data, mask=False)), lsops.solve(x.data))
