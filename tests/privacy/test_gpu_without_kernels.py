"""A build without nvcc, and a device that lacks float64 too, give what the CPU gives."""

import contextlib
import copy
import warnings

import pytest
import torch
from one_pass_support import Net, clipped, private
from run_support import flat, start
from torch import nn
from torch.utils.data import TensorDataset

import lsops
from conftest import on_stand_in_gpu
from lsops.optim import LSSGD, LSAdamW

pytestmark = on_stand_in_gpu


@pytest.fixture(autouse=True, params=["no nvcc", "no float64"])
def bare(request):
    """Each test must be told exactly once."""
    import stand_in_gpu

    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_in_gpu.without_kernels())
        if request.param == "no float64":
            stack.enter_context(stand_in_gpu.without_float64())
        seen = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield
    assert sum("torch's operators" in str(each.message) for each in seen) == 1


def tagger():
    def forward(m, ids):
        h = m.norm(m.wide(m.table(ids)).tanh())
        return (m.conv(h.mT).mT @ m.table.weight.T).mean(1)

    parts = {"wide": nn.Linear(16, 16), "norm": nn.LayerNorm(16), "conv": nn.Conv1d(16, 16, 1)}
    return Net(forward, table=nn.Embedding(20, 16), **parts)


@pytest.mark.parametrize(
    ("optimizer", "plan"),
    [
        (torch.optim.Adam, {"monitor": True}),
        (lambda p, lr: LSSGD(p, lr, 0.9, order=2), {"correlation": 2}),
        (lambda p, lr: LSAdamW(p, lr, amsgrad=True), {"max_grad_norm": [0.1] * 7}),
        (LSSGD, {"mechanism": "laplace", "strategy": "smooth_then_noise"}),
        (LSSGD, {"options": {"part_size": 1}}),
    ],
)
def test_a_run_takes_the_cpu_s_steps(optimizer, plan):
    data, model = TensorDataset(torch.randint(20, (40, 3)), torch.randint(20, (40,))), tagger()
    found = []
    for device in "cpu", "cuda":
        own = copy.deepcopy(model).to(device)
        options = {"noise": lsops.NoiseStream(1), **plan.get("options", {})}
        run, *_ = start(own, optimizer, data, steps=4, **{**plan, "options": options})
        assert list(run) == [1, 2, 3, 4]
        found.append(flat(own.cpu()) - flat(model))
    assert (found[1] - found[0]).norm() < 1e-3 * found[0].norm()


def test_the_engine_gives_the_cpu_s_sum():
    model, ids = tagger(), torch.randint(20, (5, 3))
    expected = clipped(private(copy.deepcopy(model)), [ids])
    assert (clipped(private(model.cuda()), [ids.cuda()]) - expected).norm() < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 3},
        {"sigma": 3, "order": 3, "boundary": "reflect", "dim": 1},
        {"sigma": [0, 1, 5], "dim": (1, 2)},
    ],
)
def test_solve_and_its_derivative(options):
    x = torch.randn(3, 11, 13)
    on_device = x.cuda().requires_grad_()
    found = lsops.solve(on_device, **options)
    found.backward(x.cuda())
    for result in found.detach(), on_device.grad:
        torch.testing.assert_close(result.cpu(), lsops.solve(x, **options))


def test_the_noise_is_chacha20_s_and_moves_on():
    streams = [lsops.NoiseStream(7, device=device) for device in ("cpu", "cuda")]
    for _ in range(2):
        expected, found = (stream.normal(1000, 2.0).cpu() for stream in streams)
        assert torch.equal(found, expected)
