"""The report says what was run, and holds nothing from the data."""

import dataclasses
import datetime
import json

import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

import lsops
from lsops import NoiseStream
from lsops.optim import LSSGD
from lsops.privacy import Plan, PrivacyEngine, PrivateRun
from reference import googles_epsilon

DELTA = 1e-5
pytestmark = pytest.mark.filterwarnings("ignore:the sampling rate is", "ignore:poisson_sampling")


def trained(noise=None, extra_step=False, **options):
    """An engine after one epoch on 569 new rows, with a batch size of 500."""
    engine, model = PrivacyEngine(accountant="rdp", noise=noise), torch.nn.Linear(3, 1)
    data = torch.randn(569, 3)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(data, 500),
        grad_sample_mode="one_pass",
        **{"noise_multiplier": 1.5, "max_grad_norm": 0.7, **options},
    )
    for x in [*loader, *[data] * extra_step]:
        model(x).mean().backward()
        optimizer.step()
    return engine


def test_the_settings_are_those_in_use():
    engine = trained()
    report = engine.report(DELTA)
    expected = {
        "epsilon": engine.get_epsilon(DELTA),
        "delta": DELTA,
        "steps": 2,
        "neighbours": "one example is added or removed",
        "mechanism": "gaussian",
        "accountant": "rdp",
        "sampling": "poisson",
        "sample_rate": 0.5,
        "expected_batch_size": 284,
        "noise_multiplier": 1.5,
        "history": [[1.5, 0.5, 2]],
        "max_grad_norm": 0.7,
        "seeded": False,
        "doubts": [],
    }
    assert json.loads(json.dumps(report.to_dict())).items() >= expected.items()
    lines = str(report).splitlines()
    assert str(dataclasses.replace(report, epsilon=3.0001)).startswith(
        "epsilon 3.001 at delta 1e-05\n"
    )
    assert "  sampling    poisson, rate 0.5, expected batch 284" in lines
    assert len(lines) <= 32
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.epsilon = 0


def test_it_is_the_same_for_other_data_and_keys():
    assert trained().report(DELTA) == trained().report(DELTA)
    seeded = trained(NoiseStream(1)).report(DELTA)
    assert seeded == trained(NoiseStream(2)).report(DELTA)
    assert "YES: whoever knows the seed" in str(seeded)


def test_a_resumed_run_s_seed_and_rate_are_not_forgotten(tmp_path):
    def resumed(engine, **changes):
        path, model, later = tmp_path / "run.pt", torch.nn.Linear(3, 1), trained(sample_rate=0.9)
        engine.save_checkpoint(path=path, module=model)
        saved = torch.load(path)
        saved["lsops"]["account"] |= changes
        torch.save(saved, path)
        later.load_checkpoint(path=path, module=model)
        return later.report(DELTA)

    assert resumed(trained(NoiseStream(1))).seeded is True
    assert resumed(trained()).seeded is False
    assert resumed(trained(), seeded=None).seeded is None
    assert "rate 0.5 to 0.9," in str(resumed(trained()))


def run_report(**plan):
    model, plan = torch.nn.Linear(3, 1), Plan(delta=2e-6, steps=4, max_records=2, **plan)
    optimizer, owners = LSSGD(model.parameters(), 0.1, sigma=2.0, order=2), [*range(20)] * 3
    run = PrivateRun(model, optimizer, torch.randn(60, 3), lambda m, x: m(x), plan, units=owners)
    list(run)
    return run.report()


def test_a_reviewer_finds_the_target_the_settings_and_other_deltas():
    report = run_report(epsilon=3.0, batch_size=5, correlation=2)
    text = " ".join(str(report).split())
    for words in (
        "target epsilon 3.0 at delta 2e-06",
        "of which a step uses at most 2",
        "smoothing sigma 2.0, order 2; noise_then_smooth",
        "correlation blocks of 2 steps",
        f"lsops {lsops.__version__}, torch {torch.__version__}",
    ):
        assert words in text
    assert abs((datetime.date.fromisoformat(report.date) - datetime.date.today()).days) <= 1
    assert report.epsilons[2e-6] == report.epsilon == report.to_dict()["epsilons"]["2e-06"]
    for delta in 1e-7, 1e-3:
        true = googles_epsilon(report.history, delta=delta, spacing=1e-3)
        assert report.epsilons[delta] == pytest.approx(true, rel=0.01)


@pytest.mark.parametrize("noise", [1.2, 8.0])
def test_the_bound_on_an_attack_is_just_above_the_best_test(noise):
    report = run_report(noise_multiplier=noise, batch_size=20)  # four releases without sampling
    for alarms, bound in report.attack.items():
        best = stats.norm.sf(stats.norm.isf(alarms) - 4**0.5 / noise)
        assert best <= bound < 1.25 * best


def test_a_doubt_is_on_the_first_line():
    with pytest.warns(UserWarning, match="does not hold"):
        report = trained(extra_step=True).report(DELTA)
    assert str(report).startswith("epsilon inf at delta 1e-05; without the doubts, ")
    assert set(report.attack.values()) == {1}
    assert "other rows than a new batch" in report.to_dict()["doubts"][0]


def test_fixed_batches_have_other_neighbours():
    report = trained(poisson_sampling=False).report(DELTA)
    assert (report.sampling, report.sample_rate) == ("fixed", 1)
    assert report.neighbours == "one example loses its gradient"


def test_no_noise_and_per_layer_bounds_are_valid_json():
    report = trained(noise_multiplier=0, max_grad_norm=[1, 2], clipping="per_layer").report(DELTA)
    saved = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (saved["epsilon"], saved["max_grad_norm"]) == (None, [1, 2])
    assert "2 per-layer bounds, from 1 to 2" in str(report)


def test_an_engine_that_has_made_nothing_private_claims_no_settings():
    report = PrivacyEngine().report(DELTA)
    assert (report.epsilon, report.steps, report.seeded) == (0, 0, None)
    assert "  seeded      unknown" in str(report).splitlines()
