import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats

from lsops import NoiseStream
from lsops.privacy import gaussian_mechanism, gaussian_std, laplace_mechanism

BUDGET = {"sensitivity": 1.0, "epsilon": 0.5}
NOT_POSITIVE = [0.0, -1.0, math.nan, math.inf]


@pytest.fixture(params=["gaussian", "laplace"])
def release(request):
    if request.param == "laplace":
        return lambda value, **given: laplace_mechanism(value, **BUDGET | given)
    return lambda value, **given: gaussian_mechanism(value, **BUDGET | {"delta": 1e-5} | given)


def exact_delta(std, epsilon):
    with mpmath.workdps(120):
        half, shift = 1 / (2 * mpmath.mpf(std)), mpmath.mpf(epsilon) * std
        return mpmath.ncdf(half - shift) - mpmath.exp(epsilon) * mpmath.ncdf(-half - shift)


@pytest.mark.parametrize(("epsilon", "std"), [(1, 3.73063), (10, 0.499889)])
def test_analytic_std_has_its_known_values(epsilon, std):
    found = gaussian_std(sensitivity=3, epsilon=epsilon, delta=1e-5)
    assert found == pytest.approx(3 * std, rel=2e-6)


@pytest.mark.parametrize("delta", [1e-300, 1e-30, 1e-10, 1e-5, 0.1, 0.999999])
@pytest.mark.parametrize("epsilon", [1e-14, 1e-8, 1e-4, 0.01, 1.0, 20.0, 1e3, 1e8])
def test_analytic_std_is_enough_and_barely_more(epsilon, delta):
    std = gaussian_std(sensitivity=1, epsilon=epsilon, delta=delta)
    assert exact_delta(std, epsilon) <= delta < exact_delta(std * (1 - 1e-5), epsilon)


@pytest.mark.parametrize("epsilon", [0.01, 0.5, 0.999])
def test_classic_std_is_the_textbook_formula_and_exceeds_the_analytic(epsilon):
    budget = {"sensitivity": 2, "epsilon": epsilon, "delta": 1e-5}
    classic = gaussian_std(**budget, calibration="classic")
    assert classic == pytest.approx(2 * 4.844805262605389 / epsilon)
    assert classic > gaussian_std(**budget)


@pytest.mark.parametrize("epsilon", [1, 10])
def test_classic_calibration_refuses_epsilon_from_one(epsilon):
    with pytest.raises(ValueError, match="epsilon must be less than 1"):
        gaussian_mechanism(0, sensitivity=1, epsilon=epsilon, delta=1e-5, calibration="classic")


@pytest.mark.parametrize(("calibration", "std"), [("analytic", 7.031827), ("classic", 9.689611)])
def test_gaussian_noise_has_the_calibrated_distribution(calibration, std, device):
    value = torch.linspace(-1e3, 1e3, 200_000, dtype=torch.float64, device=device)
    released = gaussian_mechanism(
        value,
        sensitivity=3,
        epsilon=0.5,
        delta=1e-5,
        calibration=calibration,
        noise=NoiseStream(1, device=device),
    )
    assert stats.kstest((released - value).cpu(), stats.norm(scale=3 * std).cdf).pvalue > 0.01


