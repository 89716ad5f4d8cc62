"""Epsilon and calibration, against Google's dp-accounting and against closed forms."""

import copy
import itertools
import logging
import math
import warnings

import numpy as np
import pytest
from opacus.accountants import RDPAccountant
from private_support import MECHANISMS, STRATEGIES, setup, train
from scipy import special, stats

from lsops.privacy import PrivacyEngine
from lsops.privacy._accounting import accountants, budget
from lsops.privacy._accounting.account import Account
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


def true_delta(z, rate, steps, epsilon):
    """By inverting the Laplace transform of the total loss, with no grid of losses."""
    x = np.linspace(-12, 12 + 12 / z, 3001)
    weights = stats.norm.pdf(x) * (x[1] - x[0])
    ratios = rate * np.expm1(x / z - 0.5 / z**2)  # of the densities, less 1

    def log_term(s):
        powers = (np.asarray(s)[..., None] + 1) * np.log1p(ratios)
        moment = (special.expm1(powers) - (np.asarray(s)[..., None] + 1) * ratios) @ weights
        return steps * special.log1p(moment) - s * epsilon - np.log(s * (s + 1))

    slopes = np.geomspace(0.1, 100, 300)
    with np.errstate(all="ignore"):
        slope = 0.8 * slopes[np.nanargmin(log_term(slopes))]  # at the saddle, a far tail aliases
    gap = slope / 20
    terms = np.exp(log_term(slope + 1j * gap * np.arange(800)))
    assert abs(terms[-1]) < 1e-9 * abs(terms[0])
    return (terms.real.sum() - terms[0].real / 2) * gap / math.pi


@pytest.mark.parametrize(
    ("z", "rate", "steps", "delta"),
    [
        (0.7, 1e-4, 300_000, 1e-10),
        (1.0, 1e-3, 10**6, 1e-10),
        (1.1, 0.004, 2000, 1e-5),
        (12.0, 0.5, 1000, 1e-8),
        (20.0, 0.999, 100, 1e-10),
        (0.8, 0.2, 5000, 1e-5),
    ],
)
def test_epsilon_is_above_the_true_one_by_under_1_percent(z, rate, steps, delta):
    accountant = accountants.create("prv", "gaussian")
    accountant.history = [(z, rate, steps)]
    epsilon = accountant.get_epsilon(delta)
    assert true_delta(z, rate, steps, epsilon) < delta < true_delta(z, rate, steps, epsilon / 1.01)


def test_a_long_run_at_a_small_rate_and_delta():
    assert spent([(0.7, 1e-4, 300_000)], 1e-9) == pytest.approx(1.23, rel=0.02)


def test_a_small_budget_is_not_wasted():
    history = [(_calibrated(0.1, 1 / 98, 1960), 1 / 98, 1960)]
    assert history[0][0] < 14.2  # Opacus's own defaults pick 16.25
    assert 0.098 <= googles_epsilon(history, spacing=1e-5) <= spent(history) <= 0.1
    assert spent(history, accountant="rdp") < 0.115


def _calibrated(target, rate, steps, delta=DELTA, **more):
    settings = {"delta": delta, "rate": rate, "steps": steps, "elements": 0, "options": {}}
    accountant = PrivacyEngine().accountant
    return budget.calibrate(accountant, target=target, tolerance=0.005 * target, **settings, **more)


@pytest.mark.parametrize("share", [0.1, 0.9, 0.999])
def test_a_target_covers_the_earlier_steps(share):
    earlier = [(1.5, 0.02, 200), (2.0, 0.02, 50)]
    target = spent(earlier) / share
    history = [*earlier, (_calibrated(target, 0.01, 300, earlier=earlier), 0.01, 300)]
    assert 0.99 * target < googles_epsilon(history, spacing=2e-4) <= spent(history) <= target


@pytest.mark.parametrize("z", [0.0, 1.0])
def test_a_target_that_earlier_steps_have_reached_is_refused(z):
    with pytest.raises(ValueError, match=r"200 steps already taken.*raise the target"):
        _calibrated(1.0, 0.01, 300, earlier=[(z, 0.02, 200)])


@pytest.mark.parametrize(("z", "epsilon"), [(3.73063, 1), (0.499889, 10)])
def test_one_unsampled_step_is_the_analytic_gaussian(z, epsilon):
    assert spent([(z, 1.0, 1)]) == pytest.approx(epsilon, rel=1e-5)


