"""Where a replay loses its time, and what it would gain if one cause were gone."""

import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from bench.scaling_replay import CALLER, OUTSIDE, Action, Cost, Machine
from colibrid.extensions import kernels

Change = Callable[[Action], Action]


@cache
def task_names() -> dict[int, str]:
    lines = subprocess.check_output(["nm", "--defined-only", kernels.__file__], text=True).splitlines()
    addresses = [(int(address, 16), name) for address, _, name in map(str.split, lines)]
    origin = next(address for address, name in addresses if name == "pool_run")
    return {address - origin: name.rpartition("kernels_")[2] for address, name in addresses} | {CALLER: "the caller"}


def print_profile(cost: Cost, threads: int) -> None:
    """What each kind of job adds to the time that perfect sharing would take."""
    lost = Counter({key: elapsed - cost.work[key] / threads for key, elapsed in cost.elapsed.items()})
    for (label, task, shared), ns in lost.most_common(16):
        place = "outside" if label == OUTSIDE else f"layer {label // 2} {('attention', 'experts')[label % 2]}"
        share = cost.elapsed[label, task, shared] / cost.total
        name = task_names()[task] + ("" if shared else ", serial")
        print(f"      {place:18} {name:28} takes {share:5.1%} of the time, and loses {ns / cost.total:5.1%}")


def ideals(machine: Machine) -> dict[str, tuple[Change, Machine]]:
    """Each takes a cost away altogether."""
    free = replace(machine, barrier=0, claim=0)

    def at_once(job: Action) -> Action:
        return job._replace(delay=0)

    def shared_only(job: Action) -> Action:
        return job._replace(ranges=[0]) if len(job.ranges) == 1 else job

    return {
        "the caller took no time": (at_once, machine),
        "unshared jobs took no time": (shared_only, machine),
        "barriers and claims were free": (lambda job: job, free),
        "all three held": (lambda job: at_once(shared_only(job)), free),
    }
