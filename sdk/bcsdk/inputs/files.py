"""Reads batches of cases from files, directories and line streams."""

import itertools
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import IO, Any, cast

import msgspec
import numpy as np

from bcsdk.errors import ErrorCode, ErrorMessage, log_warning
from bcsdk.images import is_image_name
from bcsdk.images.reader import detect_format
from bcsdk.inputs.batch import CaseBatch, escape_surrogates
from bcsdk.inputs.parser import CaseParser
from bcsdk.inputs.tables.containers import TABLE_SUFFIXES
from bcsdk.inputs.tables.reader import read_table

MAX_LINE_BYTES = 1 << 20
SLIDE_OUTPUT_MARKER = ".slide"  # in the directory of a slide's heat map; it holds the slide's path
_SLIDE_OUTPUT_NAMES = SLIDE_OUTPUT_MARKER, "heatmap.png", "tiles.csv", "tiles.geojson"
_MIRAX_MARKER = "Slidedat.ini"  # in the directory of a MIRAX slide's data
_JSON_BATCH_SIZE = 64
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_MAX_NAMED_FILES = 100  # in the warning about skipped files
_RESULT_LINE_PATTERN = re.compile(rb'\{"id":.*,"status":"(ok|error)","label":')

type _Item = CaseBatch | str  # a path stands for an image file


def read_paths(
    paths: Iterable[str],
    parser: CaseParser,
    image_batch_size: int = 1,
    ignored_paths: Collection[str] = (),
) -> Iterator[CaseBatch]:
    """Yield the cases in files and directories, in order. Consecutive images are batched.

    A directory scan ignores the real paths in `ignored_paths`.
    """
    return _PathReader(parser, ignored_paths).read_paths(paths, image_batch_size)


def read_stream(
    stream: IO[bytes], parser: CaseParser, name: str, ignored_paths: Collection[str] = ()
) -> Iterator[Iterable[CaseBatch]]:
    """Yield the batches of each line, which is a path or a JSON object, without reading ahead."""
    for _, item in _parse_lines(stream, _PathReader(parser, ignored_paths), name):
        yield [replace(parser.parse_cases([item]), source=name)] if isinstance(item, dict) else item


def is_input_file(path: str, parser: CaseParser) -> bool:
    """Return whether a directory scan reads `path`, judging by its content if it exists."""
    reader = _PathReader(parser)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return reader.has_input_name(path) and not _is_json_lines_name(path)
    return reader.open_scanned_file(path) is not None


