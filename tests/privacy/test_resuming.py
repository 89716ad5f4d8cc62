"""However a run is resumed, each step is counted once, and epsilon never falls."""

import contextlib
import copy
import io
import sys

import pytest
import torch
from counting import Counting, ahead, no_warnings
from torch.utils.data import DataLoader

import lsops
from lsops.privacy import PrivacyEngine


def trained(epochs=1, state=None, **options):
    run = Counting(seed=None, **options)
    if state is not None:
        run.optimizer.load_state_dict(state)
    for _ in range(epochs):
        run.train(run.loader)
    return run


def saved(run):
    file = io.BytesIO()
    run.engine.save_checkpoint(path=file, module=run.model, optimizer=run.optimizer)
    return file.getvalue()


def load(run, content):
    run.engine.load_checkpoint(path=io.BytesIO(content), module=run.model, optimizer=run.optimizer)


def test_a_checkpoint_loads_after_going_back_with_batches_fetched_ahead():
    run = Counting()
    start, batches = saved(run), ahead(run.loader, 3)
    x = next(batches)
    load(run, start)
    run.step(x)
    load(resumed := Counting(), saved(run))
    assert resumed.engine.steps == 1


def test_the_checkpoint_of_a_copy_loads():
    run = Counting()
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer), {id(run): run})
    run.step(next(ahead(run.loader)))
    load(resumed := Counting(), saved(run))
    assert resumed.engine.steps == 1


def test_the_optimizer_s_state_holds_the_budget_and_counts_once():
    first, second = trained(), trained(0)
    for _ in range(2):
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        load(second, saved(first))
    assert second.engine.get_epsilon(1e-5) == first.engine.get_epsilon(1e-5) > 0


def test_an_older_state_keeps_the_later_steps():
    run = trained()
    early = run.optimizer.state_dict()
    run.train(run.loader)
    run.optimizer.load_state_dict(early)
    assert trained(state=run.optimizer.state_dict()).engine.steps == 18


def test_forks_share_their_past_and_add_their_own_steps():
    root = trained().optimizer.state_dict()
    left, right = trained(1, root), trained(2, root)
    load(left, saved(right))
    assert left.engine.steps == 6 + 6 + 12


def test_a_longer_but_noisier_run_does_not_lower_epsilon():
    run = trained()
    before = run.engine.get_epsilon(1e-5)
    load(run, saved(trained(2, noise_multiplier=5.0)))
    assert run.engine.get_epsilon(1e-5) > before


@pytest.mark.parametrize("accountant_first", [True, False])
def test_the_accountant_s_state_beside_the_optimizer_s(accountant_first):
    run = trained()
    for steps in 12, 18:
        later = trained(0)
        pairs = [(later.engine.accountant, run.engine.accountant), (later.optimizer, run.optimizer)]
        for target, source in pairs if accountant_first else pairs[::-1]:
            target.load_state_dict(source.state_dict())
        later.train(later.loader)
        assert (later.engine.steps, later.doubts) == (steps, [])
        run = later


def test_two_runs_resumed_by_the_accountant_alone_share_their_past():
    root, left, right = trained(), trained(0), trained(0)
    for run in left, right:
        run.engine.accountant.load_state_dict(root.engine.accountant.state_dict())
    right.train(right.loader)
    load(left, saved(right))
    assert left.engine.steps == 12


def test_a_plain_optimizer_carries_the_budget_to_make_private():
    run, engine = trained(), PrivacyEngine()
    net = torch.nn.Linear(60, 1, bias=False)
    plain = lsops.optim.LSSGD(net.parameters())
    plain.load_state_dict(run.optimizer.state_dict())
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0}
    engine.make_private(
        module=net, optimizer=plain, data_loader=DataLoader(run.data, 10), **options
    )
    assert engine.steps == 6


def test_the_inner_optimizer_can_load_the_state():
    later = trained(0)
    later.inner.load_state_dict(trained().optimizer.state_dict())
    assert later.engine.steps == 6


