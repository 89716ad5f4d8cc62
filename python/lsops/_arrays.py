"""NumPy arrays, masked or not, on their way to the operators."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def mask(value: Any) -> NDArray[np.bool_] | None:
    """Which elements are masked, in an array or in a list of them. None if there are none."""
    if isinstance(value, (list, tuple)) and value and np.ndim(value[0]) > 0:
        masks = [mask(item) for item in value]
        if all(found is None for found in masks):
            return None
        blank = np.zeros(np.shape(value[0]), bool)
        return np.stack([blank if found is None else found for found in masks])
    return np.ma.getmaskarray(value) if np.ma.is_masked(value) else None


def result_dtype(array: NDArray[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if array.dtype.kind in "biu" else array.dtype.newbyteorder("=")


def viewable(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """``array``, or a copy if it has another dtype or torch cannot view it."""
    return np.require(array, dtype, ("C", "A", "W"))


def view(array: NDArray[Any]) -> Tensor:
    # NumPy calls an array contiguous whatever the stride of an axis of length 1; torch does not.
    return torch.from_numpy(array.ravel()).view(array.shape)
