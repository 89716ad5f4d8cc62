"""The examples learn, within their budgets. They are unseeded, so the bars are far below them."""

import re
import subprocess
import sys

import pytest
import torch
from private_support import clipped_sum, flat, loopback_environment, setup

from examples import from_opacus, torch_func, two_processes
from optional import require


def check_mnist(output):
    accuracy, epsilon = re.fullmatch(r"accuracy (\S+)%, epsilon (\S+)\n", output).groups()
    assert float(accuracy) > 65
    assert 1.99 <= float(epsilon) <= 2


@pytest.mark.parametrize("example", [from_opacus, torch_func])
def test_one_process(example, capsys):
    example.main()
    check_mnist(capsys.readouterr().out)


def test_torchrun_on_two_processes(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", two_processes.__file__]
    done = subprocess.run(
        command,
        env=loopback_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    check_mnist(done.stdout.splitlines(keepends=True)[-1])


@pytest.fixture
def hugging_face():
    require("transformers")
    return require("examples.hugging_face")


def test_hugging_face(hugging_face, capsys):
    hugging_face.main([])
    numbers = re.fullmatch(r"loss (\S+) -> (\S+), epsilon (\S+)\n", capsys.readouterr().out)
    before, after, epsilon = map(float, numbers.groups())
    assert after < before - 1
    assert 2.98 <= epsilon <= 3


def test_hugging_face_steps_through_empty_batches(hugging_face, tmp_path, capsys, monkeypatch):
    engine = hugging_face.lsops.privacy.PrivacyEngine(
        accountant="rdp", noise=hugging_face.lsops.NoiseStream(0)
    )
    monkeypatch.setattr("lsops.privacy.PrivacyEngine", lambda: engine)
    sizes, losses = [], hugging_face.losses
    monkeypatch.setattr(hugging_face, "losses", lambda m, t: sizes.append(len(t)) or losses(m, t))
    (tmp_path / "lines.txt").write_text("a\n\nsome text\nmore\n" * 3)
    hugging_face.main(["--text", str(tmp_path / "lines.txt"), "--batch-size", "1"])
    assert len(sizes) - 2 < engine.accountant.history[0][2] == 12
    assert "nan" not in capsys.readouterr().out


def test_hugging_face_clips_each_line_s_own_gradient(hugging_face):
    model, tokens = hugging_face.load(None, ["short", "a much longer line of text", "x", "third"])
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    params = list(model.parameters())
    alone = [
        flat(torch.autograd.grad(hugging_face.losses(model, row).sum(), params))
        for row in tokens.split(1)
    ]
    run = setup(model=model, wrap_model=False)
    hugging_face.losses(model, tokens).mean().backward()
    run.optimizer.step()
    total = flat(param.summed_grad for param in params)
    torch.testing.assert_close(total, clipped_sum([torch.stack(alone)], 1.0), rtol=0, atol=1e-5)
