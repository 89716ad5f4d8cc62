"""The budget and the report in ``Trainer``'s folders."""

import contextlib
import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from ...privacy import PrivacyEngine, PrivacyReport, _files, _optimizer_state
from ...privacy._accounting.account import Account
from ...privacy._accounting.history import count

REPORT_NAME, PROGRESS_NAME = "privacy_report.json", "privacy_state.json"
_PROGRESS_VERSION = 1
_WEIGHTS = ("*.safetensors", "*_model*.bin", "*/adapter_model.*")
_START, _END = "<!-- privacy report -->", "<!-- end of the privacy report -->"


def weights_in(folder: Path) -> dict[Path, int]:
    """The files of a model, each with the time at which it was written."""
    found = (file for pattern in _WEIGHTS for file in folder.glob(pattern))
    own = (f for f in found if f.parent == folder or not f.parent.name.startswith("checkpoint-"))
    return {file: file.stat().st_mtime_ns for file in sorted(own)}


def with_hashes(report: PrivacyReport, folder: Path, files: Iterable[Path]) -> PrivacyReport:
    hashes = {file.relative_to(folder).as_posix(): _sha256(file) for file in files}
    return dataclasses.replace(report, weights_sha256=hashes)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_report(report: PrivacyReport, folder: Path) -> None:
    _write(folder / REPORT_NAME, json.dumps(report.to_dict(), indent=2) + "\n")
    write_card(report, folder)


def write_card(report: PrivacyReport, folder: Path) -> None:
    """Put the report at the end of the model's card, in place of an earlier one."""
    card = folder / "README.md"
    text = card.read_text("utf-8", "surrogateescape") if card.is_file() else "---\n{}\n---\n"
    text = re.sub(f"{_START}.*?{_END}", "", text, flags=re.S).rstrip()
    section = f"## Differential privacy\n\n```text\n{report}\n```"
    _write(card, f"{text}\n\n{_START}\n{section}\n{_END}\n")


def write_progress(progress: Mapping[str, Any], folder: Path) -> None:
    _write(folder / PROGRESS_NAME, json.dumps({"format_version": _PROGRESS_VERSION, **progress}))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _files.replacing(path) as file:
        file.write(text.encode("utf-8", "surrogateescape"))


def clear(folder: Path) -> None:
    """Delete an earlier run's files, which a resume would pair with those saved next."""
    states = TRAINER_STATE_NAME, PROGRESS_NAME, OPTIMIZER_NAME, SCHEDULER_NAME, "rng_state*.pth"
    for pattern in (*states, *_WEIGHTS):
        for file in folder.glob(pattern):
            file.unlink()


def _most_steps_near(folder: Path) -> int:
    """The most that a report has counted, in this checkpoint, beside it or in another."""
    most = 0
    for place in folder, folder.parent, *folder.parent.glob("checkpoint-*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            most = max(most, json.loads((place / REPORT_NAME).read_bytes())["steps"])
    return most


def take_progress(folder: Path, engine: PrivacyEngine) -> dict[str, Any]:
    """Count a checkpoint's steps before ``Trainer`` loads its weights, and return the run's state.

    Otherwise a resume that fails in between would leave trained weights with an unspent budget.
    """
    if not folder.is_dir():
        raise ValueError(f"resume_from_checkpoint must be a folder, but {folder} is none")
    try:  # Trainer writes this file last
        done = json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"]
    except (FileNotFoundError, ValueError):
        raise ValueError(
            f"{folder} has no whole {TRAINER_STATE_NAME}, so it is no checkpoint, or its run was "
            "killed while saving it; resume from an earlier checkpoint"
        ) from None
    progress, account = _progress_in(folder), Account.of(engine.accountant)
    own: dict[str, int] = {}  # the steps of the checkpoint's trainer, by their run's id
    if (saved := progress.get("account")) is not None:
        account.check(saved)
        releases = {name: count(run) for name, run in saved["runs"].items()}
        own = saved["run"]["steps"] if "run" in saved else releases
    counted = sum(own.values())
    if saved is None or counted < done:
        raise ValueError(
            f"{folder} is at step {done}, but has counted {counted} private steps; resume from a "
            "checkpoint of a private trainer, saved without save_only_model"
        )
    if own.keys().isdisjoint(account.state_dict()["runs"]):
        account.count_spared()  # of another trainer's plan, which this one does not go on with
    account.merge(saved)
    if (spared := progress.get("spared")) and not (
        account.spared and account.spared[2] > spared[2]
    ):
        account.spared = tuple(spared)
    if (later := _most_steps_near(folder) - max(engine.steps, done)) > 0:
        warnings.warn(
            f"a privacy report in {folder.parent} has {later} more steps than this checkpoint. "
            "They are not counted here, so release nothing that they trained or helped to choose",
            stacklevel=3,
        )
    return progress


def _progress_in(folder: Path) -> dict[str, Any]:
    """A checkpoint without that file may hold the budget in the optimizer's state."""
    if (path := folder / PROGRESS_NAME).is_file():
        try:
            progress = dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError):
            raise ValueError(f"{path} is damaged; resume from an earlier checkpoint") from None
        _optimizer_state.check_version(str(path), progress.get("format_version"), _PROGRESS_VERSION)
        return progress
    if not (folder / OPTIMIZER_NAME).is_file():
        return {}
    state = torch.load(folder / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=True)
    return {"account": _optimizer_state.account_in(state["param_groups"])}


def warn_of_origin(model: Any, engine: PrivacyEngine) -> None:
    origin = getattr(model, "name_or_path", None)
    if not engine.steps and origin and Path(origin, REPORT_NAME).is_file():
        warnings.warn(
            f"the model from {origin} has been trained privately, and that budget is not counted "
            "here; on the same data, use train(resume_from_checkpoint=...) in its place",
            stacklevel=3,
        )
