"""Taking in request bodies, within bounds of size, time and total memory, and parsing them off the event loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread
from starlette.requests import ClientDisconnect, Request

from colibrid.serve.http.problem import Problem

MAX_BODY_BYTES = 8 << 20  # two million tokens of prose
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES
UPLOAD_S = 60.0

T = TypeVar("T")


class Intake:
    def __init__(self) -> None:
        self._held = 0
        self._parsers = anyio.CapacityLimiter(2)

    async def parse(self, request: Request, parser: Callable[[bytes], T]) -> T:
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            with anyio.fail_after(UPLOAD_S):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    _check_size(len(body))
                    if self._held > MAX_HELD_BYTES:
                        raise Problem("too many large requests are arriving at once", status=429)
            return await anyio.to_thread.run_sync(parser, bytes(body), limiter=self._parsers)
        except TimeoutError as error:
            raise Problem(f"the body did not arrive within {UPLOAD_S:g} seconds", status=408) from error
        except ClientDisconnect as error:
            raise Problem("the connection closed before the body was complete") from error
        except RecursionError as error:
            raise Problem("the body is nested too deeply") from error
        finally:
            self._held -= len(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Problem(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes", status=413)
