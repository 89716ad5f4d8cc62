"""Epsilon and calibration, against Google's dp-accounting and against closed forms."""

import itertools
import math

import numpy as np
import pytest
from opacus.accountants import RDPAccountant
from private_support import MECHANISMS, STRATEGIES, setup, train
from scipy import stats

from lsops.privacy import PrivacyEngine
from lsops.privacy._accounting import budget
from reference import googles_epsilon

DELTA = 1e-5


def spent(history, delta=DELTA, **options):
    engine = PrivacyEngine(**options)
    engine.accountant.history = list(history)
    return engine.get_epsilon(delta)


@pytest.mark.parametrize(
    "history",
    [
        [(1.1, 256 / 60_000, 2000)],
        [(0.8, 0.05, 100)],
        [(3.0, 0.02, 300)],
        [(1.0, 0.01, 100), (2.0, 0.1, 50), (1.0, 0.01, 30)],
        [(6.0, 1.0, 10), (3.0, 1.0, 2)],
    ],
)
def test_gaussian_epsilon_agrees_with_dp_accounting(history):
    true = googles_epsilon(history, spacing=5e-4)
    error = min(0.01, 0.012 * true)
    assert true - 1e-3 <= spent(history) <= true + 2 * error
    assert spent(history) <= spent(history, accountant="rdp") <= 1.6 * true


def test_a_small_budget_is_not_wasted():
    history = [(_calibrated(0.1, 1 / 98, 1960), 1 / 98, 1960)]
    assert history[0][0] < 14.2  # Opacus's own defaults pick 16.25
    assert 0.098 <= googles_epsilon(history, spacing=1e-5) <= spent(history) <= 0.1
    assert spent(history, accountant="rdp") < 0.115


def _calibrated(target, rate, steps, delta=DELTA):
    settings = {"delta": delta, "rate": rate, "steps": steps, "elements": 0, "options": {}}
    accountant = PrivacyEngine().accountant
    return budget.calibrate(accountant, target=target, tolerance=0.005 * target, **settings)


@pytest.mark.parametrize(("z", "epsilon"), [(3.73063, 1), (0.499889, 10)])
def test_one_unsampled_step_is_the_analytic_gaussian(z, epsilon):
    assert spent([(z, 1.0, 1)]) == pytest.approx(epsilon, rel=1e-5)


@pytest.mark.parametrize(("z", "rate"), [(1.0, 0.2), (0.05, 0.01), (1e6, 1e-6), (2.0, 1.0)])
def test_laplace_steps_add_up_at_delta_0(z, rate):
    one = math.log1p(rate * math.expm1(1 / z))
    assert spent([(z, rate, 7)], 0, mechanism="laplace") == pytest.approx(7 * one, rel=1e-12)


def test_laplace_composition_is_the_optimal_one_for_pure_steps():
    cost, steps = math.log1p(0.5 * math.expm1(1 / 2)), 12
    epsilon = spent([(2.0, 0.5, steps)], 0.01, mechanism="laplace")
    truth = 1 / (1 + math.exp(-cost))
    chances = np.prod(list(itertools.product([truth, 1 - truth], repeat=steps)), axis=1)
    delta = np.maximum(chances - math.exp(epsilon) * chances[::-1], 0).sum()
    assert delta == pytest.approx(0.01, rel=1e-6)


@pytest.mark.parametrize(
    "history", [[(1.0, 0.01, 2000)], [(5.0, 1.0, 30)], [(0.5, 0.01, 3), (4.0, 0.02, 900)]]
)
def test_laplace_epsilon_is_an_upper_bound(history):
    epsilon = spent(history, mechanism="laplace")
    assert googles_epsilon(history, "laplace") <= epsilon < spent(history, 0, mechanism="laplace")


