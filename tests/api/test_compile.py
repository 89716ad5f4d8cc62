"""The operators under opcheck, torch.compile and torch.export."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lsops
import reference
from lsops._ops import scalar

ops = torch.ops.lsops


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


LIST_OPS = ["smooth_", "clip_sum_", "add_noise_", "sgd_step_", "adam_step_", "private_step_"]


@pytest.mark.parametrize("name", LIST_OPS)
def test_no_cuda_graph_may_freeze_a_list_operators_numbers(name):
    assert torch.Tag.cudagraph_unsafe in getattr(ops, name).default.tags
    assert torch.Tag.cudagraph_unsafe not in ops.solve.default.tags


@pytest.mark.parametrize("name", ["solve", *LIST_OPS])
def test_opcheck(device, name):
    def pair(*batch):
        return [torch.randn(*batch, 40, device=device), torch.randn(*batch, 2, 3, device=device)]

    stream, half = lsops.NoiseStream(0, device=device).state, scalar(0.5)
    squares, steps = [x.square() for x in pair()], [torch.tensor(0.0), torch.tensor(3.0)]
    arguments = {
        "solve": (torch.randn(3, 50, device=device).T.requires_grad_(), 2.0, 2, 0),
        "smooth_": (pair(), half),
        "clip_sum_": (pair(), pair(3), half),
        "add_noise_": (pair(), stream, half),
        "sgd_step_": (pair(), pair(), pair(), half, half, half),
        "adam_step_": (pair(), pair(), pair(), squares, [], steps, *[half] * 5),
        "private_step_": (pair(), pair(3), pair(), pair(), stream, *[half] * 5),
    }[name]
    keywords = {"stream": stream, "noise_scale": half, "noisy_grads": pair()}
    results = torch.library.opcheck(
        getattr(ops, name).default, arguments, keywords if name == "adam_step_" else None
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_solve_in_one_graph_with_its_gradient(device):
    x = torch.randn(4, 60, device=device, requires_grad=True)
    weights = torch.randn_like(x)
    result = torch.compile(lambda v: lsops.solve(v, 2, order=2), fullgraph=True)(x)
    reference.assert_solves(result, x, 2, 2)
    reference.assert_solves(torch.autograd.grad(result, x, weights)[0], weights, 2, 2)


def test_solve_with_changing_sigma_length_and_out():
    solve = torch.compile(
        lambda v, s, out: lsops.solve(v, s, out=out), fullgraph=True, backend="aot_eager"
    )
    for n, sigma in [(40, 1.0), (50, 2.0), (60, 3.0)]:
        x, out = torch.randn(2, n)
        solve(x, sigma, out)
        reference.assert_solves(out, x, sigma)


class Smooth(torch.nn.Module):
    def forward(self, x):
        return lsops.solve(x, 3.0)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    shapes = ({1: torch.export.Dim("n")},)
    program = torch.export.export(
        Smooth(), (torch.randn(2, 9),), dynamic_shapes=shapes, strict=strict
    )
    x = torch.randn(2, 77)
    reference.assert_solves(program.module()(x), x, 3)


def test_tracing_real_tensors_records_the_operator():
    x = torch.randn(77)
    reference.assert_solves(make_fx(Smooth())(torch.randn(77))(x), x, 3)


@pytest.mark.slow
def test_compiled_draws_advance_the_stream(device):
    stream, twin = (lsops.NoiseStream(0, device=device) for _ in range(2))
    draw = torch.compile(lambda: (stream.normal(50), stream.normal(50)), fullgraph=True)
    for found in (*draw(), *draw()):
        assert torch.equal(found, twin.normal(50))


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("optimizer_class", "options", "backend"),
    [(lsops.optim.LSSGD, {"momentum": 0.9}, "inductor"), (lsops.optim.LSAdam, {}, "eager")],
)
@pytest.mark.slow
def test_a_compiled_training_step_follows_lr_and_sigma(
    device, optimizer_class, options, backend, as_tensor
):
    def train(model, wrap):
        optimizer = optimizer_class(model.parameters(), **options)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        graphs, number = [], torch.tensor if as_tensor else float
        for k in range(8):
            optimizer.param_groups[0].update(lr=number(0.1 / (k + 1)), sigma=number(k + 0.5))
            step(torch.arange(18.0, device=device).view(3, 6).sin())
            graphs.append(counter.frame_count)
        return graphs

    counter = CompileCounterWithBackend(backend)
    model = torch.nn.Linear(6, 9, device=device)
    twin = copy.deepcopy(model)
    train(twin, lambda step: step)
    graphs = train(model, torch.compile(backend=counter))
    assert_close(model.state_dict(), twin.state_dict())
    assert 0 < graphs[2] == graphs[-1]


def test_a_whole_step_compiles_to_one_graph():
    param = torch.nn.Parameter(torch.zeros(50))
    param.grad = torch.randn(50)
    optimizer = lsops.optim.LSSGD([param], lr=1.0)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def smooth_twice():
        lsops.smooth_grad_([param], 2.0)
        optimizer.step()

    expected = -reference.smoothed(reference.smoothed(param.grad, 2), 1)
    smooth_twice()
    assert_close(param.detach(), expected.float())
