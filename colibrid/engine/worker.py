"""The compute thread: admits requests, and runs a decode step or a layer of a prompt at a time."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np
import structlog
from numpy.typing import NDArray

from colibrid.engine.forward import Pass, Workspace
from colibrid.engine.generation import Generation
from colibrid.engine.parts import Parts
from colibrid.engine.request import Done, Failed, Profile, Progress
from colibrid.engine.scheduler import Scheduler, TimeShare
from colibrid.engine.status import Totals
from colibrid.errors import StorageError
from colibrid.extensions.kernels import PAGE_TOKENS, Sampler
from colibrid.families.blueprint import HEAD_TOKENS
from colibrid.options import MAX_KV_SLOTS

log = structlog.get_logger()

GROWTH_TOKENS = 2 * PAGE_TOKENS  # room that a newcomer must find, or it would be put back at once
BATCH = None  # the lane of those that decode; each prompt is a lane of its own
STUCK_S = 1.0  # a cancelled pass finishes its layer, so that it can be parked, unless one read takes this long


class _GivenUp(Exception):
    """Nobody wants the pass any more."""


class Worker:
    """Other threads may `add`, set `closing` and `wake`, and read the public attributes."""

    def __init__(self, parts: Parts) -> None:
        self.live: dict[int, Generation] = {}
        self.wake = threading.Event()
        self.closing = False
        self.idle = True
        self.totals = Totals(profile=Profile())
        self._inbox: deque[Generation] = deque()
        self._parts = parts
        self._forward = parts.forward
        self._sizes = parts.plan.sizes
        self._scheduler = Scheduler[Generation](parts.options.kv_slots, self._demand)
        self._time = TimeShare[Generation | None]()
        self._sampler = Sampler(self._sizes.model.config.vocab_size)
        self._batch_workspace = Workspace(parts.forward.cpu, self._sizes, MAX_KV_SLOTS)
        self._batch: list[Generation] = []  # their pages are being written, so they are kept to the step's end
        self._last_lane: Generation | None = BATCH
        self._forward.while_waiting = self._give_up_if_unwanted

    def add(self, member: Generation) -> None:
        self.live[member.number] = member
        self._inbox.append(member)
        self.wake.set()

    def run(self) -> None:
        residency = self._parts.residency
        while True:
            self._take_messages()
            if self.closing and not self.live:
                return
            self._parts.prefixes.expire_parked()
            residency.follow_the_machine()
            self._rebalance()
            if runnable := [member for member in self._scheduler.running if not member.paused]:
                self._step(runnable)
            elif not self.idle:
                self._forward.settle()
                self.idle = True
            elif not residency.warm():
                self.wake.wait(residency.idle_timeout_s)

    def _take_messages(self) -> None:
        if not self.wake.is_set():
            return
        self.wake.clear()
        closing = self.closing  # read first: no request arrives after it is set
        while self._inbox:
            self._scheduler.add(self._inbox.popleft())
        for member in self._scheduler.members():
            if member.job.cancel_wanted:
                self._end(member, Failed("CANCELLED"))
            elif member.job.stop_wanted:
                self._end(member, member.done("stopped"))
            elif closing:
                self._end(member, Failed("SHUTTING_DOWN", "the daemon is stopping"))

    def _demand(self, member: Generation, arriving: bool) -> int:
        kv = self._sizes.kv(len(member.tokens) + arriving * min(GROWTH_TOKENS, member.max_tokens - member.emitted))
        chunk = member.chunk.size if member.chunk else min(member.uncomputed, self._parts.residency.chunk)
        return kv + (self._sizes.workspace(chunk) if chunk > 1 else 0)

    def _rebalance(self) -> None:
        evicted, admitted = self._scheduler.rebalance(self._parts.plan.room(self._parts.memory.budget))
        for member in evicted:
            self._parts.prefixes.detach(member)
        for member in admitted:
            self._parts.prefixes.attach(member)
            if not member.admitted_at:
                member.admitted_at = perf_counter()
                self.totals.prompt_tokens += member.prompt_tokens
            self._count_cached(member)

    def _count_cached(self, member: Generation) -> None:
        if member.context and (found := min(member.context.length, member.prompt_tokens) - member.prefilled) > 0:
            member.cached_tokens += found
            member.prefilled += found
            self.totals.cached_tokens += found

    def _step(self, runnable: list[Generation]) -> None:
        began = self._forward.heartbeat = perf_counter()
        self.idle = False
        batch = [member for member in runnable if member.uncomputed == 1 and not (member.restoring or member.chunk)]
        lanes: list[Generation | None] = [BATCH] * bool(batch)
        lanes += [member for member in runnable if member not in batch]
        lane = self._time.choose(lanes)
        if lane is not self._last_lane:
            self._forward.settle()
            self._last_lane = lane
        if lane is BATCH:
            decoding = self._decode([member for member in batch if member.alone][:1] or batch)
        else:
            decoding = 0
            self._prefill(lane, predict=len(lanes) == 1)
        self._time.charge(lane, spent := perf_counter() - began)
        self.totals.decoded += decoding
        self.totals.decode_s += spent if decoding else 0
        self.totals.prefill_s += 0 if decoding else spent

    def _decode(self, batch: list[Generation]) -> int:
        """One token of each, through every layer. Returns how many of them were past their prompts."""
        forward, pages = self._forward, self._parts.pages
        contexts = [member.context for member in batch if member.context]
        decoding = sum(bool(member.first_logits_at) for member in batch)
        self._batch = batch
        with self._failures_end(batch):
            for context in contexts:
                pages.grow(context, context.length + 1)
            tokens, positions = [member.tokens[-1] for member in batch], [context.length for context in contexts]
            work = forward.begin(self._batch_workspace, tokens, [context.table for context in contexts], positions)
            with self._measured(work, batch):
                while work.layer < forward.depth and self._goes_on(batch):
                    forward.advance(work, 0, predict=True)
                logits = forward.logits(work, 0, work.size) if work.layer == forward.depth else None
            for row, (member, context) in enumerate(zip(batch, contexts, strict=True)):
                member.alone = False
                if logits is not None and member.number in self.live:
                    pages.commit(context, member.tokens, context.length + 1, share=member.request.reuse_prefix)
                    self._deliver(member, logits[row : row + 1])
        self._batch = []
        for member in batch:
            if member.number not in self.live:
                self._parts.prefixes.detach(member)
        return decoding

    def _goes_on(self, batch: list[Generation]) -> bool:
        if not self.wake.is_set():
            return True
        self._take_messages()
        return any(member.number in self.live for member in batch)

    def _give_up_if_unwanted(self, waited_s: float) -> None:
        if waited_s > STUCK_S:
            members = [self._last_lane] if self._last_lane else self._batch
            if self.closing or all(member.job.cancel_wanted or member.job.stop_wanted for member in members):
                raise _GivenUp

    def _prefill(self, member: Generation, *, predict: bool) -> None:
        """A page of a snapshot, a layer of a chunk, or a block of that chunk's logits."""
        forward, context = self._forward, member.context
        assert context
        with self._failures_end([member]):
            if member.restoring:
                self._parts.prefixes.restore_a_page(member, context)
                self._count_cached(member)
                return
            work = member.chunk or self._begin_chunk(member)
            first, logits = member.wanted - context.length, None
            with self._measured(work, [member]):
                if work.layer < forward.depth:
                    forward.advance(work, first, predict=predict)
                    self._report_progress(member, context.length + work.size * work.layer // forward.depth)
                if work.layer == forward.depth and first < work.size:
                    logits = forward.logits(work, first, min(first + HEAD_TOKENS, work.size))
            if work.layer == forward.depth and first + HEAD_TOKENS >= work.size:
                self._finish_chunk(member, work)
            if logits is not None:
                self._deliver(member, logits)

    def _begin_chunk(self, member: Generation) -> Pass:
        """Chunks are even, since a small last one would still read most experts."""
        parts, context = self._parts, member.context
        assert context
        chunks = -(-member.uncomputed // min(parts.residency.chunk, member.request.chunk or member.uncomputed))
        start, size = context.length, -(-member.uncomputed // chunks)
        parts.pages.grow(context, start + size)
        parts.memory.make_room(self._sizes.workspace(size))
        workspace, positions = Workspace(self._forward.cpu, self._sizes, size), range(start, start + size)
        member.chunk = self._forward.begin(
            workspace, member.tokens[start : start + size], [context.table] * size, positions
        )
        parts.memory.take("prefill", self._sizes.workspace(size))
        return member.chunk

    def _finish_chunk(self, member: Generation, work: Pass) -> None:
        parts, context = self._parts, member.context
        assert context
        parts.pages.commit(context, member.tokens, context.length + work.size, share=member.request.reuse_prefix)
        self._forward.settle()
        member.chunk = None
        parts.memory.give("prefill", self._sizes.workspace(work.size))

    def _report_progress(self, member: Generation, done: int) -> None:
        if member.prefilled < done <= member.prompt_tokens:
            member.prefilled = done
            if member.request.progress:
                member.job.emit(Progress(done, member.prompt_tokens))

    def _deliver(self, member: Generation, logits: NDArray[np.float32]) -> None:
        before = member.emitted
        with self._failures_end([member]):
            reason = member.take(logits, self._sampler, self._parts.eos_ids)
            self.totals.emitted += member.emitted - before
            if reason:
                self._end(member, member.done(reason))

    @contextmanager
    def _measured(self, work: Pass, members: list[Generation]) -> Iterator[None]:
        pipeline = self._parts.pipeline
        busy_s, bytes_read = pipeline.busy_s, pipeline.bytes_read
        try:
            yield
        finally:
            profile, work.profile = work.profile, Profile()
            profile.disk_s, profile.bytes_read = pipeline.busy_s - busy_s, pipeline.bytes_read - bytes_read
            self.totals.profile.add(profile)
            if members is self._batch:
                self.totals.decoding.add(profile)
            for member in members:
                if member.number in self.live:
                    member.profile.add(profile)

    @contextmanager
    def _failures_end(self, members: list[Generation]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._forward.settle()
            for member in members:
                member.alone = True
                if member.chunk:
                    member.chunk.spoilt = True
            if isinstance(error, _GivenUp):
                self.wake.set()
                return
            unreadable = isinstance(error, StorageError)
            if not isinstance(error, StorageError | ValueError):  # the second is how a constraint gives up
                log.exception("a request failed unexpectedly")
            if len(members) == 1 and members[0].number in self.live:
                self._end(members[0], Failed("IO_ERROR" if unreadable else "INTERNAL", str(error)))

    def _end(self, member: Generation, ending: Done | Failed) -> None:
        self._scheduler.remove(member)
        if member.chunk:
            self._forward.settle()
        if member not in self._batch:
            self._parts.prefixes.detach(member)
        self._parts.background.save_history()
        self.totals.finished += isinstance(ending, Done)
        self.totals.failed += isinstance(ending, Failed)
        was_idle, self.idle, self._forward.heartbeat = self.idle, False, perf_counter()
        _log_request(member, ending)
        self.idle = was_idle
        del self.live[member.number]
        member.job.emit(ending)


def _log_request(member: Generation, ending: Done | Failed) -> None:
    done = ending if isinstance(ending, Done) else member.done("stopped")
    unreadable = isinstance(ending, Failed) and ending.code == "IO_ERROR"
    log.info(
        "request",
        number=member.number,
        end=ending.reason if isinstance(ending, Done) else ending.code,
        prompt_tokens=done.prompt_tokens,
        cached=done.cached_tokens,
        emitted=done.emitted,
        prefill_s=round(done.prefill_s, 3),
        tok_s=round(done.tokens_per_s, 2),
        hit_percent=round(done.profile.hit_percent, 1),
        **({"error": ending.detail} if unreadable and isinstance(ending, Failed) else {}),
    )
