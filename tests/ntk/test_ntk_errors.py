import math

import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.utils.data import DataLoader

from lsops import ntk, privacy

NET, X, Y = ntk.ReLUNetwork(3, 4), torch.ones(5, 3), torch.ones(5)
STEPS = {"radius": 1.0, "steps": 2, "batch_size": 2}
FITS = {
    ntk.least_loss: STEPS,
    ntk.projected_sgd: {**STEPS, "lr": 0.1},
    ntk.projected_dp_sgd: {**STEPS, "lr": 0.1, "max_grad_norm": 1, "epsilon": 1, "delta": 1e-5},
}


def fit(function, **changes):
    return function(**{"module": NET, "x": X, "y": Y, **FITS[function], **changes})


@pytest.mark.parametrize("function", FITS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"radius": r}, f"radius must be .* than 0, got {r}")
            for r in (0, -1, math.nan, math.inf)
        ),
        ({"x": X[:0], "y": Y[:0]}, r"x must hold at least one row, got shape \(0, 3\)"),
        ({"y": Y[:4]}, r"each of x's 5 rows, got shape \(4,\)"),
        ({"y": X}, r"each of x's 5 rows, got shape \(5, 3\)"),
        ({"x": X[:, :2]}, r"x must have shape \(rows, 3\), got \(5, 2\)"),
        ({"y": Y * math.nan}, "y must be finite"),
        ({"x": X * math.inf}, "x must be finite"),
        ({"steps": 0}, "steps must be an integer of at least 1, got 0"),
        ({"batch_size": 6}, "at most the 5 rows of x, got 6"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"module": nn.Linear(3, 2)}, "one number a row"),
        ({"module": nn.Linear(3, 1).requires_grad_(False)}, "no parameter that requires"),
    ],
)
def test_fitting_refuses(function, changes, message):
    with pytest.raises(ValueError, match=message):
        fit(function, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epsilon": None}, "exactly one of epsilon and noise_multiplier"),
        ({"noise_multiplier": 1.0}, "exactly one of epsilon and noise_multiplier"),
        ({"epsilon": 0}, "^epsilon must be"),
        ({"delta": 1}, "delta must be greater than 0"),
        ({"max_grad_norm": math.nan}, "max_grad_norm must be"),
        ({"sigma": -1}, "sigma must be"),
        ({"output": "best"}, "output must be one of"),
        ({"secure_mode": True, "seed": 0}, "secure_mode"),
    ],
)
def test_private_training_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(ntk.projected_dp_sgd, **changes)


ORDER = {"n": 9, "depth": 1, "in_features": 1, "radius": 1, "epsilon": 1, "delta": 0.1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ntk.ReLUNetwork(3, 4, 0), "depth must be"),
        (lambda: ntk.ReLUNetwork(3, 0), "width must be"),
        (lambda: NET(X[0]), r"shape \(rows, 3\), got \(3,\)"),
        (lambda: ntk.empirical_kernel(NET, X[:0]), "x must hold at least one row"),
        (lambda: ntk.empirical_kernel(NET, X, X[:0]), "other must hold at least one row"),
        (lambda: ntk.empirical_kernel(NET, X, X[:, :2]), r"\(5, 3\) and \(5, 2\)"),
        (lambda: ntk.empirical_kernel(NET, X, max_memory=9), r"at least \d+ bytes .* got 9"),
        (lambda: ntk.infinite_width_kernel(X[:0], depth=1), "at least one row"),
        (lambda: ntk.infinite_width_kernel(Y, depth=1), r"shape \(rows, features\)"),
        (lambda: ntk.kernel_regression(X, Y, X), "must be square"),
        (lambda: ntk.kernel_regression(X @ X.T, Y[:4], X @ X.T), r"y must have shape \(5,\)"),
        (lambda: ntk.kernel_regression(X @ X.T, Y, X), r"must have shape \(rows, 5\)"),
        (lambda: ntk.kernel_regression(X @ X.T, Y, X.T, ridge=-1), "ridge must be"),
        (lambda: ntk.Ball(NET.parameters(), 0), "radius must be"),
        (lambda: ntk.Ball([], 1), "got none"),
        (lambda: ntk.excess_risk_order(**{**ORDER, "radius": -1}), "radius must be"),
        (lambda: ntk.excess_risk_order(**{**ORDER, "delta": 0}), "delta must be"),
        (lambda: ntk.width_advice(0), "n must be"),
    ],
)
def test_bad_values_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ntk.empirical_kernel(NET, X.numpy()), "x must be a tensor, got ndarray"),
        (lambda: ntk.empirical_kernel(NET, X.double()), "network has dtype torch.float32"),
        (lambda: ntk.empirical_kernel(NET, X.to_sparse()), "x is sparse"),
        (lambda: ntk.empirical_kernel(nn.RNN(3, 2), X), "must return one tensor"),
        (lambda: ntk.infinite_width_kernel(X, X.double(), depth=1), "one dtype and device"),
        (lambda: ntk.infinite_width_kernel(X.long(), depth=1), "x is torch.int64"),
    ],
)
def test_bad_types_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_failed_projection_changes_nothing():
    far, broken = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    ball = ntk.Ball([far, broken], 1.0)
    far.data.fill_(9)
    broken.data.fill_(math.nan)
    with pytest.raises(ValueError, match="only finite weights"):
        ball.project_(1.0)
    assert far.tolist() == [9, 9]


def made_private(module):
    return privacy.PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters()),
        data_loader=DataLoader(X),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )[0]


@pytest.mark.parametrize("hook", [GradSampleModule, made_private])
def test_a_module_with_an_engine_s_hooks_is_refused_until_they_are_removed(hook):
    hooked = hook(ntk.ReLUNetwork(3, 4))
    for function in FITS:
        with pytest.raises(ValueError, match="privacy engine's hooks"):
            fit(function, module=hooked)
    with pytest.raises(ValueError, match="privacy engine's hooks"):
        ntk.empirical_kernel(hooked, X)
    assert fit(ntk.least_loss, module=hooked.to_standard_module()).loss < math.inf
