"""The records of a training set: whose they are, and whether a row holds only one."""

import functools
import pickle
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

_PACKED = ("seq_lengths", "cu_seq_lens_q", "cu_seqlens")
_SAMPLE = 32  # rows in which packing is looked for


@dataclass(frozen=True)
class Collator:
    """A trainer's collator, which does not get the column of owners."""

    collate: Callable[[list[Any]], Any]
    column: str | None

    @property
    def __wrapped__(self) -> Any:
        """So that a message names the script's collator."""
        return getattr(self.collate, "data_collator", self.collate)  # within the Trainer's own

    def __call__(self, records: list[Any]) -> dict[str, Any]:
        if self.column is not None:
            records = [{k: v for k, v in each.items() if k != self.column} for each in records]
        batch = dict(self.collate(records))
        if not any(isinstance(value, (Tensor, Mapping, list)) for value in batch.values()):
            raise ValueError(
                f"data_collator gave no tensor, only {list(batch)}; tokenize the examples, and set "
                "remove_unused_columns=False if the model's forward does not name its inputs"
            )
        return batch


def check_indexed(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ValueError(
            "train_dataset must have a length and be indexed, for Poisson sampling, got "
            f"{type(dataset).__name__}; load it without streaming"
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise ValueError(f"train_dataset has the splits {list(dataset)[:8]}; give one of them")
    if not len(dataset):
        raise ValueError("train_dataset has no records")


def owners_in(dataset: Any, column: str) -> list[str]:
    """Each record's owner."""
    if column not in (names := _columns(dataset)):
        raise ValueError(
            f"privacy_unit={column!r} is no column of train_dataset, which has {names[:16]}; name "
            "the one that says whose each record is, and keep it when you tokenize"
        )
    values = enumerate(_values(dataset, column))
    return [owner_of(value, column, f"train_dataset[{row}]") for row, value in values]


def has_records(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, (IterableDataset, str))
    return is_indexed and not isinstance(dataset, Mapping) and len(dataset) > 0


class Training:
    """A training set, to compare other data sets with. It is read once, and only if needed."""

    def __init__(self, dataset: Any, column: str | None) -> None:
        self._dataset, self._column = dataset, column

    @functools.cached_property
    def _owners(self) -> set[str]:
        return set(owners_in(self._dataset, self._column or ""))

    @functools.cached_property
    def _counts(self) -> Counter[Hashable]:
        return Counter(_identities(self._dataset))

    def shares_owners_with(self, dataset: Any) -> bool:
        if self._column is None or self._column not in _columns(dataset):
            return False
        return not self._owners.isdisjoint(map(_name, _values(dataset, self._column)))

    def contains(self, dataset: Any) -> bool:
        """Whether all its records are here, and not just because records tend to repeat."""
        if dataset is self._dataset:
            return True
        counts, theirs = self._counts, set(_identities(dataset))
        # Good and Turing's estimate of the chance that a new record differs from all of these.
        novelty = sum(count == 1 for count in counts.values()) / counts.total()
        is_telling = novelty > 0.8 or (1 - novelty) ** len(theirs) < 1e-3
        return is_telling and theirs <= counts.keys()


def _identities(dataset: Any) -> list[Hashable]:
    """What tells each record from all others. No image or sound is decoded for it."""
    if isinstance(dataset, Subset):
        whole = _identities(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [each for part in dataset.datasets for each in _identities(part)]
    if isinstance(dataset, (list, tuple)):
        return list(map(id, dataset))
    if not hasattr(dataset, "with_format"):
        return [(id(dataset), index) for index in range(len(dataset))]
    made = [name for name in dataset.column_names if re.fullmatch("ref_.*_logps", name)]
    tables = dataset.remove_columns(made).with_format("arrow").iter(1024)  # TRL's, in batches
    columns = ([each.to_numpy() for each in table.columns] for table in tables)
    return [hash(pickle.dumps(row)) for each in columns for row in zip(*each, strict=True)]


def _columns(dataset: Any) -> list[str]:
    if hasattr(dataset, "column_names"):
        return list(dataset.column_names)
    return list(dataset[0]) if isinstance(dataset[0], Mapping) else []


def _values(dataset: Any, column: str) -> Iterable[Any]:
    if hasattr(dataset, "column_names"):
        return list(dataset.with_format(None)[column][:])
    return (dataset[row].get(column) for row in range(len(dataset)))


def owner_of(value: Any, column: str, place: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple, dict)):
        raise ValueError(
            f"{place} has a {type(value).__name__} in {column!r}; give each record one name or id"
        )
    is_missing = value is None or (value == value) is not True  # NaN, and the NA of pandas
    if is_missing or not (name := _name(value)):
        raise ValueError(f"{place} has no {column!r}; give it one, or remove the record")
    return name


def _name(value: Any) -> str:
    """One spelling for each person. To join two people costs no privacy, and to split one does."""
    value = value.tolist() if hasattr(value, "tolist") else value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if not text.isascii():
        seen = (each for each in text if unicodedata.category(each) != "Cf")
        text = unicodedata.normalize("NFKC", "".join(seen))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(text.split())).casefold()


def check_unpacked(dataset: Any, ends: Sequence[int]) -> None:
    """Refuse, or warn of, rows that hold several records. ``ends`` are tokens that end a text."""
    places = sorted(set(np.linspace(0, len(dataset) - 1, _SAMPLE).astype(int).tolist()))
    rows = [row for place in places if isinstance(row := dataset[place], Mapping)]
    sign = next((f"the column {name!r}" for name in _PACKED if rows and name in rows[0]), None)
    if any(map(_restarts, rows)):
        sign = sign or "position_ids that start again within a row"
    if any(map(_numbers_texts, rows)):
        sign = sign or "an attention_mask that numbers the texts in a row"
    cure = "give the records unpacked"
    if not sign and _is_cut_from_a_stream(rows[:-1], ends):
        sign = "rows of one length with the ends of texts inside"
        cure += ", or if each row is one person's, name them in a privacy_unit"
    if sign:
        raise ValueError(
            f"train_dataset is packed, as {sign} shows, so a row is no unit of privacy; {cure}"
        )
    if _is_filled_with_texts([_without_padding(row) for row in rows[:-1]], ends):
        warnings.warn(  # conversations that were all cut short at an end token look the same
            "train_dataset looks packed, since its rows are about equally long, although they hold "
            "different numbers of whole texts. Epsilon is for one row; give the records unpacked, "
            "or if each row is one person's, name them in a privacy_unit",
            stacklevel=2,
        )


def _line(row: Mapping[str, Any], name: str) -> Any:
    """A field's numbers, or none unless it is one line of them."""
    try:
        values = torch.as_tensor(row[name]).cpu().numpy()
    except (KeyError, TypeError, ValueError, RuntimeError):
        return np.empty(0)
    return values if values.ndim == 1 else np.empty(0)


def _restarts(row: Mapping[str, Any]) -> bool:
    positions, mask = _line(row, "position_ids"), _line(row, "attention_mask")
    positions = positions[mask != 0] if mask.shape == positions.shape else positions
    return bool((np.diff(positions[positions <= 1]) == 1).sum() > 1)


def _numbers_texts(row: Mapping[str, Any]) -> bool:
    mask = _line(row, "attention_mask")
    numbers = mask[mask != 0]
    return bool(len(numbers) and numbers[0] == 1 < numbers[-1] and (np.diff(numbers) >= 0).all())


def _without_padding(row: Mapping[str, Any]) -> Any:
    """A row's tokens. Padding that no mask shows leaves one, which may be the text's end."""
    tokens, mask = _line(row, "input_ids"), _line(row, "attention_mask")
    tokens = tokens[mask != 0] if mask.shape == tokens.shape else tokens
    return tokens[: np.flatnonzero(tokens != tokens[-1:]).max(initial=-1) + 2]


def _is_filled_with_texts(rows: list[Any], ends: Sequence[int]) -> bool:
    """A chat has an end in each turn too, but grows with their number unless it is cut off."""
    places = [np.flatnonzero(np.isin(row, ends)) for row in rows]
    are_whole = [np.isin(row[-3:], ends).any() for row in rows]  # a newline and padding may follow
    if len(rows) < 8 or np.mean(are_whole) < 0.9:
        return False
    usual = np.median(np.concatenate([np.diff(each, prepend=-1) for each in places]))
    return bool(2 * np.std(list(map(len, rows))) < usual * np.std(list(map(len, places))))


def _is_cut_from_a_stream(rows: list[Any], ends: Sequence[int]) -> bool:
    """Padded rows would often end alike, and those of a chat or a pair of texts start alike."""
    lines = [_line(row, "input_ids") for row in rows]
    if len(lines) < 4 or len(set(map(len, lines))) > 1 or len(lines[0]) < 4:
        return False
    table, inside = np.stack(lines), np.concatenate([_without_padding(row)[1:-2] for row in rows])
    first, last, usual = (
        np.unique(each, return_counts=True)[1] for each in (table[:, 0], table[:, -1], table)
    )
    has_ends = np.isin(inside, ends).sum() > 2 * np.median(usual) + 4  # beyond chance
    return bool(has_ends and 2 * max(first.max(), last.max()) <= len(rows))
