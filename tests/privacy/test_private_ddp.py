"""Two gloo processes on loopback. They run once, and the tests read what they found."""

import subprocess
import sys

import ddp_worker
import exit_worker
import pytest
import torch
from private_support import dataset, setup, train, weights
from scipy import stats
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lsops import NoiseStream
from processes import loopback_environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    command = [sys.executable, "-W", "ignore", ddp_worker.__file__, directory]
    subprocess.run(command, env=loopback_environment(), check=True, timeout=600)
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


def test_a_rank_may_end_right_after_a_collective(tmp_path):
    command = [sys.executable, "-W", "ignore", exit_worker.__file__, tmp_path / "store"]
    done = subprocess.run(command, env=loopback_environment(), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("case", ddp_worker.PARITY)
def test_20_steps_without_noise_equal_opacus(ranks, case):
    (ours, theirs), (other, _) = (rank["parity"][case] for rank in ranks)
    assert torch.equal(ours, other)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", ddp_worker.NOISE)
def test_ranks_with_one_seed_share_one_rank_s_noise(ranks, case):
    draws, other = (rank["noise"][case] for rank in ranks)
    assert torch.equal(draws, other)
    assert stats.kstest(draws.flatten(), "laplace" if case == "laplace" else "norm").pvalue > 1e-3
    assert draws.corrcoef()[0, 1].abs() < 4 / draws.shape[1] ** 0.5


def test_ranks_with_one_seed_sample_their_own_shares_independently(ranks):
    masks = torch.zeros(2, 2, 2000)  # rank, step, place in the rank's share
    for rank, results in enumerate(ranks):
        for step, batch in enumerate(results["masks"]):
            assert {index % 2 for index in batch} == {rank}
            masks[rank, step, torch.tensor(batch) // 2] = 1
    assert stats.binomtest(int(masks.sum()), 8000, 0.5).pvalue > 1e-3
    assert masks.view(4, -1).corrcoef().triu(1).abs().max() < 4 / 2000**0.5


@pytest.mark.parametrize("case", ddp_worker.UNEVEN)
@pytest.mark.filterwarnings("ignore:.*epsilon does not hold")
def test_empty_and_uneven_batches_give_one_process_s_steps(ranks, case):
    first, second = (rank["uneven"][case] for rank in ranks)
    pairs = list(zip(first["batches"], second["batches"], strict=True))
    assert {(True, False), (False, True)} <= {(bool(a), bool(b)) for a, b in pairs}
    assert first["steps"] == second["steps"] == len(pairs) == 20
    assert torch.equal(first["weights"], second["weights"])
    assert first["synchronizes_again"]

    loader = DataLoader(dataset(), batch_size=2)
    alone = setup(loader=loader, noise=NoiseStream(0), **ddp_worker.UNEVEN[case])
    train(alone, (dataset()[a + b] for a, b in pairs))
    assert_close(first["weights"], weights(alone), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["FSDP", "static_graph", "subgroup", "DistributedSampler", "in DDP first"]
)
def test_what_cannot_be_done_is_named(ranks, name):
    assert all(name in rank["refusals"][name] for rank in ranks)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("split", "datasets differ"),
        ("order", "datasets differ"),
        ("augmented order", "datasets differ"),
        ("augmented", "accepted"),
        ("pictures", "datasets differ"),
        ("length", "datasets differ"),
        ("batch", "the same batch size"),
        ("noise", "the same noise_multiplier"),
        ("seed", "DistributedSampler"),
        ("rank", "DistributedSampler"),
    ],
)
def test_ranks_that_disagree_are_both_refused(ranks, case, message):
    assert all(message in rank["differences"][case] for rank in ranks)


def test_the_ranks_count_one_run(ranks):
    assert [(rank["accounts"]["resumed"], rank["accounts"]["sound"]) for rank in ranks] == [
        (5, [])
    ] * 2


def test_one_rank_s_doubt_reaches_the_other(ranks):
    first, second = (" ".join(rank["accounts"]["doubts"]) for rank in ranks)
    assert "another rank has a doubt" in first
    assert "other rows than a new batch" in second
    (first,), (second,) = (rank["accounts"]["flagged"] for rank in ranks)
    assert "another rank has a doubt" in first
    assert "a device knows" in second


def test_a_checkpoint_goes_from_fsdp_to_ddp_and_on_to_one_process(ranks):
    found, run = ranks[0]["wrappers"], setup()
    assert torch.equal(found["loaded"], found["saved"])
    run.engine.load_checkpoint(path=found["path"], module=run.model, optimizer=run.optimizer)
    assert torch.equal(weights(run), found["last"])
    assert run.engine.steps == 10
