"""When a build asks for NVIDIA's wheels, with shell scripts in the place of NVIDIA's programs."""

import runpy
from pathlib import Path

import pytest

BACKEND = Path(__file__).parents[2] / "cmake" / "lsops_backend.py"
NEW = "580.65.06, 9.0"


@pytest.mark.parametrize(
    ("gpus", "nvcc", "variables", "asks"),
    [
        (NEW, "11.5", {}, True),
        (f"{NEW}\n580.65.06, 12.0", "12.0", {}, True),
        (NEW, "12.4", {}, False),
        (NEW, "11.5", {"LSOPS_CUDA": "off"}, False),
        (NEW, "11.5", {"CUDACXX": "/opt/nvcc"}, False),
        ("570.86.15, 9.0", "11.5", {}, False),
        ("580.65.06, 7.0", "11.5", {}, False),
        ("No devices were found", "11.5", {}, False),
        (None, "11.5", {}, False),
    ],
)
def test_only_a_gpu_without_a_toolkit_gets_them(tmp_path, monkeypatch, gpus, nvcc, variables, asks):
    for name, text in ("nvidia-smi", gpus), ("nvcc", f"Cuda compilation tools, release {nvcc}, V"):
        if text:
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
            (tmp_path / name).chmod(0o755)
    for name in "LSOPS_CUDA", "CUDACXX", "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    for name, value in {"PATH": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    backend = runpy.run_path(str(BACKEND))
    assert ("nvidia-cuda-nvcc==13.0.*" in backend["nvcc_wheels"]()) == asks
    assert {"build_wheel", "build_sdist", "build_editable"} <= backend.keys()
