"""Path validation for commands that would otherwise fail only after a long computation."""

import os
from collections.abc import Iterable

from bcsdk.errors import UsageError


def validate_paths(input_paths: Iterable[str], output_path: str) -> None:
    """Raise UsageError unless each input exists, and `output_path` is a different writable file."""
    for path in input_paths:
        if not os.path.exists(path):
            raise UsageError(f"{path}: no such file or directory")
        if os.path.exists(output_path) and os.path.samefile(path, output_path):
            raise UsageError(f"the output would overwrite {path}; choose another output")
    directory = os.path.dirname(os.path.abspath(output_path))
    if os.path.isdir(output_path) or not os.access(directory, os.W_OK):
        raise UsageError(f"cannot write {output_path}: it must be a file in a writable directory")
