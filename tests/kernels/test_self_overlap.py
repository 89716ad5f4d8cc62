"""A tensor that overlaps itself is never written. Every other strided view still is."""

import itertools

import numpy as np
import pytest
import torch

import lsops
import reference
from lsops._ops import scalar

ops = torch.ops.lsops
ONE, HALF = scalar(1), scalar(0.5)


def adam_step(good, **lists):
    names = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "noisy_grads")
    numbers = dict.fromkeys(("lr", "sigma", "beta1", "beta2", "eps"), HALF)
    ops.adam_step_(**{name: [good()] for name in names} | lists, steps=[torch.ones(())], **numbers)


def private_step(params, sums):
    stream = lsops.NoiseStream(0, device=params.device).state
    ops.private_step_([params], [params.new_ones(2, 3, 4)], [sums], [], stream, *[ONE] * 4)


def solve_in_the_profiler(bad, good):
    with torch.profiler.profile():
        lsops.solve(good(), out=bad)


WRITERS = {
    "solve": lambda bad, good: lsops.solve(good(), out=bad),
    "solve, whole-ring FFT": lambda bad, good: lsops.solve(good(), 1e14, order=2, out=bad),
    "solve, through the dispatcher": solve_in_the_profiler,
    "normal": lambda bad, good: lsops.NoiseStream(device=bad.device).normal((3, 4), out=bad),
    "smooth_": lambda bad, good: ops.smooth_([good(), bad], ONE),
    "clip_sum_": lambda bad, good: ops.clip_sum_([bad], [good()[None]], ONE),
    "params": lambda bad, good: ops.sgd_step_([bad], [good()], [], ONE, ONE),
    "momentum": lambda bad, good: ops.sgd_step_([good()], [good()], [bad], ONE, ONE, HALF),
    "private params": lambda bad, good: private_step(bad, good()),
    "private sums": lambda bad, good: private_step(good(), bad),
    **{
        f"Adam's {name}": lambda bad, good, name=name: adam_step(good, **{name: [bad]})
        for name in ("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "noisy_grads")
    },
}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_unfolded_view_is_refused(device, writer):
    memory = torch.arange(8.0, device=device)
    with pytest.raises(ValueError, match="overlaps itself"):
        WRITERS[writer](memory.unfold(0, 4, 2), lambda: torch.rand(3, 4, device=device))
    assert memory.tolist() == list(range(8))


def test_an_unfolded_view_may_be_read(device):
    x = torch.randn(8, device=device).unfold(0, 4, 2)
    param = torch.zeros(3, 4, device=device)
    ops.sgd_step_([param], [x], [], ONE, ONE)
    reference.assert_solves(-param.flatten(), x.flatten(), 1)


def test_exactly_the_views_that_overlap_are_refused():
    shape, refused = (3, 2, 3), 0
    for strides in itertools.product(range(9), repeat=3):
        places = torch.arange(50).as_strided(shape, strides)
        x, out = torch.randn(shape), torch.zeros(50).as_strided(shape, strides)
        if len(places.unique()) == x.numel():
            reference.assert_solves(lsops.solve(x, out=out), x, 1)
        else:
            refused += 1
            with pytest.raises(ValueError, match=r"out is .* overlaps itself"):
                lsops.solve(x, out=out)
    assert 0 < refused < 9**3


@pytest.mark.parametrize("strides", [(16, 8), (-16, 8), (0, 8), (28, 8)])
def test_an_array_that_overlaps_itself_is_refused(strides):
    memory = np.zeros(30)
    out = np.lib.stride_tricks.as_strided(memory[10:], (3, 4), strides)
    with pytest.raises(ValueError, match="overlaps itself"):
        lsops.solve(np.ones((3, 4)), out=out)
    assert not memory.any()


def test_channels_last_tensors_that_share_memory_are_refused(device):
    memory = torch.ones(4, 3, 3, 5, device=device).permute(0, 3, 1, 2)
    with pytest.raises(ValueError, match="overlap in memory"):
        ops.smooth_([memory[:3], memory[2:]], ONE)


def test_weights_that_are_tied_by_their_memory_get_a_cure_that_works():
    first = torch.nn.Parameter(torch.zeros(4, 6))
    second = torch.nn.Parameter(first.T)
    first.grad, second.grad = torch.ones(4, 6), torch.ones(6, 4)
    with pytest.raises(ValueError, match="different param groups"):
        lsops.optim.LSSGD([first, second], lr=1).step()
    lsops.optim.LSSGD([{"params": first}, {"params": second}], lr=1).step()
    torch.testing.assert_close(first.detach(), torch.full((4, 6), -2.0))
