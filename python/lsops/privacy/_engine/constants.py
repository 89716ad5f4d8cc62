"""Tells a script's constants from numbers that may have been worked out from its data."""

import math
from typing import Any

from . import bytecode


def is_written(*values: Any) -> bool:
    """Whether the running script has these numbers as a constant, or one's root or reciprocal."""
    literals = _literals()
    if len(values) > 2:  # Python keeps a list of so many in one piece
        rows = (each for each in literals if len(each) == len(values))
        return any(all(map(_is_near, values, each)) for each in rows)
    scalars = [each[0] for each in literals if len(each) == 1]
    forms = [[v, *((1 / v, v * v, 1 / v / v) if is_odd(v) else ())] for v in values]
    return all(any(_is_near(form, each) for form in own for each in scalars) for own in forms)


def _literals() -> list[tuple[float, ...]]:
    """The numbers and rows of numbers in the script's running code, and its global constants."""
    frames = [
        frame for frame in bytecode.script_frames() if "-packages" not in frame.f_code.co_filename
    ]
    codes = [bytecode.running(frame).function for frame in frames]
    found = [node.value for code in codes for node in code if node.kind == "constant"]
    stored = {node.value for code in codes for node in code if node.kind == "store"}
    for frame in frames:  # a notebook runs each statement by itself
        found += map(frame.f_globals.get, {*filter(str.isupper, frame.f_code.co_names)} - stored)
    rows = (each if type(each) is tuple else (each,) for each in found)
    return [row for row in rows if all(type(each) in (int, float) for each in row)]


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=4e-7)


def is_odd(number: Any) -> bool:
    """Whether it has more digits than a script's constants do."""
    if not (isinstance(number, float) and 1e-100 < abs(number) < 1e100):
        return False
    return not math.isclose(float(f"{number:.4g}"), number, rel_tol=2e-7)
