"""scikit-build-core, which also gets nvcc from NVIDIA's wheels where a GPU has no toolkit."""

import os
import re
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  the hooks that are not replaced

# The wheels of CUDA 12 have no nvcc. These need a driver and a GPU that are at least so new.
NVCC_WHEELS = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]
OLDEST_DRIVER, OLDEST_GPU = 580, 7.5
OLDEST_NVCC = (12, 1)


def output_of(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def has_nvcc() -> bool:
    """Whether the first one in the places where cuda.cmake looks is new enough."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    for nvcc in *(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc":
        if release := re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version")):
            return tuple(map(int, release.groups())) >= OLDEST_NVCC
    return False


def nvcc_wheels() -> list[str]:
    is_decided = os.environ.get("LSOPS_CUDA", "").upper() == "OFF" or os.environ.get("CUDACXX")
    if is_decided or sys.platform != "linux":
        return []
    query = "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"
    gpus = re.findall(r"^(\d+)[\d.]*, (\d+\.\d+)$", output_of("nvidia-smi", *query), re.MULTILINE)
    fits = (int(driver) >= OLDEST_DRIVER and float(gpu) >= OLDEST_GPU for driver, gpu in gpus)
    return NVCC_WHEELS if gpus and all(fits) and not has_nvcc() else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *nvcc_wheels()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *nvcc_wheels()]
