"""Keeps out of pickles what has no noise, and private classes, which do not outlast a release."""

import copy
import operator
from multiprocessing.context import get_spawning_popen
from typing import Any


def without_raw_gradients(param: Any) -> dict[str, Any]:
    """The attributes that a pickle of any parameter gets, once there is a private optimizer."""
    return {k: None if k in ("grad_sample", "summed_grad") else v for k, v in vars(param).items()}


class CopiesWhole:
    """A copy has all the attributes, whatever a pickle would keep."""

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class PicklesPlain(CopiesWhole):
    """A pickle holds the plain object that this stands for, unless it goes to a new worker."""

    def _plain(self) -> Any:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is not None:
            return super().__reduce_ex__(protocol)
        return operator.getitem, ((self._plain(),), 0)
