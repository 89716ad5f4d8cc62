"""What a running study is given: data, a device, a seed, and a memory of finished runs."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import lsops
from examples.support.data import Data

_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Context:
    data: Data  # on the device
    out: Path
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    seed: int = 0
    fresh: bool = False  # whether to ignore the runs that were kept

    def seed_for(self, *labels: Any) -> int:
        """A seed that depends on the study's seed and on the labels, and on nothing else."""
        return int(_digest([self.seed, *labels])[:15], 16)

    def runs(
        self, label: str, function: Callable[..., Any], calls: Sequence[Mapping[str, Any]]
    ) -> list[Any]:
        """``function(context, **arguments)`` for each call, under a progress bar.

        Each result is kept on disk once it is finished, and is reused only for the same function,
        arguments, seed, data, device and versions. So the function must take all its settings as
        arguments: JSON values or dataclasses of them. It returns JSON values, and should seed
        itself from ``seed_for``.
        """
        return [self._run(function, call) for call in tqdm(calls, desc=label, unit="run")]

    def _run(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        key = {
            "format_version": _FORMAT_VERSION,
            "function": f"{function.__module__}.{function.__qualname__}",
            "arguments": arguments,
            "seed": self.seed,
            "data": self.data.digest,
            "device": self.device.type,
            "versions": [lsops.__version__, torch.__version__],
        }
        if "<" in function.__qualname__:
            raise TypeError(f"{key['function']} may hide settings; use a module-level function")
        path = self.out / "runs" / f"{_digest(key)[:32]}.json"
        if not self.fresh:
            try:
                return json.loads(path.read_text())["result"]
            except (FileNotFoundError, ValueError, KeyError):
                pass
        torch.manual_seed(self.seed_for(key["function"], arguments))
        text = _encode({**key, "result": function(self, **arguments)})
        write_atomically(path, text)
        return json.loads(text)["result"]


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.part")
    partial.write_text(text)
    partial.replace(path)


def _encode(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(value, sort_keys=sort_keys, default=_fields)


def _fields(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value):
        raise TypeError(f"a run takes and returns JSON values, got a {type(value).__name__}")
    return dataclasses.asdict(value)


def _digest(value: Any) -> str:
    return hashlib.sha256(_encode(value, sort_keys=True).encode()).hexdigest()
