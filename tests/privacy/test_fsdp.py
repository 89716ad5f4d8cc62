"""Two and three gloo processes on loopback. They run once, and the tests read what they found."""

import functools
import itertools
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import fsdp_private
import fsdp_resuming
import fsdp_smoothing
import fsdp_worker
import pytest
import torch
from fsdp_private import BATCH, BOUND, CASES, PARITY
from fsdp_support import build, sentences, whole
from private_support import clipped_sum
from scipy import stats
from torch.testing import assert_close

import reference
from optional import require
from processes import loopback_environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    require("transformers")
    directory = tmp_path_factory.mktemp("fsdp")
    command = [sys.executable, "-W", "ignore", fsdp_worker.__file__, directory]
    with subprocess.Popen(command, env=loopback_environment()) as worker:
        try:
            assert worker.wait(600) == 0
        finally:
            worker.terminate()

    def read(job):
        return [torch.load(file) for file in sorted(directory.glob(f"{job}.*.pt"))]

    return SimpleNamespace(
        directory=directory, **{job: read(job) for job in ("two", "three", "die")}
    )


@pytest.fixture(params=["two", "three"])
def ranks(found, request):
    return getattr(found, request.param)


@pytest.fixture
def smoothing(ranks):
    return [rank["smoothing"] for rank in ranks]


@pytest.fixture
def private(ranks):
    return [rank["private"] for rank in ranks]


