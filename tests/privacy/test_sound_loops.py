"""Loops that keep the guarantee draw no doubt, warning or error, and each release counts once."""

import copy
import itertools
import queue
import threading

import pytest
import torch
from counting import MODES, Counting, ahead, no_warnings

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def epochs(loader, count=2):
    return itertools.chain.from_iterable(itertools.repeat(loader, count))


def evaluate(run, batches, with_grad=False):
    with torch.set_grad_enabled(with_grad):
        for x in batches:
            run.forward(x)


@loop
def plain(run, loader):
    run.train(epochs(loader))


@loop
def one_ahead(run, loader):
    for _ in range(2):
        run.train(ahead(loader))


@loop
def three_ahead(run, loader):
    for _ in range(2):
        run.train(ahead(loader, 3))


@loop
def one_ahead_across_epochs(run, loader):
    run.train(ahead(epochs(loader)))


@loop
def three_ahead_across_epochs(run, loader):
    run.train(ahead(epochs(loader), 3))


@loop
def an_epoch_as_a_list(run, loader):
    for _ in range(2):
        run.train(list(loader))


@loop
def all_epochs_as_a_list(run, loader):
    run.train(list(epochs(run.loader)))


@loop
def a_list_and_a_kept_iterator(run, loader):
    for _ in range(2):
        batches, other = list(loader), iter(run.loader)
        run.step(batches[0])
        next(other)
        run.train(batches[1:])


@loop
def evaluation_around_epochs(run, loader):
    for with_grad in False, True, False:
        evaluate(run, loader, with_grad)
        run.train(loader)


@loop
def evaluation_within_epochs(run, loader):
    for index, x in enumerate(epochs(loader)):
        if index % 4 == 0:
            evaluate(run, run.loader, index % 8 == 0)
        run.step(x)
        if index % 5 == 0:
            evaluate(run, loader)


@loop
def evaluation_before_the_step(run, loader):
    for x in epochs(loader):
        run.optimizer.zero_grad()
        run.backward(x)
        evaluate(run, [x, run.data[:3]])
        run.optimizer.step()


@loop
def peeks(run, loader):
    next(iter(loader))
    for index, x in enumerate(itertools.islice(epochs(loader), 60)):
        if index in (2, 5, 9):
            next(iter(run.loader))
        run.step(x)


@loop
def a_new_iterator_for_each_step(run, loader):
    for _ in range(12):
        run.step(next(iter(run.loader)))


@loop
def early_breaks(run, loader):
    for lead in 0, 1, 2, 0:
        released = len(run.releases)
        for x in ahead(loader, lead):
            run.step(x)
            if len(run.releases) == released + 2:
                break


@loop
def a_break_before_the_last_batch(run, loader):
    for _ in range(3):
        released = len(run.releases)
        for x in loader:
            run.step(x)
            if len(run.releases) == released + 3:
                break


@loop
def skipped_batches(run, loader):
    for lead in 0, 1, 2:
        run.train(x for index, x in enumerate(ahead(run.loader, lead)) if index % 3 != lead)


@loop
def a_backward_that_is_thrown_away(run, loader):
    for index, x in enumerate(epochs(run.loader)):
        run.optimizer.zero_grad()
        run.backward(x)
        if index % 3:
            run.optimizer.step()


@loop
def the_model_s_zero_grad(run, loader):
    for index, x in enumerate(epochs(loader)):
        run.backward(x)
        run.optimizer.step()
        (run.net if index % 2 else run.model).zero_grad()


@loop
def closures(run, loader):
    for x in epochs(loader):
        run.optimizer.step(lambda x=x: (run.optimizer.zero_grad(), run.backward(x)))


@loop
def split_by_hand(run, loader):
    for x in ahead(epochs(run.loader)):
        run.step_in_parts(x.split(4))


@loop
def copies_of_the_model(run, loader):
    for x in loader:
        run.step(x)
        with torch.no_grad():
            copy.deepcopy(run.model)(x)


@loop
def saving_at_each_step(run, loader):
    for x in loader:
        run.step(x)
        run.optimizer.state_dict()


@loop
def one_buffer_for_all_batches(run, loader):
    buffer = next(iter(run.loader))
    for x in epochs(run.loader):
        run.step(buffer.resize_(x.shape).copy_(x))


