"""One client of the line protocol: its commands go to the engine, and its jobs' events come back as replies.

Nothing is queued here. A reply waits until the client takes it, which stalls that client's jobs and no others.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import anyio
import structlog
from anyio.abc import TaskGroup

from colibrid.engine.engine import Engine
from colibrid.engine.job import Job
from colibrid.engine.request import Done, Echo, Event, Failed, Progress, Refused, Token
from colibrid.serve import replies
from colibrid.serve.commands import SLOTS, AskStatus, AskTotals, Cancel, Command, Invalid, Stop, Submit
from colibrid.serve.parser import Parser
from colibrid.serve.prompts import build_request
from colibrid.serve.telemetry import Telemetry

MAX_HELD_BYTES = 64 << 20  # of prompts not yet tokenised, over all connections
SMALL_PROMPT_BYTES = 128 << 10  # always let in, so that stalled uploads cannot lock everyone out

log = structlog.get_logger()


class Channel(Protocol):
    async def receive(self) -> bytes:
        """Empty at the end of the input."""

    async def send(self, data: bytes) -> None:
        """Raises OSError if the client is gone."""

    async def wait_for_hangup(self) -> None:
        """Return when the client can no longer read."""


@dataclass(frozen=True)
class Service:
    """What all connections share."""

    engine: Engine
    stopping: anyio.Event
    after_request: Callable[[], None]
    connections: set["Connection"] = field(default_factory=set)
    tokenizing: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))


@dataclass(frozen=True)
class _Running:
    slot: int
    job: Job


class Connection:
    def __init__(self, channel: Channel, service: Service, slots: int = SLOTS) -> None:
        self._channel = channel
        self._service = service
        self._engine = service.engine
        self._parser = Parser(slots)
        self._telemetry = Telemetry(service.engine)
        self._client = object()
        self._running: dict[int, _Running] = {}
        self._sending = anyio.Lock()
        self._tokenizing_bytes = 0
        self._replies_owed = 0
        self._lifetime = anyio.CancelScope()

    @property
    def held_bytes(self) -> int:
        return self._parser.buffered + self._tokenizing_bytes

    async def serve(self) -> None:
        """Return when the client has left, or has every answer and can ask for no more."""
        self._service.connections.add(self)
        try:
            with self._lifetime:
                await self._send(self._telemetry.greeting())
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._close_for_shutdown)
                    await self._read_commands(tasks)
                    await self._channel.wait_for_hangup()
                    self._lifetime.cancel()
        finally:
            self._service.connections.remove(self)
            for running in self._running.values():
                running.job.cancel()

    async def _read_commands(self, tasks: TaskGroup) -> None:
        while True:
            data = await self._channel.receive()
            self._parser.feed(data)
            with self._owing_replies():
                while command := self._parser.next_command():
                    await self._obey(command, tasks)
                await self._limit_held_input()
            if not data:
                return

    async def _obey(self, command: Command, tasks: TaskGroup) -> None:
        match command:
            case Submit():
                await self._submit(command, tasks)
            case Stop() | Cancel() if command.id not in self._running:
                await self._send(replies.error(command.id, "NOT_FOUND"))
            case Stop():
                self._running[command.id].job.stop()
            case Cancel():
                self._running[command.id].job.cancel()
            case AskTotals():
                await self._send(replies.totals(self._engine.status()))
            case AskStatus():
                await self._send(replies.full_status(self._engine.status(), self._engine.expert_map()))
            case Invalid():
                await self._send(replies.error(command.id, command.code, command.detail))

    async def _submit(self, submit: Submit, tasks: TaskGroup) -> None:
        if submit.id in self._running:
            await self._send(replies.error(submit.id, "DUPLICATE_ID"))
        elif any(running.slot == submit.slot for running in self._running.values()):
            await self._send(replies.error(submit.id, "SLOT_BUSY"))
        else:
            try:
                job = await self._start_job(submit)
            except Refused as refused:
                await self._send(replies.refusal(submit.id, refused))
            except Exception as bug:
                log.exception("a request could not be started")
                await self._send(replies.error(submit.id, "INTERNAL", type(bug).__name__))
            else:
                self._running[submit.id] = _Running(submit.slot, job)
                await self._send(replies.accept(submit.id, len(job.request.prompt)))
                tasks.start_soon(self._relay, submit.id, job)

    async def _start_job(self, submit: Submit) -> Job:
        if self._service.stopping.is_set():
            raise Refused("SHUTTING_DOWN", "the daemon is stopping")
        self._tokenizing_bytes = len(submit.payload)
        try:
            request = await anyio.to_thread.run_sync(
                build_request, self._engine, submit, self._client, limiter=self._service.tokenizing
            )
        finally:
            self._tokenizing_bytes = 0
        return self._engine.submit(request)

    async def _relay(self, request_id: int, job: Job) -> None:
        with self._owing_replies():
            async for event in job:
                async with self._sending:
                    # The id and slot are free before the client can know, but not while its replies pile up.
                    if isinstance(event, Done | Failed):
                        del self._running[request_id]
                        self._service.after_request()
                    await self._write(self._reply_to(request_id, event))

    def _reply_to(self, request_id: int, event: Event) -> bytes:
        token_bytes = self._engine.tokenizer.token_bytes
        match event:
            case Token():
                return replies.data(request_id, token_bytes(event.token), event.logprobs)
            case Echo():
                return replies.echo(request_id, token_bytes(event.token), event.position, event.logprobs)
            case Progress():
                return replies.progress(request_id, event)
            case Done():
                return self._telemetry.ending(request_id, event)
            case Failed():
                return replies.error(request_id, event.code, event.detail)

    async def _limit_held_input(self) -> None:
        if (
            self.held_bytes > SMALL_PROMPT_BYTES
            and sum(connection.held_bytes for connection in self._service.connections) > MAX_HELD_BYTES
            and (request_id := self._parser.abandon_body())
        ):
            detail = f"over {MAX_HELD_BYTES >> 20} MiB of prompts are arriving at once"
            await self._send(replies.error(request_id, "QUEUE_FULL", detail))

    async def _send(self, reply: bytes) -> None:
        async with self._sending:
            await self._write(reply)

    async def _write(self, reply: bytes) -> None:
        try:
            await self._channel.send(reply)
        except OSError:
            self._lifetime.cancel()

    @contextmanager
    def _owing_replies(self) -> Iterator[None]:
        self._replies_owed += 1
        yield
        self._replies_owed -= 1
        self._close_if_finished()

    async def _close_for_shutdown(self) -> None:
        await self._service.stopping.wait()
        self._close_if_finished()

    def _close_if_finished(self) -> None:
        if (self._parser.closed or self._service.stopping.is_set()) and not self._running and not self._replies_owed:
            self._lifetime.cancel()
