import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam
from lsops.privacy import DPLSSGD, PrivateOptimizer, audit, gaussian_std
from lsops.privacy._classic.audit import epsilon_lower_bound
from lsops.privacy._distributed.ranks import Ranks

# One unsampled step with these spends epsilon 1.
MULTIPLIERS = {"gaussian": gaussian_std(sensitivity=1, epsilon=1, delta=1e-5), "laplace": 1.0}

STRATEGIES = ["noise_then_smooth", "smooth_then_noise", "sharpen"]
UPHILL = {"momentum": 0.9, "maximize": True}
both_mechanisms = pytest.mark.parametrize("mechanism", MULTIPLIERS)


def run(*, inner=None, audit_options=(), **options):
    mechanism = options.get("mechanism", "gaussian")
    defaults = {"noise_multiplier": MULTIPLIERS[mechanism], "max_grad_norm": 0.3}
    options = defaults | options | {"expected_batch_size": 500, "noise": NoiseStream(1)}

    def make_optimizer(params):
        if inner is None:
            return DPLSSGD(params, lr=0.1, **{"sigma": 3.0} | options)
        return PrivateOptimizer(inner(params), **options)

    return audit(make_optimizer, **{"delta": 1e-5, "noise": NoiseStream(2), **dict(audit_options)})


def sabotage_noise(monkeypatch):
    release = Ranks.release
    monkeypatch.setattr(Ranks, "release", lambda *args: release(*args) / 10)


def sabotage_clipping(monkeypatch, change):
    clip_sum = torch.ops.lsops.clip_sum_
    monkeypatch.setattr(
        torch.ops.lsops,
        "clip_sum_",
        lambda sums, samples, bound, *rest: clip_sum(sums, samples, change(bound), *rest),
    )


def test_the_bound_has_the_published_value():
    assert epsilon_lower_bound(1000, 100, 75, 1e-4, 0.95) == pytest.approx(0.673, abs=5e-4)


@pytest.mark.parametrize("correct", [70, 90, 100])
def test_without_delta_the_bound_is_clopper_and_pearsons(correct):
    interval = stats.binomtest(correct, 100, alternative="greater").proportion_ci(0.99)
    expected = special.logit(interval.low)
    assert epsilon_lower_bound(1000, 100, correct, 0, 0.99) == pytest.approx(expected)


@pytest.mark.parametrize("correct", [0, 1, 50, 58])
def test_guesses_no_better_than_chance_prove_nothing(correct):
    assert epsilon_lower_bound(1000, 100, correct, 1e-5, 0.95) == 0


def test_randomized_response_is_accused_no_more_often_than_the_confidence_allows():
    counts = np.arange(101)
    accused = [epsilon_lower_bound(100, 100, count, 0, 0.95) > 1 for count in counts]
    assert 0.02 < stats.binom.pmf(counts, 100, special.expit(1)) @ accused <= 0.05


@pytest.mark.parametrize("strategy", STRATEGIES)
@both_mechanisms
@pytest.mark.parametrize(
    "schedule", [{}, {"steps": 10, "sample_rate": 0.25}], ids=["one step", "sampled"]
)
def test_the_audit_stays_under_the_claim_until_sabotage(
    strategy, mechanism, schedule, device, monkeypatch
):
    options = {"audit_options": schedule | {"device": device}}
    options |= {"strategy": strategy, "mechanism": mechanism}
    if schedule and mechanism == "laplace":
        options["noise_multiplier"] = 2.0
    honest = run(**options)
    assert honest.correct > 55
    assert honest.epsilon_lower_bound < honest.epsilon_claimed < 1.6

    with monkeypatch.context() as patch:
        sabotage_noise(patch)
        quiet = run(**options)
    sabotage_clipping(monkeypatch, lambda bound: bound * 1e9)
    for broken in (quiet, run(**options)):
        assert broken.epsilon_lower_bound > broken.epsilon_claimed == honest.epsilon_claimed


@pytest.mark.parametrize(
    ("strategy", "options", "layers"),
    [
        *itertools.product(STRATEGIES[:2], [{}, {"order": 3, **UPHILL}], [1]),
        *itertools.product(STRATEGIES[:2], [{"layerwise": False, "sigma": 50.0}], [2]),
        ("sharpen", {"order": 3, "shape": (-1, 10, 10), "dim": (1, 2), **UPHILL}, 1),
    ],
)
def test_the_audit_of_one_laplace_step_is_nearly_tight(strategy, options, layers):
    """A filter hides nothing from the attack: it finds over half of the true epsilon."""
    size = {"delta": 0, "canaries": 2000, "guesses": 600 // layers, "layers": layers}
    result = run(mechanism="laplace", strategy=strategy, **options, audit_options=size)
    assert result.epsilon_claimed == pytest.approx(1)
    assert 0.5 < result.epsilon_lower_bound < 1


def test_clipping_each_layer_to_the_whole_bound_is_caught(monkeypatch):
    options = {"mechanism": "laplace", "audit_options": {"layers": 6}}
    assert run(**options, max_grad_norm=[0.05] * 6).epsilon_lower_bound < 1
    assert run(**options).epsilon_lower_bound < 1
    sabotage_clipping(monkeypatch, lambda bound: bound.repeat(6))
    assert run(**options).epsilon_lower_bound > 1


@pytest.mark.parametrize(
    "inner",
    [
        lambda params: torch.optim.SGD(params, lr=0.1),
        lambda params: torch.optim.Adam(params, eps=1.0),
        lambda params: LSAdam(params, eps=1.0),
        lambda params: LSSGD([{"params": params[:1], "sigma": 9.0}, {"params": params[1:]}]),
    ],
)
def test_other_inner_optimizers_can_be_audited(inner, monkeypatch):
    options = {"inner": inner, "audit_options": {"layers": 2}}
    honest = run(**options)
    assert honest.epsilon_claimed == pytest.approx(1, rel=1e-4)
    assert honest.epsilon_lower_bound < 1
    sabotage_noise(monkeypatch)
    assert run(**options).epsilon_lower_bound > 2


def test_without_noise_every_guess_is_right_and_nothing_is_claimed():
    result = run(noise_multiplier=0, audit_options={"guesses": 51})
    assert result.correct == result.guesses == 51
    assert result.epsilon_claimed == math.inf


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("delta", 0),
        ("delta", math.nan),
        ("steps", 0),
        ("sample_rate", 0),
        ("sample_rate", 1.5),
        ("canaries", 99),
        ("guesses", 0),
        ("confidence", 1),
        ("layers", 0),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        run(audit_options={name: value})


def test_the_optimizer_must_be_private_and_hold_the_given_parameters():
    with pytest.raises(TypeError, match="got LSSGD"):
        audit(LSSGD, delta=1e-5)
    with pytest.raises(ValueError, match="exactly the parameters"):
        run(inner=lambda _: LSSGD(torch.nn.Linear(2, 2).parameters()))
