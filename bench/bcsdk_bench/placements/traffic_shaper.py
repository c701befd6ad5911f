"""A TCP relay on loopback that simulates a slow link by delaying each chunk.

It models bandwidth and latency, but not packet loss or TCP slow start.
"""

import contextlib
import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator

from bcsdk_bench.serving.processes import HOST

_CHUNK_BYTES = 16 << 10
_END_OF_STREAM = 0.0, b""


class _LinkDirection:
    """One direction of the link, whose bandwidth all connections share."""

    def __init__(self) -> None:
        self.byte_count = 0
        self._busy_until = 0.0
        self._lock = threading.Lock()

    def schedule_chunk(self, size_bytes: int, bandwidth_mbps: float) -> float:
        """Return the `time.monotonic` at which the chunk's last byte is transmitted."""
        with self._lock:
            self.byte_count += size_bytes
            start_time = max(self._busy_until, time.monotonic())
            self._busy_until = start_time + 8 * size_bytes / (bandwidth_mbps * 1e6)
            return self._busy_until


class TrafficShaper(socketserver.ThreadingTCPServer):
    """Relays `port` to `target_port`. `bandwidth_mbps` may be changed between requests."""

    daemon_threads = True

    def __init__(self, target_port: int, bandwidth_mbps: float, round_trip_seconds: float) -> None:
        super().__init__((HOST, 0), socketserver.BaseRequestHandler)
        self.bandwidth_mbps = bandwidth_mbps  # in each direction
        self.port = int(self.socket.getsockname()[1])
        self.uplink = _LinkDirection()
        self.downlink = _LinkDirection()
        self._delay_seconds = round_trip_seconds / 2
        self._target_address = HOST, target_port

    def finish_request(self, request: object, _: object) -> None:
        assert isinstance(request, socket.socket)
        with contextlib.suppress(OSError), socket.create_connection(self._target_address) as server:
            thread = threading.Thread(
                target=self._relay_stream, args=(server, request, self.downlink)
            )
            thread.start()
            self._relay_stream(request, server, self.uplink)
            thread.join()

    def _relay_stream(
        self, source: socket.socket, sink: socket.socket, link: _LinkDirection
    ) -> None:
        chunks: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def send_chunks() -> None:
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for arrival_time, chunk in iter(chunks.get, _END_OF_STREAM):
                    time.sleep(max(arrival_time - time.monotonic(), 0))
                    sink.sendall(chunk)
                sink.shutdown(socket.SHUT_WR)

        (sender := threading.Thread(target=send_chunks)).start()
        with contextlib.suppress(OSError):
            while chunk := source.recv(_CHUNK_BYTES):
                departure_time = link.schedule_chunk(len(chunk), self.bandwidth_mbps)
                chunks.put((departure_time + self._delay_seconds, chunk))
        chunks.put(_END_OF_STREAM)
        sender.join()


@contextlib.contextmanager
def start_traffic_shaper(
    target_port: int, bandwidth_mbps: float, round_trip_seconds: float
) -> Iterator[TrafficShaper]:
    """Run a `TrafficShaper` in a background thread."""
    with TrafficShaper(target_port, bandwidth_mbps, round_trip_seconds) as shaper:
        threading.Thread(target=shaper.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield shaper
        finally:
            shaper.shutdown()
