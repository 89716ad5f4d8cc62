"""A run's plan, sampling, noise and report, and what a script may do around its steps."""

import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import torch
from run_support import classify, counting, definition, flat, mlp, one_step, start, table
from scipy import stats
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam, LSAdamW
from lsops.privacy import Plan, PrivateRun, epsilon_for, gaussian_std

SEEDED = {"noise": NoiseStream(0)}


def test_a_run_ends_at_its_plan_and_spends_its_target():
    run, model, _ = start(epsilon=2.0, epochs=2.4)
    assert (len(run), run.steps, run.report().epsilon) == (10, 0, 0)
    assert next(iter(run)) == 1
    assert list(run) == list(range(2, 11))
    report, weights = run.report(), flat(model)
    assert 1.99 <= report.epsilon <= 2.0
    counted = {"noise_multiplier": run.noise_multiplier, "sample_rate": 0.25, "steps": 10}
    assert report.epsilon == pytest.approx(epsilon_for(delta=1e-5, **counted))
    with pytest.warns(UserWarning, match="takes no more"):
        assert list(run) == []
    assert torch.equal(flat(model), weights)
    assert run.report(1e-7).epsilon > report.epsilon


def test_poisson_batches_hold_each_record_independently():
    _, steps = counting(50, {"batch_size": 10, "steps": 400}, **SEEDED)
    used = torch.stack(list(steps)).round()
    assert used.unique().tolist() == [0, 1]
    assert stats.binomtest(int(used.sum()), used.numel(), 0.2).pvalue > 1e-3
    assert 6.5 < used.sum(1).var() < 9.5
    assert stats.chisquare(used.sum(0)).pvalue > 1e-3


def test_shuffled_epochs_use_each_unit_once_and_count_once():
    _, steps = counting(23, {"batch_size": 5, "epochs": 2, "sampling": "shuffle"})
    used = torch.stack(list(steps)).round().view(2, 5, 23)
    assert used.sum(2).tolist() == [[5, 5, 5, 5, 3]] * 2
    assert (used.sum(1) == 1).all()
    assert not torch.equal(*used)
    run, _, _ = start(epsilon=1.0, epochs=2.25, sampling="shuffle")
    spent = [run.report().epsilon for _ in run]
    assert [len(set(spent[k : k + 4])) for k in (0, 4, 8)] == [1, 1, 1]
    assert 0.995 <= spent[-1] <= 1
    assert run.noise_multiplier == pytest.approx(
        3**0.5 * gaussian_std(epsilon=1.0, delta=1e-5, sensitivity=1.0), rel=0.01
    )
    assert "loses its gradient" in run.report().neighbours


def test_a_public_size_decides_the_rate_and_the_steps():
    run, _, _ = start(size=100, epochs=1)
    assert (len(run), run.report().sample_rate) == (10, 0.1)


OWNERS = ["a"] * 6 + ["b", "c", "b"]


@pytest.mark.parametrize(
    "units",
    [
        OWNERS,
        np.array(OWNERS),
        torch.tensor(list(map(ord, OWNERS))),
        list(torch.tensor(list(map(ord, OWNERS)))),
        [[1, owner] for owner in OWNERS],
    ],
)
def test_an_owner_brings_a_random_few_of_their_records(units):
    plan = {"batch_size": 3, "steps": 30, "max_records": 3}
    run, steps = counting(9, plan, units=units, **SEEDED)
    shares = torch.stack(list(steps))
    assert_close(shares[:, 6:], torch.tensor([0.5, 1, 0.5]).double().expand(30, 3))
    assert_close(
        shares[:, :6].sort().values[:, 2:4], torch.tensor([0, 1 / 3]).double().expand(30, 2)
    )
    assert (shares[:, :6].sum(0) > 2).all()
    assert "owner" in run.report().neighbours
    assert "at most 3" in run.report().unit


@pytest.mark.parametrize(("part_size", "most"), [(None, 64), (7, 7)])
def test_an_owner_of_many_records_is_worked_in_pieces(part_size, most):
    def loss(model, batch):
        sizes.append(len(batch[0]))
        return classify(model, batch)

    model, data, sizes, units = mlp(), table(300), [], [0] * 297 + [1, 2, 2]
    found = one_step(model, data, loss, 0.01, units=units, part_size=part_size)
    assert_close(found.total, definition(model, data, classify, 0.01, units=units))
    assert (max(sizes), found.warnings) == (most, [])


