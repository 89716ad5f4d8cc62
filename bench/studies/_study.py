"""What a study is, and how studies are found."""

import ast
import dataclasses
import importlib
import json
import math
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from matplotlib.figure import Figure

import lsops

from ._context import Context, write_atomically

Settings = TypeVar("Settings")


@dataclasses.dataclass(frozen=True)
class Study(Generic[Settings]):
    """An experiment with two sizes, each a frozen dataclass of numbers, strings and tuples.

    ``run`` returns the numbers as JSON values, and ``plot`` draws them on an empty figure.
    """

    summary: str
    quick: Settings
    full: Settings
    run: Callable[[Context, Settings], dict[str, Any]]
    plot: Callable[[Figure, dict[str, Any]], None]


def modules() -> dict[str, str]:
    """The public modules of this package, by the name that the command line gives them."""
    found = (info.name for info in pkgutil.iter_modules([str(Path(__file__).parent)]))
    return {name.replace("_", "-"): name for name in found if not name.startswith("_")}


def find(name: str) -> Study[Any]:
    if name not in modules():
        raise ValueError(f"there is no study {name!r}; give no name to list them")
    return importlib.import_module(f"{__package__}.{modules()[name]}").STUDY


def override(settings: Any, assignments: Sequence[str]) -> Any:
    """The settings with each ``name=value`` applied. Commas separate a tuple's items."""
    values = dataclasses.asdict(settings)
    changes = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if name not in values or not equals:
            raise ValueError(f"--set takes name=value for {', '.join(values)}; got {assignment!r}")
        old = values[name]
        if isinstance(old, tuple):
            changes[name] = tuple(_parse(name, item, old[0]) for item in text.split(","))
        else:
            changes[name] = _parse(name, text, old)
    return dataclasses.replace(settings, **changes)


def _parse(name: str, text: str, like: Any) -> Any:
    if isinstance(like, str):
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = None
    if type(like) is float and type(value) is int:
        value = float(value)
    if type(value) is not type(like):
        raise ValueError(f"{name} takes values of type {type(like).__name__}, got {text!r}")
    least = 1 if type(like) is int and like > 0 else 0
    if isinstance(value, int | float) and not least <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least {least}, got {text!r}")
    return value


def execute(name: str, study: Study[Settings], settings: Settings, context: Context) -> Any:
    """Run a study, write ``name.json`` and ``name.png``, and return its results."""
    torch.manual_seed(context.seed)
    results = json.loads(json.dumps(study.run(context, settings)))
    record = {
        "study": name,
        "data": context.data.name,
        "seed": context.seed,
        "device": context.device.type,
        "versions": {"lsops": lsops.__version__, "torch": torch.__version__},
        "settings": dataclasses.asdict(settings),
        "results": results,
    }
    write_atomically(context.out / f"{name}.json", _dumps(record) + "\n")
    figure = Figure(figsize=(9, 3.6), dpi=90, layout="constrained")
    study.plot(figure, results)
    figure.savefig(context.out / f"{name}.png", metadata={"Software": None})
    return results


def _dumps(value: Any, indent: str = "") -> str:
    """Strict JSON with six digits, a line for each row, and null for what is not finite."""
    if isinstance(value, float):
        return json.dumps(float(f"{value:.6g}") if math.isfinite(value) else None)
    inner = indent + " "
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_dumps(item, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list | tuple):
        items = [_dumps(item, inner) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value)
    line = ", ".join(items)
    if len(line) < 200 or all(isinstance(item, int | float) for item in value):
        return opening + line + closing
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"
