"""Whether a file is a usable copy of a shard, and how it can be read."""

import errno
import os
from pathlib import Path

import xxhash

from colibrid.extensions.memory import allocate
from colibrid.store.catalog import SECTOR, Shard


def supports_direct(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [allocate(SECTOR)], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.EINVAL:
            return False
        raise
    return True


def mismatch(shard: Shard, folder: Path) -> str | None:
    """None for a usable copy, else "missing", "size" or "header"."""
    try:
        with (folder / shard.name).open("rb") as file:
            if os.fstat(file.fileno()).st_size != shard.size:
                return "size"
            return None if xxhash.xxh3_64_intdigest(file.read(shard.header_size)) == shard.header_sum else "header"
    except OSError:
        return "missing"