def test_a_sound_step_takes_one_pass_and_another_is_explained_once():
    def loss(model, batch):
        calls[-1] += 1
        return classify(model, batch)

    calls = [0]
    for _ in start(loss=loss, sampling="shuffle", options={"views": 4})[0]:
        calls.append(0)
    assert calls[1:-1] == [1] * 7
    with pytest.warns(UserWarning, match="reduction='none'") as seen:
        list(start(loss=lambda m, b: classify(m, b).mean(), steps=30)[0])
    assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, LSSGD])
@pytest.mark.parametrize(("mechanism", "law"), [("gaussian", "norm"), ("laplace", "laplace")])
@pytest.mark.parametrize("bound", [None, 3.0])
def test_every_step_gets_its_noise_even_on_an_empty_batch(optimizer, mechanism, law, bound):
    def make(params, lr):
        return optimizer(params, 1.0, **{"sigma": 0} if optimizer is LSSGD else {})

    model, plan = nn.Linear(6, 300).double(), {"max_grad_norm": bound, "mechanism": mechanism}
    run, _, _ = start(
        model, make, None, lambda m, b: 0 * m(b[0]), SEEDED, batch_size=2, size=80, **plan
    )
    moves = torch.stack([flat(model), *(flat(model) for _ in run)]).diff(dim=0)
    draws = moves * 2 / (1.5 * (bound or 1))
    assert stats.kstest(draws.flatten(), law).pvalue > 1e-3
    assert draws.corrcoef().triu(1).abs().max() < 0.1


@pytest.mark.parametrize(
    "optimizer",
    [LSSGD, LSAdam, LSAdamW, torch.optim.AdamW, torch.optim.Adafactor, torch.optim.SparseAdam],
)
def test_any_optimizer_learns_with_a_scheduler_and_evaluation_between_steps(optimizer, recwarn):
    data = table(200)
    data.tensors[1].copy_(data.tensors[0][:, :3].argmax(1))
    run, model, inner = start(None, optimizer, data, batch_size=50, steps=40, options=SEEDED)
    inner.param_groups[0]["lr"] = {LSSGD: 1.0, torch.optim.Adafactor: 0.2}.get(optimizer, 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(inner, len(run))
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in run:
        scheduler.step()
        average.update_parameters(model)
        classify(model, data[:]).sum().backward()
    assert (average(data[:][0]).argmax(1) == data[:][1]).double().mean() > 0.8
    assert not recwarn


@pytest.mark.parametrize("place", ["forward", "backward", "clipping"])
@pytest.mark.parametrize("units", [None, [0] * 9 + [1, 2, 3]])
def test_after_running_out_of_memory_it_goes_on_in_smaller_parts(place, units, monkeypatch):
    def fail(rows):
        if rows > 3:
            raise torch.OutOfMemoryError

    def loss(model, batch):
        losses = classify(model, batch)
        if place == "backward":
            losses.register_hook(lambda grad: fail(len(grad)))
        fail(len(losses) * (place == "forward"))
        return losses

    def add_to(self, total, weights, is_first):
        added(self, total, weights, is_first)
        fail(len(weights.factors))

    if place == "clipping":
        from lsops.privacy._clipping.one_pass.terms import Gradient

        added = Gradient.add_to
        monkeypatch.setattr(Gradient, "add_to", add_to)
    model, data = mlp(), table()
    found = one_step(model, data, loss, 0.1, units=units)
    assert_close(found.total, definition(model, data, classify, 0.1, units=units))
    assert all("part_size=" in text for text in found.warnings)
    assert found.warnings or (place, bool(units)) == ("clipping", True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError, torch.OutOfMemoryError])
@pytest.mark.filterwarnings("ignore:memory ran out", "ignore:units are worked")
def test_a_step_that_fails_is_not_counted_and_is_tried_again(error):
    def loss(model, batch):
        if is_failing:
            raise error
        return classify(model, batch)

    found = []
    for fails_at in 3, None:
        torch.manual_seed(0)
        run, model, _ = start(loss=loss, options=SEEDED)
        is_failing = False
        for step in run:
            if is_failing := step == fails_at:
                with pytest.raises(error):
                    next(iter(run))
                assert run.steps == fails_at
                is_failing = False
        found.append((flat(model), run.report().epsilon))
    assert_close(*found)


def test_a_compiled_model_and_a_loop_without_gradients():
    model, data = mlp(), table()
    expected = definition(model, data, classify, 0.5)
    for loss in classify, lambda m, b: classify(m, b).mean():
        with torch.no_grad():
            found = one_step(torch.compile(model, backend="aot_eager"), data, loss, 0.5)
        assert_close(found.total, expected)


