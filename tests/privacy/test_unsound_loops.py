"""A loop that would break the bound is refused, and one that voids the count draws a doubt."""

import contextlib
import copy
import math
import pickle

import pytest
import torch
from counting import MODES, Counting, ahead, doubts
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:from here on")


@pytest.fixture(params=[False, True], ids=["as_is", "copied"])
def copies(request):
    return request.param


@pytest.fixture(params=MODES)
def run(request, copies):
    return Counting(request.param, copies)


@contextlib.contextmanager
def refused(run, message):
    """Nothing has been released yet, and this error leaves it so."""
    assert not run.releases
    with pytest.raises(ValueError, match=message):
        yield
    assert (run.releases, run.engine.steps) == ([], 0)


def check_it_recovers(run):
    assert not run.releases
    run.train(run.loader)
    assert (run.engine.steps, run.most_uses, run.doubts) == (6, 1, [])


def test_the_script_s_own_batches_warn_once_and_draw_a_doubt(run):
    with pytest.warns(UserWarning, match="from here on, epsilon does not hold") as seen:
        run.train(DataLoader(run.data, 10))
    assert sum("from here on" in str(each.message) for each in seen) == 1
    assert run.engine.steps == 6
    for _ in range(2):
        assert "other rows than a new batch" in run.doubts[0]


def test_looks_at_the_private_loader_do_not_pay_for_other_batches(run):
    for _ in range(3):
        list(run.loader)
    if run.mode == "no_op":
        run.train([*DataLoader(run.data, 10)] * 2)
        assert run.doubts
    else:
        with refused(run, "not the tensors of the private loader's batch"):
            run.train(DataLoader(run.data, 10))


@pytest.mark.parametrize("lead", [0, 2])
def test_two_steps_on_one_batch(run, lead):
    for index, x in enumerate(ahead(run.loader, lead)):
        run.train([x] * (1 + (index == 2)))
    assert run.doubts
    assert run.engine.steps == 7


def test_one_list_of_batches_for_two_epochs(run):
    run.train(list(run.loader) * 2)
    assert run.doubts


def test_a_batch_cut_to_a_fixed_size(run):
    run.train(x[:5] for x in run.loader)
    assert "one gradient for each example" in run.doubts[0]


def test_a_step_for_each_part_of_a_batch(run):
    run.train(part for x in run.loader for part in x.split(4))
    assert run.doubts


def test_views_that_are_stacked_as_rows_count_once(run):
    run.train(torch.cat([x, x]) for x in run.loader)
    assert run.doubts if run.mode == "no_op" else (run.most_uses, run.doubts) == (1, [])


def test_batches_joined_by_the_script(run):
    batches = list(run.loader)
    if run.mode == "no_op":
        run.step(torch.cat(batches[:3]))
        assert run.doubts
    else:
        with refused(run, "joins values from different batches"):
            run.step(torch.cat(batches[:3]))


@pytest.mark.parametrize("mode", ["one_pass", "hooks"])
def test_a_forward_pass_in_chunks(mode, copies):
    run = Counting(mode, copies, batch=60)
    (x,) = run.loader
    with refused(run, "or chunks of one"):
        torch.cat([run.forward(part) for part in x.split(30)]).sum().backward()


@pytest.mark.parametrize("poisson", [True, False])
def test_the_losses_of_several_batches_in_one_backward(poisson, copies):
    run = Counting(copies=copies, poisson_sampling=poisson)
    loss = sum(run.forward(x).sum() for x in run.loader)
    with refused(run, "different batches|several batches|cannot be views"):
        loss.backward()
    check_it_recovers(run)


def test_batches_joined_by_skipped_steps(run):
    def join():
        for index, x in enumerate(run.loader):
            run.optimizer.signal_skip_step(index == 0)
            run.step(x)

    with refused(run, "Poisson sampling allows one batch in a step"):
        join()
    check_it_recovers(run)


@pytest.mark.parametrize("lead", [0, 1])
def test_a_skipped_part_of_a_split_batch(run, lead):
    parts = ahead(run.split_loader(2), lead)
    with refused(run, "a part of this batch was skipped"):
        run.train(x for index, x in enumerate(parts) if index != 1)
    check_it_recovers(run)


def test_a_part_used_twice(run):
    parts = next(iter(run.loader)).split(4)
    with refused(run, "used twice"):
        run.step_in_parts([*parts, parts[0]])


@pytest.mark.parametrize("poisson", [True, False])
def test_a_split_batch_that_is_broken_off_is_dropped(poisson, copies):
    run = Counting(copies=copies, poisson_sampling=poisson)
    run.step(next(iter(run.split_loader(2))))
    with pytest.warns(UserWarning, match="whose parts were dropped"):
        run.train(run.split_loader(2))
    assert (run.engine.steps, run.most_uses, run.doubts) == (6, 1, [])


@pytest.mark.parametrize("is_second", [False, True])
def test_a_raw_step_on_a_private_batch_is_refused(run, is_second):
    optimizer = torch.optim.Adam(run.net.parameters()) if is_second else run.inner
    before = run.net.weight.clone()
    batches = iter(run.loader)
    run.backward(next(batches))
    message = "raw gradients, with no privacy" if run.mode == "no_op" else "nothing to apply"
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert torch.equal(run.net.weight, before)


def test_a_raw_step_on_other_data_draws_a_doubt_until_cleanup():
    first, second = Counting(), Counting()
    first.model.cleanup()
    first.net(first.data).sum().backward()
    first.inner.step()
    second.net.forward(second.data).sum().backward()
    with pytest.warns(UserWarning, match="raw gradients, with no privacy"):
        second.inner.step()
    assert (len(first.doubts), len(second.doubts)) == (0, 1)


def test_with_a_doubt_epsilon_is_infinite_and_the_report_has_the_figure_that_would_have_held():
    run, sound = Counting(), Counting()
    run.train(DataLoader(run.data, 10))
    sound.train(sound.loader)
    with pytest.warns(UserWarning, match="is infinite"):
        assert run.engine.get_epsilon(1e-5) == math.inf
    report = run.engine.report(1e-5)
    assert (report.epsilon, len(report.doubts)) == (math.inf, 1)
    assert report.epsilon_without_doubts == sound.engine.get_epsilon(1e-5)


def test_lowering_the_accountant_s_history_draws_a_doubt():
    run = Counting()
    early = run.engine.accountant.state_dict()
    run.train(run.loader)
    run.engine.accountant.load_state_dict(early)
    assert (run.engine.steps, run.doubts) == (6, [])
    run.engine.accountant.history = early["history"]
    assert "6 steps were removed" in run.doubts[0]


@pytest.mark.parametrize("way", ["checkpoint", "optimizer", "deepcopy", "pickle"])
def test_a_doubt_survives(way, tmp_path):
    run, later = Counting(), Counting()
    run.train(DataLoader(run.data, 10))
    engine = later.engine
    if way == "checkpoint":
        run.engine.save_checkpoint(path=tmp_path / "run.pt", module=run.model)
        engine.load_checkpoint(path=tmp_path / "run.pt", module=later.model)
    elif way == "optimizer":
        later.optimizer.load_state_dict(run.optimizer.state_dict())
    else:
        engine = (
            copy.deepcopy(run.engine)
            if way == "deepcopy"
            else pickle.loads(pickle.dumps(run.engine))
        )
    assert doubts(engine) == run.doubts != []
