"""Each NTK study's real code at a tiny size."""

import dataclasses
import math

import pytest
import torch

from bench.studies import _ntk_sweeps as ntk_sweeps
from bench.studies import _ntk_tasks as ntk_tasks
from bench.studies import _study
from bench.studies._context import Context
from examples.support import data


@pytest.fixture
def context(tmp_path, device):
    return Context(data.load().head(1000, 300).to(device), tmp_path, torch.device(device))


def tiny(name, context, **sizes):
    study = _study.find(name)
    results = _study.execute(name, study, dataclasses.replace(study.quick, **sizes), context)
    assert (context.out / f"{name}.png").stat().st_size > 10_000
    return results


@pytest.mark.parametrize("name", ntk_tasks.TASKS)
def test_rows_are_unit_vectors_and_no_split_shares_one(name, context):
    task = ntk_tasks.draw(context, name, n=168, features=49, run=0)
    rows = torch.cat([task.train.x, task.validation.x, task.test.x])
    assert rows.norm(dim=1).tolist() == pytest.approx([1] * len(rows), abs=1e-5)
    assert len(rows.unique(dim=0)) == len(rows)


def test_asking_for_more_digits_than_there_are_is_an_error(context):
    with pytest.raises(ValueError, match="has 168 threes and eights, but n is 169"):
        ntk_tasks.draw(context, "mnist", n=169, features=49, run=0)


def test_synthetic_test_loss_is_the_population_risk_less_the_noise(context):
    task = ntk_tasks.draw(context, "synthetic", n=50_000, features=8, run=0)
    # On the sphere of 8 dimensions, E z_1^2 = 1 / 8 and E |z_2 z_3| = 1 / (4 pi).
    exact = 4 * (3 / 8 - 2 / (4 * math.pi)) / 2
    assert task.test.loss(0) == pytest.approx(exact, rel=0.08)
    assert task.train.loss(0) == pytest.approx(exact + 0.2**2 / 2, rel=0.015)


def test_slope_is_the_exponent_of_a_power_law():
    assert ntk_sweeps.slope([1, 4, 16], [3, 1.5, 0.75]) == pytest.approx(-0.5)
    assert math.isnan(ntk_sweeps.slope([1, 4], [1, -1]))


def test_approximation_improves_with_the_radius(context):
    sizes = {"n": 30, "features": 16, "widths": (32,), "radii": (1.0, 5.0), "steps": 200}
    rows = tiny("ntk-approximation", context, runs=2, **sizes)["rows"]
    for small, large in rows[:2], rows[2:]:
        assert large["mean"] + large["gap"] < small["mean"] - small["gap"]
        assert small["sd"] > 0


def test_regression_follows_a_wide_network_more_closely(context):
    sizes = {"features": 16, "depth": 1, "sizes": (10,), "widths": (8, 512), "steps": 15}
    narrow, wide = tiny("ntk-regression", context, tasks=("mnist",), runs=2, **sizes)["rows"]
    assert 3 * wide["difference"]["mean"] < narrow["difference"]["mean"]
    assert wide["infinite-width kernel"] == narrow["infinite-width kernel"]
    assert wide["network, tuned rate"]["interior"]


def sweeps(name, context, **sizes):
    """With whole batches, whose epsilon has a closed form."""
    common = {"tasks": ("synthetic",), "runs": 1, "features": 8, "depth": 1, "width": 8, "steps": 2}
    found = tiny(name, context, **{**common, **sizes})["sweeps"]
    for row in (row for sweep in found for row in sweep["rows"]):
        assert row["SGD"]["epsilon"] == math.inf
        assert 0.99 < row["DP-SGD"]["epsilon"] == row["DP-LSSGD"]["epsilon"] <= 1
        assert len({row[method]["mean"] for method in ntk_sweeps.METHODS}) == 3
    return found


def test_width_and_steps(context):
    sizes = {"n": 160, "batch_size": 160, "widths": (8, 32), "step_counts": (2, 4)}
    found = sweeps("ntk-width-steps", context, runs=2, **sizes)
    assert [sweep["slopes"]["noise_order"] for sweep in found] == pytest.approx([1.5, 0.5])
    assert all(row["SGD"]["interior"] and row["SGD"]["sd"] > 0 for row in found[0]["rows"])


def test_samples(context):
    sizes = {"sizes": (16,), "fixed_width_sizes": (16, 64), "ratios": (0.5,), "paces": (1.0,)}
    fixed, *growing = sweeps("ntk-samples", context, batches=1, **sizes)
    assert fixed["slopes"]["noise_order"] == pytest.approx(-2)
    cells = [sweep["rows"][0]["cell"] for sweep in growing]
    assert [(cell["width"], cell["steps"]) for cell in cells] == [(16, 2), (32, 4)]


def test_shape(context):
    sizes = {"n": 160, "batch_size": 160, "dimensions": (8, 32), "depths": (1, 2)}
    found = sweeps("ntk-shape", context, **sizes)
    assert [sweep["slopes"]["noise_order"] for sweep in found] == pytest.approx([1, 1])