@loop
def a_prefetching_thread(run, loader):
    batches = queue.Queue(2)
    source = itertools.chain(epochs(loader), [None])
    thread = threading.Thread(target=lambda: list(map(batches.put, source)), daemon=True)
    thread.start()
    while (x := batches.get()) is not None:
        run.step(x)
    thread.join()


@loop
def batches_out_of_order(run, loader):
    run.train(reversed(list(run.loader)))


@loop
def fetching_further_ahead_than_at_first(run, loader):
    batches = iter(loader)
    run.step(next(batches))
    run.train(ahead(batches, 2))


@loop
def the_old_loader_after_a_second_make_private(run, loader):
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "loss_reduction": "sum"}
    run.model, run.optimizer, _ = run.engine.make_private(
        module=run.model,
        optimizer=run.optimizer,
        data_loader=run.loader,
        grad_sample_mode=run.mode,
        expected_batch_size=1,
        **options,
    )
    run.optimizer.attach_step_hook(run.note_release)
    run.train(run.loader)


@loop
def a_wrapping_optimizer(run, loader):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):
            super().__init__(optimizer.params, {})
            self.optimizer = optimizer

        def step(self):
            self.optimizer.step()

    wrapper = Wrapper(run.optimizer)
    for x in loader:
        run.optimizer.zero_grad()
        run.backward(x)
        wrapper.step()


def check(name, is_split=False, **options):
    run = Counting(**{"size": 24, "batch": 6, **options})
    with no_warnings():
        LOOPS[name](run, run.split_loader() if is_split else run.loader)
    del run.loader  # persistent workers take seconds to stop if the garbage collector does it
    assert run.doubts == []
    assert run.engine.steps == len(run.releases) > 0
    assert run.most_uses == 1
    assert {entry[0] for entry in run.engine.accountant.history} == {1.0}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"copies": True, "size": 10, "batch": 1},
        {"copies": True, "size": 6},
        {"copies": True, "poisson_sampling": False, "size": 25},
        {"is_split": True, "poisson_sampling": False},
        {"is_split": True, "copies": True},
    ],
    ids=["as_is", "often_empty", "one_batch", "fixed", "fixed_split", "split"],
)
def test_a_sound_loop(name, options):
    check(name, **options)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "one_pass"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_sound_loop_in_each_mode(name, mode):
    check(name, is_split=True, mode=mode, size=8, batch=2, seed=1)


@pytest.mark.parametrize(
    ("name", "persistent", "is_split"),
    [
        ("one_ahead_across_epochs", False, False),
        ("one_ahead_across_epochs", False, True),
        ("a_break_before_the_last_batch", True, True),
        ("evaluation_around_epochs", True, True),
        ("peeks", True, False),
    ],
)
def test_a_sound_loop_with_workers(name, persistent, is_split):
    check(name, is_split, loader={"num_workers": 1, "persistent_workers": persistent})


def test_fixed_batches_accumulate_when_only_some_are_copied():
    run = Counting(poisson_sampling=False)
    with no_warnings():
        for index, x in enumerate(run.loader):
            run.backward(x.clone() if index % 3 else x)  # as a random augmentation does
            if index % 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
    assert (run.engine.accountant.history, run.doubts) == ([(1.0, 1.0, 3)], [])


def test_whole_batches_after_a_break_between_split_ones():
    run = Counting(copies=True)
    for x in ahead(run.split_loader()):
        run.step(x)
        if run.releases:
            break
    with no_warnings():
        run.train(run.loader)
    assert (run.engine.steps, run.most_uses, run.doubts) == (7, 1, [])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_split", [False, True])
def test_batches_that_lose_their_mark_are_matched_by_size(is_split, mode):
    run = Counting(mode, size=12, batch=2)
    with no_warnings():
        for x in ahead(epochs(run.split_loader(2) if is_split else run.loader, 4)):
            run.step(torch.tensor(x.tolist()))
    twin = Counting(mode, size=12, batch=2)
    twin.train(epochs(twin.loader, 4))
    assert (run.engine.steps, run.doubts) == (24, [])
    assert not all(release.any() for release in twin.releases)
    for ours, theirs in zip(run.releases, twin.releases, strict=True):
        may_pass_for_a_stand_in = theirs.sum() == 1
        assert torch.equal(ours, theirs) or (may_pass_for_a_stand_in and not ours.any())