@pytest.mark.parametrize("case", fsdp_smoothing.STEPS)
def test_10_steps_on_shards_equal_the_unsharded_ones(smoothing, case):
    tolerance = {"float32": 5e-6, "bfloat16": 2**-8}.get(case, 1e-11)
    sharded, unsharded = smoothing[0]["steps"][case]
    assert_close(sharded, unsharded, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_smooth_grad_is_as_accurate_on_shards_at_every_order_and_sigma(smoothing, dtype):
    grads = fsdp_smoothing.gradients([(3001,), (7, 5)], dtype)
    results = smoothing[0]["smoothed"][dtype]
    assert len(results) == 40
    for (order, sigma), result in results.items():
        for grad, part in zip(grads, result.split([3001, 35]), strict=True):
            reference.assert_solves(part.to(dtype), grad.flatten(), sigma, order)


def test_ordinary_training_under_fsdp_equals_one_process_s(smoothing):
    assert_close(*smoothing[0]["training"], rtol=0, atol=1e-9)


def test_a_step_is_one_collective_that_carries_only_halos(smoothing):
    for rank in smoothing:
        for (_, count), seen in rank["traffic"].items():
            assert seen == [("alltoall_base_.default", count * 2 * 32 * 4)]  # the reach is 19


@pytest.mark.parametrize("part", ["smoothing", "private"])
def test_what_is_not_supported_is_named_on_every_rank_before_any_collective(ranks, part):
    for rank in ranks:
        assert len(rank[part]["refusals"]) >= 10
        for name, (message, collectives) in rank[part]["refusals"].items():
            assert name in message
            assert collectives == 0


def one_process(batches, model=(), optimizer=fsdp_private.SGD, views=1, max_grad_norm=BOUND, **_):
    """The same steps from one backward pass for each example."""
    network, data = build(**dict(model)), sentences()
    run = SimpleNamespace(network=network, model=network)
    params = [param for param in network.parameters() if param.requires_grad]
    optimizer = optimizer(params)
    for batch in batches:
        losses = (fsdp_private.loss(run, *data[[index]], views) for index in batch)
        rows = [torch.autograd.grad(each, params, materialize_grads=True) for each in losses]
        total = torch.zeros(len(whole(params)))
        if rows:
            total = clipped_sum(list(map(torch.stack, zip(*rows, strict=True))), max_grad_norm)
        for param, grad in zip(params, total.split(list(map(torch.numel, params))), strict=True):
            param.grad = (grad / BATCH).to(param).view_as(param)
        optimizer.step()
    return whole(network.parameters())


def test_ranks_draw_their_own_shares_and_sometimes_nothing(private):
    sizes = torch.tensor([list(map(len, rank["batches"])) for rank in private])
    assert ((sizes.amin(0) == 0) & (sizes.amax(0) > 1)).any()
    assert ((sizes.amin(0) <= 2) & (sizes.amax(0) > 2)).any()  # so they split into unequal parts
    for index, rank in enumerate(private):
        assert {i % len(private) for batch in rank["batches"] for i in batch} == {index}


@pytest.mark.parametrize(
    ("ranks", "case"),
    [(job, case) for job, size in (("two", 2), ("three", 3)) for case in CASES[size]],
    indirect=["ranks"],
)
def test_10_private_steps_without_noise_equal_one_process_s(private, case):
    shares = zip(*(rank["batches"] for rank in private), strict=True)
    expected = one_process([[*itertools.chain(*each)] for each in shares], **PARITY[case])
    in_float32 = dict.fromkeys(("Llama", "Mixtral", "T5"), 1e-5)  # as their norms are
    tolerance = {"bfloat16": 2e-2, **in_float32}.get(case, 1e-9)
    for rank in private:
        result = rank["parity"][case]
        assert (result["steps"], list(result["doubts"])) == (10, [])
        assert_close(result["weights"], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("optimizer", "sigma"), [("LSSGD", 2), ("SGD", 0)])
def test_the_whitened_update_is_one_draw_for_each_element(private, optimizer, sigma):
    rings = torch.cat([rank["noise"][optimizer]["updates"] for rank in private], 2).flatten(2)
    white = rings + sigma * (2 * rings - rings.roll(1, 2) - rings.roll(-1, 2))
    draws = (white / (1.5 * BOUND)).view(400, len(private), -1)  # by ring, rank and place
    assert stats.kstest(draws.flatten(), "norm").pvalue > 1e-3
    edges = torch.cat([draws[:, :, :3], draws[:, :, -3:]], 2).flatten(1)
    assert (edges.square().mean(0) - 1).abs().max() < 4.5 * (2 / 400) ** 0.5
    assert edges.T.corrcoef().triu(1).abs().max() < 4.5 / 400**0.5
    for together in draws.transpose(0, 1).flatten(1), white.flatten(1):  # ranks, and then steps
        assert together.corrcoef().triu(1).abs().max() < 4.5 / together.shape[1] ** 0.5


def test_a_rank_holds_only_its_share_of_the_sums_and_the_state(private):
    for rank in private:
        assert rank["noise"]["LSSGD"]["held"] < 1.1 / len(private)
        assert rank["state"] < 1.2 / len(private)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("twice", "used twice"),
        ("no_step", "out of step"),
        ("evaluation", "in every part, or after step"),
        ("less_noise", "noise_multiplier differ"),
        ("penalty", "'head.weight'"),
        ("mixing", "a backward function"),
        ("layers", "different sharded layers"),
        ("cure", "accepted"),
        ("count", "count over the whole batch"),
        ("late layer", "fully_shard was called after make_private"),
        ("late root", "fully_shard was called after make_private"),
    ],
)
def test_one_rank_s_mistake_is_an_error_on_all(private, mistake, message):
    for rank in private:
        assert message in rank["mistakes"][mistake]


def test_a_refused_step_changes_nothing_and_training_goes_on(private):
    for rank in private:
        assert rank["mistakes"]["changed"] == (0, False)
        assert rank["mistakes"]["goes on"] == (2, [])


def test_one_rank_s_doubt_reaches_the_others(private):
    *others, last = (" ".join(rank["mistakes"]["doubts"]) for rank in private)
    assert all("another rank has a doubt" in each for each in others)
    assert "loader that make_private returned" in last
    *others, last = (rank["mistakes"]["flagged"] for rank in private)
    assert all("another rank has a doubt" in each[0] for each in others)
    assert "a device knows" in last[0]


def test_all_ranks_count_earlier_steps_and_those_by_hand_once(found):
    assert [rank["head"] for rank in found.two] == [[13, 14, 14]] * 2


def test_cleanup_gives_fsdp_its_gradients_back(private):
    assert all(rank["cleanup"] > 0 for rank in private)


