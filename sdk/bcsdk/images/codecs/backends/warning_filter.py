"""Suppress the warnings, log records and exception messages of Pillow and pydicom.

All three can quote a file's header, which may identify a patient. `warnings.catch_warnings` is not
thread-safe, so these filters stay installed and apply only on a thread that is decoding.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from bcsdk.errors import InputError
from bcsdk.images.decoded import CorruptImageError


class _DecoderThreadState(threading.local):
    is_decoding = False


_thread_state = _DecoderThreadState()


class _DecoderWarningMeta(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _thread_state.is_decoding


class _DecoderWarning(Warning, metaclass=_DecoderWarningMeta):
    """A filter category that matches every warning on a thread that is decoding."""


def install_log_filter(package_name: str) -> None:
    """Filter each existing logger of the package, which must already be imported.

    A logger's filter does not apply to its children, so each needs its own.
    """
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == package_name:
            logging.getLogger(name).addFilter(lambda _: not _thread_state.is_decoding)


@contextmanager
def suppress_decoder_output(format_name: str, cause: str) -> Iterator[None]:
    """Drop this thread's warnings and decoder logs, and replace library exceptions.

    Any exception but InputError and MemoryError becomes `CorruptImageError(format_name, cause)`.
    """
    if not warnings.filters or warnings.filters[0][2] is not _DecoderWarning:
        warnings.simplefilter("ignore", _DecoderWarning)
    was_decoding = _thread_state.is_decoding
    _thread_state.is_decoding = True
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception:
        raise CorruptImageError(format_name, cause) from None
    finally:
        _thread_state.is_decoding = was_decoding