@pytest.mark.parametrize(
    ("options", "delta"),
    [
        ({}, DELTA),
        ({"accountant": "rdp"}, DELTA),
        ({"mechanism": "laplace"}, DELTA),
        ({"mechanism": "laplace"}, 0),
    ],
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_spends_the_target(options, delta, strategy):
    engine = PrivacyEngine(strategy=strategy, **options)
    run = setup(engine, target_epsilon=2.0, target_delta=delta, epochs=2.4)
    assert engine.get_epsilon(delta) == 0
    train(run, itertools.islice(itertools.chain(*3 * [run.loader]), 12))
    assert 1.99 <= engine.get_epsilon(delta) <= 2
    history, mechanism = engine.accountant.history, run.optimizer.mechanism
    assert googles_epsilon(history, mechanism, delta or 1e-9, 1e-3) <= 2


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_opacus_s_calibration_options_are_used():
    engine = PrivacyEngine(accountant="rdp")
    options = {"alphas": [2, 4], "epsilon_tolerance": 1e-4}
    run = setup(engine, target_epsilon=5.0, target_delta=DELTA, epochs=1, **options)
    train(run, run.loader)
    theirs = RDPAccountant()
    theirs.history = engine.accountant.history
    assert engine.get_epsilon(DELTA) == pytest.approx(theirs.get_epsilon(DELTA, [2, 4]))
    assert 4.9999 <= engine.get_epsilon(DELTA) <= 5


def test_a_second_target_warns_that_budget_is_spent():
    run = setup(mechanism="laplace")
    train(run, run.loader)
    with pytest.warns(UserWarning, match="spent budget already"):
        setup(run.engine, loader=run.loader, target_epsilon=1.0, target_delta=0, epochs=1)


@pytest.mark.filterwarnings("error:no epsilon")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_one_step_without_noise_makes_epsilon_infinite(mechanism):
    run = setup(mechanism=mechanism, noise_multiplier=0)
    train(run, run.loader)
    run.optimizer.noise_multiplier = 5.0
    train(run, run.loader)
    assert run.engine.get_epsilon(DELTA) == run.engine.accountant.get_epsilon(DELTA) == math.inf


@pytest.mark.parametrize(
    ("mechanism", "z", "delta"),
    [
        ("gaussian", 0.2, DELTA),
        ("gaussian", 1.0, 1e-15),
        ("laplace", 0.02, DELTA),
        ("laplace", 0.03, 0),
    ],
)
def test_no_epsilon_is_claimed_where_the_tails_matter(mechanism, z, delta):
    with pytest.warns(UserWarning, match="no epsilon is claimed"):
        assert spent([(z, 0.01, 1000)], delta, mechanism=mechanism) == math.inf


def test_the_tails_delta_covers_a_shift_in_one_element_or_spread_over_many():
    reach, z = math.sqrt(-2 * math.log(2.0**-65)), 0.4
    for moved in 1, 30, 10**6:
        shift = 1 / z / math.sqrt(moved)
        gaussian = moved * stats.rayleigh.sf(reach - shift)
        laplace = moved * 2 * stats.laplace.sf(64 * math.log(2) - 1 / z / moved)
        assert 5 * gaussian <= budget.tail_delta([(z, 0.1, 5)], "gaussian", 10**6) < 2e-10
        assert 5 * laplace <= budget.tail_delta([(z, 0.1, 5)], "laplace", 10**6) < 3e-13


def test_calibration_stops_at_the_least_noise_that_has_a_claim():
    with pytest.warns(UserWarning, match=r"not target_epsilon=1e\+06.*the sampler's tails"):
        z = _calibrated(1e6, 1.0, 10)
    assert spent([(z, 1.0, 10)]) < 1e6
    with pytest.warns(UserWarning, match="no epsilon is claimed"):
        assert spent([(0.999 * z, 1.0, 10)]) == math.inf


@pytest.mark.parametrize("delta", [-1e-5, 0, 1, math.nan])
def test_bad_delta(delta):
    with pytest.raises(ValueError, match="delta must lie between 0 and 1"):
        PrivacyEngine().get_epsilon(delta)