def test_a_tool_may_keep_only_the_state_and_the_groups():
    state = trained().optimizer.state_dict()
    assert trained(0, {key: state[key] for key in ("state", "param_groups")}).engine.steps == 6


def test_a_file_that_the_script_wrote_with_opacus_s_keys_counts_once():
    checkpoint, file, later = torch.load(io.BytesIO(saved(trained()))), io.BytesIO(), trained(0)
    del checkpoint["lsops"]
    torch.save(checkpoint, file)
    load(later, file.getvalue())
    assert later.engine.steps == 6


def test_such_a_file_keeps_the_ids_and_doubts_beside_steps_by_hand():
    run, file, later = trained(), io.BytesIO(), trained(0)
    checkpoint = torch.load(io.BytesIO(saved(run)))
    del checkpoint["lsops"]
    spent = checkpoint["privacy_accountant_state_dict"]
    spent["history"].append((2.0, 0.5, 3))
    spent["account"]["doubts"].append("a reason")
    torch.save(checkpoint, file)
    load(later, file.getvalue())
    assert (later.engine.steps, later.engine.report(1e-5).doubts) == (9, ("a reason",))


def test_a_shortened_history_is_a_doubt_in_the_optimizer_s_state_too():
    run = trained()
    run.engine.accountant.history.clear()
    assert "steps were removed" in trained(0, run.optimizer.state_dict()).doubts[0]


def test_a_version_1_optimizer_state_alone_draws_a_doubt():
    state = trained().optimizer.state_dict()
    del state["privacy"]["account"], state["param_groups"][0]["privacy_account"]
    state["privacy"]["format_version"] = 1
    assert "does not hold the budget" in trained(0, state).doubts[0]


@pytest.mark.parametrize("poisson", [True, False])
def test_a_whole_copy_goes_on_and_merges_back(poisson):
    run = trained(poisson_sampling=poisson)
    run.optimizer.zero_grad()
    twin = copy.deepcopy(run)
    with no_warnings():
        twin.train(twin.loader)
        run.train(run.loader)
    assert (twin.engine.steps, twin.doubts) == (12, [])
    run.optimizer.load_state_dict(twin.optimizer.state_dict())
    assert (run.engine.steps, run.doubts) == (18, [])


def interrupted(action, seen, package="lsops."):
    """Run ``action`` with a Ctrl-C at its first line that is not in ``seen``. Say if one came."""

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(package):
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in seen:
            seen.add((frame.f_code, frame.f_lineno))
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.filterwarnings("ignore")
def test_ctrl_c_at_any_line_of_a_step_loses_no_count_and_training_goes_on():
    run, seen, is_interrupted = trained(size=8, batch=4), set(), True
    while is_interrupted:
        run.optimizer.zero_grad()
        batches = iter(run.loader)
        run.backward(next(batches))
        steps, weight = run.engine.steps, run.net.weight.detach().clone()
        with torch.enable_grad():  # the interrupt may come as no_grad is left
            is_interrupted = interrupted(run.optimizer.step, seen)
        assert run.engine.steps - steps in ({0, 1} if torch.equal(weight, run.net.weight) else {1})
        run.step(next(batches))
    assert len(seen) > 100
    assert (run.most_uses, run.doubts) == (1, [])
    assert trained(0, run.optimizer.state_dict(), size=8, batch=4).engine.steps == run.engine.steps


@pytest.mark.filterwarnings("ignore")
def test_a_part_is_not_added_twice_when_its_step_is_interrupted_and_called_again():
    run, seen, is_interrupted = Counting(size=4, batch=4), set(), True
    while is_interrupted:
        first, second = next(iter(run.loader)).split(2)
        run.optimizer.load_state_dict(run.optimizer.state_dict())  # forgets the last attempt
        run.optimizer.signal_skip_step(True)
        run.step(first)
        run.optimizer.zero_grad()
        run.backward(second)
        with torch.enable_grad():
            is_interrupted = interrupted(run.optimizer.step, seen, "lsops.privacy._clip")
        with contextlib.suppress(ValueError):
            run.optimizer.step()
    assert run.most_uses == 1
