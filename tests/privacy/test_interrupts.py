"""Ctrl-C may land anywhere, also where a step enters or leaves one of torch's modes."""

import contextlib
import itertools
import sys

import pytest
import run_support
import test_engine_scripts as scripts
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


@contextlib.contextmanager
def interrupted(count):
    """At the start of a mode's exit or the end of its entry, whichever is the ``count``-th."""
    places = itertools.count()

    def profile(frame, event, _):
        is_edge = (event, frame.f_code.co_name) in (("call", "__exit__"), ("return", "__enter__"))
        owner = frame.f_locals.get("self") if is_edge else None
        name = getattr(getattr(owner, "gen", None), "__name__", "")
        is_pause = (event, name) == ("call", "_pop_mode_temporarily")
        is_mode = isinstance(owner, (TorchFunctionMode, TorchDispatchMode))
        if (is_mode or is_pause) and next(places) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def in_a_run():
    run = run_support.start(data=run_support.table(10))[0]
    return lambda: next(iter(run))


def in_an_engine():
    _, model, optimizer, loader = scripts.start(scripts.mlp(), scripts.table())

    def step():
        scripts.classify(model, next(iter(loader))).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("prepared", [in_a_run, in_an_engine])
def test_no_mode_stays_on(prepared):
    for count in range(24 if prepared is in_a_run else 12):
        step = prepared()
        with pytest.raises(KeyboardInterrupt), interrupted(count):
            step()
        left = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        assert left == (0, 0)
        step()
