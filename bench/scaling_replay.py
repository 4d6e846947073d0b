"""Turns a recording of the kernel pool into the time that the same work would take on several threads."""

import heapq
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# `Event` in extensions/c/colibrid.h. Times are in nanoseconds throughout.
EVENT = np.dtype([("kind", "i4"), ("units", "i4"), ("task", "i8"), ("began", "i8"), ("ended", "i8")])
OUTSIDE = -1  # the label of what is in no layer. Layer n's attention has 2n, and its feed-forward 2n + 1
CALLER = 0  # in place of a task's address: the time in which every job waits for the caller to post it


class Kind(IntEnum):
    MARK, WAIT, POST, UNSHARED, FIRST_RANGE, LATER_RANGE = range(6)


class Action(NamedTuple):
    """What the caller does, after `delay` of its own work: it posts a job or a mark, or it waits."""

    delay: int
    label: int
    task: int = CALLER
    ranges: Sequence[int] = ()  # their times, in the order in which they are claimed
    left_out: int | None = None  # of a wait: how many of the latest jobs it does not wait for


class Part(NamedTuple):
    label: int
    task: int
    is_shared: bool


@dataclass(frozen=True)
class Machine:
    speeds: Sequence[float]  # of each thread, where the recording core has 1. The first is the caller
    barrier: float = 2000  # for a shared job: to hand each thread its first range, and to learn that all have ended
    claim: float = 100  # for each later range, and each unshared job. Claims take turns, as they change one cache line

    def run(self, ranges: Sequence[int], start: float, caller_free: float) -> tuple[float, float]:
        """When a job ends, and when the caller has done its part. A range goes to the thread that is free first."""
        if len(self.speeds) == 1:
            return (end := max(start, caller_free) + sum(ranges) / self.speeds[0]), end
        if len(ranges) < 2:  # whichever thread ended the job before
            return start + self.claim + sum(ranges) * len(self.speeds) / sum(self.speeds), caller_free
        free = sorted((start if thread else max(start, caller_free), thread) for thread in range(len(self.speeds)))
        claimed = end = start
        for duration in ranges:
            at, thread = free[0]
            if at > start:
                at = claimed = max(claimed, at) + self.claim
            heapq.heapreplace(free, (done := at + duration / self.speeds[thread], thread))
            end, caller_free = max(end, done), caller_free if thread else done
        return end + self.barrier, caller_free


@dataclass(frozen=True)
class Cost:
    work: Counter[Part] = field(default_factory=Counter)
    elapsed: Counter[Part] = field(default_factory=Counter)

    @property
    def total(self) -> float:
        return self.elapsed.total()

    @staticmethod
    def typical(costs: Sequence["Cost"]) -> "Cost":
        """Each part's median. One thread that poses as N meets N times the timer interrupts that they would."""
        parts = {part for cost in costs for part in cost.elapsed}
        tables = [cost.work for cost in costs], [cost.elapsed for cost in costs]
        return Cost(*(Counter({part: statistics.median(t[part] for t in each) for part in parts}) for each in tables))

    def weighted(self, by_label: Mapping[int, float]) -> "Cost":
        tables = self.work, self.elapsed
        return Cost(*(Counter({part: ns * by_label[part.label] for part, ns in each.items()}) for each in tables))


def actions_of(events: NDArray[np.void]) -> list[Action]:
    """A mark's own action has the label before it, since its delay belongs there."""
    actions, unrun, ranges = [], deque[int](), []
    label, now = OUTSIDE, int(events["began"][0])
    for kind, units, task, began, ended in events.tolist():
        delay, now = began - now, ended
        if kind >= Kind.UNSHARED:
            ranges.insert(0, ended - began)  # they were run from the last to the first
            if kind != Kind.LATER_RANGE:
                post = unrun.popleft()
                actions[post], ranges = actions[post]._replace(task=task, ranges=ranges), []
            continue
        if kind == Kind.POST:
            unrun.append(len(actions))
        actions.append(Action(delay, label, left_out=units if kind == Kind.WAIT else None))
        label = units if kind == Kind.MARK else label
    return actions


def replay(actions: Iterable[Action], machine: Machine) -> Cost:
    """Jobs run in order, each once it is posted. The caller joins in only while it waits."""
    cost, queue = Cost(), deque[tuple[Action, float]]()
    caller = ended = 0.0
    jobs = 0  # in the queue, which also has marks
    for action in [*actions, Action(0, OUTSIDE, left_out=0)]:
        caller += action.delay / machine.speeds[0]
        if action.left_out is None:
            queue.append((action, caller))
            jobs += bool(action.ranges)
            continue
        while queue and jobs - bool(queue[0][0].ranges) >= action.left_out:
            job, posted = queue.popleft()
            jobs -= bool(job.ranges)
            start, part = max(ended, posted), Part(job.label, job.task, len(job.ranges) > 1)
            cost.elapsed[Part(job.label, CALLER, False)] += start - ended
            ended, caller = machine.run(job.ranges, start, caller) if job.ranges else (start, caller)
            cost.elapsed[part] += ended - start
            cost.work[part] += sum(job.ranges)
        caller = max(caller, ended)
    return cost
