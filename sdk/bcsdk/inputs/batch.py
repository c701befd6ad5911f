"""A batch of input cases, stored by column."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from msgspec import Struct, structs

from bcsdk.errors import ErrorMessage, InputError, get_error_code, prefix_message
from bcsdk.images import ImageSource, Picture
from bcsdk.types import Array, Box


class ImageReference(Struct, frozen=True):
    """A case's image, which has not been decoded yet."""

    source: ImageSource
    box: Box | None = None
    prepared: dict[str, Array] | None = None  # the per-case stages' outputs, if already computed

    @classmethod
    def from_prepared(cls, prepared: dict[str, Array]) -> Self:
        """Create a reference for an image of which only the prepared values are known."""
        return cls(b"", None, prepared)

    def with_prepared(self, prepared: dict[str, Array]) -> Self:
        """Return a copy that has the per-case stages' outputs."""
        return structs.replace(self, prepared=prepared)

    @property
    def path(self) -> str | None:
        """The source's path, or None if it is in memory."""
        if isinstance(self.source, Picture):  # a slide's tile; the test for PathLike is slow
            return None
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None

    def format_id(self, name: str) -> str:
        """Return a case id: `name`, followed by the box if there is one."""
        return name if self.box is None else f"{name}@{','.join(map(str, self.box))}"

    def format_error(self, error: InputError | str) -> ErrorMessage:
        """Return the message of `error`, prefixed with the path if there is one."""
        message = error.message if isinstance(error, InputError) else error
        return prefix_message(f"{self.path}: " if self.path else "", message)

    def is_same_file(self, other: ImageReference | None) -> bool:
        """Return whether both references have the same path."""
        return other is not None and (path := self.path) is not None and path == other.path


def escape_surrogates(text: str) -> str:
    """Escape the undecodable bytes of a file name, so that `text` can be encoded as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def select_items[T](items: dict[int, T], indices: Sequence[int]) -> dict[int, T]:
    """Return the items whose keys are in `indices`, keyed by their positions there."""
    return {new: items[i] for new, i in enumerate(indices) if i in items} if items else {}


@dataclass(frozen=True, eq=False)
class CaseBatch:
    """Cases for inference. `images`, `errors` and `reasons` are keyed by an index in `ids`."""

    ids: list[str | None]
    table: Array | None = None  # (cases, columns), with NaN for a missing value
    images: dict[int, ImageReference] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # of cases that have already failed
    origin: str = ""  # the name of the source table
    row_numbers: Sequence[int] = ()  # in the source table
    extras: dict[str, list[str]] = field(default_factory=dict)  # other columns, such as labels
    reasons: dict[int, list[str]] = field(default_factory=dict)  # for review, found in the input
    source: str | None = None  # the file or stream that lists the cases
    input_hashes: list[str] | None = None  # see `add_input_hashes`
    is_slide: bool = False  # it has one case, whose image is a whole slide; see `SlideRouter`

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def from_error(cls, case_id: str | None, message: str) -> Self:
        """Create a batch of one failed case."""
        return cls([case_id and escape_surrogates(case_id)], errors={0: message})

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`. Their origins are kept only in errors, and extras are dropped."""
        width = next((batch.table.shape[1] for batch in batches if batch.table is not None), None)
        table = None if width is None else np.full((sum(map(len, batches)), width), np.nan)
        merged = cls([], table)
        for batch in batches:
            start = len(merged)
            merged.ids.extend(batch.ids)
            if table is not None and batch.table is not None:
                table[start : len(merged)] = batch.table
            merged.images.update({start + i: image for i, image in batch.images.items()})
            merged.reasons.update({start + i: texts for i, texts in batch.reasons.items()})
            for index, message in batch.errors.items():
                merged.errors[start + index] = batch.add_source_location(index, message)
        return merged

    def get_sources(self) -> list[str | None]:
        """Return for each case the file that lists it, or else its image's path, or else None."""
        sources = [self.source and escape_surrogates(self.source)] * len(self)
        for index, image in self.images.items() if self.source is None else ():
            sources[index] = (path := image.path) and escape_surrogates(path)
        return sources

    def add_source_location(self, index: int, message: str) -> ErrorMessage:
        """Prefix `message` with the file and row of the case at `index`, if they are known."""
        location = f"{self.origin}, row {self.row_numbers[index]}: " if self.row_numbers else ""
        return ErrorMessage(escape_surrogates(location + message), get_error_code(message))

    def format_error_prefix(self, index: int) -> str:
        """Return the file, row and image path that an error of the case at `index` starts with."""
        image = self.images.get(index)
        return str(self.add_source_location(index, image.format_error("") if image else ""))

    def select_cases(self, indices: Sequence[int]) -> Self:
        """Return a batch of the cases at `indices`, which may repeat."""
        return replace(
            self,
            ids=[self.ids[i] for i in indices],
            table=None if self.table is None else self.table[np.asarray(indices, np.intp)],
            images=select_items(self.images, indices),
            errors=select_items(self.errors, indices),
            row_numbers=[self.row_numbers[i] for i in indices] if self.row_numbers else (),
            extras={name: [cells[i] for i in indices] for name, cells in self.extras.items()},
            reasons=select_items(self.reasons, indices),
            input_hashes=self.input_hashes and [self.input_hashes[i] for i in indices],
        )

    def apply_boxes(self, boxes: Sequence[Box]) -> Self:
        """Expand each case whose image has no box to one case for each of `boxes`."""
        unboxed = {index for index, image in self.images.items() if image.box is None}
        pairs = [(i, box) for i in range(len(self)) for box in (boxes if i in unboxed else [None])]
        batch = self.select_cases([index for index, _ in pairs])
        for index, (_, box) in enumerate(pairs):
            if box is not None:
                batch.images[index] = image = structs.replace(batch.images[index], box=box)
                case_id = batch.ids[index]
                batch.ids[index] = case_id and image.format_id(case_id)
        return batch

    def split_by_files(self, max_files: int) -> Iterator[Self]:
        """Yield consecutive batches that each read at most `max_files` image files."""
        start = 0
        file_count = 0
        previous = None
        for index, image in self.images.items():
            if not image.is_same_file(previous):
                if file_count == max_files:
                    yield self.select_cases(range(start, index))
                    start = index
                    file_count = 0
                file_count += 1
            previous = image
        yield self.select_cases(range(start, len(self))) if start else self
