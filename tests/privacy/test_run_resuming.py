"""A run's checkpoints, and those of earlier formats."""

import argparse
import copy
import gc
import itertools
from pathlib import Path

import pytest
import torch
from private_support import dataset, network
from run_support import classify, counting, flat, mlp, start, table
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, random_split

from lsops import NoiseStream
from lsops.optim import LSSGD, LSAdam
from lsops.privacy import Plan, PrivacyEngine, PrivateRun

FIXTURES = Path(__file__).parents[1] / "fixtures"


def take(run, steps):
    assert len(list(itertools.islice(run, steps))) == steps


def seeded(**plan):
    torch.manual_seed(0)
    options = {"noise": NoiseStream(0), "units": [k // 2 for k in range(40)]}
    return start(mlp(nn.Dropout()), LSAdam, options=options, batch_size=5, max_records=1, **plan)


@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
@pytest.mark.parametrize("stop", [0, 3, 4, 8])
def test_a_killed_run_goes_on_as_an_unbroken_one(sampling, stop, tmp_path):
    whole, expected, _ = seeded(epsilon=3.0, sampling=sampling)
    list(whole)
    killed, _, _ = seeded(epsilon=3.0, sampling=sampling)
    take(killed, stop)
    killed.save(tmp_path / "run.pt", extra={"note": 1})
    take(killed, min(2, 8 - stop))
    resumed, model, _ = seeded(epsilon=3.0, sampling=sampling)
    for _ in range(2):
        assert resumed.load(tmp_path / "run.pt") == {"note": 1}
    assert list(resumed) == list(range(stop + 1, 9))
    assert resumed.report() == whole.report()
    assert torch.equal(flat(model), flat(expected))


def test_an_unseeded_shuffled_epoch_goes_on_with_the_units_that_it_has_not_used():
    plan = {"batch_size": 4, "epochs": 1, "sampling": "shuffle"}
    (first, before), (second, after) = counting(12, plan), counting(12, plan)
    used = next(before)
    second.load_state_dict(first.state_dict())
    assert_close(used + sum(after), torch.ones(12).double())


def test_siblings_within_a_shuffled_epoch_cannot_be_joined():
    first, second = (start(sampling="shuffle")[0] for _ in range(2))
    take(first, 1)
    second.load_state_dict(first.state_dict())
    take(first, 1)
    take(second, 1)
    with pytest.raises(ValueError, match="used twice"):
        second.load_state_dict(first.state_dict())


def test_going_back_gives_no_steps_back(tmp_path):
    run, model, _ = start(epsilon=2.0)
    take(run, 2)
    run.save(tmp_path / "run.pt")
    weights = flat(model)
    take(run, 3)
    run.load(tmp_path / "run.pt")
    assert torch.equal(flat(model), weights)
    assert list(run) == [6, 7, 8]
    assert 1.99 <= run.report().epsilon <= 2


@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
@pytest.mark.parametrize("plan", [{"epsilon": 6.0, "steps": 12}, {"epsilon": 2.0, "steps": 16}])
def test_another_plan_s_target_covers_the_steps_that_were_loaded(sampling, plan):
    first, second = start(epsilon=2.0, sampling=sampling)[0], start(**plan, sampling=sampling)[0]
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == plan["steps"] - 3
    assert 0.99 <= second.report().epsilon / plan["epsilon"] <= 1
    if sampling == "shuffle":  # with less noise, the rest of the first epoch counts again
        (before, _, _), (after, _, epochs) = second.report().history
        assert epochs == plan["steps"] // 4 - (after >= before)


def test_a_target_that_is_spent_allows_no_step():
    first, second = start(epsilon=4.0)[0], start(epsilon=1.0, steps=20)[0]
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="already taken have spent"):
        list(second)
    assert second.report().epsilon == first.report().epsilon


@pytest.mark.parametrize("is_early", [False, True])
def test_the_optimizer_s_own_state_resumes_the_budget(is_early):
    first, _, optimizer = start(epsilon=2.0)
    take(first, 3)
    state, model = optimizer.state_dict(), mlp()
    other = torch.optim.Adam(model.parameters())
    if is_early:
        other.load_state_dict(state)
    second = PrivateRun(model, other, table(40), classify, first.plan)
    other.load_state_dict(state) if not is_early else None
    assert second.report().epsilon == first.report().epsilon
    assert list(second) == [4, 5, 6, 7, 8]


def test_a_second_run_on_one_optimizer_counts_the_first():
    first, model, optimizer = start()
    list(first)
    with pytest.warns(UserWarning, match="private steps before"):
        second = PrivateRun(model, optimizer, table(40), classify, first.plan)
    assert len(list(second)) == 8
    assert second.report().history == ((1.5, 0.25, 16),)


OTHERS = {
    "size mismatch": lambda: start(nn.Sequential(*mlp()[:2], nn.Linear(24, 4)).double()),
    "kind of optimizer": lambda: start(optimizer=torch.optim.RMSprop),
    "same units": lambda: start(options={"units": range(40)}),
    "its sampling": lambda: start(sampling="shuffle"),
    "laplace": lambda: start(mechanism="laplace"),
}


@pytest.mark.parametrize("message", OTHERS)
def test_a_load_that_fails_changes_nothing(message):
    (other, _, _), (run, model, optimizer) = OTHERS[message](), start()
    take(other, 2)
    take(run, 1)
    before = flat(model), run.report(), optimizer.state[model[0].weight]["exp_avg"].clone()
    with pytest.raises((RuntimeError, ValueError), match=message):
        run.load_state_dict(other.state_dict())
    assert torch.equal(flat(model), before[0])
    assert run.report() == before[1]
    assert torch.equal(optimizer.state[model[0].weight]["exp_avg"], before[2])


def test_a_save_that_fails_keeps_the_old_file_and_a_cut_one_is_named(tmp_path):
    run, model, _ = start()
    run.save(path := tmp_path / "run.pt")
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="Namespace"):
        run.save(path, extra=argparse.Namespace())
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (saved, [path])
    path.write_bytes(saved[:-100])
    with pytest.raises(ValueError, match="cut off"):
        run.load(path)
    with pytest.raises(ValueError, match="model's state_dict, with no budget"):
        run.load_state_dict(model.state_dict())


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_loads_with_its_budget(version):
    """The files must load for ever: add one for a new format, and never write these again."""
    path = FIXTURES / f"checkpoint-v{version}.pt"
    saved = torch.load(path)
    assert saved["lsops"]["format_version"] == version
    model, plan = network(), Plan(epsilon=8.0, delta=1e-5, batch_size=8, steps=12)
    run = PrivateRun(model, LSSGD(model.parameters(), 0.1, 0.9), dataset(), classify, plan)
    run.load(path)
    assert_close(list(model.state_dict().values()), list(saved["module_state_dict"].values()))
    assert run.report().history == tuple(saved["privacy_accountant_state_dict"]["history"])
    assert list(run) == list(range(8, 13))
    assert 7.9 < run.report().epsilon <= 8


