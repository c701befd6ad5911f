"""Compiled inference for breast-cancer models.

>>> import bcsdk
>>> model = bcsdk.load("model.bcsdk")
>>> model.predict("slide.png").label
"""

import importlib
from typing import TYPE_CHECKING, Any

from bcsdk._version import __version__ as __version__
from bcsdk.errors import BundleError, Error, ErrorCode, InputError, LinkError, UsageError
from bcsdk.reasons import ReasonCode
from bcsdk.system import telemetry  # noqa: F401  (disables the engines' usage reporting)

if TYPE_CHECKING:
    from bcsdk.images import read_image
    from bcsdk.loading import load
    from bcsdk.runtime.model import Model
    from bcsdk.runtime.results import Result

# Imported on first use, so that the command line can configure its process before NumPy loads.
_LAZY_EXPORTS = {
    "Model": "runtime.model",
    "Result": "runtime.results",
    "load": "loading",
    "read_image": "images",
}

__all__ = [
    "BundleError",
    "Error",
    "ErrorCode",
    "InputError",
    "LinkError",
    "Model",
    "ReasonCode",
    "Result",
    "UsageError",
    "load",
    "read_image",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