class _PathReader:
    """Reads files and directories. Without `reads_json_lines` a scan skips those files."""

    def __init__(
        self, parser: CaseParser, ignored_paths: Collection[str] = (), reads_json_lines: bool = True
    ) -> None:
        self._parser = parser
        self._has_images = parser.aliases.input_spec.image is not None
        self._ignored_paths = ignored_paths
        self._ignored_names = {os.path.basename(path) for path in ignored_paths}
        self._reads_json_lines = reads_json_lines

    def read_paths(self, paths: Iterable[str], image_batch_size: int = 1) -> Iterator[CaseBatch]:
        """See the function `read_paths`."""
        image_paths: list[str] = []
        for path in paths:
            for item in (
                self._read_directory(path) if os.path.isdir(path) else self._read_file(path)
            ):
                if isinstance(item, str):
                    image_paths.append(item)
                if image_paths and (
                    len(image_paths) == image_batch_size or not isinstance(item, str)
                ):
                    yield self._parser.parse_cases(image_paths)
                    image_paths = []
                if not isinstance(item, str):
                    yield item
        if image_paths:
            yield self._parser.parse_cases(image_paths)

    def has_input_name(self, path: str) -> bool:
        """Return whether the name alone makes `path` an input, which fails if it is invalid."""
        if self._has_images:
            return is_image_name(path)
        return _is_table_name(path) or _is_json_lines_name(path)

    def open_scanned_file(self, path: str, directory: str | None = None) -> Iterable[_Item] | None:
        """Return the cases of a file in `directory`, or None if it has none for this model."""
        if os.path.exists(path) and not os.path.isfile(path):  # opening a FIFO would block
            return None
        if _is_json_lines_name(path) and (not self._reads_json_lines or _is_results_file(path)):
            return None
        if self.has_input_name(path):
            return self._read_file(path)
        if self._has_images and not (_is_table_name(path) or _is_json_lines_name(path)):
            return [path] if _is_image_file(path) else None
        items = self._read_file(path)
        first = next(items, None)
        if not isinstance(first, CaseBatch) or not self._has_new_cases(first, directory):
            return None
        return itertools.chain([first], items)

    def _has_new_cases(self, batch: CaseBatch, directory: str | None) -> bool:
        """Return False for a file that is no table, or that only lists the directory's images."""
        if not self._has_images:
            return bool(batch.row_numbers)
        if batch.table is not None and not np.isnan(batch.table).all():
            return True
        prefix = directory and os.path.join(os.path.abspath(directory), "")
        return any(
            image.box or not (prefix and os.path.abspath(image.path or "").startswith(prefix))
            for image in batch.images.values()
        )

    def _read_directory(self, directory: str) -> Iterator[_Item]:
        skipped_names: list[str] = []
        skipped_count = 0
        is_empty = True

        def is_ignored(path: str) -> bool:
            name = os.path.basename(path)
            return name in self._ignored_names and os.path.realpath(path) in self._ignored_paths

        def skip_file(path: str) -> None:
            nonlocal skipped_count
            if not is_ignored(path):
                skipped_count += 1
                if skipped_count <= _MAX_NAMED_FILES:
                    skipped_names.append(repr(os.path.relpath(path, directory)))

        for path in walk_directory(directory, lambda _: True, skip_file):
            if isinstance(path, OSError):
                is_empty = False
                yield _create_file_error(path.filename, path.strerror, ErrorCode.FILE_UNREADABLE)
            elif is_ignored(path) or (items := self.open_scanned_file(path, directory)) is None:
                skip_file(path)
            else:
                is_empty = False
                yield from items
        if skipped_count:
            files = "1 file" if skipped_count == 1 else f"{skipped_count} files"
            names = ", ".join(skipped_names + (["..."] if skipped_count > _MAX_NAMED_FILES else []))
            log_warning("%s: skipped %s: %s", escape_surrogates(directory), files, names)
        if is_empty:
            message = f"the directory contains no {'images' if self._has_images else 'tables'}"
            yield _create_file_error(directory, message, ErrorCode.MISSING_INPUT)

    def _read_file(self, path: str) -> Iterator[_Item]:
        if _is_json_lines_name(path):
            yield from self._read_json_lines(path)
        elif self._has_images and not _is_table_name(path):
            yield path
        elif (
            not self._has_images and os.path.splitext(path)[1][1:].isalpha() and is_image_name(path)
        ):
            message = "this model takes tables, and no images"
            yield _create_file_error(path, message, ErrorCode.UNSUPPORTED_FORMAT)
        else:
            for batch in read_table(path, self._parser.aliases):
                # The id of a table that fails as a whole is its name.
                yield replace(batch, source=batch.origin or batch.ids[0] or path)

    def _read_json_lines(self, path: str) -> Iterator[CaseBatch]:
        """Read like `read_stream`, but batch consecutive objects: a file is not interactive."""
        # A line may name the directory of this file, which must not be read again.
        reader = _PathReader(self._parser, self._ignored_paths, reads_json_lines=False)
        is_empty = True
        try:
            with _open_json_lines(path) as file:
                lines = _parse_lines(file, reader, path)
                for is_object, group in itertools.groupby(
                    lines, lambda pair: isinstance(pair[1], dict)
                ):
                    is_empty = False
                    while items := dict(itertools.islice(group, _JSON_BATCH_SIZE)):
                        if is_object:
                            batch = self._parser.parse_cases([*items.values()])
                            yield replace(batch, origin=path, row_numbers=[*items], source=path)
                        else:
                            yield from itertools.chain.from_iterable(items.values())
        except (OSError, EOFError, zlib.error) as error:
            if cause := getattr(error, "strerror", None):
                yield _create_file_error(path, cause, ErrorCode.FILE_UNREADABLE)
            else:
                yield _create_file_error(
                    path, f"invalid gzip data: {error}", ErrorCode.CORRUPT_FILE
                )
        else:
            if is_empty:
                yield _create_file_error(path, "the file is empty", ErrorCode.INVALID_TABLE)


