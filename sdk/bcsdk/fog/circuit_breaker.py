"""When to repeat a failed request, and when to stop sending until the server recovers."""

import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from bcsdk.errors import LinkError, UsageError, log_warning

_MAX_RETRY_COUNT = 100
_COOLDOWN_FACTOR = 10  # the cooldown, as a multiple of the time that the failure blocked callers
_MAX_PROBE_WAIT_SECONDS = 1.0


@dataclass(frozen=True)
class RetryPolicy:
    """The backoff between the attempts of a request, and the cooldown after the last fails."""

    retry_count: int = 2
    initial_backoff_seconds: float = 0.25
    max_backoff_seconds: float = 8.0
    min_cooldown_seconds: float = 1.0
    max_cooldown_seconds: float = 60.0

    def __post_init__(self) -> None:
        if not isinstance(self.retry_count, int) or not 0 <= self.retry_count <= _MAX_RETRY_COUNT:
            raise UsageError(
                f"retries must be an integer from 0 to {_MAX_RETRY_COUNT}; got {self.retry_count!r}"
            )

    def compute_backoff_seconds(self, attempt_index: int, retry_after_seconds: float) -> float:
        """Return an exponential delay with jitter, or the server's Retry-After if longer."""
        backoff = self.initial_backoff_seconds * (1 << attempt_index) * random.uniform(1, 2)
        return min(max(backoff, retry_after_seconds), self.max_backoff_seconds)


class CircuitBreaker:
    """Fails requests immediately after an outage, until a background probe succeeds."""

    def __init__(self, url: str, policy: RetryPolicy) -> None:
        self.error: str | None = None  # why the circuit is open; None while it is closed
        self._url = url
        self._policy = policy
        self._next_probe_time = 0.0
        self._lock = threading.Lock()

    def record_failure(self, error: str, elapsed_seconds: float) -> None:
        """Open the circuit after a request that failed and took `elapsed_seconds`."""
        with self._lock:
            if self.error is None:
                log_warning("%s", error)
            self.error = error
            self._start_cooldown(elapsed_seconds)

    def is_closed(self, probe: Callable[[], None]) -> bool:
        """Return whether requests may be sent, blocking for at most a second.

        After each cooldown, one caller starts `probe`, which raises LinkError if it fails.
        """
        if self.error is None:
            return True
        with self._lock:
            is_probe_due = time.monotonic() >= self._next_probe_time
            if is_probe_due:
                self._next_probe_time = math.inf
        if is_probe_due:
            thread = threading.Thread(target=self._run_probe, args=[probe], daemon=True)
            thread.start()
            thread.join(_MAX_PROBE_WAIT_SECONDS)
        return self.error is None

    def _run_probe(self, probe: Callable[[], None]) -> None:
        start = time.monotonic()
        try:
            probe()
        except LinkError:
            self._start_cooldown(min(time.monotonic() - start, _MAX_PROBE_WAIT_SECONDS))
        else:
            log_warning("the link to %s is up again", self._url)
            self.error = None

    def _start_cooldown(self, blocked_seconds: float) -> None:
        seconds = max(_COOLDOWN_FACTOR * blocked_seconds, self._policy.min_cooldown_seconds)
        self._next_probe_time = time.monotonic() + min(seconds, self._policy.max_cooldown_seconds)
