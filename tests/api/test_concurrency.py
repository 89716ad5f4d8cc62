"""Forks, DataLoader workers, Python threads and ranks."""

import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import lsops
import reference
from lsops import _cpu
from lsops._ops import scalar

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_a_forked_child_works_and_draws_its_own_noise(set_threads):
    set_threads(2)
    x, stream = torch.randn(200_000).numpy(), lsops.NoiseStream()
    expected = lsops.solve(x)  # starts the threads that the child will lack
    state = stream.state
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def child():
        torch.ops.lsops.add_noise_([draws := torch.zeros(4)], state, scalar(1))
        sender.send((bool((lsops.solve(x) == expected).all()), draws.tolist()))

    process = context.Process(target=child, daemon=True)
    process.start()
    assert receiver.poll(60), "the child hangs"
    solved, draws = receiver.recv()
    process.join()
    assert solved
    assert draws != stream.normal(4).tolist()


class SmoothNoise(torch.utils.data.Dataset):
    stream = lsops.NoiseStream()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return lsops.solve(self.stream.normal(100_000))[:4]


def test_data_loader_workers_share_no_draws():
    options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(SmoothNoise(), **options)
    assert len(torch.cat([*loader, *loader]).unique(dim=0)) == 8


def test_python_threads_share_a_stream_but_no_draws():
    stream, twin = lsops.NoiseStream(0), lsops.NoiseStream(0)
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: stream.normal(4000)[0].item(), range(200)))
    assert sorted(draws) == sorted(twin.normal(4000)[0].item() for _ in range(200))


def test_python_threads_solve_at_once():
    x = torch.randn(70_000)

    def solve(k):
        return lsops.solve(x, k, order=1 + k % 3)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(solve, range(24)), map(solve, range(24))))


def train(model, optimizer_class, x):
    optimizer = optimizer_class(model.parameters(), lr=0.1, sigma=2)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def check_ddp(rank):
    torch.manual_seed(0)
    x = torch.randn(2, 5, 6, dtype=torch.float64)
    for optimizer_class in (lsops.optim.LSSGD, lsops.optim.LSAdam):
        model = torch.nn.Linear(6, 9).double()
        expected = train(copy.deepcopy(model), optimizer_class, x)
        replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        torch.testing.assert_close(train(replica, optimizer_class, x[rank]), expected)


def check_streams_differ():
    draws = [torch.empty(4), torch.empty(4)]
    dist.all_gather(draws, lsops.NoiseStream(0).normal(4))
    assert not torch.equal(*draws)


def check_shards_are_refused():
    shard = distribute_tensor(torch.ones(8), init_device_mesh("cpu", (2,)), [Shard(0)])
    for call in (
        lambda: lsops.solve(shard),
        lambda: _cpu.smooth([shard], 1.0, 1, True),
        lambda: torch.ops.lsops.smooth_([shard], scalar(1)),
        lambda: torch.ops.lsops.solve(shard, 1.0),
    ):
        with pytest.raises((TypeError, RuntimeError), match=r"DTensor|sharding"):
            call()
    reference.assert_solves(shard.to_local(), torch.ones(4), 0)


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    check_ddp(rank)
    check_streams_differ()
    check_shards_are_refused()
    dist.barrier()
    dist.destroy_process_group()
    store.with_name(f"rank{rank}").touch()


@pytest.mark.slow
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
    assert len(list(tmp_path.glob("rank*"))) == 2
