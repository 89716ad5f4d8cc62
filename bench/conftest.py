"""How every contender is timed. They take turns, so that a slow spell does not fall on one."""

import time

import pytest
import torch

TURNS = 3
SECONDS = 0.3  # in each turn
GPU_CALLS_PER_ROUND = 20  # so that waiting for the device does not count


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--threads", type=int, default=2, help="CPU threads for every contender")


@pytest.fixture(scope="session")
def device(request):
    torch.set_num_threads(request.config.getoption("--threads"))
    torch.manual_seed(0)
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True, params=range(TURNS))
def turn(request):
    return request.param


@pytest.fixture
def timed(benchmark, device):
    """timed(work, contender, call, setup): `setup` runs before each call, off the clock."""

    def run(work, contender, call, setup=None):
        on_gpu = device.type == "cuda"
        calls = GPU_CALLS_PER_ROUND if on_gpu and setup is None else 1
        wait = torch.cuda.synchronize if on_gpu else lambda: None

        def prepare():
            if setup is not None:
                setup()
            wait()

        def round_():
            for _ in range(calls):
                call()
            wait()

        for _ in range(2):  # warm up, and learn how many rounds fit
            start = time.perf_counter()
            prepare()
            round_()
            rounds = min(max(int(SECONDS / (time.perf_counter() - start)), 3), 5000)
        benchmark.group = work
        benchmark.extra_info.update(contender=contender, calls=calls, device=device.type)
        benchmark.pedantic(round_, setup=prepare, rounds=rounds, warmup_rounds=rounds // 10)

    return run
