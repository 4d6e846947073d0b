"""Cuts a client's bytes into commands. It does no I/O, and how the bytes are split never changes the result.

- A bad header is one Invalid. The body that it announces is dropped as it arrives, and parsing goes on.
- A body that does not end in a newline is a BAD_FRAME. Nothing after it can be trusted, so the parser closes.
- Blank lines are ignored.
"""

from dataclasses import dataclass, replace

from colibrid.serve.commands import SLOTS, Command, Invalid, Submit, body_sizes, parse_header, request_id

MAX_LINE_BYTES = 4096


@dataclass(frozen=True)
class _Body:
    header: Submit
    prompt_size: int
    size: int  # with the extra bytes, without the newline


class Parser:
    def __init__(self, slots: int = SLOTS) -> None:
        self.closed = False  # no command will follow
        self._slots = slots
        self._buffer = bytearray()
        self._ended = False
        self._awaited: _Body | None = None
        self._bytes_to_drop = 0
        self._dropping_line = False

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        """Empty `data` is the end of the input."""
        if not data:
            self._ended = True
        elif not self.closed:
            self._buffer += data

    def next_command(self) -> Command | None:
        """None when more bytes are needed, or after closing."""
        while not self.closed:
            if self._awaited:
                return self._take_body(self._awaited)
            self._drop_refused_bytes()
            line = self._take_line()
            if not isinstance(line, bytes):
                return line
            if words := line.split():
                command = parse_header(words, self._slots)
                prompt_size, extra_size = body_sizes(words)
                if not isinstance(command, Submit):
                    self._bytes_to_drop = prompt_size + extra_size
                    return command
                self._awaited = _Body(command, prompt_size, prompt_size + extra_size)
        return None

    def abandon_body(self) -> int | None:
        """Drop the frame that is arriving, if there is one, and return its id."""
        if not (body := self._awaited):
            return None
        self._awaited, self._bytes_to_drop = None, body.size
        self._drop_refused_bytes()
        return body.header.id

    def _drop_refused_bytes(self) -> None:
        if self._dropping_line:
            newline = self._buffer.find(b"\n")
            self._dropping_line = newline < 0
            self._bytes_to_drop = len(self._buffer) if newline < 0 else newline
        dropped = min(self._bytes_to_drop, len(self._buffer))
        del self._buffer[:dropped]
        self._bytes_to_drop -= dropped

    def _take_line(self) -> bytes | Invalid | None:
        newline = self._buffer.find(b"\n", 0, MAX_LINE_BYTES + 1)
        if newline >= 0:
            line = bytes(self._buffer[:newline])
            del self._buffer[: newline + 1]
            return line
        if len(self._buffer) <= MAX_LINE_BYTES and not self._ended:
            return None
        words = bytes(self._buffer[:MAX_LINE_BYTES]).split()
        if len(self._buffer) > MAX_LINE_BYTES:
            self._dropping_line = True
            return Invalid(request_id(words), "BAD_REQUEST", f"a line may have at most {MAX_LINE_BYTES} bytes")
        self._close()
        return Invalid(request_id(words), "BAD_FRAME", "the input ended inside a line") if words else None

    def _take_body(self, body: _Body) -> Command | None:
        if len(self._buffer) <= body.size and not self._ended:
            return None
        if self._buffer[body.size : body.size + 1] != b"\n":
            self._close()
            return Invalid(body.header.id, "BAD_FRAME", f"expected {body.size} bytes and then a newline")
        payload = bytes(memoryview(self._buffer)[: body.prompt_size])
        del self._buffer[: body.size + 1]
        self._awaited = None
        return replace(body.header, payload=payload)

    def _close(self) -> None:
        self.closed, self._awaited = True, None
        self._buffer.clear()