def test_a_state_keeps_the_weights_that_its_budget_is_for():
    run, model, _ = start()
    take(run, 2)
    state, weights = run.state_dict(), flat(model)
    take(run, 2)
    other, model, _ = start()
    other.load_state_dict(state)
    assert torch.equal(flat(model), weights)


def test_runs_that_go_on_from_each_other_s_weights_count_each_other():
    model, data, plan = mlp(), table(40), start()[0].plan

    def new_run():
        return PrivateRun(model, torch.optim.SGD(model.parameters()), data, classify, plan)

    first, second = new_run(), new_run()
    take(first, 2)
    for run, total in (second, 3), (first, 4):
        with pytest.warns(UserWarning, match="private steps before"):
            take(run, 1)
        assert run.report().history == ((1.5, 0.25, total),)
    model.load_state_dict(mlp().state_dict())
    take(third := new_run(), 1)
    assert third.report().history == ((1.5, 0.25, 1),)


def test_a_run_that_unfreezes_more_layers_counts_the_one_before():
    model, data, plan = mlp(), table(40), start()[0].plan
    take(PrivateRun(model, torch.optim.SGD(model[-1].parameters()), data, classify, plan), 2)
    second = PrivateRun(model, torch.optim.SGD(model.parameters()), data, classify, plan)
    with pytest.warns(UserWarning, match="private steps before"):
        take(second, 1)
    assert second.report().history == ((1.5, 0.25, 3),)


@pytest.mark.parametrize("is_unseen", [False, True])
@pytest.mark.parametrize("renewed", range(3))
def test_any_layer_that_is_kept_brings_its_steps_along(renewed, is_unseen):
    layers = [*mlp(), nn.Linear(mlp()[-1].out_features, mlp()[-1].out_features).to(flat(mlp()))]
    data, plan = table(40), start()[0].plan

    def new_run():
        model = nn.Sequential(*layers)
        return PrivateRun(model, torch.optim.SGD(model.parameters()), data, classify, plan)

    take(new_run(), 2)
    for param in [each for each in layers if type(each) is nn.Linear][renewed].parameters():
        nn.init.normal_(param.data if is_unseen else param)
    with pytest.warns(UserWarning, match="private steps before"):
        take(second := new_run(), 1)
    assert second.report().history == ((1.5, 0.25, 3),)