def _create_file_error(path: str, message: str | None, code: ErrorCode) -> CaseBatch:
    return replace(
        CaseBatch.from_error(path, ErrorMessage(f"{path}: {message}", code)), source=path
    )


def _is_table_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES)


def _is_json_lines_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_JSON_LINES_SUFFIXES)


def _open_json_lines(path: str) -> IO[bytes]:
    if not path.lower().endswith(".gz"):
        return open(path, "rb")
    import gzip

    return cast(IO[bytes], gzip.open(path))


def _is_results_file(path: str) -> bool:
    try:
        with _open_json_lines(path) as file:
            return bool(_RESULT_LINE_PATTERN.match(file.readline(MAX_LINE_BYTES)))
    except OSError, EOFError, zlib.error:
        return False


def _is_image_file(path: str) -> bool:
    """Return whether the content has an image's signature. A DICOMDIR is only an index."""
    try:
        with open(path, "rb") as file:
            return detect_format(file) is not None and os.path.basename(path).lower() != "dicomdir"
    except OSError:
        return False


def walk_directory(
    directory: str,
    is_included: Callable[[str], bool],
    on_hidden: Callable[[str], None] = lambda _: None,
    ancestors: tuple[str, ...] = (),
) -> Iterator[str | OSError]:
    """Recursively yield included files in sorted order, and errors for unreadable directories.

    `on_hidden` receives the path of each hidden file or directory, which is not yielded. Nor is
    what belongs to a slide: its data, its macro image, or the files that `infer` wrote for it.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a symlink cycle
        return
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        yield error
        return
    slide_names = {f"{n[:-4]}_macro.jpg" for n in names if n.lower().endswith((".vms", ".vmu"))}
    if SLIDE_OUTPUT_MARKER in names:
        slide_names.update(_SLIDE_OUTPUT_NAMES)
    for name in itertools.filterfalse(slide_names.__contains__, names):
        path = os.path.join(directory, name)
        if name.startswith((".", "~$", "__MACOSX")):
            on_hidden(path)
        elif os.path.isdir(path):
            if not os.path.isfile(os.path.join(path, _MIRAX_MARKER)):
                yield from walk_directory(path, is_included, on_hidden, (*ancestors, real_path))
        elif is_included(name):
            yield path


def _parse_lines(stream: IO[bytes], reader: _PathReader, name: str) -> Iterator[tuple[int, Any]]:
    """Yield each line's number, with its JSON object or else an iterable of its batches."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1):
        message = ""
        code = ErrorCode.INVALID_INPUT
        if len(line) == MAX_LINE_BYTES and not line.endswith(b"\n"):
            while line and not line.endswith(b"\n"):
                line = stream.readline(MAX_LINE_BYTES)
            message = f"longer than {MAX_LINE_BYTES:,} bytes"
            code = ErrorCode.LIMIT_EXCEEDED
        elif (line := line.removeprefix(b"\xef\xbb\xbf").strip()).startswith(b"{"):
            try:
                yield number, msgspec.json.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                message = str(error)
        elif b"\0" in line or _is_json_lines_name(os.fsdecode(line)):
            message = "not an input's path or a JSON object"
        elif line:
            yield number, reader.read_paths([os.fsdecode(line)])
        if message:
            batch = CaseBatch.from_error(
                None, ErrorMessage(f"{name}, line {number}: {message}", code)
            )
            yield number, [replace(batch, source=name)]