def assert_same(summary, expected, steps):
    assert torch.equal(summary["tensors"], expected["tensors"])
    assert summary["history"] == expected["history"] == [(1.0, 0.1, steps)]
    assert summary["doubts"] == []


@pytest.mark.parametrize("way", ["resumed", "resumed by torch"])
def test_a_seeded_run_resumes_on_the_same_ranks_as_if_it_had_not_stopped(found, way):
    for rank in found.three:
        assert_same(rank["resuming"][way], rank["resuming"]["straight"], 5)


@pytest.mark.parametrize(
    ("way", "saved", "steps"),
    [(way, "saved", 3) for way in ("engine", "torch", "inner", "flat")]
    + [("stateless", "stateless", 2)],
)
def test_three_ranks_checkpoint_resumes_on_two_with_its_budget(found, way, saved, steps):
    for rank in found.two:
        assert_same(rank["resuming"][way], found.three[0]["resuming"][saved], steps)


def test_an_optimizer_that_torch_loaded_before_make_private_draws_a_warning(found):
    assert all("holds no budget" in rank["resuming"]["too early"] for rank in found.two)


def test_a_checkpoint_keeps_its_other_entries_and_any_rank_s_doubts_and_counts_once(found):
    for rank in found.two:
        assert rank["resuming"]["epoch"] == 7
        assert rank["resuming"]["goes on"] == (5, [])
        assert "steps were removed" in rank["resuming"]["doubted"]["doubts"][0]


def test_the_checkpoint_resumes_in_one_process_or_changes_nothing(found, tmp_path):
    start = functools.partial(fsdp_resuming.start, place=lambda model: model)
    fsdp_resuming.load(run := start(), found.directory / "engine")
    assert_same(fsdp_resuming.summary(run), found.three[0]["resuming"]["saved"], 3)

    damaged = shutil.copytree(found.directory / "engine", tmp_path / "damaged")
    next(damaged.glob("*/*.distcp")).write_bytes(b"")
    before = whole((run := start()).network.parameters())
    with pytest.raises(ValueError, match=r"shards in .* cannot be read"):
        fsdp_resuming.load(run, damaged)
    assert run.engine.steps == 0
    assert torch.equal(whole(run.network.parameters()), before)


def test_only_a_step_that_reads_no_data_may_initialize_the_state_uncounted():
    run = fsdp_resuming.start(place=lambda model: model)
    params = [param for param in run.network.parameters() if param.requires_grad]
    for lr, value in (0.0, 1.0), (0.1, 0.0):
        run.optimizer.param_groups[0]["lr"] = lr
        for param in params:
            param.grad = torch.full_like(param, value)
        with pytest.raises(ValueError, match="cannot bound the gradient"):
            run.optimizer.step()
    run.optimizer.zero_grad()
    before = whole(params)
    assert len(fsdp_resuming.torch_s_state(run)["optim_state_dict"]["state"]) == len(params)
    assert run.engine.steps == 0
    assert torch.equal(whole(params), before)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("full disk", "the disk is full"),
        ("no parent", "No such file"),
        ("one path", "No such file"),
        ("one file", "resumes from a directory"),
    ],
)
def test_a_failed_save_or_load_is_an_error_on_every_rank(found, case, message):
    for rank in found.three:
        assert message in rank["resuming"][case]
        assert rank["resuming"]["files"] == ["checkpo", "shards-"]


def test_a_killed_rank_is_an_error_on_the_others_and_the_checkpoint_resumes(found):
    assert len(found.die) == 2
    for survivor in found.die:
        assert re.search("closed by peer|reset by peer|Broken pipe", survivor["error"])
        assert (survivor["steps"], survivor["changed"]) == (4, False)
    for rank in found.two:
        assert rank["resuming"]["killed"]["history"] == [(1.0, 0.1, 3)]


def test_the_example_stops_on_three_ranks_and_ends_on_two_within_its_budget(found):
    (_, early), (accuracy, epsilon) = (
        map(float, re.fullmatch(r"accuracy (\S+)%, epsilon (\S+)\n", ranks[0]["example"]).groups())
        for ranks in (found.three, found.two)
    )
    assert early < 1.5
    assert accuracy > 60
    assert 1.99 <= epsilon <= 2