def prune(model, initial):
    for param in model.parameters():
        param.data.mul_(param.abs() > param.abs().median())


CHANGES = {
    "pruned": (prune, 3),
    "rounded": (lambda model, initial: model.bfloat16().double(), 3),
    "reset": (lambda model, initial: model.load_state_dict(initial), 1),
    "new": (lambda model, initial: model.load_state_dict(mlp().state_dict()), 1),
}


@pytest.mark.filterwarnings("ignore:the model has taken")
@pytest.mark.parametrize("earlier", [0, 4])
@pytest.mark.parametrize("name", CHANGES)
def test_weights_that_are_changed_between_runs(name, earlier):
    model, data, (change, steps) = mlp(), table(40), CHANGES[name]
    take(start(model, data=data)[0], earlier)
    initial = copy.deepcopy(model.state_dict())
    take(start(model, data=data)[0], 2)
    change(model, initial)
    take(run := start(model, data=data)[0], 1)
    assert run.report().history == ((1.5, 0.25, steps + earlier * (name != "new")),)


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("data_is", ["made again", "gone", "unreadable", "another", "shorter"])
def test_earlier_steps_count_unless_both_weights_and_data_differ(data_is, is_kept):
    model, data, plan = mlp(), table(40), start()[0].plan
    take(PrivateRun(model, torch.optim.SGD(model.parameters()), data, classify, plan), 2)
    x, y = (each.clone() for each in data.tensors)
    if data_is == "gone":
        del data
        gc.collect()
    elif data_is == "unreadable":
        data.tensors = x, None
    if not is_kept:
        prune(model, None)
    new = {"another": (-x, y), "shorter": (x[1:], y[1:])}.get(data_is, (x, y))
    run = PrivateRun(
        model, torch.optim.SGD(model.parameters()), TensorDataset(*new), classify, plan
    )
    is_same = is_kept or data_is not in ("another", "shorter")
    with pytest.warns(UserWarning, match="on top" if is_same else "on other records"):
        take(run, 1)
    assert sum(steps for *_, steps in run.report().history) == (3 if is_same else 1)


def test_a_shuffled_epoch_does_not_go_on_with_another_split():
    data = table(50)
    first, second = (
        start(data=random_split(data, [40, 10])[0], sampling="shuffle")[0] for _ in "12"
    )
    take(first, 1)
    with pytest.raises(ValueError, match="same order"):
        second.load_state_dict(first.state_dict())


def test_steps_on_records_are_not_added_to_an_owner_s():
    model, data, plan = mlp(), table(40), start()[0].plan
    optimizer = torch.optim.SGD(model.parameters())
    take(PrivateRun(model, optimizer, data, classify, plan), 2)
    with pytest.warns(UserWarning, match="lacks, since they have another mechanism or other units"):
        second = PrivateRun(model, optimizer, data, classify, plan, units=[*range(20)] * 2)
    take(second, 1)
    assert second.report().history == ((1.5, 0.5, 1),)


def test_an_engine_keeps_the_units_of_a_run_s_checkpoint(tmp_path):
    run, model, _ = start(options={"units": [*range(20)] * 2})
    take(run, 1)
    run.save(tmp_path / "run.pt")
    engine, optimizer = PrivacyEngine(), torch.optim.Adam(model.parameters())
    engine.load_checkpoint(path=tmp_path / "run.pt", module=model, optimizer=optimizer)
    assert engine.report(1e-5).neighbours == "one owner is added or removed"
    options = {"data_loader": DataLoader(table(40), 10), "noise_multiplier": 1, "max_grad_norm": 1}
    with pytest.raises(ValueError, match="protect owners, and the new ones single records"):
        engine.make_private(module=model, optimizer=optimizer, **options)


def test_earlier_fixed_batches_decide_the_neighbours():
    first, model, optimizer = start(sampling="shuffle")
    take(first, 1)
    with pytest.warns(UserWarning, match="steps before"):
        second = PrivateRun(model, optimizer, table(40), classify, start()[0].plan)
    assert second.report().neighbours == "one example loses its gradient"


@pytest.mark.filterwarnings("ignore:the model has taken")
def test_a_shuffled_epoch_that_is_repeated_from_a_checkpoint_is_paid_again():
    data = table(40)
    run, model, optimizer = start(data=data, sampling="shuffle")
    take(run, 1)
    state = run.state_dict()
    for steps in 2, 0, 1, 3:
        take(run, steps)
        run = PrivateRun(model, optimizer, data, classify, run.plan)
        run.load_state_dict(state)
    assert run.report().history == ((1.5, 1.0, 3),)


