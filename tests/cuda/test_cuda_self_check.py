"""The self-check reaches every kernel, and fails where one is sabotaged."""

import subprocess

import pytest
import torch
from cuda_fixtures import stand_in_module  # noqa: F401

import lsops
from conftest import needs_gpu
from lsops import _selfcheck
from lsops._selfcheck import cases, gate
from lsops._selfcheck.verdict import describe, judge

CPU = torch.device("cpu")


def flat(parts):
    return [case for part in parts.values() for case in part]


def kernels_not_launched(stand_in):
    symbols = subprocess.check_output(["nm", "--demangle", stand_in.__file__], text=True)
    launched, names = set(stand_in.take_launched_kernels()), []
    for line in symbols.replace("(anonymous namespace)::", "").splitlines():
        address, kind, name = line[:16], line[17], line[19:].removeprefix("void ")
        is_kernel = name.split("<")[0].split("(")[0].endswith("_kernel")
        is_whole = "[clone" not in name and "{lambda" not in name
        if kind in "tTW" and name.startswith("lsops::cuda::") and is_kernel and is_whole:
            names.append((int(address, 16) in launched, name))
    assert sum(was_launched for was_launched, _ in names) == len(launched) > 0
    return [name for was_launched, name in names if not was_launched]


@pytest.fixture
def unchecked(stand_in, monkeypatch):
    """The stand-in, as a GPU that has not been checked. Its sabotage ends with the test."""
    monkeypatch.setattr(gate, "_TRUSTED_DEVICE_TYPES", ())
    monkeypatch.setattr(gate, "_mismatches", {})
    return lambda name, value=True: monkeypatch.setattr(stand_in.sabotage, name, value)


def test_the_checks_pass_and_reach_their_kernels_on_host(stand_in, unchecked):
    stand_in.take_launched_kernels()
    _selfcheck.require_sound(CPU)
    left = kernels_not_launched(stand_in)
    private = ("ScaledNoise", "reserve_", "norm_", "factor_", "sum_", "columns_", "split_")
    assert [name for name in left if any(word in name for word in private)] == []

    rest = [case for case in flat(cases.all_parts()) if "secure_mode" not in describe(case)]
    assert judge([case for case in rest if case.func is not cases.clip], CPU).mismatches == []
    assert set(left) & set(kernels_not_launched(stand_in)) == set()


@pytest.mark.parametrize(
    "fault", ["lost_barriers", "lost_warp_barriers", "lost_shuffles", "lost_atomics", "short_roots"]
)
def test_a_sabotaged_kernel_stops_a_private_step_on_host(unchecked, monkeypatch, fault):
    some = {name: part[:1] for name, part in cases.private_parts().items()}  # to save time
    monkeypatch.setattr(cases, "private_parts", lambda: some)
    param, noise = torch.nn.Parameter(torch.zeros(5)), lsops.NoiseStream(0)
    privacy = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 2}
    optimizer = lsops.privacy.DPLSSGD([param], **privacy, noise=noise)
    param.grad_sample = torch.ones(2, 5)
    unchecked(fault)
    with pytest.raises(RuntimeError, match="refuses to take private steps"):
        optimizer.step()
    assert not param.any()
    assert noise.state_dict()["position"] == 0


@pytest.mark.parametrize(
    ("part", "index"),
    [("noise", 0), ("clip", 0), ("terms", 0), ("terms", -1), ("sgd", 2), ("adam", 3)],
)
def test_each_lost_launch_is_noticed_on_host(stand_in, unchecked, part, index):
    case, before = cases.private_parts()[part][index], stand_in.launches()
    assert judge([case], CPU).mismatches == []
    for launch in range(stand_in.launches() - before):
        unchecked("lost_launch", stand_in.launches() + launch)
        assert judge([case], CPU).mismatches != [], launch


@needs_gpu
def test_the_short_check_passes_and_leaves_torchs_generator(monkeypatch):
    monkeypatch.setattr(gate, "_mismatches", {})
    before = torch.cuda.get_rng_state()
    _selfcheck.require_sound(torch.device("cuda"))
    assert list(gate._mismatches.values()) == [[]]
    assert torch.equal(torch.cuda.get_rng_state(), before)


@needs_gpu
def test_the_short_check_refuses_to_run_in_a_capture(monkeypatch):
    monkeypatch.setattr(gate, "_mismatches", {})
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(RuntimeError, match="take one step before capturing"):
            _selfcheck.require_sound(x.device)
