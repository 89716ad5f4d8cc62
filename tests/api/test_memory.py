"""Peak memory, and arrays of more than 2^31 elements."""

import functools
import re
from pathlib import Path

import pytest
import torch

import lsops
import reference
from lsops._ops import scalar
from lsops.optim._feed import Feed

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")


def reported_bytes(file, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(file).read_text())[1])


def extra_bytes(call):
    """How far the call raises the resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before = reported_bytes("/proc/self/status", "VmRSS")
    call()
    return reported_bytes("/proc/self/status", "VmHWM") - before


@pytest.mark.parametrize("method", ["thomas", "fft"])
@pytest.mark.parametrize("dim", [0, 1])
def test_no_axis_takes_a_hidden_copy(set_threads, dim, method):
    set_threads(2)
    x = torch.randn(4096, 4096)
    assert extra_bytes(x.clone) > 0.9 * x.nbytes, "the measure would miss a copy"
    assert extra_bytes(lambda: lsops.solve(x, dim=dim, method=method, out=x)) < x.nbytes / 4


@pytest.mark.parametrize("layerwise", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "AdamW from a clipped sum"])
def test_a_step_takes_no_copy(set_threads, kind, layout, layerwise):
    set_threads(2)
    # Each is large enough that malloc would take its copy from the system.
    params = [torch.ones(1024, 1024, 3, 3).to(memory_format=layout) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    if kind == "SGD":
        step = lsops.optim.LSSGD(params, momentum=0.9, layerwise=layerwise).step
    else:
        step = (optimizer := lsops.optim.LSAdamW(params, layerwise=layerwise)).step
    if kind == "AdamW from a clipped sum":
        sums = {param: torch.ones(param.shape) for param in params}
        feed = Feed(sums, 1 / 64, {params[0].device: lsops.NoiseStream().state}, noise_scale=1.0)
        step = functools.partial(optimizer.step_from, feed)
    assert extra_bytes(step) > params[0].nbytes, "the measure would miss the new state"
    assert extra_bytes(step) < params[0].nbytes / 8


@pytest.mark.parametrize("transposed", [False, True])
def test_a_private_step_takes_nothing_that_grows_with_the_batch(set_threads, transposed):
    set_threads(2)
    param = torch.nn.Parameter(torch.zeros(1024, 1024))
    privacy = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 32}
    optimizer = lsops.privacy.DPLSSGD([param], **privacy)
    samples = torch.randn(32, 1024, 1024)
    param.grad_sample = samples.mT if transposed else samples
    assert extra_bytes(optimizer.step) < (3 if transposed else 1.5) * param.nbytes


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    n = 2**31 + 70_001
    free = (
        torch.cuda.mem_get_info()[0]
        if device == "cuda"
        else reported_bytes("/proc/meminfo", "MemAvailable")
    )
    if free < 3 * n:
        pytest.skip("needs 7 GB of memory")
    x = torch.zeros(n, dtype=torch.bfloat16, device=device)
    places = torch.arange(-80_000, 1000, device=device)  # across 2^31, and round the end
    window = torch.randn(len(places), device=device).bfloat16()
    window[:100] = window[-100:] = 0
    x[places] = window
    lsops.solve(x, out=x)
    reference.assert_solves(x[places], window, 1)

    window = x[places]
    torch.ops.lsops.smooth_([x], scalar(2), 2)
    reference.assert_solves(x[places], window, 2, 2)
