"""Takes one turn at a time: a decode step for all who are ready, or a layer of one prompt's chunk."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import structlog

from colibrid.engine.batches import BatchPlanner
from colibrid.engine.generation import ConstraintFailed, Generation, Reason
from colibrid.engine.inbox import Inbox
from colibrid.engine.misses import GivenUp
from colibrid.engine.parts import Parts
from colibrid.engine.phase import Change, Phase
from colibrid.engine.plan import BATCH_ROWS
from colibrid.engine.report import Reporter
from colibrid.engine.request import Failed, Profile
from colibrid.engine.roster import Roster
from colibrid.engine.scheduler import TimeShare
from colibrid.engine.step import Entry, Step, Workspace
from colibrid.errors import StorageError
from colibrid.experts.pipeline import PipelineFailed
from colibrid.extensions.formats import ceil_div
from colibrid.extensions.kernels import Sampler
from colibrid.families.blueprint import HEAD_TOKENS
from colibrid.memory.allowance import Exhausted

log = structlog.get_logger()

PAUSE_AFTER_S = 0.05  # a decode step looks for STOP and CANCEL at the first end of a layer after this
PROGRESS_EVERY_S = 1.0  # of a prompt that is in a later stage
BATCH = None  # the turn of those that decode; each prompt has a turn of its own

Endings = dict[Generation, Reason | Failed]


@dataclass(eq=False, slots=True)
class Batch:
    entries: dict[Generation, Entry]
    began: float
    step: Step | None = None

    @property
    def is_wanted(self) -> bool:
        return any(member.phase is Phase.DECODING for member in self.entries)

    @property
    def can_go_on(self) -> bool:
        return bool(self.step and self.step.trip and self.step.trip.done()) or not self.is_wanted


class Stepper:
    """For the compute thread only."""

    def __init__(self, parts: Parts, inbox: Inbox, roster: Roster, reporter: Reporter) -> None:
        self._parts = parts
        self._forward = parts.forward
        self._inbox = inbox
        self._roster = roster
        self._reporter = reporter
        self._time = TimeShare[Generation | None]()
        self._batches = BatchPlanner(parts.options.draft, can_rewind=parts.can_rewind)
        self._away: list[Batch] = []  # in the later stages
        self._sampler = Sampler(parts.plan.sizes.model.config.vocab_size, parts.forward.cpu)
        self._batch_workspace = Workspace(parts.forward.cpu, parts.plan.sizes, BATCH_ROWS)

    @property
    def decoding(self) -> list[Generation]:
        return [member for batch in self._away for member in batch.entries]

    def finish_batches(self) -> None:
        """Those that are back from the later stages, or that nobody wants any more."""
        for batch in [batch for batch in self._away if batch.can_go_on]:
            self._away.remove(batch)
            self._decode(batch)

    def drop_batches(self) -> None:
        while self._away:
            self._close(self._away.pop(), Change.STEP_FAILED)

    def wait(self) -> None:
        """For a later stage. The time counts as the steps' own."""
        self._forward.read_for(None)
        began, totals = perf_counter(), self._reporter.totals
        self._inbox.wake.wait(PROGRESS_EVERY_S)
        if any(member.is_answering for member in self.decoding):
            totals.decode_s += perf_counter() - began
        else:
            totals.prefill_s += perf_counter() - began
        for member in self._roster.running:
            if member.phase is Phase.PREFILLING:
                member.report_progress(self._forward.depth)

    def rest(self) -> None:
        """Nobody can run, so let go of what the last turns left."""
        self._forward.read_for(None)
        self._time.clear()

    def take_turn(self, runnable: list[Generation]) -> None:
        began = perf_counter()
        isolated = [member for member in runnable if member.phase is Phase.ISOLATED]
        batch = isolated[:1] or [member for member in runnable if member.phase is Phase.READY]
        prompts = [member for member in runnable if member.phase in (Phase.MATCHING, Phase.PREFILLING)]
        turn = self._time.choose([BATCH, *prompts] if batch else prompts)
        if turn is BATCH:
            # Each stage gets a share of those who decode, so that all stages work at once.
            share = ceil_div(len(batch) + len(self.decoding), self._parts.onward.stages)
            entries = self._batches.plan(batch[:share], may_draft=not isolated)
            self._roster.change(list(entries), Change.JOIN_STEP)
            self._decode(Batch(entries, began))
        elif turn.phase is Phase.MATCHING:
            with self._measured([turn]):
                self._roster.go_on_matching(turn)
        else:
            self._prefill(turn, predict=len(runnable) == 1)
        self._time.charge(turn, perf_counter() - began)

    def _decode(self, batch: Batch) -> None:
        """As far as it can go. If the step fails, a request that was alone in it ends; else each is tried alone."""
        members, endings, outcome = list(batch.entries), Endings(), Change.STEP_FAILED
        culprit = members[0] if len(members) == 1 and not batch.entries[members[0]].draft else None
        with _failure_ends(culprit, endings), self._measured(members) as profile:
            step = batch.step = batch.step or self._begin(list(batch.entries.values()), self._batch_workspace, profile)
            while not step.trip and batch.is_wanted:
                self._advance(step, members, profile, seconds=PAUSE_AFTER_S, predict=True)
                self._roster.take_messages()
            if self._is_back(step, profile):
                self._sample(step, members, profile, endings)
                outcome = Change.STEP_OVER
            elif step.trip and batch.is_wanted:
                self._away.append(batch)
                step.trip.add_done_callback(self._inbox.wake_for)
                return
        self._close(batch, outcome)
        self._end(endings)

    def _close(self, batch: Batch, outcome: Change) -> None:
        if batch.step and outcome is Change.STEP_OVER:
            self._batches.learn(batch.step, perf_counter() - batch.began, self._reporter.totals)
            batch.step.commit(can_rewind=self._parts.can_rewind)
        elif batch.step:
            batch.step.abort()
        self._roster.change(list(batch.entries), outcome)

    def _prefill(self, member: Generation, *, predict: bool) -> None:
        """A layer of a chunk, or a block of its logits. A chunk that needs none does not wait for the later stages."""
        parts, ahead, endings, sound = self._parts, member.ahead, Endings(), False
        with _failure_ends(member, endings), self._measured([member]) as profile:
            while ahead and ahead[0].done():
                ahead.popleft().result().count(profile)
            if not member.step:
                rows = self._chunk_rows(member)
                workspace = Workspace(self._forward.cpu, parts.plan.sizes, rows, parts.memory)
                member.step = self._begin([member.entry(rows)], workspace, profile)
            if not member.step.trip:
                self._advance(member.step, [member], profile, seconds=0, predict=predict)
                member.report_progress(self._forward.depth)
            if not ahead and self._is_back(member.step, profile):
                self._sample(member.step, [member], profile, endings)
            sound = True
        if (step := member.step) and not sound:
            member.step = None
            step.abort()
        elif step and step.trip and step.first_wanted == step.rows:
            member.step = None
            step.commit()
            if not step.is_back:
                ahead.append(step.trip)
            self._roster.catch_up(member)
        trip = member.step.trip if member.step else None
        self._roster.make_wait(member, ahead[0] if ahead and (trip or len(ahead) >= parts.onward.stages) else trip)
        self._end(endings)

    def _chunk_rows(self, member: Generation) -> int:
        """Chunks are even, since a small last one would still read most experts."""
        most = min(self._parts.chunk, member.request.chunk or member.uncomputed)
        return ceil_div(member.uncomputed, ceil_div(member.uncomputed, most))

    def _begin(self, entries: Sequence[Entry], workspace: Workspace, profile: Profile) -> Step:
        spare = self._roster.spare if self._parts.plan.sizes.fixed_state else 0
        step = Step(self._forward.cpu, workspace, entries, spare)
        profile.forwards += 1
        return step

    def _advance(
        self, step: Step, members: Sequence[Generation], profile: Profile, *, seconds: float, predict: bool
    ) -> None:
        jobs = [member.job for member in members]

        def is_wanted() -> bool:
            return not self._inbox.closed and not all(job.cancel_wanted or job.stop_wanted for job in jobs)

        if not step.work.layers_done:
            if not self._forward.read_tables(step, profile, is_wanted):
                return
            self._forward.embed(step)
        self._forward.advance(step, profile, seconds=seconds, predict=predict, is_wanted=is_wanted)
        if step.work.layers_done == self._forward.depth:
            step.trip = self._parts.onward.send(step, self._roster)

    def _is_back(self, step: Step, profile: Profile) -> bool:
        """Whether every stage is done with it. Raises the error of one that failed."""
        if not step.is_back and step.trip and step.trip.done():
            step.is_back, carried = True, step.trip.result()
            carried.count(profile)
            step.take_rows(carried.buffers)
        return step.is_back

    def _sample(self, step: Step, members: Sequence[Generation], profile: Profile, endings: Endings) -> None:
        """Hand out the next block of wanted logits."""
        block = range(step.first_wanted, min(step.first_wanted + HEAD_TOKENS, step.rows))
        if not block:
            return
        logits = self._forward.logits(step, block, profile)
        for member, (entry, rows) in zip(members, step.rows_by_entry, strict=True):
            own = logits[rows.stop - entry.wanted - block.start : rows.stop - block.start]
            if member.phase is not Phase.LEAVING:
                with _failure_ends(member, endings):
                    if reason := member.take(own, entry.draft, self._sampler, self._parts.eos_ids):
                        endings[member] = reason
            entry.wanted = member.wanted_before(entry.start + entry.rows)

    def _end(self, endings: Endings) -> None:
        for member, ending in endings.items():
            if member.phase is not Phase.ENDED:
                self._roster.end(member, ending if isinstance(ending, Failed) else member.done(ending))

    @contextmanager
    def _measured(self, members: Sequence[Generation]) -> Iterator[Profile]:
        pipeline, totals, profile = self._parts.pipeline, self._reporter.totals, Profile()
        busy_s, bytes_read, emitted = pipeline.busy_s, pipeline.bytes_read, sum(each.emitted for each in members)
        decoding = members[0].phase in (Phase.DECODING, Phase.LEAVING)
        answering = [member for member in members if decoding and member.is_answering]
        began, scored = perf_counter(), sum(member.next_scored for member in answering)
        try:
            yield profile
        finally:
            profile.disk_s, profile.bytes_read = pipeline.busy_s - busy_s, pipeline.bytes_read - bytes_read
            totals.emitted += sum(member.emitted for member in members) - emitted
            totals.profile.add(profile)
            if answering:
                totals.decoded += sum(member.next_scored for member in answering) - scored
                totals.decode_s += perf_counter() - began
            else:
                totals.prefill_s += perf_counter() - began
            if decoding:
                totals.decoding.add(profile)
            for member in members:
                member.add_work(profile)


@contextmanager
def _failure_ends(culprit: Generation | None, endings: Endings) -> Iterator[None]:
    try:
        yield
    except GivenUp:
        pass  # the message that gave it up is still to be taken
    except PipelineFailed:
        raise
    except Exhausted as error:  # by its grammar, which grows as it goes
        if culprit:
            endings[culprit] = Failed(error.code, str(error))
    except Exception as error:
        if not isinstance(error, StorageError | ConstraintFailed):
            log.exception("a step failed unexpectedly")
        if culprit:
            endings[culprit] = Failed("IO_ERROR" if isinstance(error, StorageError) else "INTERNAL", str(error))
