"""What importing the package does."""

import json
import os
import subprocess
import sys

import pytest
import torch

import lsops


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


FIRST_USE = """
import json, sys, lsops

lsops.solve([1.0, 2.0])
seen = {"cuda": lsops._native._cuda.cache_info().misses, "loaded": ["lsops.privacy" in sys.modules]}
seen["instruction_set"] = lsops.build_info()["instruction_set"]
lsops.privacy.DPLSSGD
seen["loaded"] += ["lsops.privacy" in sys.modules, "opacus" in sys.modules]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def first_use():
    return json.loads(run_python("-c", FIRST_USE, LSOPS_ISA="").stdout)


def test_privacy_is_imported_on_first_use_and_opacus_never(first_use):
    assert first_use["loaded"] == [False, True, False]


def test_cpu_work_never_looks_for_the_cuda_module(first_use):
    assert first_use["cuda"] == 0


def test_the_command_prints_the_forced_instruction_set():
    output = run_python("-m", "lsops", LSOPS_ISA="baseline").stdout
    assert "instruction_set: baseline\n" in output
    assert f"version: {lsops.__version__}\n" in output


def test_the_widest_instruction_set_is_the_default(first_use):
    available = lsops.build_info()["instruction_sets"]
    widest = next(name for name in ("avx512", "avx2", "baseline") if name in available)
    assert first_use["instruction_set"] == widest


def test_threads_follow_torch(set_threads):
    set_threads(3)
    assert lsops.build_info()["threads"] == torch.get_num_threads() == 3
