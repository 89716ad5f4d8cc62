"""What runs an operator on a tensor's device."""

from typing import Any

from torch import Tensor

from .. import _native
from . import portable


def of(tensor: Tensor) -> Any:
    return _native.module(tensor) or portable
