"""How fast this machine could run a model, if only its multipliers, its RAM or its drives held it back."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from colibrid.engine.sizes import Sizes
from colibrid.experts.dispatch import MAX_PIECE
from colibrid.experts.drive_queue import LANES
from colibrid.extensions.kernels import Cpu
from colibrid.extensions.memory import allocate
from colibrid.store.copies import supports_direct

RAM_PROBE_BYTES = 512 << 20  # far more than any CPU's caches
DISK_PROBE_BYTES = 256 << 20
DISK_PROBE_S = 0.5
TRIES = 9


@dataclass(frozen=True)
class Speeds:
    int8_ops: float  # per second, counting a multiply-add as two
    ram_bytes: float
    disk_bytes: float


@dataclass(frozen=True)
class Ceiling:
    seconds: float
    bound: str  # "compute", "RAM" or "disk"


def measure_speeds(threads: int, disk_bytes: float) -> Speeds:
    """The median of a few tries: on a shared host the best one is a speed that does not last."""
    cpu, memory = Cpu(threads), allocate(RAM_PROBE_BYTES)
    np.frombuffer(memory, np.uint8).fill(1)
    ops = statistics.median(cpu.int8_peak() for _ in range(TRIES))
    return Speeds(ops, statistics.median(cpu.read_bandwidth(memory) for _ in range(TRIES)), disk_bytes)


def measure_disk(files: Sequence[Path]) -> float:
    """Bytes per second, reading as the daemon does: large direct reads, a few at a time."""
    flags = os.O_RDONLY | (os.O_DIRECT if supports_direct(files[0]) else 0)
    places = itertools.cycle([(file, at) for file in files[-64:] for at in range(0, file.stat().st_size, MAX_PIECE)])

    def lane(buffer: memoryview) -> int:
        done = 0
        while time.perf_counter() < began + DISK_PROBE_S:
            file, at = next(places)
            descriptor = os.open(file, flags)
            try:
                done += os.preadv(descriptor, [buffer], at)
            finally:
                os.close(descriptor)
        return done

    buffers, began = [memoryview(allocate(MAX_PIECE)) for _ in range(LANES)], time.perf_counter()
    with ThreadPoolExecutor(LANES) as pool:
        return sum(pool.map(lane, buffers)) / (time.perf_counter() - began)


def measure_empty_disk(folder: Path) -> float:
    """For a folder with no model in it yet, by a file that is written and removed."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as file:
        file.writelines(itertools.repeat(os.urandom(MAX_PIECE), DISK_PROBE_BYTES // MAX_PIECE))
        file.flush()
        os.fsync(file.fileno())
        return measure_disk([Path(file.name)])


def decode_ceiling(sizes: Sizes, speeds: Speeds, position: int, missed_bytes: float) -> Ceiling:
    """For one token."""
    weights = sizes.dense_per_token + sizes.experts_per_token
    return _ceiling(speeds, 2 * _weights_used(sizes, head=True), weights + sizes.kv(position), missed_bytes)


def prefill_ceiling(sizes: Sizes, speeds: Speeds, tokens: int, missed_bytes: float) -> Ceiling:
    """For a whole prompt. The scores of attention itself are not counted, so a long one stays further below it."""
    touched = min(sizes.all_experts, tokens * sizes.experts_per_token)
    return _ceiling(speeds, 2 * tokens * _weights_used(sizes, head=False), sizes.dense + touched, missed_bytes)


def _weights_used(sizes: Sizes, *, head: bool) -> int:
    model, bank = sizes.model, sizes.model.banks[0]
    dense = sum(spec.rows * spec.cols for spec in model.tensors if spec.role in ("dense", "exact"))
    experts = len(model.banks) * bank.top_k * 3 * bank.hidden * bank.width
    return dense + experts + head * model.config.vocab_size * model.config.hidden_size


def _ceiling(speeds: Speeds, operations: float, ram_bytes: float, disk_bytes: float) -> Ceiling:
    times = {
        "compute": operations / speeds.int8_ops,
        "RAM": ram_bytes / speeds.ram_bytes,
        "disk": disk_bytes / speeds.disk_bytes,
    }
    bound = max(times, key=times.__getitem__)
    return Ceiling(times[bound], bound)
