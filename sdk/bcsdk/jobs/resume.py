"""Resumes from the results that earlier runs left in an output file.

The file is only appended to, and the last line with a given source and id is the valid one. A case
is skipped if a line has its source, id and input hash. Other cases are predicted, but their results
are not written if they repeat a line that has no usable hash: a failure, or a line of bcsdk 0.1.0.
"""

import array
import collections
import csv
import functools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from bcsdk.errors import UsageError, log_warning
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.hashing import add_input_hashes
from bcsdk.reporting.text import escape_control_characters
from bcsdk.reporting.writers import (
    CsvWriter,
    JsonLinesWriter,
    StoredResult,
    get_model_cells,
)
from bcsdk.runtime.results import Result, ResultBatch, ResultMetadata
from bcsdk.system.spreadsheets import escape_formula

if TYPE_CHECKING:
    from bcsdk.fog.queue import QueuedCase

_PROBABILITY_STEP = 1e-4  # probabilities match in adjacent steps, since engines round differently

type _CaseName = tuple[str, str]  # the source and the id


class _LineIndex:
    """Finds line numbers by a key's hash. A million lines take 16 MB, where a dict takes 100."""

    def __init__(self, hashes: array.array[int]) -> None:
        self.lines = np.argsort(hashes, kind="stable").astype(np.int32)
        self.hashes = np.frombuffer(hashes, np.int64)[self.lines]
        self._taken_counts = np.zeros(len(hashes), np.int32)  # at the last entry of each hash

    def find_entries(self, keys: Iterable[object]) -> list[int]:
        """Return the position of the last entry for each key, or -1."""
        hashes = np.fromiter(map(hash, keys), np.int64)
        entries = self.hashes.searchsorted(hashes, "right") - 1
        return list(np.where(self.hashes[entries] == hashes, entries, -1).tolist())

    def take_line(self, entry: int) -> int | None:
        """Return the latest line with the key at `entry` that has not been returned before."""
        if entry < 0:
            return None
        position = entry - self._taken_counts.item(entry)
        if position < 0 or self.hashes.item(position) != self.hashes.item(entry):
            return None
        self._taken_counts[entry] = entry - position + 1
        return int(self.lines.item(position))


