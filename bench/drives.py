"""Decoding Granite at cap 8 from simulated drives: folders mounted through slowdrive.c at set speeds.

Needs FUSE: apt-get install libfuse3-dev fuse3 pkg-config
"""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from bench import granite
from bench.harness import WORK, Timing, daemon, interleave, ratio, run_chosen, spread
from colibrid.serve.client import Client, Data

RUNS = 3
SPEED = 100  # MB/s; the simulation costs CPU, so it must stay slow
PROMPT = 2


@dataclass(frozen=True)
class Drive:
    folder: Path
    control: Path

    def set(self, speed: float, fault: str = "none") -> None:
        (staged := self.control.with_suffix(".new")).write_text(f"{speed} {fault}")
        staged.replace(self.control)

    def unplug(self) -> None:
        subprocess.run(["fusermount3", "-uqz", self.folder], check=False)


@cache
def _program() -> Path:
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
    subprocess.run(["cc", "-O2", Path(__file__).with_name("slowdrive.c"), "-o", WORK / "slowdrive", *flags], check=True)
    return WORK / "slowdrive"


@contextmanager
def mounted(model: Path, count: int) -> Iterator[list[Drive]]:
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        drives = [Drive(Path(root) / f"drive{number}", Path(root) / f"control{number}") for number in range(count)]
        for drive in drives:
            drive.folder.mkdir()
            drive.set(10**6)
            process = subprocess.Popen([_program(), model, drive.folder, drive.control], stdout=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(drive.unplug)
            stack.callback(drive.set, 10**6)
            while not drive.folder.is_mount() and process.poll() is None:
                time.sleep(0.01)
        yield drives


def _flags(drives: list[Drive]) -> list[object]:
    return ["--cap", 8, *(flag for drive in drives[1:] for flag in ("--mirror", drive.folder))]


def decode_on(speeds: tuple[float, ...], *flags: object, decode: int = 6, **settings: object) -> Timing:
    with mounted(granite.packed(), len(speeds)) as drives:
        for drive, speed in zip(drives, speeds, strict=True):
            drive.set(speed)
        with daemon(drives[0].folder, *_flags(drives), *flags, **settings) as server:
            return server.time(granite.tokens(PROMPT), decode)


def scaling() -> None:
    """one drive, two equal ones, and a third that is five times slower"""
    sets = {"one": (SPEED,), "two": (SPEED, SPEED), "two and a slow one": (SPEED, SPEED, SPEED / 5)}
    results = interleave(RUNS, {name: partial(decode_on, speeds) for name, speeds in sets.items()})
    speeds = {name: [timing.decode_tok_s for timing in timings] for name, timings in results.items()}
    for name, values in speeds.items():
        print(f"  {name:<20}{spread(values)} tok/s, {ratio(values, speeds['one']):.2f}x")


def slowdown() -> None:
    """one of two drives falls to a tenth of its speed, and later recovers: its share of the reads, each second"""
    with mounted(granite.packed(), 2) as drives, daemon(drives[0].folder, *_flags(drives)) as server:
        drives[0].set(SPEED)
        with Client(server.socket) as client:
            client.submit(granite.tokens(PROMPT), max_tokens=1000, temperature=0.7, ignore_eos=1)
            for speed in (SPEED, SPEED / 10, SPEED):
                drives[1].set(speed)
                shares = []
                for _ in range(5):
                    before = [drive["bytes_read"] for drive in server.status()["drives"]]
                    time.sleep(1)
                    read = [d["bytes_read"] - b for d, b in zip(server.status()["drives"], before, strict=True)]
                    shares.append(f"{read[1] / sum(read):.0%}")
                print(f"  at {speed:g} MB/s:", *shares)


def prefetch() -> None:
    """with and without prefetch: where reads take about as long as compute, and where they take far longer"""
    slow_compute = {"env": {"COLIBRID_ISA": "portable"}, "decode": 24}
    for title, run in (
        (
            "portable kernels on one thread, cap 26",
            partial(decode_on, (150,), "--threads", 1, "--cap", 26, **slow_compute),
        ),
        ("cap 8", partial(decode_on, (SPEED,))),
    ):
        print(f"  {title}")
        for name, timings in interleave(RUNS, {"off": partial(run, "--no-prefetch"), "on": run}).items():
            size = granite.expert_bytes(granite.packed())
            profiles = [timing.decode for timing in timings]
            wasted = (100 * (1 - (p["lookups"] - p["hits"]) * size / p["bytes_read"]) for p in profiles)
            print(
                f"    {name:<4}{spread(timing.decode_tok_s for timing in timings)} tok/s; seconds of wait "
                f"{spread(p['wait_s'] for p in profiles)}, reading {spread(p['disk_s'] for p in profiles)}, compute "
                f"{spread(p['matmul_s'] + p['attention_s'] + p['head_s'] for p in profiles)}; wasted {spread(wasted)}%"
            )


def faults() -> None:
    """a fault in the middle of an answer, at cap 1: the tokens must be the same, and SIGTERM must still work"""

    flags = "--cap", 1, "--verify", "always"

    def answer(victim: int, fault: str | None) -> tuple[bytes, float]:
        with mounted(granite.packed(), 2) as drives, daemon(drives[0].folder, *_flags(drives), *flags) as server:
            server.client.submit(granite.tokens(PROMPT), max_tokens=8, ignore_eos=1)
            tokens = []
            for reply in server.client.replies():
                if isinstance(reply, Data):
                    tokens.append(reply.data)
                    if fault and len(tokens) == 3:
                        drives[victim].unplug() if fault == "unplug" else drives[victim].set(10**6, fault)
            began = time.perf_counter()
            server.process.terminate()
            while server.socket.exists() or not _has_exited(server.process.pid):
                time.sleep(0.01)
            drives[victim].set(10**6)
            return b"".join(tokens), time.perf_counter() - began

    expected, _ = answer(0, None)
    for victim, name in enumerate(("primary", "mirror")):
        for fault in ("eio", "flip", "hang", "unplug"):
            text, stop_s = answer(victim, fault)
            verdict = "the same" if text == expected else "OTHER"
            print(f"  {fault} on the {name}: {verdict} tokens; stopped in {stop_s:.1f} s")


def _has_exited(pid: int) -> bool:
    """Its main thread has. The kernel keeps a thread that is stuck in a read until the drive answers."""
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "Z"


if __name__ == "__main__":
    if not shutil.which("fusermount3"):
        raise SystemExit(__doc__)
    run_chosen({each.__name__: each for each in (scaling, slowdown, prefetch, faults)})
