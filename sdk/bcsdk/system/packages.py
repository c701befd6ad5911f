"""Detection of optional dependencies."""

import importlib.util


def is_installed(module_name: str) -> bool:
    """Return whether a top-level module is available, without importing it."""
    return importlib.util.find_spec(module_name) is not None
