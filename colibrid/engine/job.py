"""A submitted request, as its caller sees it: a stream of events, and two ways to end it early."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

from colibrid.engine.request import Done, Event, Failed, Progress, Request

MAX_UNREAD = 256


class Job:
    """Iterate once, with `for` or `async for`. The last event is always one Done or one Failed.

    With MAX_UNREAD events unread the job pauses and others take its turn. It still holds its KV,
    so a caller that walks away must cancel it; `with job:` does that.
    """

    def __init__(self, request: Request, wake_engine: Callable[[], None]) -> None:
        self.request = request
        self.stop_wanted = False
        self.cancel_wanted = False
        self.ended = False
        self._wake_engine = wake_engine
        self._wake_reader: Callable[[], None] = lambda: None
        self._events: deque[Event] = deque()

    def stop(self) -> None:
        """End with a normal Done. Safe from any thread, and after the end."""
        self.stop_wanted = True
        self._wake_engine()

    def cancel(self) -> None:
        """End with Failed("CANCELLED"). Safe from any thread, and after the end."""
        self.cancel_wanted = True
        self._wake_engine()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def paused(self) -> bool:
        return len(self._events) >= MAX_UNREAD

    def emit(self, event: Event) -> None:
        """For the engine."""
        if not (self.ended or (self.paused and isinstance(event, Progress))):
            self._events.append(event)
            self.ended = isinstance(event, Done | Failed)
            self._wake_reader()

    def __iter__(self) -> Iterator[Event]:
        arrived = threading.Event()
        self._wake_reader = arrived.set
        while True:
            while not self._events:
                arrived.wait()
                arrived.clear()
            yield (event := self._take())
            if isinstance(event, Done | Failed):
                return

    async def __aiter__(self) -> AsyncIterator[Event]:
        # anyio's way into the loop from a thread waits for the loop, which the compute thread must never do.
        arrived, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        self._wake_reader = wake
        while True:
            while not self._events:
                await arrived.wait()
                arrived.clear()
            yield (event := self._take())
            if isinstance(event, Done | Failed):
                return

    def _take(self) -> Event:
        event = self._events.popleft()
        if len(self._events) >= MAX_UNREAD - 2:
            self._wake_engine()
        return event
