"""The references here are torch's autograd on the textbook objective."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from lsops import NoiseStream
from lsops.privacy import objective_perturbation, output_perturbation
from lsops.privacy._classic import convex, convex_loss

RADIUS = 2.0
SETTINGS = {"max_row_norm": RADIUS, "regularization": 0.1, "epsilon": 1.0, "intercept": 0.5}

both_methods = pytest.mark.parametrize("fit", [output_perturbation, objective_perturbation])
both_losses = pytest.mark.parametrize("classes", [2, 4])


def blobs(examples, classes, width=3):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=examples)
    return 2 * rng.normal(size=(classes, width))[labels] + rng.normal(
        size=(examples, width)
    ), labels


def clipped(features):
    rows = functional.pad(torch.as_tensor(features), (0, 1), value=SETTINGS["intercept"])
    return rows * (RADIUS / rows.norm(dim=1, keepdim=True)).clamp(max=1)


def flat_weights(model):
    weights = np.column_stack([model.weight, model.bias / model.intercept])
    return torch.from_numpy(weights[1] if len(weights) == 2 else weights.ravel())


def total_loss(weights, rows, labels, regularization=0.0):
    """The objective times the number of examples."""
    logits, labels = rows @ weights.reshape(-1, rows.shape[1]).T, torch.as_tensor(labels)
    if logits.shape[1] == 1:
        loss = -functional.logsigmoid((2 * labels - 1) * logits[:, 0]).sum()
    else:
        loss = functional.cross_entropy(logits, labels, reduction="sum")
    return loss + len(rows) * regularization * weights.square().sum() / 2


def gradient(weights, *data):
    return torch.autograd.functional.jacobian(lambda w: total_loss(w, *data), weights)


def hessian(weights, *data):
    return torch.autograd.functional.hessian(lambda w: total_loss(w, *data), weights)


@pytest.fixture
def scales(monkeypatch):
    """Records the scale of each noise vector, and makes the vector zero."""
    seen = []

    def record(stream, size, scale):
        seen.append(scale)
        return np.zeros(size)

    monkeypatch.setattr(convex, "_radial_noise", record)
    return seen


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_the_bounds_on_one_example_hold_and_are_reached(classes):
    size = 3 * convex_loss.free_classes(classes)
    norms, means = [], []
    for spread in [0.0, 0.3, 1.0, 30.0] * 12:
        row = RADIUS * functional.normalize(torch.randn(1, 3, dtype=torch.float64))
        weights = spread * torch.randn(size, dtype=torch.float64)
        eigenvalues = torch.linalg.eigvalsh(hessian(weights, row, [0]))
        assert eigenvalues.min() > -1e-12
        assert (eigenvalues > 1e-12).sum() <= classes - 1
        means.append(eigenvalues.sum() / (classes - 1))
        norms.append(gradient(weights, row, [0]).norm())
    assert max(norms) == pytest.approx(convex_loss.lipschitz(classes, RADIUS), rel=1e-9)
    assert max(means) == pytest.approx(convex_loss.curvature(classes, RADIUS), rel=1e-9)


@both_losses
def test_the_objective_has_autograds_value_gradient_and_hessian(classes):
    features, labels = blobs(20, classes)
    data = (clipped(features), labels, 0.1)
    objective = convex_loss.Objective(data[0].numpy(), labels, classes, 0.1)
    weights, tilt, direction = torch.randn(3, objective.size, dtype=torch.float64)
    value, slope = replace(objective, tilt=tilt.numpy()).value_and_gradient(weights.numpy())
    assert value == pytest.approx(total_loss(weights, *data) / 20 + tilt @ weights)
    np.testing.assert_allclose(slope, gradient(weights, *data) / 20 + tilt)
    product = objective.hessian(weights.numpy()) @ direction.numpy()
    np.testing.assert_allclose(product, hessian(weights, *data) @ direction / 20)


@both_methods
@both_losses
def test_without_noise_the_clipped_objective_is_minimized_to_tol(fit, classes, scales):
    features, labels = blobs(200, classes)
    model = fit(features, labels, classes=classes, **SETTINGS, tol=1e-13)
    assert (gradient(flat_weights(model), clipped(features), labels, 0.1) / 200).norm() <= 1e-13


@both_methods
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_the_units_of_the_features_do_not_matter(fit, unit):
    features, labels = blobs(200, 4)
    logits = []
    for u in (1, unit):
        scaled = {"max_row_norm": 2 * u, "regularization": 1e-6 * u**2, "intercept": u}
        model = fit(features * u, labels, classes=4, epsilon=1, **scaled, noise=NoiseStream(0))
        logits.append(model.logits(features * u))
    np.testing.assert_allclose(*logits, atol=1e-5 * abs(logits[0]).max())


@both_methods
def test_nothing_is_released_when_tol_is_not_reached(fit):
    with pytest.raises(RuntimeError, match="nothing is released"):
        fit(*blobs(50, 4), classes=4, **SETTINGS, tol=1e-30, noise=NoiseStream(0))


@both_methods
@both_losses
def test_the_noise_has_a_gamma_length_and_a_uniform_direction(fit, classes, monkeypatch):
    """Reads the noise back from each release: as w - argmin J, or as -n grad J(w)."""
    features, labels = blobs(30, classes)
    noise, settings = NoiseStream(1), SETTINGS | {"classes": classes}
    models = [fit(features, labels, **settings, noise=noise) for _ in range(300)]
    weights = torch.stack([flat_weights(model) for model in models])
    bound = RADIUS * math.sqrt(1 if classes == 2 else 2)
    if fit is output_perturbation:
        monkeypatch.setattr(convex, "_radial_noise", lambda *_: 0.0)
        draws = weights - flat_weights(fit(features, labels, **settings))
        scale = 2 * bound / (30 * 0.1)
    else:
        strength = models[0].regularization
        draws = -torch.stack([gradient(w, clipped(features), labels, strength) for w in weights])
        spent = (classes - 1) * math.log1p(RADIUS**2 / (4 * 30 * strength))
        scale = 2 * bound / (0.99 - spent)
    size = draws.shape[1]
    assert stats.kstest(draws.norm(dim=1), stats.gamma(size, scale=scale).cdf).pvalue > 0.01
    on_sphere = stats.beta((size - 1) / 2, (size - 1) / 2, loc=-1, scale=2)
    for axis in (0, -1):
        assert stats.kstest(functional.normalize(draws)[:, axis], on_sphere.cdf).pvalue > 0.01


@pytest.mark.parametrize(("classes", "reached"), [(2, 0.49), (4, 0.55)])
def test_output_noise_covers_the_distance_between_neighbours(classes, reached, scales):
    """Predictions stay near uniform here, where a gradient has a little over half its bound."""
    features, labels = blobs(10, classes)
    settings = SETTINGS | {"classes": classes, "regularization": 100.0, "epsilon": 0.7}
    solutions = []
    for outlier in (1e200, -1e200, 5.0, 1e-200, 0.0):
        features[0] = outlier
        for labels[0] in range(2):
            solutions.append(flat_weights(output_perturbation(features, labels, **settings)))
    assert len(set(scales)) == 1
    assert reached < torch.pdist(torch.stack(solutions)).max() / (0.7 * scales[0]) <= 1


@both_losses
@pytest.mark.parametrize("regularization", [1e-6, 50.0])
def test_objective_perturbations_density_ratio_is_within_epsilon(classes, regularization, scales):
    """With one row a data set, searches weights and neighbours for the largest privacy loss."""
    settings = SETTINGS | {"classes": classes, "regularization": regularization}
    strength = objective_perturbation(*blobs(1, classes), **settings).regularization
    size = 2 * convex_loss.free_classes(classes)
    angles = torch.tensor([-0.01, 0.01, 1, 2, math.pi, 4, 5], dtype=torch.float64)
    rows = [*(RADIUS * torch.stack([angles.cos(), angles.sin()], 1)), angles.new_zeros(2)]
    tilt_losses, volume_losses = [], []
    # The worst weights tell the first two rows apart with certainty.
    worst = angles.new_tensor([0, 1e4, 0, -1e4, 0, 0, 0, 0])[:size]
    for weights in (worst, *(spread * torch.randn_like(worst) for spread in (0, 1, 30))):
        sets = [(row[None], [label], strength) for row in rows for label in range(classes)]
        tilts = torch.stack([gradient(weights, *data) for data in sets])
        volumes = torch.stack([hessian(weights, *data).logdet() for data in sets[::classes]])
        tilt_losses.append(torch.pdist(tilts).max() / scales[0])
        volume_losses.append(volumes.max() - volumes.min())
    assert 0.989 < max(tilt_losses) + max(volume_losses) <= 0.99 + 1e-12


def test_the_noise_covers_the_solvers_error(scales):
    settings = SETTINGS | {"classes": 2, "tol": 0.05, "epsilon": 2.0, "regularization": 1e-9}
    output_perturbation(*blobs(40, 2), **settings)
    strength = objective_perturbation(*blobs(40, 2), **settings).regularization
    assert scales[0] * 2.0 == pytest.approx(2 * RADIUS / (40 * 1e-9) + 2 * 0.05 / 1e-9)
    assert scales[2] * 0.02 == pytest.approx(2 * 0.05 / strength)


def test_objective_perturbation_adds_its_output_noise(monkeypatch):
    settings = SETTINGS | {"classes": 2}
    results = []
    for last in (0.0, 1.0):
        vectors = iter([0.0, last])
        monkeypatch.setattr(convex, "_radial_noise", lambda *_, v=vectors: next(v))
        results.append(flat_weights(objective_perturbation(*blobs(40, 2), **settings)))
    np.testing.assert_allclose(results[1] - results[0], 1.0)


@both_methods
@both_losses
def test_a_private_model_learns_and_predicts_on_clipped_rows(fit, classes):
    features, labels = blobs(6000, classes, width=6)
    settings = SETTINGS | {"classes": classes, "regularization": 0.02}
    model = fit(features[:5000], labels[:5000], **settings, noise=NoiseStream(2))
    model = pickle.loads(pickle.dumps(model))
    assert (model.predict(features[5000:]) == labels[5000:]).mean() > 0.9
    free = clipped(features) @ flat_weights(model).reshape(-1, 7).T
    expected = functional.pad(free, (classes - free.shape[1], 0))
    torch.testing.assert_close(model.logits(torch.from_numpy(features)), expected)
    with pytest.raises(ValueError, match="5 columns"):
        model.predict(features[:, :5])


@both_methods
def test_tensors_lists_and_views_give_the_same_model_and_are_untouched(fit, device):
    features, labels = blobs(40, 3)
    features = features.round()
    pairs = [
        (features, labels),
        (features.astype(int).tolist(), labels.astype(float)),
        (np.asfortranarray(features, ">f4"), labels.astype(np.uint8)),
        (torch.tensor(features, device=device).bfloat16().requires_grad_(), torch.tensor(labels)),
    ]
    settings = SETTINGS | {"classes": 3, "intercept": 0}
    first, *others = [fit(*pair, **settings, noise=NoiseStream(3)) for pair in pairs]
    assert first.weight.shape == (3, 3)
    assert not first.bias.any()
    assert all(np.array_equal(first.weight, other.weight) for other in others)
    assert np.array_equal(features, blobs(40, 3)[0].round())


@both_methods
def test_classes_come_from_the_caller_and_noise_is_fresh(fit):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(fit(np.ones((5, 2)), [0] * 5, classes=6, **SETTINGS))
    assert models[0].weight.shape == (6, 2)
    assert (models[0].weight != models[1].weight).all()


@both_methods
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, bad) for name in [*SETTINGS, "tol"] for bad in (-1.0, math.nan, math.inf)],
        *[(name, 0) for name in ("max_row_norm", "regularization", "epsilon", "tol")],
        ("epsilon", 50),
        ("classes", 1),
        ("classes", 2.0),
        *[("labels", bad) for bad in ([0, 2], [-1, 1], [0, 0.5], [0, math.nan], [0], [[0], [1]])],
        *[("features", bad) for bad in ([0, 1], [[0], [math.nan]], [[0], [-math.inf]], [[], []])],
    ],
)
def test_bad_input_is_named_before_any_draw(fit, name, value):
    noise = NoiseStream(4)
    good = SETTINGS | {"features": [[0.0], [1.0]], "labels": [0, 1], "classes": 2}
    with pytest.raises(ValueError, match=f"^{name} "):
        fit(**good | {name: value}, noise=noise)
    assert noise.state_dict()["position"] == 0
