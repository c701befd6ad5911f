"""Loaders of the trunk's activations: computed for each batch, or cached on disk."""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from bcsdk.errors import UsageError
from bcsdk_export.networks.augment import Augmentation, augment_images
from bcsdk_export.networks.device import (
    enable_autocast,
    get_autocast_dtype,
    get_training_device,
    move_to_device,
)
from bcsdk_export.networks.network import Activations, ImageClassifier

type RowIndices = NDArray[np.intp]

# On a CPU, a small batch keeps the activations in the cache.
_BATCH_SIZES = {"cpu": 8, "cuda": 64}


class BatchLoader(Protocol):
    """The source of the inputs of the networks' tails."""

    view_count: int

    def load_batch(
        self, networks: Sequence[ImageClassifier], rows: RowIndices, view: int | None = 0
    ) -> list[Activations]:
        """Return each network's trunk output. View 0 is unaugmented; None is a random view."""


def split_into_batches(rows: RowIndices) -> list[RowIndices]:
    """Split `rows` into batches of the inference size for the training device."""
    batch_size = _BATCH_SIZES[get_training_device().type]
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


class AugmentingLoader[C]:
    """Augments uint8 images (N, H, W, C), which may be memory-mapped, on every load."""

    view_count = 1

    def __init__(
        self,
        images: NDArray[np.uint8],
        augmentation: C,
        augment: Callable[[Tensor, Any], Tensor] = augment_images,
    ) -> None:
        self.images = images
        self.augmentation = augmentation
        self._augment = augment

    def load_batch(
        self, networks: Sequence[ImageClassifier], rows: RowIndices, view: int | None = 0
    ) -> list[Activations]:
        pixels = torch.from_numpy(self.images[rows]).to(get_training_device())
        if view != 0:
            pixels = self._augment(pixels, self.augmentation)
        with torch.no_grad(), enable_autocast():
            return [network.run_trunk(pixels) for network in networks]


class CachingLoader:
    """Caches each trunk's output for the images and `view_count - 1` augmented copies.

    Nothing is fitted here, so one cache serves every fold, and every network with the same
    backbone, frozen blocks and taps. With a `directory`, an interrupted run resumes.
    """

    def __init__(
        self,
        networks: Sequence[ImageClassifier],
        images: NDArray[np.uint8],
        augmentation: Augmentation,
        view_count: int,
        seed: int,
        directory: Path | None = None,
    ) -> None:
        self.view_count = view_count
        self._image_count = len(images)
        source = AugmentingLoader(images, augmentation)
        networks = [move_to_device(network).eval() for network in networks]
        keys = [_get_trunk_key(network) for network in networks]
        samples = list(map(_to_storage_layout, source.load_batch(networks, np.arange(1))))
        settings = [augmentation, view_count, seed, keys, str(get_autocast_dtype())]
        digest = hashlib.sha256(msgspec.json.encode(settings))
        digest.update(np.ascontiguousarray(images).data)
        for maps, _ in samples:  # trunks with the same key may differ in weights or modules
            digest.update(maps.float().cpu().numpy().tobytes())

        def open_array(name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            path = directory / f"{digest.hexdigest()[:16]}-{name}" if directory else None
            return _map_file(path, shape, dtype)

        self._arrays = {
            key: [
                open_array(f"{i}-{j}", (view_count * len(images), *part.shape[1:]), part.dtype)
                for j, part in enumerate(sample)
            ]
            for i, (key, sample) in enumerate(zip(keys, samples, strict=True))
        }
        completed_count = open_array("done", (1,), torch.int64)
        batches = split_into_batches(np.arange(len(images)))
        tasks = [(view, rows) for view in range(view_count) for rows in batches]
        steps = range(int(completed_count), len(tasks))
        for step in tqdm(steps, "features", len(tasks), False, initial=steps.start, disable=None):
            view, rows = tasks[step]
            torch.manual_seed(np.random.default_rng([seed, step]).integers(2**62))
            for key, outputs in zip(keys, source.load_batch(networks, rows, view), strict=True):
                for array, part in zip(self._arrays[key], _to_storage_layout(outputs), strict=True):
                    array[view * len(images) + rows] = part.cpu()
            completed_count += 1

    def load_batch(
        self, networks: Sequence[ImageClassifier], rows: RowIndices, view: int | None = 0
    ) -> list[Activations]:
        views = torch.randint(self.view_count, (len(rows),)) if view is None else torch.tensor(view)
        indices = views * self._image_count + torch.from_numpy(rows)
        activations = []
        for network in networks:
            maps, tapped = (
                array.index_select(0, indices).to(get_training_device())
                for array in self._arrays[_get_trunk_key(network)]
            )
            activations.append(Activations(maps.permute(0, 3, 1, 2), tapped))
        return activations


def _get_trunk_key(network: ImageClassifier) -> tuple[object, ...]:
    return (network.name, network.frozen_block_count, *network.taps)


def _to_storage_layout(outputs: Activations) -> list[Tensor]:
    """Permute the feature maps to (N, H, W, C), which is their order in memory."""
    return [outputs.maps.permute(0, 2, 3, 1), outputs.tapped]


def _map_file(path: Path | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor backed by `path`, or by a temporary file. A new file is zero-filled."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if not size_bytes:
        return torch.zeros(tuple(shape), dtype=dtype)
    with path.open("a+b") if path else tempfile.TemporaryFile() as file:
        # Allocate first: on a full disk, a write to a mapped file raises SIGBUS.
        try:
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        except OSError as error:
            raise UsageError(
                f"cannot allocate {size_bytes / 1e9:.1f} GB of cached features in "
                f"{path or tempfile.gettempdir()} ({error.strerror}); "
                "free disk space, or set views = 0 in --config to disable the cache"
            ) from None
        memory = np.memmap(file, np.uint8, "r+", shape=size_bytes)
    return torch.from_numpy(memory).view(dtype).view(*shape)


def create_loader(
    networks: Sequence[ImageClassifier],
    images: NDArray[np.uint8],
    augmentation: Augmentation,
    view_count: int,
    seed: int,
    directory: Path | None = None,
) -> BatchLoader:
    """Return a loader that caches `view_count` views, or for 0 augments on every load."""
    if view_count:
        return CachingLoader(networks, images, augmentation, view_count, seed, directory)
    return AugmentingLoader(images, augmentation)


def predict(
    network: ImageClassifier, loader: BatchLoader, rows: RowIndices, view: int = 0
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the probabilities and pooled features of `rows`, in the precision of training."""
    move_to_device(network).eval()
    with torch.no_grad(), enable_autocast():
        outputs = [
            network.run_tail(loader.load_batch([network], batch, view)[0])
            for batch in split_into_batches(rows)
        ]
    logits, features = (torch.cat(parts).cpu() for parts in zip(*outputs, strict=True))
    return logits.softmax(1).numpy(), features.numpy()


def extract_features(
    network: ImageClassifier, loader: BatchLoader, rows: RowIndices
) -> NDArray[np.float32]:
    """Return the pooled features of `rows` in every view, concatenated view by view."""
    views = range(loader.view_count)
    return np.concatenate([predict(network, loader, rows, view)[1] for view in views])
