"""The exceptions that bcsdk raises. Each message is written for the end user."""

import contextlib
import enum
from collections.abc import Collection, Iterator
from typing import Self


class ErrorCode(enum.StrEnum):
    """Why a case has no prediction. A code keeps its value and meaning in later versions."""

    INVALID_INPUT = enum.auto()
    FILE_UNREADABLE = enum.auto()
    UNSUPPORTED_FORMAT = enum.auto()
    CORRUPT_FILE = enum.auto()
    LIMIT_EXCEEDED = enum.auto()
    INVALID_TABLE = enum.auto()
    INVALID_VALUE = enum.auto()
    INVALID_BOX = enum.auto()
    MISSING_INPUT = enum.auto()
    UNSUITABLE_IMAGE = enum.auto()
    BLANK_IMAGE = enum.auto()
    INVALID_OUTPUT = enum.auto()
    SERVER_UNAVAILABLE = enum.auto()
    PRIVACY_RESTRICTED = enum.auto()
    BUNDLE_CHANGED = enum.auto()
    INTERNAL_ERROR = enum.auto()


class ErrorMessage(str):
    """The message of a failed case, with its `code`. String operations return a plain str."""

    code: ErrorCode

    def __new__(cls, text: str, code: ErrorCode = ErrorCode.INVALID_INPUT) -> Self:
        """Attach `code` to `text`."""
        message = super().__new__(cls, text)
        message.code = code
        return message


def get_error_code(message: str) -> ErrorCode:
    """Return the code of an ErrorMessage, or INVALID_INPUT for a plain string."""
    return message.code if isinstance(message, ErrorMessage) else ErrorCode.INVALID_INPUT


def prefix_message(prefix: str, message: str) -> ErrorMessage:
    """Return `prefix + message`, with the code of `message`."""
    return ErrorMessage(prefix + message, get_error_code(message))


class Error(Exception):
    """The base class of all bcsdk exceptions."""


class InputError(Error, ValueError):
    """A case or an input file is invalid, so no prediction can be made for it.

    Attributes:
        code: The kind of error, as in a result's `error_code`.
    """

    def __init__(self, message: str = "", code: ErrorCode | None = None) -> None:
        super().__init__(str(message))
        self.code = code or get_error_code(message)

    @property
    def message(self) -> ErrorMessage:
        """The message, with `code` attached."""
        return ErrorMessage(str(self), self.code)


class BundleError(Error):
    """A bundle is missing, corrupt, untrusted or too new, or fails on this device."""


class UsageError(Error, ValueError):
    """An option is invalid, or is not supported by this installation."""


class LinkError(Error):
    """The server is unreachable or temporarily unavailable. The call may be retried."""


def log_warning(message: str, *args: object) -> None:
    """Log a warning to the `bcsdk` logger, which writes to stderr unless configured otherwise."""
    import logging  # slow to import, and most runs log nothing

    logging.getLogger("bcsdk").warning("bcsdk: " + message, *args)


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise UsageError if `value`, of the option called `name`, is not in `choices`."""
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


@contextlib.contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import to a UsageError that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs {error.name}, which is not installed: "
            f"install bcsdk with its `{extra}` extra"
        ) from None
