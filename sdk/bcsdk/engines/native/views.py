"""Strided views of buffers. Transposing, slicing and most reshaping move no data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bcsdk.types import Array


@dataclass(eq=False)
class Buffer:
    """Storage in the arena or, if it has `read_values`, among the constants."""

    word_count: int
    # Packing is deferred, so that only one layer's weights are in memory beside the plan.
    read_values: Callable[[], Array] | None = None
    is_streamed: bool = False  # computed a row at a time by its reader, so it needs no storage


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. `offset` and `strides` count words."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def transpose(self, axes: Sequence[int]) -> View:
        """Return the view with the axes `axes`, in that order."""
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def slice(self, axis: int, indices: range) -> View:
        """Return the view of `indices` along `axis`."""
        stride = self.strides[axis]
        return View(
            self.buffer,
            replace_item(self.shape, axis, len(indices)),
            replace_item(self.strides, axis, stride * indices.step),
            self.offset + stride * indices.start,
        )

    def broadcast(self, shape: tuple[int, ...]) -> View:
        """Return the view with its axes of size 1 repeated to `shape`."""
        sizes = zip(self.strides, self.shape, shape, strict=True)
        strides = tuple(stride if size == new else 0 for stride, size, new in sizes)
        return replace(self, shape=shape, strides=strides)

    def reshape(self, shape: tuple[int, ...]) -> View | None:
        """Return the view with cases of another shape, or None if that needs a copy."""
        axes = [axis for axis in range(1, len(self.shape)) if self.shape[axis] > 1]
        old = self.transpose(axes)
        if old.shape == tuple(size for size in shape[1:] if size > 1):
            remaining = iter(old.strides)
            strides = tuple(next(remaining) if size > 1 else 0 for size in shape[1:])
        elif old.strides == compute_strides(old.shape):
            strides = compute_strides(shape[1:])
        else:
            return None
        return replace(self, shape=shape, strides=(self.strides[0], *strides))

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Return whether `strides` address the same words."""
        pairs = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or actual == expected for size, actual, expected in pairs)


def replace_item(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    """Return `values` with one item replaced."""
    return (*values[:index], value, *values[index + 1 :])


def compute_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def collapse_repeats(array: Array) -> Array:
    """Return `array` with size 1 on each axis along which it was broadcast."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def create_view(shape: tuple[int, ...]) -> View:
    """Return a row-major view of a new buffer in the arena."""
    return View(Buffer(math.prod(shape)), shape, compute_strides(shape))


def create_constant_view(array: Array) -> View:
    """Return a row-major view of `array` as float32."""
    buffer = Buffer(array.size, lambda: array.astype(np.float32, order="C"))
    return View(buffer, array.shape, compute_strides(array.shape))


def merge_axes(views: Sequence[View], axes: Sequence[int], rank: int) -> list[View]:
    """Return `views` with the case axis and then `axes`, merged and padded to `rank` axes in all.

    Adjacent axes merge where they are equidistant in every view, which makes inner loops longer.
    """
    shape: list[int] = []
    kept_axes: list[int] = []
    for axis in axes:
        size = views[0].shape[axis]
        if size == 1:
            continue
        if kept_axes and all(v.strides[kept_axes[-1]] == v.strides[axis] * size for v in views):
            size *= shape.pop()
            kept_axes.pop()
        shape.append(size)
        kept_axes.append(axis)
    if len(shape) >= rank:
        raise ValueError(f"an operation has more than {rank} axes")
    padding = rank - 1 - len(shape)
    return [
        replace(
            view,
            shape=(view.shape[0], *[1] * padding, *shape),
            strides=(view.strides[0], *[0] * padding, *(view.strides[a] for a in kept_axes)),
        )
        for view in views
    ]
