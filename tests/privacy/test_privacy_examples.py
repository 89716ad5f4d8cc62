"""The examples learn, within their budgets. They are unseeded, so the bars are far below them."""

import re
import subprocess
import sys

import pytest

from examples import from_opacus, torch_func, two_processes
from processes import loopback_environment


def check_mnist(output):
    accuracy, epsilon = re.fullmatch(r"accuracy (\S+)%, epsilon (\S+)\n", output).groups()
    assert float(accuracy) > 65
    assert 1.99 <= float(epsilon) <= 2


@pytest.mark.parametrize("example", [from_opacus, torch_func])
def test_one_process(example, capsys):
    example.main()
    check_mnist(capsys.readouterr().out)


@pytest.mark.slow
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