def test_laplace_noise_has_scale_sensitivity_over_epsilon(device):
    value = torch.linspace(-1e3, 1e3, 200_000, dtype=torch.float64, device=device)
    noise = NoiseStream(2, device=device)
    released = laplace_mechanism(value, sensitivity=3, epsilon=0.5, noise=noise)
    assert stats.kstest((released - value).cpu(), stats.laplace(scale=6).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("value", "kind", "dtype"),
    [
        (3, float, np.float64),
        (3.5, float, np.float64),
        (True, float, np.float64),
        (np.float32(3), np.float32, np.float32),
        (np.int8(3), np.float64, np.float64),
        (np.array(3.0), np.ndarray, np.float64),
        ([[1, 2], [3, 4]], np.ndarray, np.float64),
        (np.arange(6, dtype=np.float16), np.ndarray, np.float16),
        (np.arange(6, dtype=">f4"), np.ndarray, np.float32),
        (np.arange(6.0).reshape(2, 3).T[::-1], np.ndarray, np.float64),
        (np.broadcast_to(2.0, (2, 3)), np.ndarray, np.float64),
        (np.empty((0, 3)), np.ndarray, np.float64),
        (torch.tensor(3), torch.Tensor, torch.float64),
        (torch.arange(6.0).reshape(2, 3).T, torch.Tensor, torch.float32),
        (torch.ones(1, dtype=torch.float64).expand(5), torch.Tensor, torch.float64),
        (torch.arange(6, dtype=torch.bfloat16), torch.Tensor, torch.bfloat16),
    ],
)
def test_the_result_is_the_float64_release_rounded_to_the_callers_type(release, value, kind, dtype):
    clean = np.array(value.tolist() if torch.is_tensor(value) else value, np.float64, order="C")
    wide = release(clean, noise=NoiseStream(3))
    result = release(value, noise=NoiseStream(3))
    assert type(result) is kind
    assert len(np.unique(wide - clean)) == clean.size
    if kind is torch.Tensor:
        torch.testing.assert_close(result, torch.from_numpy(wide).to(dtype), rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(result, wide.astype(dtype), strict=True)


def test_the_value_is_untouched_and_no_graph_leads_back_to_it(release):
    array, tensor = np.zeros(4), torch.zeros(4, dtype=torch.float64, requires_grad=True)
    assert release(array).all()
    assert not release(tensor).requires_grad
    assert not array.any()
    assert not tensor.any()


def test_the_stream_may_be_on_another_device(release, device):
    value = torch.zeros(5, device=device)
    result = release(value, noise=NoiseStream(4))
    assert result.device == value.device
    assert torch.equal(result.cpu(), release(value.cpu(), noise=NoiseStream(4)))


def test_noise_is_fresh_at_every_call_whatever_the_global_seed(release):
    results, noise = set(), NoiseStream(5)
    for _ in range(2):
        torch.manual_seed(0)
        results |= {release(0.0), release(0.0, noise=noise)}
    assert len(results) == 4


@pytest.mark.parametrize(
    ("value", "given", "error", "message"),
    [
        *[(0, {"epsilon": bad}, ValueError, "epsilon must be") for bad in NOT_POSITIVE],
        *[(0, {"sensitivity": bad}, ValueError, "sensitivity must be") for bad in NOT_POSITIVE],
        (0, {"sensitivity": 1e308, "epsilon": 1e-3}, ValueError, "must be finite"),
        (0, {"epsilon": 40}, ValueError, "finite tails"),
        (0, {"epsilon": 1e6}, ValueError, "finite tails"),
        ([0, math.nan], {}, ValueError, "NaN or an infinity"),
        (torch.tensor(math.inf), {}, ValueError, "NaN or an infinity"),
        (1j, {}, TypeError, "real numbers"),
        (torch.tensor(1j), {}, TypeError, "real numbers"),
        ("3", {}, TypeError, "real numbers"),
        (torch.eye(2).to_sparse(), {}, TypeError, "sparse"),
    ],
)
def test_bad_input_is_refused_before_any_draw(release, value, given, error, message):
    noise = NoiseStream(6)
    with pytest.raises(error, match=message):
        release(value, **given, noise=noise)
    assert noise.state_dict()["position"] == 0


def test_a_generator_is_not_taken_for_a_stream(release):
    with pytest.raises(TypeError, match="NoiseStream"):
        release(0.0, noise=torch.Generator())


@pytest.mark.parametrize("delta", [*NOT_POSITIVE, 1.0])
def test_delta_must_be_a_probability(delta):
    with pytest.raises(ValueError, match="delta must be"):
        gaussian_std(**BUDGET, delta=delta)


def test_an_unknown_calibration_is_refused():
    with pytest.raises(ValueError, match="calibration must be"):
        gaussian_std(**BUDGET, delta=1e-5, calibration="exact")


def test_the_samplers_tails_are_paid_for_out_of_delta():
    tails = (1 + math.exp(0.5)) * 100 / 2**64
    released = gaussian_mechanism(np.zeros(100), **BUDGET, delta=3 * tails, noise=NoiseStream(7))
    std = (released / NoiseStream(7).normal(100, dtype=torch.float64).numpy()).mean()
    assert float(exact_delta(std, 0.5)) / tails == pytest.approx(2)
    with pytest.raises(ValueError, match="finite tails"):
        gaussian_mechanism(np.zeros(100), **BUDGET, delta=tails)


def test_masked_values_are_not_released():
    with pytest.raises(ValueError, match="masked values"):
        laplace_mechanism(np.ma.masked_greater([3.0, 9e4], 100), **BUDGET)
