"""Runs the app under uvicorn, adding the limits on slow and oversized requests that it lacks."""

import asyncio
import contextlib
import gc
import logging
import math
import resource
import signal
import socket
import ssl
import sys
from dataclasses import dataclass
from typing import cast, override

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bcsdk.errors import UsageError
from bcsdk.server.app import CLIENT_SCOPE_KEY, ServerApp
from bcsdk.server.auth import validate_exposure
from bcsdk.server.settings import ServerSettings
from bcsdk.service.endpoint import Endpoint

MAX_HEADER_BYTES = 32 << 10
MIN_BYTES_PER_SECOND = 2048
SHUTDOWN_TIMEOUT_SECONDS = 60

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConnectionLimits:
    """How many connections the server keeps, and for how long."""

    max_connections: int = 2048
    max_unauthenticated_connections: int = 1024
    slow_client_timeout_seconds: float = 15  # the maximum lag behind MIN_BYTES_PER_SECOND
    idle_timeout_seconds: float = 75
    check_interval_seconds: float = 1.0


class _NoUpgradeProtocol(HttpToolsProtocol):
    """Serves a request with an Upgrade header as plain HTTP/1.1 (RFC 9110, section 7.8).

    httptools does not parse such a request's body, so it is parsed again without the header.
    """

    _upgrade_offset: int | None = None  # where the headers end in the last received data

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        while self._upgrade_offset is not None:
            body = data[self._upgrade_offset :]
            self._upgrade_offset = None
            version = self.scope["http_version"].encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            data = b"\r\n".join([*lines, b"", body])
            # After "Connection: close", the previous parser would discard the data.
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
            super().data_received(data)

    @override
    def _should_upgrade(self) -> bool:
        return self.parser.get_method() != b"CONNECT"

    @override
    def handle_websocket_upgrade(self) -> None:
        """Called while uvicorn handles HttpParserUpgrade, whose argument is the offset."""
        self._upgrade_offset = cast(Exception, sys.exception()).args[0]


class _LimitedProtocol(_NoUpgradeProtocol):
    """Aborts a connection whose client sends its request or reads the response too slowly."""

    _limits: ConnectionLimits  # set by a subclass, since uvicorn constructs the instances

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._is_receiving = True  # a new connection must send a request
        self._header_bytes = self._received_bytes = self._unsent_bytes = 0
        self._lag_seconds = self._idle_seconds = 0.0
        self._timer = self.loop.call_later(
            self._limits.check_interval_seconds, self._check_timeouts
        )
        self._open_time = self.loop.time()
        self._is_authenticated = False
        if len(self.connections) > self._limits.max_unauthenticated_connections:
            self._evict_unauthenticated_connection()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    @override
    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()

    @override
    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self.cycle.response_complete:  # the rest of a rejected body is not progress
            self._received_bytes += len(body)
        # uvicorn appends each chunk to a bytearray, and copies that again for the app. Starting
        # from empty bytes avoids both copies if the app reads the chunk before the next arrives.
        if not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        elif isinstance(self.cycle.body, bytes):
            self.cycle.body = bytearray(self.cycle.body)
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._header_bytes = 0
        self._lag_seconds = self._idle_seconds = 0.0
        super().on_message_complete()

    @override
    def on_response_complete(self) -> None:
        self._update_authentication()  # before the next request replaces this one's scope
        super().on_response_complete()

    @override
    def resume_writing(self) -> None:
        self._lag_seconds = 0.0
        super().resume_writing()

    def _update_authentication(self) -> bool:
        """Return whether any request on this connection has been authenticated."""
        self._is_authenticated |= bool(self.scope and self.scope.get(CLIENT_SCOPE_KEY))
        return self._is_authenticated

    def _evict_unauthenticated_connection(self) -> None:
        """Abort the oldest one, so that clients without a token cannot lock the others out."""
        candidates = [
            connection
            for connection in self.connections
            if isinstance(connection, _LimitedProtocol)
            and not (connection._update_authentication() or connection.transport.is_closing())
        ]
        if len(candidates) > self._limits.max_unauthenticated_connections:
            min(candidates, key=lambda connection: connection._open_time).transport.abort()

    def _check_timeouts(self) -> None:
        limits, unsent_bytes = self._limits, self.transport.get_write_buffer_size()
        transferred_bytes = self._received_bytes + max(self._unsent_bytes - unsent_bytes, 0)
        self._received_bytes, self._unsent_bytes = 0, unsent_bytes
        if unsent_bytes or (self._is_receiving and not self.flow.read_paused):
            lag_seconds = limits.check_interval_seconds - transferred_bytes / MIN_BYTES_PER_SECOND
            self._lag_seconds = max(self._lag_seconds + lag_seconds, 0)
        elif self.cycle is None or self.cycle.response_complete:
            # uvicorn's own idle timer stops at any byte, even a blank line.
            self._idle_seconds += limits.check_interval_seconds
        if (
            self._lag_seconds > limits.slow_client_timeout_seconds
            or self._idle_seconds > limits.idle_timeout_seconds
        ):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(limits.check_interval_seconds, self._check_timeouts)


def run_server(settings: ServerSettings, endpoint: Endpoint) -> None:
    """Serve until SIGINT or SIGTERM. This changes process-wide settings and signal handlers."""
    validate_exposure(endpoint.host, bool(endpoint.certificate_path), bool(settings.tokens_path))
    tls_context = endpoint.create_tls_context()
    with bind_socket(endpoint.host, endpoint.port) as listener:  # first, as loading is slow
        app = ServerApp(settings)
        server = create_server(app, tls_context, ConnectionLimits())
        _configure_process(server, app)
        if settings.audit_path:
            logger.info("bcsdk: the audit log is %s", settings.audit_path)
        logger.info("bcsdk: listening on %s", endpoint.format_url(listener.getsockname()[1]))
        server.run([listener])


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise UsageError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error}") from None
    # A response's headers and body are two writes, and asyncio's own loop would delay the second.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(
    app: ServerApp, tls_context: ssl.SSLContext | None, limits: ConnectionLimits
) -> uvicorn.Server:
    """Configure a uvicorn server for `app`."""

    class ConfiguredProtocol(_LimitedProtocol):
        _limits = limits

    config = uvicorn.Config(
        app,
        http=ConfiguredProtocol,
        ws="none",
        lifespan="on",
        log_config=None,
        log_level="error",  # anyone who can connect could fill a log with its warnings
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=limits.max_connections,
        timeout_keep_alive=math.ceil(limits.idle_timeout_seconds),
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    config.load()
    config.ssl = tls_context
    return uvicorn.Server(config)


def _configure_process(server: uvicorn.Server, app: ServerApp) -> None:
    """SIGHUP reloads. SIGINT and SIGTERM end `server.run` once its requests are complete."""
    signal.signal(signal.SIGHUP, lambda *_: app.request_reload())
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again when it returns
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    sys.setswitchinterval(0.0005)  # after each system call, the event loop waits this for the GIL
    gc.set_threshold(2000)  # the command starts with garbage collection nearly disabled
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # the default of 1024 files is below max_connections
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
