"""The engine's checkpoint of a sharded model: a directory, which any number of ranks can load.

``checkpoint.pt`` is the engine's usual file, with a meta tensor in place of each sharded one. It
names a folder beside it, in which ``torch.distributed.checkpoint`` has stored those. The file is
replaced last, so the weights and the budget that it gives always belong together.
"""

import contextlib
import copy
import functools
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from ...._sharding import layout
from ... import _checkpoints
from ..._accounting.account import Account
from ..ranks import Ranks
from . import units

_FILE = "checkpoint.pt"
_FOLDER = re.compile(r"shards-[0-9a-f]{16}")


def writer(model: nn.Module, path: Any, account: Account) -> Callable[..., None] | None:
    """For a sharded model, ``_checkpoints.write``'s counterpart. Rank 0 learns of all doubts."""
    mesh = units.mesh_of(model)
    if mesh is None:
        return None
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"a sharded model is saved in a directory, so give its path, not {path!r}")
    for state in Ranks(mesh.size()).gather(account.state_dict()):
        account.join(state)
    return functools.partial(_write, mesh)


def reader(model: nn.Module, path: Any) -> Callable[..., Any] | None:
    """For a sharded model or its directory, ``_checkpoints.read``'s counterpart."""
    mesh = units.mesh_of(model)
    is_path = isinstance(path, (str, bytes, os.PathLike))
    if mesh is None and not (is_path and Path(os.fsdecode(path), _FILE).is_file()):
        return None
    if not is_path or Path(os.fsdecode(path)).is_file():
        raise ValueError(
            f"{path} is one file, but a sharded model resumes from a directory; load the file "
            "before fully_shard, without an optimizer, and go on with the same engine"
        )
    return functools.partial(_read, mesh)


def _write(mesh: Any, checkpoint: dict[str, Any], path: Any, options: Mapping[str, Any]) -> None:
    shards: dict[str, Tensor] = {}

    def set_aside(key: str, tensor: Tensor) -> Tensor:
        if not layout.is_sharded(tensor):
            return tensor
        layout.check(tensor, lambda _: key)
        shards[key] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    header, ranks = mapped(checkpoint, set_aside), Ranks(mesh.size())
    directory, is_first = Path(os.fsdecode(path)), ranks.rank == 0
    folder = ranks.gather(f"shards-{secrets.token_hex(8)}")[0]
    header["lsops"].update(shards=folder, sharded=list(shards))
    with ranks.together():
        if is_first:
            directory.mkdir(exist_ok=True)
            (directory / folder).mkdir()
    try:
        with ranks.together():
            if not (directory / folder).is_dir():
                raise FileNotFoundError(f"{directory} is not shared; all ranks must see one path")
        with _plain_errors(OSError, f"the shards could not be written to {directory}"):
            save(shards, checkpoint_id=directory / folder, process_group=mesh.get_group())
        with ranks.together():
            if is_first:
                _checkpoints.write(header, directory / _FILE, options)
    finally:
        if is_first:
            _remove_unused(directory)


def _remove_unused(directory: Path) -> None:
    """Delete the folders of earlier checkpoints, and of any that were never completed."""
    file = directory / _FILE
    try:
        header = _checkpoints.read(file, {"map_location": "meta"})[0] if file.exists() else {}
    except (OSError, ValueError):
        return
    for folder in directory.iterdir():
        if _FOLDER.fullmatch(folder.name) and folder.name != header.get("lsops", {}).get("shards"):
            shutil.rmtree(folder, ignore_errors=True)


def _read(mesh: Any, path: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    def make_room(key: str, tensor: Tensor) -> Tensor:
        if key in shards and mesh is None:
            shards[key] = torch.empty_like(tensor, device="cpu")
        elif key in shards:
            rows = {"device_mesh": mesh, "placements": [dtensor.Shard(0)]}
            shards[key] = dtensor.empty(tensor.shape, dtype=tensor.dtype, **rows)
        return shards.get(key, tensor)  # type: ignore[no-any-return]

    directory, ranks = Path(os.fsdecode(path)), Ranks(mesh.size() if mesh else 1)
    with ranks.together():
        header, account = _checkpoints.read(directory / _FILE, options)
        folder = str(header.get("lsops", {}).get("shards"))
        if not (_FOLDER.fullmatch(folder) and (directory / folder).is_dir()):
            raise ValueError(f"{directory} lacks its folder of shards; load an earlier checkpoint")
    if len(set(ranks.gather(folder))) > 1:
        raise ValueError("the ranks were given different checkpoints; give all the same path")
    shards: dict[str, Any] = dict.fromkeys(header["lsops"]["sharded"])
    checkpoint = mapped(header, make_room)
    failure = f"the shards in {directory} cannot be read"
    with _plain_errors(ValueError, failure), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        group = mesh and mesh.get_group()
        load(shards, checkpoint_id=directory / folder, process_group=group, no_dist=not group)
    return checkpoint, account


def mapped(value: Any, function: Callable[[str, Tensor], Tensor], key: str = "") -> Any:
    """A copy with each tensor replaced, which keeps the attributes of a module's ``state_dict``."""
    if isinstance(value, Tensor):
        return function(key.removeprefix("."), value)
    if type(value) in (list, tuple):
        return type(value)(mapped(each, function, f"{key}.{k}") for k, each in enumerate(value))
    if isinstance(value, dict):
        value = copy.copy(value)
        for name in value:
            value[name] = mapped(value[name], function, f"{key}.{name}")
    return value


@contextlib.contextmanager
def _plain_errors(kind: type[Exception], what: str) -> Iterator[None]:
    """torch raises the ranks' errors as one that ``except Exception`` would not catch."""
    try:
        yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise kind(f"{what}: {cause}") from error