def test_the_report_is_json_and_names_the_clipping():
    run, _, _ = start()
    list(run)
    found = json.loads(json.dumps(run.report().to_dict()))
    assert (found["steps"], found["clipping"], found["seeded"]) == (8, "automatic", False)
    assert "1, automatic" in str(run.report())
    with pytest.raises(TypeError, match="use save"):
        pickle.dumps(run)


GOOD = {"delta": 1e-5, "batch_size": 4, "epsilon": 1.0, "steps": 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise_multiplier": 1.0}, "exactly one of epsilon and noise_multiplier"),
        ({"steps": None}, "exactly one of epochs and steps"),
        ({"epsilon": math.nan}, "epsilon must be finite"),
        ({"delta": 0}, "delta must lie between"),
        ({"batch_size": 0.1}, "batch_size must be an integer"),
        ({"max_grad_norm": [1, -1]}, "max_grad_norm must be finite"),
        ({"sampling": "fixed"}, "'poisson', 'shuffle'"),
        ({"max_records": 0}, "max_records must be an integer"),
    ],
)
def test_a_bad_plan_names_its_fault(change, message):
    with pytest.raises(ValueError, match=message):
        Plan(**GOOD | change)


def test_a_plan_cannot_be_changed():
    plan = Plan(**GOOD, max_grad_norm=(bounds := [1.0, 2.0]))
    bounds[0] = 9
    assert plan.max_grad_norm == (1, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.epsilon = 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": DataLoader(table())}, "loader.dataset"),
        ({"dataset": iter([1])}, "must have a length"),
        ({"dataset": {"train": []}}, "keys"),
        ({"dataset": table(3)}, "at most the 3 units"),
        ({"loss": nn.CrossEntropyLoss()}, r"function of \(model, batch\)"),
        ({"loss": lambda m, b: classify(m, b).sum().item()}, "tensor of floats"),
        ({"loss": lambda m, b: classify(m, b).detach()}, "no gradient"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "none of the model's"),
        ({"model": nn.LazyLinear(3)}, "no weights yet"),
        ({"units": [1, 2]}, "each of 12 records, got 2"),
        ({"units": "author"}, "each record's owner"),
        ({"units": [1.0] * 11 + [math.nan]}, r"units\[11\] is nan"),
        ({"units": ["a", " "] * 6}, r"units\[1\]"),
        ({"plan": Plan(**GOOD, max_records=2)}, "give the run its units"),
        ({"plan": Plan(**GOOD, max_grad_norm=[1.0])}, "each of the 4 trainable"),
        ({"plan": Plan(**GOOD, strategy="smooth_then_noise")}, "needs LSSGD"),
        ({"part_size": 0}, "part_size must be"),
        ({"secure_mode": True, **SEEDED}, "refuses a seed"),
    ],
)
def test_a_bad_run_names_its_fault_and_changes_nothing(change, message):
    model = mlp()
    before, optimizer = flat(model), torch.optim.SGD(model.parameters())
    given = {"model": model, "optimizer": optimizer, "dataset": table(), "loss": classify}
    with pytest.raises((TypeError, ValueError), match=message):
        list(PrivateRun(**given | {"plan": Plan(**GOOD | {"batch_size": 12})} | change))
    assert torch.equal(flat(model), before)


def test_a_delta_that_promises_nothing_gets_a_warning():
    with pytest.warns(UserWarning, match="promises nothing"):
        start(delta=0.1)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, LSSGD])
def test_a_script_s_own_step_makes_epsilon_infinite_for_good(optimizer):
    run, model, inner = start(optimizer=optimizer)
    next(iter(run))
    spent = run.report().epsilon
    classify(model, table()[:]).sum().backward()
    with pytest.warns(UserWarning, match="no noise"):
        inner.step()
    resumed = start(optimizer=optimizer)[0]
    resumed.load_state_dict(run.state_dict())
    for report in run.report(), resumed.report():
        assert (report.epsilon, report.epsilon_without_doubts) == (math.inf, spent)


@pytest.mark.filterwarnings("ignore:units are worked")
def test_a_loss_that_goes_one_at_a_time_never_gets_a_whole_batch():
    def loss(model, batch):
        sizes.add(len(batch[0]))
        return classify(model, batch).mean()

    sizes = set()
    list(start(loss=loss, batch_size=40)[0])
    assert sizes == {1, 2}
