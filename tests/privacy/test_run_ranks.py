"""A run under DDP and FSDP, on two and three gloo processes. They run once for all the tests."""

import subprocess
import sys

import pytest
import run_worker
import sharpening_support as sharp
import torch
from run_support import block_covariance, classify, definition, mlp, table
from run_worker import CASES, WRAPPERS
from scipy import stats
from torch.testing import assert_close

from processes import loopback_environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    command = [sys.executable, "-W", "ignore", run_worker.__file__, directory]
    subprocess.run(command, env=loopback_environment(), check=True, timeout=600)
    return directory


def read(directory, job):
    return [torch.load(file) for file in sorted(directory.glob(f"{job}.*.pt"))]


@pytest.fixture(
    params=[(job, wrapper) for job in ("two", "three") for wrapper in WRAPPERS], ids=str
)
def ranks(directory, request):
    job, wrapper = request.param
    return [rank[wrapper] for rank in read(directory, job)]


def test_a_model_that_works_images_singly_takes_one_pass_under_fsdp(directory):
    assert all(rank["images"] < 1e-6 for rank in read(directory, "two"))


def test_ranks_that_go_through_different_units_are_all_told_a_cure(directory):
    for rank in read(directory, "two"):
        message, steps = rank["layers"]
        assert "different sharded layers" in message
        assert steps == 2


@pytest.mark.parametrize("case", CASES)
def test_the_ranks_sum_is_the_definition(ranks, case):
    model, records, loss, collate, units, is_fast = CASES[case]()
    expected = definition(model.eval(), records, loss, 0.5, collate, units)
    for rank in ranks:
        assert_close(rank["sums"][case][0], [expected] * 2)
    assert max(rank["sums"][case][1] for rank in ranks) == (not is_fast)


def test_each_element_gets_its_noise_once(ranks):
    draws = ranks[0]["noise"]
    assert torch.equal(draws, ranks[1]["noise"])
    assert stats.kstest(draws.flatten(), "norm").pvalue > 1e-3
    assert len(draws.unique()) == draws.numel()


def test_a_block_uses_each_unit_once_over_all_ranks_and_has_its_noise(ranks):
    used, noise = ranks[0]["correlated"]
    assert_close(used.view(2, 3, 12).sum(1), torch.ones(2, 12).double())
    assert_close(noise.cov(), block_covariance([3, 3]), rtol=0.06, atol=0.15)


def test_a_sharpened_step_is_the_dense_definition(ranks, request):
    torch.manual_seed(0)
    model, data = sharp.cnn(), sharp.images(2, 7, 8)
    optimizer = sharp.spatial(model, data)
    expected = sharp.definition(model, optimizer, data, classify, 0.7)
    for rank in ranks:
        (fast, slow, white, noise), error = rank["sharpened"]
        pieces = sharp.filtered(sharp.filters(optimizer, model), sharp.by_parameter(model, white))
        assert_close(
            [fast, slow, noise], [expected, expected, torch.cat(pieces)], rtol=0, atol=1e-9
        )
        assert white.std() == pytest.approx(0.7, rel=0.05)
        if "fsdp" in request.node.name:
            assert "parameter 0 of group 0, of shape (6,): FSDP splits it" in error
        else:
            assert error is None


def test_all_ranks_get_the_statistics_of_one_process(ranks):
    exact, noisy = ranks[0]["monitored"]
    assert exact == pytest.approx(run_worker.monitored(None)[0])
    assert all(rank["monitored"] == [exact, noisy] for rank in ranks)


def test_a_shuffled_epoch_uses_each_unit_once_over_all_ranks(ranks):
    used = torch.stack(ranks[0]["shuffled"])
    assert_close(used.sum(0), torch.ones(13).double())
    assert used.sum(1).round().tolist() == [5, 5, 3]


@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
@pytest.mark.parametrize("loader", [*WRAPPERS, None])
@pytest.mark.parametrize("saver", WRAPPERS)
def test_three_ranks_checkpoint_resumes_on_two_or_one(directory, saver, loader, sampling):
    if loader is None:
        found = run_worker.resumed(directory / f"{saver}-{sampling}.pt", None, sampling)
    else:
        found = read(directory, "two")[1][saver, loader, sampling]
    assert_close(found, read(directory, "three")[0][saver, sampling], rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_what_one_rank_gets_wrong_is_an_error_on_all_and_changes_nothing(directory, wrapper):
    for rank in read(directory, "two"):
        (missing, different, plans), steps, is_unchanged = rank[wrapper]["errors"]
        assert "missing.pt" in missing
        assert "different checkpoints" in different
        assert "same plan" in plans
        assert (steps, is_unchanged) == (0, True)


def test_fsdp_in_bfloat16(directory):
    expected = definition(mlp(), table(10), classify, None)
    assert (read(directory, "two")[0]["half"] - expected).norm() < 0.03 * expected.norm()


def test_all_ranks_count_the_earlier_steps_that_one_shard_shows(directory):
    assert [rank["head"] for rank in read(directory, "two")] == [((1.5, 0.25, 3),)] * 2