class ResumeState:
    """The cases that an output file already has. Construction truncates an incomplete last line.

    Raises UsageError if only other models wrote the file, unless `allow_other_model` is set.
    With `is_stream`, a case is skipped only by the last line of its name: a stream may never end,
    so `restore_reverted_cases` may never run.
    """

    def __init__(
        self,
        path: str,
        writer: CsvWriter | JsonLinesWriter,
        metadata: ResultMetadata,
        allow_other_model: bool = False,
        is_stream: bool = False,
    ) -> None:
        _normalize_source.cache_clear()  # it depends on the working directory
        self._path = path
        self._writer = writer
        self._is_stream = is_stream
        self._complete_bytes = 0
        self._queued_keys: collections.Counter[tuple[object, ...]] = collections.Counter()
        self.skipped_count = 0
        names = array.array("q")
        contents = array.array("q")
        models: list[dict[str, str]] = []
        unhashed_profiles = set()
        try:
            for stored in writer.read_results(map(bytes.decode, self._read_records())):
                name = _get_name(stored.source, stored.id)
                names.append(hash(name))
                contents.append(hash(_get_content_key(name, stored)))
                if stored.model not in models:
                    models.append(stored.model)
                if not stored.input_hash:
                    unhashed_profiles.add(stored.profile)
            if not self._complete_bytes:
                self._validate_prefix(writer.header or '{"id":')
            if models and not allow_other_model:
                self._validate_identity(models, metadata.model)
        except UsageError:
            raise
        except (ValueError, LookupError, TypeError, csv.Error) as error:
            raise UsageError(
                f"cannot resume {path}: it does not contain this bundle's results in this format "
                f"({error})"
            ) from None
        if self._complete_bytes != os.path.getsize(path):
            os.truncate(path, self._complete_bytes)
        self._has_unhashed_lines = bool(unhashed_profiles)
        if unhashed_profiles == {"fast"} and metadata.profile != "fast":
            log_warning(
                "%s has results of the fast profile, which run again without --profile fast",
                path,
            )
        self._line_count = len(names)
        self._by_name = _LineIndex(names)
        del names
        self._by_content = _LineIndex(contents)
        self._is_current = np.zeros(self._line_count, bool)  # the line is of a case of this run
        self._is_superseded = np.zeros(self._line_count, bool)  # set on a name's last line

    def add_queued_cases(self, cases: Iterable[QueuedCase]) -> None:
        """Skip these cases too, as the queue will deliver their results."""
        for case_id, error_prefix, context in cases:
            if context.input_hash:
                self._queued_keys[_get_name(context.source, case_id), context.input_hash] += 1
            else:  # a queue of schema 1
                self._queued_keys[case_id, error_prefix] += 1

    def skip_completed(self, batches: Iterable[CaseBatch]) -> Iterator[CaseBatch]:
        """Yield `batches` without the cases that are already in the output or the queue."""
        if not (self._line_count or self._queued_keys):
            yield from batches
            return
        for batch in map(add_input_hashes, batches):
            names = map(_get_name, batch.get_sources(), batch.ids, strict=True)
            keys = list(zip(names, batch.input_hashes or (), strict=True))
            entries = self._by_content.find_entries(keys) if self._line_count else [-1] * len(keys)
            if self._is_stream:
                entries = [
                    entry if entry >= 0 and self._is_last_line(entry, name) else -1
                    for entry, (name, _) in zip(entries, keys, strict=True)
                ]
            indices = [
                index
                for index, entry in enumerate(entries)
                if index in batch.errors
                or not (self._take_line(entry) or self._take_queued_case(batch, index, keys[index]))
            ]
            self.skipped_count += len(batch) - len(indices)
            if indices:
                yield batch if len(indices) == len(batch) else batch.select_cases(indices)

    def encode_new_results(self, results: ResultBatch) -> bytes:
        """Encode the results that do not repeat a line of the output."""
        if not self._line_count:
            return self._writer.encode_results(results)
        indices = list(range(len(results)))
        if results.errors or self._has_unhashed_lines:
            indices = self._find_new_results(list(results))
        names = [_get_name(results.sources[i], results.ids[i]) for i in indices]
        if self._has_unhashed_lines:
            names += [_get_name(None, results.ids[i]) for i in indices]
        entries = [entry for entry in self._by_name.find_entries(names) if entry >= 0]
        self._is_superseded[self._by_name.lines[entries]] = True
        if len(indices) == len(results):
            return self._writer.encode_results(results)
        return self._writer.encode_results(results.select_results(indices)) if indices else b""

    def restore_reverted_cases(self, output: BinaryIO) -> None:
        """Repeat the line of each case that was changed and changed back, so that it is last."""
        index = self._by_name
        entries = np.flatnonzero(self._is_current[index.lines])
        last_entries = index.hashes.searchsorted(index.hashes[entries], "right") - 1
        last_lines = index.lines[last_entries]
        is_hidden = ~(self._is_current[last_lines] | self._is_superseded[last_lines])
        # Of the cases that share a name, the latest is enough.
        pairs = last_lines[is_hidden].tolist(), index.lines[entries[is_hidden]].tolist()
        if not (lines := set(dict(zip(*pairs, strict=True)).values())):
            return
        first_line = -1 if self._writer.header else 0
        for line, record in zip(
            range(first_line, max(lines) + 1), self._read_records(), strict=False
        ):
            if line in lines:
                output.write(record)
        output.flush()

    def _is_last_line(self, content_entry: int, name: _CaseName) -> bool:
        """Return whether no later line, of this run or an earlier one, has the same name."""
        (name_entry,) = self._by_name.find_entries([name])
        last_line = self._by_name.lines[name_entry]
        is_last = self._by_content.lines[content_entry] == last_line
        return bool(is_last and not self._is_superseded[last_line])

    def _take_line(self, entry: int) -> bool:
        """Assign a line to a case of this run, and return whether there was one."""
        line = self._by_content.take_line(entry)
        if line is not None:
            self._is_current[line] = True
        return line is not None

    def _take_queued_case(self, batch: CaseBatch, index: int, key: tuple[object, ...]) -> bool:
        if not self._queued_keys:
            return False
        for candidate in key, (batch.ids[index], batch.format_error_prefix(index)):
            if self._queued_keys[candidate]:
                self._queued_keys[candidate] -= 1
                return True
        return False

    def _find_new_results(self, results: list[Result]) -> list[int]:
        """Return the indices of the results that no line without a usable hash states."""
        pending = dict(enumerate(results))
        names = [_get_name(result.source, result.id) for result in results]
        # A line with the source supersedes those without one.
        names = [
            name if entry >= 0 else _get_name(None, result.id)
            for name, entry, result in zip(
                names, self._by_name.find_entries(names), results, strict=True
            )
        ]
        for step_offset in 0, -1, 1:
            keys = (_get_outcome_key(names[i], results[i], step_offset) for i in pending)
            entries = zip(pending, self._by_content.find_entries(keys), strict=True)
            pending = {i: results[i] for i, entry in entries if not self._take_line(entry)}
        repeated = (result for i, result in enumerate(results) if i not in pending)
        self.skipped_count += sum(result.error is None for result in repeated)
        return list(pending)

    def _validate_identity(self, models: list[dict[str, str]], expected: dict[str, str]) -> None:
        expected_cells, *stored_cells = (
            [*map(escape_formula, get_model_cells(model))] for model in (expected, *models)
        )
        if expected_cells in stored_cells:
            return
        digest, rule, operating_point = map(escape_control_characters, stored_cells[-1])
        if digest != expected_cells[0]:
            raise ValueError("another bundle wrote it")
        raise UsageError(
            f"cannot resume {self._path}: it was written with --rule {rule} --operating-point "
            f"{operating_point}; use those options, or another output file"
        )

    def _read_records(self) -> Iterator[bytes]:
        """Yield each complete line, or lines of one CSV row whose cells contain line breaks."""
        self._complete_bytes = 0
        with open(self._path, "rb") as file:
            lines = []
            quote_count = 0
            for line in file:
                lines.append(line)
                if self._writer.header:
                    quote_count += line.count(b'"')
                if line.endswith(b"\n") and not quote_count % 2:
                    record = b"".join(lines)
                    self._complete_bytes += len(record)
                    yield record
                    lines.clear()

    def _validate_prefix(self, expected: str) -> None:
        """A file without a complete line may be unrelated, and must then not be truncated."""
        with open(self._path, "rb") as file:
            if not expected.encode().startswith(file.read(len(expected))):
                raise ValueError("it starts with other content")


def _get_name(source: str | None, case_id: str | None) -> _CaseName:
    """Return a name that is the same in both formats, however the source's path is spelled."""
    case_id = escape_formula(case_id or "")
    if not source:
        return "", case_id
    source, absolute_path = _normalize_source(source)
    return absolute_path, case_id.removeprefix(source)


@functools.lru_cache(maxsize=16)
def _normalize_source(source: str) -> tuple[str, str]:
    source = escape_formula(source)
    return source, os.path.abspath(source)


def _get_content_key(name: _CaseName, stored: StoredResult) -> tuple[object, ...]:
    if stored.input_hash and stored.probability is not None:
        return name, stored.input_hash
    return _get_outcome_key(name, stored)


def _get_outcome_key(
    name: _CaseName, result: Result | StoredResult, step_offset: int = 0
) -> tuple[object, ...]:
    if result.probability is None:
        return name, None, escape_formula(result.error or "")
    step = round(result.probability / _PROBABILITY_STEP) + step_offset
    return name, escape_formula(result.label or ""), result.review, str(step)
