"""Bad input through torch.ops and the native module: a named error, and nothing changed."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import lsops
from lsops import _cpu
from lsops._ops import scalar

ops = torch.ops.lsops
NAN, INF = float("nan"), float("inf")


def step_arguments(device):
    def pair(*batch):
        return [torch.randn(*batch, 4, device=device), torch.randn(*batch, 2, 3, device=device)]

    numbers = ("max_grad_norm", "noise_multiplier", "lr", "sigma", "momentum", "weight_decay")
    return {
        "params": pair(),
        "grad_samples": pair(5),
        "sums": pair(),
        "momentum_buffers": pair(),
        "stream": lsops.NoiseStream(0, device=device).state,
        **{name: scalar(0.5) for name in numbers},
    }


def last(change):
    return lambda values: [*values[:-1], change(values[-1])]


BAD_STEPS = [
    *(
        (name, lambda _, value=value: scalar(value), ValueError, f"{name} must be finite.*{value}")
        for name in ("max_grad_norm", "noise_multiplier", "lr", "sigma", "momentum", "weight_decay")
        for value in (-1.0, NAN, INF)
    ),
    ("max_grad_norm", lambda _: scalar(0), ValueError, "max_grad_norm.*greater than 0"),
    ("max_grad_norm", lambda _: torch.ones(3), ValueError, "max_grad_norm has length 3"),
    ("lr", lambda _: torch.ones(2), ValueError, "lr must be one number"),
    ("order", lambda _: 9, ValueError, "order must be an integer from 1 to 8, got 9"),
    ("mechanism", lambda _: "cauchy", ValueError, "mechanism must be one of"),
    ("first_step", lambda _: [True], ValueError, "first_step has length 1"),
    ("grad_samples", last(lambda s: s[:4]), ValueError, "batch size 4"),
    ("grad_samples", last(lambda s: s.flatten(1)), ValueError, r"shape \(5, 6\)"),
    ("grad_samples", last(lambda s: s.to_sparse()), TypeError, "sparse"),
    ("grad_samples", last(lambda s: s.int()), TypeError, "dtype"),
    ("grad_samples", last(lambda s: s.to("meta")), ValueError, "device"),
    ("grad_samples", lambda s: s[:1], ValueError, "grad_samples has length 1"),
    ("sums", last(lambda s: s.half()), TypeError, "float32 or float64"),
    ("sums", last(lambda s: s[:1]), ValueError, "shape"),
    ("params", last(lambda p: p[:1].expand(2, 3)), ValueError, "expanded"),
    ("params", last(lambda p: p.cfloat()), TypeError, "dtype"),
    ("params", last(lambda p: p.requires_grad_()), RuntimeError, "no_grad"),
    ("momentum_buffers", lambda b: b[:1], ValueError, "momentum_buffers has length 1"),
    ("momentum_buffers", last(lambda b: b.double()), TypeError, "float64"),
    ("stream", lambda s: s[:5], ValueError, "stream must be"),
    ("stream", lambda s: s.double(), ValueError, "stream must be"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_STEPS)
def test_a_bad_private_step_changes_nothing(device, name, spoil, error, message):
    arguments = step_arguments(device)
    watched = [*arguments["params"], *arguments["sums"], *arguments["momentum_buffers"]]
    watched.append(arguments["stream"])
    before = [tensor.clone() for tensor in watched]
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=message):
        ops.private_step_(**arguments)
    assert all(map(torch.equal, watched, before))


def test_overlapping_tensors_are_refused(device):
    memory = torch.ones(10, device=device)
    with pytest.raises(ValueError, match="overlap"):
        ops.smooth_([memory[:6], memory[5:]], scalar(1))
    with pytest.raises(ValueError, match="overlap"):
        ops.sgd_step_([memory[4:6]], [memory[3:5]], [], scalar(1), scalar(1))
    assert memory.eq(1).all()


def test_noise_needs_both_its_arguments():
    with pytest.raises(ValueError, match="together"):
        ops.sgd_step_(
            [torch.ones(2)], [torch.ones(2)], [], scalar(1), scalar(1), noise_scale=scalar(1)
        )


def fake_tensor():
    with FakeTensorMode():
        return torch.ones(5000)[4000:]


def freed_tensor():
    tensor = torch.ones(50_000)[49_000:]
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk_tensor():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(16)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: [1.0],
        lambda: torch.ones(1000, device="meta"),
        lambda: torch.ones(1000).to_sparse(),
        lambda: torch.ones(1000, dtype=torch.int8),
        lambda: torch.nested.nested_tensor([torch.ones(1000)]),
        lambda: torch._efficientzerotensor(1000),
        fake_tensor,
        freed_tensor,
        shrunk_tensor,
    ],
)
def test_the_native_module_refuses_what_is_not_memory(make):
    good, stream = torch.ones(1000), lsops.NoiseStream(0).state
    for call in (
        lambda bad: _cpu.solve(bad, good, 1.0, 1, 0, False),
        lambda bad: _cpu.solve(good, bad, 1.0, 1, 0, False),
        lambda bad: _cpu.smooth([good, bad], 1.0, 1, True),
        lambda bad: _cpu.add_noise([good, bad], (stream, 1.0, False, False, 0), True),
        lambda bad: _cpu.clip_sum([bad], [good[None]], 1.0, False, True, False),
        lambda bad: _cpu.keystream(bad, stream),
    ):
        with pytest.raises((TypeError, ValueError), match=r"(x|out|tensors.1.|sums.0.) "):
            call(make())
    assert good.eq(1).all()
    assert stream[5] == 0


def test_the_native_module_declines_a_lazily_negated_view():
    out = torch.zeros(50)
    assert not _cpu.solve(torch._neg_view(torch.ones(50)), out, 1.0, 1, 0, False)
    assert not out.any()


@pytest.mark.parametrize("dim", [-1, 1, 2**31 - 1])
def test_the_native_module_checks_the_axis(dim):
    with pytest.raises(IndexError, match="dim"):
        _cpu.solve(torch.ones(3), torch.ones(3), 1.0, 1, dim, False)


def test_an_unknown_instruction_set_is_named():
    with pytest.raises(ValueError, match=r"LSOPS_ISA must be one of baseline.*got sse9"):
        _cpu.use_instruction_set("sse9")
