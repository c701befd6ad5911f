"""Import imagecodecs, which only the `codecs` extra installs."""

from importlib import import_module
from types import ModuleType

from bcsdk.errors import ErrorCode, InputError


def import_imagecodecs(format_description: str) -> ModuleType:
    """Return the module. Raise InputError if it is not installed, so that only this case fails."""
    try:
        return import_module("imagecodecs")
    except ImportError:
        raise InputError(
            f"reading {format_description} requires the codecs extra: pip install 'bcsdk[codecs]'",
            ErrorCode.UNSUPPORTED_FORMAT,
        ) from None
