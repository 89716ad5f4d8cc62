"""The self-check's answers are right, and a wrong result is reported and stops private steps."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import lsops
import reference
from lsops import __main__ as command
from lsops import _native, _selfcheck
from lsops._selfcheck import answers, gate

CPU = torch.device("cpu")

RFC_8439_BLOCK = """
    e4e7f110 15593bd1 1fdd0f50 c47120a3 c7f4d1c7 0368c033 9aaa2204 4e6cd4c3
    466482d2 09aa9f07 05d7c214 a2028bd9 d19c12b5 b94e16de e883d0cb 4e3c50a2
"""  # section 2.3.2


def public_stream():
    key = np.frombuffer(answers.KEY, "<i8").tolist()
    return torch.tensor([*key, answers.STREAM_ID, answers.POSITION])


def test_the_answers_use_the_published_chacha20():
    words = answers.chacha20(bytes(range(32)), 0x4A000000, 0x09000000_00000001, 1)
    assert [f"{word:08x}" for word in words] == RFC_8439_BLOCK.split()


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_answers_noise_is_the_references(mechanism, dtype):
    state, sizes = public_stream(), (40_001, 5)
    noises, position = answers.noise(sizes, mechanism, 1, 8 * dtype.itemsize)
    for size, noise in zip(sizes, noises, strict=True):
        expected = reference.draws(state, size, mechanism, dtype)
        np.testing.assert_allclose(noise, expected, rtol=0, atol=1e-12)
        state[5] += -(-size * dtype.itemsize // 64)
    assert position == state[5]


def test_the_public_stream_reaches_the_tail():
    assert reference.keystream(public_stream(), 140)[2238] == 10


@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"dampening": 0.2}])
def test_the_answers_sgd_is_torchs(options):
    rule = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, **options}
    param = torch.randn(9, dtype=torch.float64)
    optimizer, values, buffer = torch.optim.SGD([param], **rule), param.numpy().copy(), None
    for _ in range(3):
        param.grad = torch.randn_like(param)
        values, buffer = answers.sgd(values, param.grad.numpy(), buffer, **rule)
        optimizer.step()
    np.testing.assert_allclose(values, param, rtol=1e-13)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("decoupled", [False, True])
def test_the_answers_adam_is_torchs(amsgrad, decoupled):
    rule = {"lr": 0.5, "eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": decoupled}
    param = torch.randn(9, dtype=torch.float64)
    optimizer = torch.optim.Adam([param], betas=(0.8, 0.5), amsgrad=amsgrad, **rule)
    values, state = param.numpy().copy(), [np.zeros(9)] * (2 + amsgrad)
    for step in 1, 2, 3:
        param.grad = torch.randn_like(param)
        grad = param.grad.numpy()
        values, *state = answers.adam(values, grad, state, step, beta1=0.8, beta2=0.5, **rule)
        optimizer.step()
    np.testing.assert_allclose(values, param, rtol=1e-13)


def test_the_command_passes_without_test_packages():
    blocked = "import sys; sys.modules.update(pytest=None, cryptography=None, opacus=None); "
    code = blocked + "import runpy; runpy.run_module('lsops', run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", code, "check"], text=True)
    assert f"version: {lsops.__version__}\n" in output
    for part in ("solve", "whittaker", "noise", "clip", "terms", "sgd", "adam"):
        assert f"\ncpu {part}: ok" in output
    assert output.endswith("all checks passed\n")


class Faulty:
    """The CPU's kernels, but one function spoils the first tensor that it writes."""

    def __init__(self, name, spoil):
        self.name, self.spoil, self.calls = name, spoil, 0

    def __getattr__(self, name):
        function = getattr(_native.CPU, name)

        def call(*args, **kwargs):
            self.calls += 1
            done = function(*args, **kwargs)
            if name == self.name:
                written = {"solve": 1, "whittaker": 3}.get(name)
                self.spoil(args[0][0] if written is None else args[written])
            return done

        return call


def one_wrong(tensor):
    tensor.view(-1)[-1] += 0.01


def one_nan(tensor):
    tensor.view(-1)[-1] = torch.nan


def crash(tensor):
    raise RuntimeError("illegal address")


@pytest.fixture
def kernels(monkeypatch):
    """Puts faulty kernels on the CPU, which then counts as a GPU that has not been checked."""
    monkeypatch.setattr(gate, "_TRUSTED_DEVICE_TYPES", ())
    monkeypatch.setattr(gate, "_mismatches", {})

    def install(name=None, spoil=one_wrong):
        module = Faulty(name, spoil)
        monkeypatch.setattr(_native, "module", lambda tensor: module)
        return module

    return install


@pytest.mark.parametrize(
    ("function", "part", "spoil"),
    [
        ("solve", "solve", one_wrong),
        ("whittaker", "whittaker", one_wrong),
        ("add_noise", "noise", one_nan),
        ("clip_sum", "clip", one_wrong),
        ("clip_sum", "clip", crash),
    ],
)
def test_the_command_names_the_part_that_failed(kernels, capsys, function, part, spoil):
    kernels(function, spoil)
    assert command.main(["check"]) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("cpu ")]
    assert [line.split(":")[0] for line in lines if "FAILED" in line] == [f"cpu {part}"]


def test_a_gpu_without_kernels_fails_the_command(monkeypatch, capsys):
    def no_kernels():
        raise RuntimeError("not built")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(_native, "cuda_versions", no_kernels)
    assert command.main(["check"]) == 1
    assert "\ncuda:0: FAILED: not built\n" in capsys.readouterr().out


@pytest.mark.parametrize("function", ["add_noise", "clip_sum"])
def test_a_mismatch_is_refused_every_time(kernels, function):
    module = kernels(function)
    for _ in range(2):
        module.calls = 0
        with pytest.raises(RuntimeError, match=r"refuses .* element .* `python -m lsops check"):
            _selfcheck.require_sound(CPU)
    assert module.calls == 0


def test_an_interrupted_check_runs_again(kernels):
    kernels("clip_sum", crash)
    with pytest.raises(RuntimeError, match="illegal address"):
        _selfcheck.require_sound(CPU)
    module = kernels()
    _selfcheck.require_sound(CPU)
    assert module.calls > 0


def test_the_short_check_runs_once_and_draws_from_no_generator(kernels):
    def generators():
        legacy = np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_rng_state().tolist(), legacy, random.getstate()

    module, before = kernels(), generators()
    _selfcheck.require_sound(CPU)
    assert module.calls > 0
    assert generators() == before
    module.calls = 0
    _selfcheck.require_sound(CPU)
    assert module.calls == 0


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")]
)
def test_the_short_check_ignores_the_callers_modes(kernels, context):
    module = kernels()
    with context():
        _selfcheck.require_sound(CPU)
    assert module.calls > 0


def test_the_short_check_never_runs_in_a_capture(kernels, monkeypatch):
    module = kernels()
    with monkeypatch.context() as capture:
        capture.setattr(gate, "_is_capturing", lambda device: True)
        with pytest.raises(RuntimeError, match="take one step before capturing"):
            _selfcheck.require_sound(CPU)
    assert module.calls == 0
    _selfcheck.require_sound(CPU)
    monkeypatch.setattr(gate, "_is_capturing", lambda device: True)
    _selfcheck.require_sound(CPU)


def test_the_cpu_is_not_checked(monkeypatch):
    module = Faulty("add_noise", crash)
    monkeypatch.setattr(_native, "module", lambda tensor: module)
    _selfcheck.require_sound(CPU)
    assert module.calls == 0
