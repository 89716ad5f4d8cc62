"""Facts about this installation."""

from typing import Any

import torch

from . import _native

__version__: str = _native.CPU.version


def build_info() -> dict[str, Any]:
    """The version, the CPU kernels' instruction set and threads, and the state of CUDA."""
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "instruction_set": _native.CPU.instruction_set(),
        "instruction_sets": _native.CPU.instruction_sets(),
        "threads": _native.CPU.threads(),
        "cuda": _native.cuda_status(),
    }
