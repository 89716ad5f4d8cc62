"""scripts/gpu_check.sh and its pytest plugin, with a shell script in the place of Python."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SCRIPT = HERE.parent.parent / "scripts" / "gpu_check.sh"

pytestmark = pytest.mark.skipif(not shutil.which("timeout"), reason="needs GNU timeout")

# Every call passes, but the self-check hangs.
HANGING_PYTHON = """#!/usr/bin/env bash
if [[ $* == "-m lsops check" ]]; then echo "process $$ began"; exec sleep 100; fi
"""


@pytest.fixture
def environment(tmp_path):
    (python := tmp_path / "python").write_text(HANGING_PYTHON)
    python.chmod(0o755)
    return os.environ | {"PYTHON": str(python), "GPU_CHECK_LOGS": str(tmp_path / "logs")}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_missing_packages_stop_it_before_the_build(environment, tmp_path):
    missing = ["torch", "opacus", "mlxtend", "cryptography"]
    for name in missing:
        (tmp_path / f"{name}.py").write_text("raise ImportError('absent')")
    environment |= {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run([SCRIPT, "tests"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert all(f"{name} (absent)" in result.stderr for name in missing)
    assert not (tmp_path / "logs").exists()


def test_a_stage_that_runs_too_long_fails_and_the_next_one_runs(environment):
    environment["GPU_CHECK_SECONDS"] = "3"
    command = [SCRIPT, "check", "tests"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "failed: check\n")
    assert " began\n" in result.stdout
    assert "== tests: passed" in result.stdout


@pytest.mark.parametrize("options", [[], ["--built"]])
def test_a_finished_build_can_be_taken(environment, tmp_path, options):
    subprocess.run([SCRIPT, *options, "tests"], env=environment, check=True)
    assert (tmp_path / "logs" / "build.log").exists() == (not options)


def test_being_killed_keeps_the_log_and_ends_the_stage(environment, tmp_path):
    log = tmp_path / "logs" / "check.log"
    with subprocess.Popen([SCRIPT, "check"], env=environment, stdout=subprocess.DEVNULL) as script:
        wait_until(lambda: log.exists() and "began" in log.read_text())
        script.terminate()
    wait_until(lambda: not Path("/proc", log.read_text().split()[1]).exists())
    assert "began" in log.read_text()


CASES = """
import pytest, torch

needs_gpu = pytest.mark.skipif(False, reason="no GPU")

def test_on_the_cpu():
    assert False

@needs_gpu
def test_a_sticky_error():
    def fail():
        raise RuntimeError("illegal address")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail

@needs_gpu
def test_the_next_one():
    assert not torch.cuda.is_initialized()
"""


# All that the plugin uses of torch, which three processes would take seconds to import.
TORCH = "class cuda: is_initialized = lambda: False"


def test_only_gpu_cases_run_and_a_sticky_error_fails_one(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "torch.py").write_text(TORCH)
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "cuda_cases", "-n", "1", "-v"]
    path = os.pathsep.join([str(tmp_path), str(HERE)])
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "FAILED test_cases.py::test_a_sticky_error" in result.stdout
    assert "PASSED test_cases.py::test_the_next_one" in result.stdout
    assert "test_on_the_cpu" not in result.stdout
