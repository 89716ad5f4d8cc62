"""The planner agrees with dp-accounting and with the engine."""

import re

import pytest
import torch
from torch.utils.data import DataLoader

from lsops.__main__ import main
from lsops.privacy import Plan, PrivacyEngine, PrivateRun, epsilon_for, noise_multiplier_for
from reference import googles_epsilon

DELTA = 1e-5
RUN = {"sample_rate": 0.05, "steps": 100}


def plan(flags, capsys):
    assert main(["plan", *flags.split()]) == 0
    rows = (line.split(": ") for line in capsys.readouterr().out.splitlines())
    return {name: float(value) for name, value in rows}


def test_the_command_and_the_functions_agree_with_dp_accounting(capsys):
    found = plan("--epsilon 2 --delta 1e-5 --examples 1000 --batch-size 50 --epochs 5", capsys)
    assert found.items() >= {**RUN, "delta": DELTA}.items()
    true = googles_epsilon(
        [(found["noise_multiplier"], RUN["sample_rate"], RUN["steps"])], spacing=1e-3
    )
    assert true - 1e-3 <= found["epsilon"] <= true + 0.02
    assert 1.99 <= found["epsilon"] <= 2
    flags = f"--noise-multiplier {found['noise_multiplier']} --delta 1e-5"
    assert plan(f"{flags} --sample-rate 0.05 --steps 100", capsys) == found


def test_batch_sizes_are_compared_by_the_noise_in_the_summed_updates(capsys):
    goal = "--epsilon 2 --delta 1e-5 --examples 100 --epochs 2 --accountant rdp"
    main(["plan", *goal.split(), "--batch-size", "50", "5"])
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    small, large = (dict(zip(header, map(float, row), strict=True)) for row in rows)
    assert small["noise_multiplier"] == plan(f"{goal} --batch-size 5", capsys)["noise_multiplier"]
    assert small["over_least"] > large["over_least"] == 1

    model = torch.nn.Linear(4000, 1, bias=False)  # whose gradient is zero, so only noise moves it
    start, optimizer = model.weight.detach().clone(), torch.optim.SGD(model.parameters(), 1 / 40)
    same = Plan(noise_multiplier=small["noise_multiplier"], delta=DELTA, batch_size=5, epochs=2)
    run = PrivateRun(model, optimizer, torch.zeros(100, 4000), lambda m, x: m(x), same, part_size=1)
    assert len(list(run)) == small["steps"] == 40
    assert (model.weight - start).std().item() == pytest.approx(small["noise_left"], rel=0.05)

    main(["plan", *goal.replace("100", "9").split()])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["1", "2", "4"]


@pytest.mark.parametrize(
    "kind", [{"accountant": "prv"}, {"accountant": "rdp"}, {"mechanism": "laplace"}]
)
def test_the_planner_agrees_with_the_engine(kind):
    engine, goal = PrivacyEngine(**kind), {"target_epsilon": 1.5, "target_delta": DELTA}
    model = torch.nn.Linear(3, 1)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(torch.randn(50, 3), 10),
        max_grad_norm=1.0,
        grad_sample_mode="one_pass",
        epochs=1,
        **goal,
    )
    for x in loader:
        model(x).mean().backward()
        optimizer.step()
    run = {"sample_rate": 0.2, "steps": 5, "parameters": 4, **kind}
    noise = noise_multiplier_for(**goal, **run)
    assert noise == optimizer.noise_multiplier
    assert epsilon_for(noise_multiplier=noise, delta=DELTA, **run) == engine.get_epsilon(DELTA)


@pytest.mark.parametrize(
    "flags",
    [
        "--examples 5e4 --batch-size 5e2 --steps 2e2 --accountant RDP",
        "--examples 50,000 --batch-size 500.0 --epochs 2 --accountant Rdp --mechanism Gaussian",
        "--examples 50_000 --sample-rate 500/50,000 --steps 200 --accountant rdp --parameters 1e3",
    ],
)
def test_numbers_and_names_are_read_as_meant(flags, capsys):
    plain = "--sample-rate 0.01 --steps 200 --accountant rdp"
    goal = "--noise-multiplier 1 --delta 1e-5"
    assert plan(f"{goal} {flags}", capsys) == plan(f"{goal} {plain}", capsys)


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--delta 0.5 --examples 50000 --batch-size 500", True),
        ("--delta 1e-4 --examples 50000 --sample-rate 0.01", True),
        ("--delta 0.5 --sample-rate 0.01", True),
        ("--delta 1e-5 --examples 50000 --batch-size 500", False),
    ],
)
def test_a_delta_that_promises_nothing_draws_a_warning(flags, warns, capsys):
    main(["plan", "--noise-multiplier", "1", "--steps", "10", *flags.split()])
    assert ("promises nothing" in capsys.readouterr().err) == warns


def test_the_ends_of_the_range():
    run = {"delta": DELTA, "sample_rate": 0.05, "accountant": "rdp"}
    assert epsilon_for(noise_multiplier=1, steps=0, **run) == 0
    assert epsilon_for(noise_multiplier=0, steps=1, **run) == float("inf")
    few, many = (epsilon_for(noise_multiplier=1, steps=9, parameters=n, **run) for n in (0, 10**12))
    assert few < many


@pytest.mark.parametrize(
    "bad",
    [
        {"sample_rate": 64},
        {"sample_rate": float("nan")},
        {"steps": 2.5},
        {"parameters": -1},
        {"mechanism": "cauchy"},
        {"accountant": "gdp"},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        epsilon_for(noise_multiplier=1, delta=DELTA, **{**RUN, **bad})
    with pytest.raises(ValueError, match=next(iter(bad))):
        noise_multiplier_for(target_epsilon=1, target_delta=DELTA, **{**RUN, **bad})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--delta 1e-5 --batch-size 5 --steps 1", "--batch-size and --examples together"),
        ("--delta 1e-5 --batch-size 5 --examples 4 --steps 1", "--examples must be .* at least 5"),
        ("--delta 1e-5 --batch-size 5 9 --examples 40 --steps 1", "one number of --epochs"),
        ("--delta 1e-5 --sample-rate 0.1 --epochs nan", "--epochs must"),
        ("--delta 1e-5 --sample-rate 0.1 --epochs 1e308", "too extreme"),
        ("--delta 1e-5 --sample-rate 0,005 --steps 1", "--sample-rate: expected a number"),
        ("--delta 1e-5 --sample-rate 0.1 --steps 2.5", "--steps: expected a whole number"),
        ("--delta 1e5 --sample-rate 0.1 --steps 1", "delta must lie between 0 and 1"),
    ],
)
def test_the_command_names_a_bad_flag(flags, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--epsilon", "1", *flags.split()])
    assert re.search(cause, capsys.readouterr().err)


def test_too_many_draws_for_delta_are_named_as_the_cause():
    plan = {"target_epsilon": 3, "target_delta": 1e-5, "sample_rate": 0.01, "steps": 10_000}
    with pytest.raises(ValueError, match=r"tails.*fewer parameters"):
        noise_multiplier_for(**plan, parameters=7 * 10**9)