@pytest.mark.parametrize(("z", "rate"), [(1.0, 0.2), (0.05, 0.01), (1e6, 1e-6), (2.0, 1.0)])
def test_laplace_steps_add_up_at_delta_0(z, rate):
    one = math.log1p(rate * math.expm1(1 / z))
    assert spent([(z, rate, 7)], 0, mechanism="laplace") == pytest.approx(7 * one, rel=1e-12)


def test_laplace_steps_of_two_kinds_compose_nearly_optimally():
    history = [(1.2, 0.01, 400), (1.5, 0.01, 400)]
    losses, chances = 0, 1
    for z, rate, steps in history:
        cost, lies = math.log1p(rate * math.expm1(1 / z)), np.arange(steps + 1)
        losses = np.add.outer(losses, (steps - 2 * lies) * cost)
        chances = np.multiply.outer(chances, stats.binom.pmf(lies, steps, special.expit(-cost)))

    def delta_at(epsilon):
        return (chances * np.maximum(1 - np.exp(epsilon - losses), 0)).sum()

    epsilon = spent(history, mechanism="laplace")
    assert delta_at(epsilon) <= DELTA < delta_at(0.98 * epsilon)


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
        for rate in 0.1, 1.0:
            history = [(z, rate, 5)]
            assert 5 * rate * gaussian <= budget.tail_delta(history, "gaussian", 10**6) < 2e-10
            assert 5 * rate * laplace <= budget.tail_delta(history, "laplace", 10**6) < 3e-13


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


def test_a_delta_of_one_in_the_units_draws_a_warning():
    with pytest.warns(UserWarning, match="promises nothing for 1000 .* well below 0.001"):
        budget.warn_of_large_delta(1e-3, 1000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        budget.warn_of_large_delta(1e-3, 999)


def test_the_library_leaves_no_trace_in_the_logs(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    assert 100 < spent([(0.51, 0.5, 100)], accountant="rdp") < 300  # low orders do not converge
    assert (logging.root.handlers, capsys.readouterr().err) == ([], "")


def account(by_hand=0, run=0):
    result = Account.of(accountants.create("rdp", "gaussian"))
    for _ in range(run):
        result.record("a run", 1.0, 0.1)
    for _ in range(by_hand):
        result.accountant.step(noise_multiplier=1.0, sample_rate=0.1)
    return result


LOADS = {
    "account": lambda own, other: own.merge(other.state_dict()),
    "accountant": lambda own, other: own.accountant.load_state_dict(other.accountant.state_dict()),
    "as Opacus saves": lambda own, other: own.accountant.load_state_dict(
        {"history": other.accountant.history, "mechanism": "rdp"}
    ),
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("saved", [{"run": 4}, {"by_hand": 4}, {"by_hand": 1, "run": 3}])
@pytest.mark.parametrize("by_hand", [1, 4, 9])
def test_steps_added_by_hand_and_loaded_ones_both_count(by_hand, saved, load):
    own, other = account(by_hand), account(**saved)
    for _ in range(2):
        load(own, other)
        assert (own.accountant.history, own.doubts) == ([(1.0, 0.1, by_hand + 4)], [])


def test_steps_added_by_hand_count_once_in_copies_and_in_their_own_state():
    own = account(by_hand=4)
    twin, early = copy.deepcopy(own), own.accountant.state_dict()
    for each in own, twin:
        each.accountant.step(noise_multiplier=1.0, sample_rate=0.1)
    own.accountant.load_state_dict(early)
    own.merge(twin.state_dict())
    assert own.accountant.history == [(1.0, 0.1, 6)]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (None, "expected an accountant's state_dict"),
        ({"history": [], "mechanism": "prv"}, "prv cannot be loaded"),
        ({"history": [(1.0, 0.1, -4)], "mechanism": "rdp"}, "damaged"),
    ],
)
def test_a_bad_state_changes_nothing(state, cause):
    own = account(run=4)
    with pytest.raises(ValueError, match=cause):
        own.accountant.load_state_dict(state)
    assert own.accountant.history == [(1.0, 0.1, 4)]


def test_an_accountant_of_opacus_s_can_take_the_place_of_ours():
    engine = PrivacyEngine()
    engine.accountant = theirs = RDPAccountant()
    run = setup(engine, target_epsilon=5.0, target_delta=DELTA, epochs=1)
    train(run, run.loader)
    assert 4.97 < theirs.get_epsilon(DELTA) <= engine.get_epsilon(DELTA) <= 5


def test_opacus_s_error_keywords_are_accepted():
    run = setup(target_epsilon=2.0, target_delta=DELTA, epochs=1, eps_error=0.01, delta_error=1e-8)
    train(run, run.loader)
    assert 1.99 <= run.engine.get_epsilon(DELTA) <= 2
