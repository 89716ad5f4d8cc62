"""Each study's real code at a tiny size."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution as pld

from bench.studies import _perturbation, _study, saddle
from bench.studies._context import Context
from examples.support import data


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


def test_accounting(execute):
    rows = execute("accounting", "cpu", noise_multipliers=(0.8,), steps=(10, 100))["rows"]
    assert len(rows) == 2
    for row in rows:
        reference = gaussian_steps(0.8, 0.01, row["steps"]).get_epsilon_for_delta(1e-5)
        assert row["gdp"] < reference < row["prv"] < row["rdp"] < row["advanced"]
        assert row["prv"] == pytest.approx(reference, abs=0.02)
