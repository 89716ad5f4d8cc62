"""Reading the IDX files that MNIST and Fashion-MNIST come in."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class DataError(Exception):
    """A data file is missing or damaged. The message names it."""


def find(directory: Path, name: str) -> Path:
    """The file ``name`` or ``name.gz`` in a directory."""
    for path in directory / name, directory / f"{name}.gz":
        if path.is_file():
            return path
    raise DataError(f"{directory / name} is missing, and so is {name}.gz")


def decompress(content: bytes, source: str | Path) -> bytes:
    """The content without its gzip wrapper, if it has one."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return gzip.decompress(content)
    except EOFError:
        raise DataError(f"{source} is cut off: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{source} is damaged: {error}") from None


def contents(path: Path) -> bytes:
    """A file's bytes, decompressed."""
    try:
        return decompress(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None


def read(path: Path, dims: int) -> NDArray[np.uint8]:
    """The array of bytes, with ``dims`` axes, in an IDX file that may be gzipped."""
    content = contents(path)
    magic, header = bytes([0, 0, 8, dims]), 4 + 4 * dims
    if not magic.startswith(content[:4]):
        raise DataError(
            f"{path} is not an IDX file of bytes with {dims} axes: "
            f"it starts with {content[:4].hex()}, not {magic.hex()}"
        )
    if len(content) < header:
        raise DataError(f"{path} is cut off: it has {len(content)} of a header's {header} bytes")
    shape = struct.unpack(f">{dims}I", content[4:header])
    found, expected = len(content) - header, math.prod(shape)
    if found != expected:
        fault = "is cut off" if found < expected else "is too long"
        raise DataError(f"{path} {fault}: shape {shape} takes {expected} bytes, and it has {found}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
