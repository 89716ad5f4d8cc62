"""What only a real GPU can show: streams, graphs, devices and very large tensors."""

import pytest
import torch

import lsops
import reference
from conftest import needs_gpu
from lsops._ops import scalar

pytestmark = needs_gpu

SIZES = [10, 4097, 50_000]
FILTERS = [(1.0, 1), (1e5, 1), (1.0, 2)]


def optimizer_with_step(private, sigma, order, gradients=1.0):
    """Parameters, and a function that steps them on gradients that never move in memory."""
    params = [torch.nn.Parameter(torch.zeros(n, device="cuda")) for n in SIZES]
    samples = [gradients * torch.arange(4.0 * n, device="cuda").sin().view(4, n) for n in SIZES]
    options = {"lr": 0.1, "momentum": 0.5 if gradients else 0, "sigma": sigma, "order": order}
    if private:
        privacy = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 4}
        noise = lsops.NoiseStream(3, device="cuda")
        optimizer = lsops.privacy.DPLSSGD(params, **options, **privacy, noise=noise)
    else:
        optimizer = lsops.optim.LSSGD(params, **options)

    def step():
        optimizer.zero_grad()
        for param, sample in zip(params, samples, strict=True):
            if private:
                param.grad_sample = sample.view_as(sample)
            else:
                param.grad = sample[0]
        optimizer.step()

    return params, step


def captured(step):
    """A graph of the second step."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
def test_replays_equal_eager_steps(private, sigma, order):
    eager, eager_step = optimizer_with_step(private, sigma, order)
    replayed, step = optimizer_with_step(private, sigma, order)
    graph = captured(step)
    eager_step()
    for _ in range(3):
        eager_step()
        graph.replay()
    assert all(map(torch.equal, eager, replayed))


def test_each_replay_draws_fresh_noise():
    params, step = optimizer_with_step(True, 0.0, 1, gradients=0.0)
    graph, updates = captured(step), []
    for _ in range(2):
        params[-1].detach().zero_()
        graph.replay()
        updates.append(params[-1].detach().clone())
    assert updates[0].std().item() == pytest.approx(0.1 / 4, rel=0.03)
    assert torch.corrcoef(torch.stack(updates))[0, 1].abs() < 0.03


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(("sigma", "order"), FILTERS)
def test_a_step_returns_while_the_gpu_is_busy(private, sigma, order):
    _, step = optimizer_with_step(private, sigma, order)
    for _ in range(2):  # loading a kernel and growing torch's cache may wait
        step()
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)  # cycles
    busy = torch.cuda.current_stream().record_event()
    step()
    assert not busy.query()
    torch.cuda.synchronize()


@pytest.mark.parametrize(("sigma", "order"), FILTERS)
def test_work_waits_its_turn_on_the_current_stream(sigma, order):
    values, x = torch.randn(50_000, device="cuda"), torch.zeros(50_000, device="cuda")
    lsops.solve(x, sigma, order=order)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = lsops.solve(x.copy_(values), sigma, order=order)
    torch.cuda.synchronize()
    reference.assert_solves(result, values, sigma, order)


def test_two_cuda_streams_never_share_draws():
    noise, sides = lsops.NoiseStream(1, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    draws = []
    for i in range(200):
        with torch.cuda.stream(sides[i % 2]):
            draws.append(noise.normal(16))
    torch.cuda.synchronize()
    assert len(torch.stack(draws).unique(dim=0)) == 200
    assert noise.state_dict()["position"] == 200


@pytest.mark.parametrize("kind", ["normal", "laplace"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_seed_draws_the_same_noise_on_the_cpu_and_the_first_gpu(kind, dtype):
    on_cpu, on_gpu = (
        getattr(lsops.NoiseStream(5, device=device), kind)(1 << 20, dtype=dtype).cpu()
        for device in ("cpu", "cuda:0")
    )
    bound = reference.tolerance(dtype, sigma=1)
    torch.testing.assert_close(on_gpu, on_cpu, rtol=bound, atol=bound)


@pytest.mark.parametrize(("sigma", "order"), FILTERS)
def test_a_thousand_repeats_have_the_same_bits(sigma, order):
    x, total = torch.randn(16, 1 << 16, device="cuda"), torch.empty(1 << 16, device="cuda")

    def results():
        torch.ops.lsops.clip_sum_([total], [x], scalar(1), "gaussian", False)
        rows = x.view(1024, -1)
        solved = [lsops.solve(y, sigma, order=order, dim=0) for y in (rows, x.view(-1), total)]
        return torch.cat([y.view(-1) for y in solved])

    first = results()
    assert all(torch.equal(results(), first) for _ in range(1000))


@pytest.mark.parametrize(("sigma", "order", "inner"), [(1.0, 1, 1), (1.0, 1, 16), (1.0, 2, 1)])
def test_more_than_2_to_the_31_elements(sigma, order, inner):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    period = torch.randn(1009, inner, device="cuda").half()
    x = period.repeat(2**31 // period.numel() + 2, 1)
    lsops.solve(x, sigma, order=order, dim=0, out=x)
    for result in (x[:1009], x[-1009:]):
        reference.assert_solves(result, period, sigma, order, dim=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second GPU")
def test_work_runs_on_the_tensors_gpu():
    x = torch.randn(9000, device="cuda:1")
    with torch.cuda.device(0):
        result = lsops.solve(x)
        assert torch.cuda.current_device() == 0
    reference.assert_solves(result, x, 1.0)


def test_mixed_devices_are_refused_before_anything_changes():
    noise, x = lsops.NoiseStream(1, device="cuda"), torch.zeros(4)
    with pytest.raises(ValueError, match="one device"):
        noise.normal(4, out=x)
    assert noise.state_dict()["position"] == 0
    assert not x.any()
