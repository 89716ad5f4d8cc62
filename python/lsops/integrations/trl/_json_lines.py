"""Reads conversations from a JSON Lines file, and names the line that is wrong."""

import json
import os
from typing import Any

import datasets

from ..transformers._records import owner_of

_FORMS = (("messages",), ("chosen", "rejected"), ("prompt", "completion"), ("text",))
_TEXTS = ("messages", "chosen", "rejected", "prompt", "completion", "text")
_KEPT = (*_TEXTS, "tools", "chat_template_kwargs")


def load_conversations(
    path: str | os.PathLike[str], privacy_unit: str | None = None
) -> datasets.Dataset:
    """The records of a UTF-8 file with a JSON object on each line, in one of TRL's forms.

    It keeps the columns that TRL reads and ``privacy_unit``, which every record must have. Unlike
    ``datasets.load_dataset``, it leaves no copy of the text on disk, and no message quotes it.
    """
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [(number, line) for number, line in enumerate(file, 1) if line.strip()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    if not lines:
        raise ValueError(f"{path} has no records; put a JSON object on each line")
    records: list[dict[str, Any]] = []
    for number, line in lines:
        place = f"{path}, line {number},"
        records.append(record := _record(line, place, privacy_unit))
        if _form(record) != _form(records[0]):
            raise ValueError(
                f"{place} has {_form(record)}, but line {lines[0][0]} has {_form(records[0])}; "
                "give all records one form"
            )
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    return datasets.Dataset.from_dict(columns, on_mixed_types="use_json")


def _record(line: str, place: str, column: str | None) -> dict[str, Any]:
    try:
        found = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place} is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}); "
            "put one whole object on each line, in UTF-8"
        ) from None
    if not isinstance(found, dict):
        raise ValueError(f"{place} is no JSON object; put one record on each line, in braces")
    if column is not None and column not in found:
        raise ValueError(f"{place} has no column {column!r}, only {list(found)[:16]}; add it")
    record = {name: found[name] for name in _KEPT if found.get(name) is not None}
    if not any(record.keys() >= set(form) for form in _FORMS):
        forms = ", or ".join(" and ".join(map(repr, form)) for form in _FORMS)
        raise ValueError(f"{place} has the columns {list(found)[:16]}; give it {forms}")
    for name in _TEXTS:
        if name in record:
            _check_text(record[name], name, place)
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{place} has half of an escaped character, such as \\ud83d; remove it"
        ) from None
    if column is not None:
        owner_of(found[column], column, place)
        record[column] = str(found[column])  # so that 7 and "7" share a column
    return record


def _check_text(value: Any, name: str, place: str) -> None:
    if isinstance(value, str) and name != "messages":
        return
    if name == "text" or not (isinstance(value, list) and value):
        kind = "a string" if name == "text" else "a list of messages, with at least one"
        raise ValueError(f"{place} must have {kind} in {name!r}")
    for index, message in enumerate(value):
        is_whole = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not (
            is_whole and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
        ):
            raise ValueError(f"{place} lacks a 'role' or a text as 'content' in {name}[{index}]")


def _form(record: dict[str, Any]) -> str:
    kinds = (
        f"{n!r} as {'text' if isinstance(record[n], str) else 'messages'}"
        for n in _TEXTS
        if n in record
    )
    return " and ".join(kinds)
