"""Each study's real code at a tiny size."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution as pld

import lsops
from bench.studies import (
    _cnn,
    _perturbation,
    _recipes,
    _study,
    cnn_methods,
    lenet,
    private_cnn,
    saddle,
)
from bench.studies._context import Context
from examples.support import data, models
from examples.support.training import Outcome


@pytest.fixture
def execute(tmp_path):
    def execute(name, device, images=None, **sizes):
        study = _study.find(name)
        settings = dataclasses.replace(study.quick, **sizes)
        images = (images or data.load().head(360, 100)).to(device)
        context = Context(images, tmp_path, torch.device(device))
        results = _study.execute(name, study, settings, context)
        assert json.loads((tmp_path / f"{name}.json").read_text())["results"].keys() == set(results)
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        return results

    return execute


def assert_tuned(rows):
    assert rows
    for row in rows:
        tuning = row["tuning"]
        best = np.argmax(tuning["scores"])
        assert 0 < best < len(tuning["grid"]) - 1
        assert tuning["best"] == tuning["grid"][best] == row.get("lr", tuning["best"])


def gaussian_steps(multiplier, rate, steps):
    step = pld.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=1e-3
    )
    return step.self_compose(steps)


def test_variance(execute, device):
    sizes = {"batch_sizes": (2, 16), "sigmas": (0.0, 2.0), "orders": (1, 2)}
    rows = execute("variance", device, draws=200, runs=2, **sizes)["rows"]
    assert len(rows) == 8
    for row in rows:
        assert row["white_noise_ratio"]["mean"] == pytest.approx(row["variance_factor"], rel=0.01)
        if row["sigma"]:  # neighbouring pixels are correlated, so more is kept than of white noise
            assert 2 * row["variance_factor"] < row["ratio"]["mean"] < 1
    small, large = rows[0]["variance"]["mean"], rows[4]["variance"]["mean"]
    assert small / large == pytest.approx(8, rel=0.15)


def test_softmax_learns_and_never_chooses_on_the_test_images(execute, device):
    sizes = {"epochs": 3, "runs": 3, "sigmas": (0.0, 1.0), "batch_size": 20}
    results = execute("softmax", device, **sizes)
    assert_tuned(results["tuned"])
    assert [(row["sigma"], row["lr"]) for row in results["fixed"]] == [(0, 0.05), (1, 0.05)]
    for row in results["fixed"] + results["tuned"]:
        assert row["accuracy"]["mean"] > 70
    assert any(row["accuracy"]["sd"] > 0 for row in results["fixed"])

    images = data.load().head(360, 100)
    mislabelled = data.Split(images.test.images, images.test.labels.roll(1))
    other = execute("softmax", device, data.Data("other", "0", images.train, mislabelled), **sizes)
    assert [row["tuning"] for row in other["tuned"]] == [row["tuning"] for row in results["tuned"]]
    assert all(row["accuracy"]["mean"] < 20 for row in other["tuned"])


def test_lenet(execute, device):
    results = execute("lenet", device, epochs=1.5, runs=2, batch_sizes=(8,))
    assert_tuned(results["tuned"])
    assert [(row["sigma"], row["lr"]) for row in results["fixed"]] == [(0, 0.01), (1.5, 0.01)]
    assert all(row["accuracy"]["mean"] > 40 for row in results["tuned"])
    assert results["fixed"][0]["accuracy"] != results["fixed"][1]["accuracy"]


@pytest.mark.parametrize("run", [None, 0])
def test_each_lenet_ends_where_it_would_alone(tmp_path, monkeypatch, device, run):
    images = data.load().head(12, 5).to(device)
    train = data.Split(images.train.images.double(), images.train.labels)
    context = Context(dataclasses.replace(images, train=train), tmp_path, torch.device(device))
    monkeypatch.setattr(lenet, "accuracy", lambda model, split: (model, len(split)))
    members = [(0.0, 0.05), (1.5, 0.05), (1.5, 0.2)]
    found = lenet.train(context, batch_size=5, members=members, epochs=1, run=run)

    for (sigma, lr), (trained, held_out) in zip(members, found, strict=True):
        assert held_out == (2 if run is None else 5)
        torch.manual_seed(context.seed_for("lenet", run))
        model = models.lenet5().to(train.images)
        batches = torch.randperm(10 if run is None else 12).split(5)
        optimizer = lsops.optim.LSSGD(
            model.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4, sigma=sigma
        )
        for step, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = lr * (1 - step / len(batches))
            optimizer.zero_grad()
            logits = model(train.images[rows])
            torch.nn.functional.cross_entropy(logits, train.labels[rows]).backward()
            optimizer.step()
        torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=1e-12)


def test_saddle(execute, device):
    results = execute("saddle", device, steps=400, sizes=(2, 3, 4, 5), schedules=2)
    for row in results["dimensions"]:
        assert row["gd"] == row["one_schedule"] == row["n"] - 1
        assert row["every_schedule"] == (row["n"] - 1) // 2
        assert row["symmetric_part"] < 1e-8
    gd, lsgd = results["fields"]
    np.testing.assert_allclose(gd["matrix"], np.diag([0.8**100, 1.2**100]))
    np.testing.assert_allclose(lsgd["attracted_line"], [0.9494, 0.3140], atol=1e-4)


def test_saddle_flow_equals_dense_steps(device):
    shift, expected = np.roll(np.eye(5), 1, 0), np.eye(5)
    for k in range(20):
        smoother = np.eye(5) + (k + 1) / (k + 2) * (2 * np.eye(5) - shift - shift.T)
        expected -= 0.1 * np.linalg.solve(smoother, np.diag([2, 2, 2, 2, -2]) @ expected)
    matrix, _ = saddle.flow(5, saddle.SCHEDULES["LSGD"], 20, torch.device(device))
    np.testing.assert_allclose(matrix.cpu(), expected, atol=1e-12)


def test_private_softmax(execute, device):
    results = execute(
        "private-softmax",
        device,
        epochs=3,
        batch_size=100,
        runs=2,
        epsilons=(4.0,),
        sigmas=(0.0, 3.0),
        side_sigmas=(0.0, 3.0),
        mechanism_epsilons=(4.0,),
        perturbation_epsilons=(8.0,),
        bounds=(4.0, 8.0),
        level_std=8.0,
    )
    grid, gaussian, laplace = results["grid"], *results["mechanisms"].values()
    for rows in grid, results["strategy_ii"], results["levels"], results["perturbation"]:
        assert_tuned(rows)
    for row in grid + results["levels"]:
        spent = gaussian_steps(row["noise_multiplier"], 1 / 3, 9).get_epsilon_for_delta(1e-5)
        assert 0.97 * row["epsilon"] < spent <= row["epsilon"]
    assert all(row["noise_multiplier"] * row["bound"] == 8 for row in results["levels"])
    for row in results["perturbation"][:2]:
        steps = gaussian_steps(row["noise_multiplier"], 1 / 3, 9)
        assert steps.get_delta_for_epsilon(4.0) * (1 + math.exp(4.0)) <= 1e-5

    assert all(row["accuracy"]["mean"] > 40 and "published" not in row for row in grid)
    assert results["strategy_ii"][0]["accuracy"] == grid[0]["accuracy"]  # sigma is 0
    assert results["strategy_ii"][1]["accuracy"] != grid[1]["accuracy"]
    assert laplace[0]["accuracy"]["mean"] < gaussian[0]["accuracy"]["mean"] - 10
    for curve in results["curves"]:
        assert curve["train_loss"]["mean"][-1] < curve["train_loss"]["mean"][0]
    assert [row["method"] for row in results["perturbation"][2:]] == ["output", "objective"]


def test_two_add_or_remove_budgets_make_one_replacement():
    epsilon, delta = _perturbation.add_or_remove_budget(3.0, 1e-5)
    chance = 0.01
    twice = math.exp(epsilon) * (math.exp(epsilon) * chance + delta) + delta
    assert twice == pytest.approx(math.exp(3.0) * chance + 1e-5, rel=1e-12)


def test_where_it_helps(execute, device):
    softmax = {"batch_size": 100, "epsilons": (8.0,), "epochs": 2, "runs": 2}
    cnn = {"cnn_epsilon": 8.0, "cnn_epochs": 2, "cnn_runs": 1}
    rows = execute("where-it-helps", device, sigmas=(0.0, 1.0), **softmax, **cnn)["rows"]
    assert_tuned(rows)
    assert [(row["model"], row["optimizer"], row["sigma"]) for row in rows] == [
        (model, optimizer, sigma)
        for model in ("softmax", "CNN")
        for optimizer in ("SGD", "Adam")
        for sigma in (0, 1)
    ]
    assert all(row["accuracy"]["mean"] > 30 for row in rows)
    assert len({tuple(row["tuning"]["scores"]) for row in rows}) == 8


def test_image_axes(execute, device):
    sizes = {"examples": (100, 300), "epsilons": (4.0,), "sigmas": (0.3, 30.0)}
    results = execute("image-axes", device, epochs=3, batch_size=100, runs=2, **sizes)
    rows = results["rows"]
    assert_tuned(rows)
    assert len({tuple(row["tuning"]["scores"]) for row in rows}) == 10
    for row in rows[::5]:
        per_epoch = row["examples"] // 100
        steps = gaussian_steps(row["noise_multiplier"], 1 / per_epoch, 3 * per_epoch)
        assert 0.97 * 4 < steps.get_epsilon_for_delta(1e-5) <= 4
    assert len(results["chosen"]) == 4
    for chosen in results["chosen"]:
        plain, *others = (row for row in rows if row["examples"] == chosen["examples"])
        scores = {
            row["sigma"]: max(row["tuning"]["scores"])
            for row in others
            if row["smoothing"] == chosen["smoothing"]
        }
        assert scores[chosen["sigma"]] == max(scores.values())
        gain = chosen["accuracy"]["mean"] - plain["accuracy"]["mean"]
        assert chosen["gain"]["mean"] == pytest.approx(gain)
    with pytest.raises(ValueError, match="has 300 images to train on"):
        execute("image-axes", device, examples=(301,))


def test_private_cnn(execute, device, monkeypatch):
    monkeypatch.setitem(private_cnn.PUBLISHED, "MNIST", private_cnn.Recipe(120, 3.0, 98.1))
    results = execute("private-cnn", device, epsilon=8.0, epochs=6, runs=1)
    spent = gaussian_steps(results["noise_multiplier"], 1 / 3, 18).get_epsilon_for_delta(1e-5)
    assert 0.97 * 8 < spent <= 8
    assert results["spent"] == pytest.approx(spent, abs=0.02)
    assert results["accuracy"]["mean"] > 40
    assert results["published"] is None


def test_cnn_smoothing_tunes_each_case_and_reports_new_runs(execute, monkeypatch):
    monkeypatch.setattr(_cnn, "train", peaked_accuracy)
    rows = execute("cnn-smoothing", "cpu", epsilons=(1.0, 2.0), sigma=3.0, runs=2)["rows"]
    assert_tuned(rows)
    assert [(row["epsilon"], row["smoothing"], row["lr"]) for row in rows] == [
        (epsilon, smoothing, epsilon * lr)
        for epsilon in (1, 2)
        for smoothing, lr in {"none": 1, "flat ring": 4, "spatial axes": 8}.items()
    ]
    assert all(row["accuracy"]["runs"] == [50, 51] for row in rows)


def peaked_accuracy(context, *, run, epsilon, lr, sigma, spatial=False, **_):
    best = epsilon * (1 + sigma) * (1 + spatial)
    return {"accuracy": (90 if run is None else 50 + run) - abs(math.log(lr / best))}


@pytest.mark.parametrize("spatial", [False, True])
def test_the_cnn_is_smoothed_along_the_stated_axes(spatial):
    """A spike in each gradient spreads over its own kernel or feature map, or along its ring."""
    model = models.tanh_cnn().to(memory_format=torch.channels_last)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
        parameter.grad = torch.zeros(parameter.shape)
        parameter.grad.view(-1)[0] = -1
    lsops.optim.LSSGD(_cnn.param_groups(model, spatial), lr=1, sigma=1.0).step()
    for parameter, size in zip(model.parameters(), (64, 1, 16, 1, 16, 1, 1, 1), strict=True):
        moved = parameter.detach().flatten()
        assert moved.sum() == pytest.approx(1, abs=1e-5)
        if spatial:
            grid = moved[:size].view(math.isqrt(size), -1)
            assert (grid > 0).all()
            assert not moved[size:].any()
            torch.testing.assert_close(grid, grid.T)
        else:
            assert moved[-1] == pytest.approx(moved[1])
            assert moved[1] > 0.1


def test_the_cnn_is_tuned_without_the_test_images(tmp_path, monkeypatch):
    seen = []

    def train(model, split, **options):
        seen.append(split)
        return Outcome(1.0, 1.0, 1.0, 1.0)

    monkeypatch.setattr(_cnn, "train_private", train)
    monkeypatch.setattr(_cnn, "accuracy", lambda model, split: seen.append(split))
    context = Context(data.load().head(360, 100), tmp_path)
    for run in None, 0:
        _cnn.train(context, run=run, epsilon=1.0, epochs=1, batch_size=100, lr=1.0)
    assert [len(split) for split in seen] == [300, 60, 360, 100]
    for split in seen:
        assert [float(end) for end in split.images.aminmax()] == pytest.approx([0, 1], abs=1e-6)


def peaked_recipe(context, *, recipe, run, **_):
    """Each method is best at another rate and batch size, and the test images disagree."""
    batch_size = 256 if recipe.correlation == 1 else 64
    lr = batch_size / 16 * (2 if recipe.strategy == "sharpen" else 1)
    misses = (
        math.log(recipe.lr / recipe.batch_size * batch_size / lr),
        math.log(recipe.batch_size / batch_size) / 2,
    )
    miss = sum(map(abs, misses)) + abs(recipe.sigma - 1) + abs(recipe.floor - 1)
    accuracy = 90 + lr / batch_size - miss if run is None else 50 + run + miss
    return {"accuracy": accuracy, "last": accuracy, "spent": 1.0, "correlation": 1}


def test_cnn_methods_tunes_each_method_on_the_validation_images(execute, monkeypatch):
    monkeypatch.setattr(cnn_methods, "train", peaked_recipe)
    rows = execute("cnn-methods", "cpu", batch_size=128)["rows"]
    names = "batch_size", "lr", "sigma", "floor"
    assert {row["method"]: [row["recipe"][name] for name in names] for row in rows} == {
        "DP-SGD": [256, 16, 0, 0],
        "smoothing": [256, 16, 1, 0],
        "sharpening": [256, 32, 1, 0],
        "correlation": [64, 4, 0, 0],
        "together": [64, 8, 1, 1],
    }
    assert rows[-1]["accuracy"]["runs"] == [50, 51]


def test_cnn_together_learns_within_its_epsilon(execute, device, monkeypatch):
    sizes, accuracy = [], _recipes.accuracy
    monkeypatch.setattr(_recipes, "accuracy", lambda m, s: sizes.append(len(s)) or accuracy(m, s))
    settings = {"epsilons": (8.0,), "epochs": 6, "batch_size": 120, "runs": 1}
    (row,) = execute("cnn-together", device, **settings)["rows"]
    assert 0.99 * 8 < row["spent"] <= 8
    assert row["accuracy"]["mean"] > 40
    assert sizes == [100, 100]


def test_accounting(execute):
    rows = execute("accounting", "cpu", noise_multipliers=(0.8,), steps=(10, 100))["rows"]
    assert len(rows) == 2
    for row in rows:
        reference = gaussian_steps(0.8, 0.01, row["steps"]).get_epsilon_for_delta(1e-5)
        assert row["gdp"] < reference < row["prv"] < row["rdp"] < row["advanced"]
        assert row["prv"] == pytest.approx(reference, abs=0.02)
