"""Safetensors headers. The library hides offsets, which are what a streaming reader needs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash

from colibrid.errors import FormatError
from colibrid.extensions.formats import round_up
from colibrid.store.catalog import SECTOR, Shard
from colibrid.store.files import storage_errors

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
DTYPE_BITS = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[Count, Count]


class Tensor(msgspec.Struct, frozen=True, gc=False):
    shard: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    length: int


@dataclass(frozen=True)
class Header:
    shard: Shard
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]


_decode_entry = msgspec.json.Decoder(_Entry).decode


def read_header(path: Path) -> Header:
    """Checks that the tensors' sizes fit their shapes, and that they lie inside the file without overlap."""
    with storage_errors(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        prefix = file.read(LENGTH_BYTES)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise FormatError(f"{path}: a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        if length > MAX_HEADER_BYTES:
            raise FormatError(f"{path}: not a safetensors file: its header would take {length} bytes")
        if LENGTH_BYTES + length > size:
            raise FormatError(f"{path}: truncated: its {size} bytes end inside the header")
        text = file.read(length)

    start = LENGTH_BYTES + length
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(fields.pop("__metadata__", b"null"), type=dict[str, str] | None)
        entries = {name: _decode_entry(raw) for name, raw in fields.items()}
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: damaged header: {error}") from error

    tensors, previous_end, shard_name = {}, 0, path.name
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if entry.dtype not in DTYPE_BITS:
            raise FormatError(f"{path}: tensor {name!r} has the unknown dtype {entry.dtype!r}")
        if (end - begin) * 8 != prod(entry.shape) * DTYPE_BITS[entry.dtype]:
            raise FormatError(f"{path}: tensor {name!r} is {entry.dtype} {list(entry.shape)} in {end - begin} bytes")
        if begin < previous_end:
            raise FormatError(f"{path}: tensor {name!r} overlaps the one before it")
        tensors[name] = Tensor(shard_name, entry.dtype, entry.shape, start + begin, end - begin)
        previous_end = end
    if start + previous_end > size:
        raise FormatError(f"{path}: truncated: it has {size} bytes of {start + previous_end}")
    shard = Shard(path.name, path.parent, size, start, xxhash.xxh3_64_intdigest(prefix + text))
    return Header(shard, tensors, metadata or {})


def build_header(lengths: Mapping[str, int], metadata: Mapping[str, str]) -> bytes:
    """A header for flat U8 tensors that follow it back to back, padded so that they start on a sector."""
    fields: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, length in lengths.items():
        fields[name] = _Entry("U8", (length,), (offset, offset + length))
        offset += length
    text = msgspec.json.encode(fields)
    text = text.ljust(round_up(LENGTH_BYTES + len(text), SECTOR) - LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
