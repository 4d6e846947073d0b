"""The HTTP listener: its address, and uvicorn on the daemon's own event loop."""

import asyncio
import ipaddress
import json
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio
import structlog
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from colibrid.engine.engine import Engine
from colibrid.errors import SettingError, StorageError
from colibrid.serve.http.access import Access
from colibrid.serve.http.app import build_app
from colibrid.serve.http.problem import RETRY_AFTER_S

MAX_CONNECTIONS = 512
_IDLE_CONNECTION_S = 75  # longer than clients and proxies keep theirs, so that they close first

log = structlog.get_logger()


class HttpListener:
    """Binds at once, so that a bad address fails before a model loads. Early clients wait until `serve` runs."""

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None,
        waive_key: bool,
        allowed_hosts: Sequence[str],
        allowed_origins: Sequence[str],
    ) -> None:
        host, port = _split(address)
        if api_key and waive_key:
            raise SettingError("--no-api-key contradicts the key given by --api-key or COLIBRID_API_KEY")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise SettingError(f"--http {address}: cannot resolve {host}: {error}") from error
        family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (api_key or waive_key or ipaddress.ip_address(where[0]).is_loopback):
            raise SettingError(
                f"--http {address} can be reached from other machines: "
                f"set a key with --api-key or COLIBRID_API_KEY, or waive it with --no-api-key"
            )
        self._access = Access(api_key or None, [host, *allowed_hosts], allowed_origins)
        try:
            self._socket = socket.create_server(where, family=family, backlog=1024, dualstack_ipv6=where[0] == "::")
        except OSError as error:
            raise StorageError(f"cannot listen on {address}: {error.strerror}") from error
        # Connections inherit this. Without it a token can wait for the previous one's acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    async def serve(self, engine: Engine, stopping: anyio.Event) -> None:
        """Accept until `stopping` is set, then return once every request has ended. Cancelling drops them."""
        config = uvicorn.Config(
            build_app(engine, self._access),
            http=_BoundedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        server = _EmbeddedServer(config)

        async def stop_when_asked() -> None:
            await stopping.wait()
            server.should_exit = True

        log.info("serving HTTP", url=self.url)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stop_when_asked)
                await server.serve([self._socket])
        finally:
            server.drop_clients()
            self.close()

    def close(self) -> None:
        self._socket.close()


class _BoundedConnection(H11Protocol):
    """uvicorn's own limit and idle timer wait for a whole request, so a silent client would escape both."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The other half is for shards and the socket's clients.
        limit = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self.connections) > limit:
            transport.write(_refusal(limit))
            transport.close()
        else:
            self._time_silence()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_silence()

    def _time_silence(self) -> None:
        if self.timeout_keep_alive_task is None and (self.cycle is None or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)


def _refusal(limit: int) -> bytes:
    """Sent before the request is read, so in a shape that both APIs' clients take."""
    error = {"type": "overloaded_error", "message": f"too many connections: the limit is {limit}"}
    body = json.dumps({"type": "error", "error": error})
    return (
        f"HTTP/1.1 503 Service Unavailable\r\nRetry-After: {RETRY_AFTER_S}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the daemon."""
        yield

    def drop_clients(self) -> None:
        """Each request sees a hang-up, and cancels its job."""
        for listener in self.servers if self.started else ():
            listener.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not (
        port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535 and (bracketed or ":" not in host)
    ):
        raise SettingError(f"--http takes PORT, HOST:PORT or [IPV6]:PORT, with a port up to 65535, not {address!r}")
    return host.strip("[]") or "127.0.0.1", int(port)
