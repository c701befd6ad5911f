"""Decode with OpenCV, which releases the GIL."""

import threading

import cv2
import numpy as np

from bcsdk.images.decoded import CorruptImageError, Pixels


class _LogSuppressor:
    """Disables OpenCV's process-wide log while at least one thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_count = 0
        self._saved_level = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._thread_count:
                self._saved_level = cv2.utils.logging.setLogLevel(
                    cv2.utils.logging.LOG_LEVEL_SILENT
                )
            self._thread_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._thread_count -= 1
            if not self._thread_count:
                cv2.utils.logging.setLogLevel(self._saved_level)


_log_suppressor = _LogSuppressor()


def decode_samples(data: bytes | bytearray, format_name: str) -> Pixels:
    """Return the samples at their stored bit depth, with color in RGB or RGBA order."""
    try:
        with _log_suppressor:
            samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        samples = None
    if samples is None:
        raise CorruptImageError(format_name, "cannot decode the pixel data")
    if samples.ndim == 3 and samples.shape[2] >= 3:
        conversion = cv2.COLOR_BGR2RGB if samples.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
        cv2.cvtColor(samples, conversion, dst=samples)
    return samples