def test_the_rest_of_the_last_shuffled_epoch_keeps_its_noise():
    data = table(40)
    runs = [start(data=data, sampling="shuffle", epsilon=e, epochs=1)[0] for e in (3, 3.1)]
    take(runs[0], 2)
    runs[1].load_state_dict(runs[0].state_dict())
    assert runs[1].noise_multiplier == runs[0].noise_multiplier


def test_a_loaded_run_that_takes_no_step_is_known_to_the_next_and_to_a_raw_step():
    data = table(40)
    take(first := start(data=data)[0], 2)
    loaded, model, optimizer = start(data=data)
    loaded.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="steps before"):
        state = start(model, data=data)[0].state_dict()
    assert state["privacy_accountant_state_dict"]["history"] == [(1.5, 0.25, 2)]
    classify(model, data[:]).sum().backward()
    with pytest.warns(UserWarning, match="epsilon is infinite"):
        optimizer.step()


def test_a_checkpoint_says_what_its_weights_hold():
    first, model, _ = start()
    take(first, 2)
    state = first.state_dict()
    take(first, 3)
    second, _, _ = start(model)
    second.load_state_dict(state)
    take(second, 1)
    assert second.report().history == ((1.5, 0.25, 3),)


def test_two_parts_that_were_trained_by_one_plan_both_count():
    parts, data = nn.ModuleList([mlp(), mlp()]), table(40)
    for part in parts:
        take(start(part, data=data)[0], 2)
    run, _, _ = start(parts, data=data, loss=lambda m, b: classify(m[0], b) + classify(m[1], b))
    with pytest.warns(UserWarning, match="on top"):
        take(run, 1)
    assert run.report().history == ((1.5, 0.25, 5),)


@pytest.mark.parametrize("way", ["assigned", "only the last", "frozen meanwhile"])
def test_earlier_steps_count_in_whichever_parameter_they_stay(way):
    model, data = mlp(nn.Linear(24, 24)), table(40)
    take(first := start(model, data=data)[0], 1)
    model[0].requires_grad_(way != "frozen meanwhile")
    take(first, 1)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=way == "assigned")
    for place in {"assigned": (), "only the last": (0, 2), "frozen meanwhile": (2, 3)}[way]:
        model[place].reset_parameters()
    with pytest.warns(UserWarning, match="on top"):
        take(run := start(model, data=data)[0], 1)
    assert run.report().history == ((1.5, 0.25, 3),)


def test_a_layer_that_has_moved_far_and_was_then_frozen_keeps_its_steps():
    model, data = mlp(), table(40)
    first, _, _ = start(model, lambda params, lr: torch.optim.Adam(params, 100), data)
    take(first, 1)
    model[0].requires_grad_(False)
    take(first, 1)
    model[2] = nn.Linear(24, 3).double()
    with pytest.warns(UserWarning, match="on top"):
        take(run := start(model, data=data)[0], 1)
    assert run.report().history == ((1.5, 0.25, 3),)


@pytest.mark.filterwarnings("ignore:the model has taken")
@pytest.mark.parametrize("earlier", [0, 4])
@pytest.mark.parametrize(
    ("way", "kept"), [("start", 0), ("middle", 2), ("only the head", 5), ("only the body", 5)]
)
def test_trials_of_two_phases_are_dropped_only_by_a_whole_reset(way, kept, earlier):
    model, data = mlp(), table(40)
    take(start(model, data=data)[0], earlier)
    states = []
    for steps in 2, 3:
        states.append(copy.deepcopy(model.state_dict()))
        model[0].requires_grad_(steps == 3)
        take(start(model, data=data)[0], steps)
    prefix = {"only the head": "2.", "only the body": "0."}.get(way, "")
    state = {k: v for k, v in states[way == "middle"].items() if k.startswith(prefix)}
    model.load_state_dict(state, strict=False)
    take(run := start(model, data=data)[0], 1)
    assert run.report().history == ((1.5, 0.25, earlier + kept + 1),)


@pytest.mark.filterwarnings("ignore:the model has taken")
def test_a_phase_that_the_first_values_do_not_show_is_not_dropped():
    model, data = mlp(nn.Linear(24, 24)), table(40)
    initial, hidden = copy.deepcopy(model.state_dict()), model[2].weight
    take(start(model, data=data)[0], 2)
    hidden.data[:12] = initial["2.weight"][:12]
    trained = hidden.detach().clone()
    take(start(model, data=data)[0], 3)
    model.load_state_dict(initial | {"2.weight": trained})
    take(run := start(model, data=data)[0], 1)
    assert run.report().history == ((1.5, 0.25, 6),)
