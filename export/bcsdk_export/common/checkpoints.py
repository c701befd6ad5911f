"""Checkpoints in `OUTPUT.training/`, from which an interrupted training run resumes."""

import contextlib
import hashlib
import os
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import msgspec
import numpy as np

from bcsdk import __version__
from bcsdk.errors import UsageError
from bcsdk.system.files import atomic_write

# A pickle refers to classes by module path and stores attributes by name. Increment this whenever a
# pickled class is moved, renamed or changed, so that older checkpoints are never loaded.
LAYOUT_VERSION = 2

_ROOT_SUFFIX = ".training"
_FEATURE_CACHE_NAME = "cached-features"
_KEY_LENGTH = 16


@dataclass(frozen=True)
class CheckpointStore:
    """The completed steps of a training run with one combination of data and settings."""

    directory: Path

    @property
    def feature_cache_directory(self) -> Path:
        """The directory for content-addressed caches, which all stores of an output share."""
        (directory := self.directory.parent / _FEATURE_CACHE_NAME).mkdir(exist_ok=True)
        return directory

    def get_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        """Load the checkpoint `name`, or call `compute` and save its result under that name."""
        path = self.directory / f"{name}.pickle"
        if path.exists():
            return cast(T, pickle.loads(path.read_bytes()))
        value = compute()
        with atomic_write(path) as file:
            pickle.dump(value, file)
        return value


def open_checkpoint_store(output_path: str, *dependencies: object) -> CheckpointStore:
    """Open the store for `dependencies`: the recipe, seed, data digests, splits and settings.

    Runs with equal dependencies, such as some variants of an ablation, share a store.
    """
    root = Path(output_path + _ROOT_SUFFIX)
    root.mkdir(0o700, exist_ok=True)
    if root.stat().st_uid != os.getuid():  # loading a pickle can execute code
        raise UsageError(f"{root} belongs to another user; choose another output")
    key = msgspec.json.encode(
        (LAYOUT_VERSION, __version__, dependencies), enc_hook=np.ndarray.tolist
    )
    (directory := root / hashlib.sha256(key).hexdigest()[:_KEY_LENGTH]).mkdir(exist_ok=True)
    return CheckpointStore(directory)


def remove_checkpoints(output_path: str) -> None:
    """Remove all stores of an output, but no other files: the directory may be the user's own."""
    root = Path(output_path + _ROOT_SUFFIX)
    for directory in (*root.glob("[0-9a-f]" * _KEY_LENGTH), root / _FEATURE_CACHE_NAME):
        shutil.rmtree(directory, ignore_errors=True)
    with contextlib.suppress(OSError):
        root.rmdir()
