"""Reads conversations from a JSON Lines file, and names the line that is wrong."""

import io
import json
import os
from pathlib import Path
from typing import Any

import datasets

from ..transformers._records import owner_of

_FORMS = (("messages",), ("chosen", "rejected"), ("prompt", "completion"), ("text",))
_TEXTS = ("messages", "chosen", "rejected", "prompt", "completion", "text")
_ABSENT: dict[str, Any] = {"tools": None, "chat_template_kwargs": {}}  # what a record may add


def load_conversations(
    path: str | os.PathLike[str], privacy_unit: str | None = None
) -> datasets.Dataset:
    """The records of a UTF-8 file with a JSON object on each line, in one of TRL's forms.

    It keeps the columns that TRL reads and ``privacy_unit``, which every record must have. Unlike
    ``datasets.load_dataset``, it leaves no copy of the text on disk, and no message quotes it.
    """
    try:
        text = io.StringIO(Path(path).read_bytes().decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 in line {number}; save it as UTF-8") from None
    lines = [(number, line) for number, line in enumerate(text, 1) if line.strip()]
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
    columns = {name: [record.get(name, _ABSENT.get(name)) for record in records] for name in names}
    # A type that was inferred from all records would let one change the others: 1 to 1.0, say.
    kinds: dict[type, Any] = {list: datasets.List(datasets.Json()), dict: datasets.Json()}
    types: Any = {n: kinds.get(type(columns[n][0]), datasets.Value("string")) for n in names}
    return datasets.Dataset.from_dict(columns, datasets.Features(types))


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
    given = {name for name, value in found.items() if value is not None}
    form = next((form for form in _FORMS if given >= set(form)), None)
    if form is None:
        forms = ", or ".join(" and ".join(map(repr, form)) for form in _FORMS)
        raise ValueError(f"{place} has the columns {list(found)[:16]}; give it {forms}")
    texts = [name for name in _TEXTS if name in form or (name == "prompt" and "chosen" in form)]
    record = {name: _text(found[name], name, place) for name in texts if name in given}
    record |= {name: found[name] for name in _ABSENT if name in given}
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{place} has half of an escaped character, such as \\ud83d; remove it"
        ) from None
    if not isinstance(record.get("tools", ""), str):  # TRL parses it, and keeps every digit
        record["tools"] = json.dumps(record["tools"])
    if column is not None:
        owner = owner_of(found[column], column, place)  # a text, so that 7 and "7" share a column
        record[column] = found[column] if isinstance(found[column], str) else owner
    return record


def _text(value: Any, name: str, place: str) -> Any:
    """Content in parts is joined, since a column of strings and lists would be read as JSON."""
    if isinstance(value, str) and name != "messages":
        return value
    if name == "text" or not (isinstance(value, list) and value):
        kind = "a string" if name == "text" else "a list of messages, with at least one"
        raise ValueError(f"{place} must have {kind} in {name!r}")
    for index, message in enumerate(value):
        is_whole = isinstance(message, dict) and isinstance(message.get("role"), str)
        content = message.get("content") if is_whole else None
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = message["content"] = "".join(part["text"] for part in content)
        is_call = is_whole and content is None and "tool_calls" in message
        if not (is_call or isinstance(content, str)):
            raise ValueError(f"{place} lacks a 'role' or a text as 'content' in {name}[{index}]")
    return value


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _form(record: dict[str, Any]) -> str:
    kinds = (
        f"{n!r} as {'text' if isinstance(record[n], str) else 'messages'}"
        for n in _TEXTS
        if n in record
    )
    return " and ".join(kinds)
