"""Unsent requests, stored in an SQLite file that only its owner can read."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from bcsdk import wire
from bcsdk.errors import Error, UsageError
from bcsdk.fog.remote_model import CaseContext, PendingRequest

SCHEMA_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"bcsq")
_ROW_OVERHEAD_BYTES = 100  # SQLite's, for a row and its index entry
_SCHEMA = f"""
BEGIN;
CREATE TABLE cases (
    number INTEGER PRIMARY KEY,
    id TEXT,
    origin TEXT NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0,
    output_end INTEGER,  -- set while its result is being written: the output's size after that
    json_length TEXT,
    request BLOB NOT NULL,
    context BLOB  -- a CaseContext in JSON
);
CREATE INDEX turn ON cases (tries);
CREATE INDEX marked ON cases (output_end) WHERE output_end NOTNULL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_UPGRADE_FROM_SCHEMA_1 = f"""
BEGIN;
ALTER TABLE cases ADD COLUMN context BLOB;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class QueuedCase(NamedTuple):
    """A `PendingRequest` without its tensors and parameters."""

    case_id: str | None
    error_prefix: str
    context: CaseContext


class RequestQueue:
    """The file exists only while requests are queued. The caller must serialize access.

    With `read_only`, the file is neither upgraded nor deleted, so another process may be using it.
    """

    def __init__(self, path: str, limit_mb: int = 0, read_only: bool = False) -> None:
        self.path = path
        self.limit_mb = limit_mb
        self._read_only = read_only
        self._context_column = "context"
        self._connection: sqlite3.Connection | None = None
        if os.path.lexists(path):
            self._open_database()

    def __len__(self) -> int:
        return sum(count for (count,) in self._fetch_rows("SELECT count(*) FROM cases"))

    def list_cases(self) -> list[QueuedCase]:
        """Return every queued case."""
        rows = self._fetch_rows(f"SELECT id, origin, {self._context_column} FROM cases")
        return [
            QueuedCase(case_id, prefix, _decode_context(data)) for case_id, prefix, data in rows
        ]

    def put(self, request: PendingRequest) -> bool:
        """Store a request durably. Return False if that would exceed `limit_mb`."""
        if self._connection is None:
            self._open_database()
        json_length, body, context = _encode_request(request)
        page_count = self._read_pragma("page_count") - self._read_pragma("freelist_count")
        used_bytes = page_count * self._read_pragma("page_size")
        row_bytes = (
            len(body) + len(context) + len(request.case_id or "") + len(request.error_prefix)
        )
        if used_bytes + row_bytes + _ROW_OVERHEAD_BYTES > self.limit_mb << 20:
            return False
        self._execute_many(
            "INSERT INTO cases (id, origin, json_length, request, context) VALUES (?, ?, ?, ?, ?)",
            [(request.case_id, request.error_prefix, json_length, body, context)],
        )
        return True

    def peek_requests(self, count: int) -> dict[int, PendingRequest]:
        """Return up to `count` requests by row id: fewest failed attempts first, then oldest."""
        return self._select_requests("ORDER BY tries, number LIMIT ?", count)

    def iter_requests(self) -> Iterator[tuple[int, PendingRequest]]:
        """Yield each row id and request, oldest first. The queue may change in between."""
        row_id = 0
        while requests := self._select_requests("WHERE number > ? ORDER BY number LIMIT 1", row_id):
            (row_id,) = requests
            yield row_id, requests[row_id]

    def replace_requests(self, requests: Mapping[int, PendingRequest]) -> None:
        """Replace the tensors, parameters and context at each row id."""
        self._execute_many(
            "UPDATE cases SET json_length = ?, request = ?, context = ? WHERE number = ?",
            [(*_encode_request(request), row_id) for row_id, request in requests.items()],
        )

    def record_failed_attempt(self, row_ids: Sequence[int]) -> None:
        """Move requests back in the order, so that one that always fails blocks no other."""
        rows = [(row_id,) for row_id in row_ids]
        self._execute_many("UPDATE cases SET tries = tries + 1 WHERE number = ?", rows)

    def mark_output_offsets(self, end_offsets: Mapping[int, int]) -> None:
        """Before writing results, record for each row id where its result will end."""
        self._execute_many(
            "UPDATE cases SET output_end = ?2 WHERE number = ?1", [*end_offsets.items()]
        )

    def remove_delivered(self, output_size: int) -> None:
        """After a write or a crash, delete the requests whose results end within the output."""
        if self._connection is not None:
            with self._begin_transaction() as connection:
                connection.execute("DELETE FROM cases WHERE output_end <= ?", (output_size,))
                connection.execute("UPDATE cases SET output_end = NULL WHERE output_end NOTNULL")

    def close(self) -> None:
        """Close the database, and delete its file if it is empty."""
        if self._connection is not None:
            is_empty = len(self) == 0
            self._connection.close()
            self._connection = None
            if is_empty and not self._read_only:
                os.unlink(self.path)

    def _select_requests(self, clauses: str, parameter: int) -> dict[int, PendingRequest]:
        requests = {}
        for row_id, case_id, error_prefix, json_length, body, context in self._fetch_rows(
            f"SELECT number, id, origin, json_length, request, {self._context_column} "
            f"FROM cases {clauses}",
            parameter,
        ):
            decoded = wire.decode_request(body, json_length)
            requests[row_id] = PendingRequest(
                decoded.inputs, decoded.parameters, case_id, error_prefix, _decode_context(context)
            )
        return requests

    def _open_database(self) -> None:
        # SQLite creates its journal with the same mode.
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        self._connection = sqlite3.connect(self.path, check_same_thread=False)
        with self._begin_transaction() as connection:
            is_new = not connection.execute("SELECT 1 FROM sqlite_master").fetchone()
            if is_new and not self._read_only:
                connection.executescript(_SCHEMA)
            if self._read_pragma("application_id") != _APPLICATION_ID:
                raise UsageError(f"{self.path} is not a queue of cases; move or rename it")
            if (version := self._read_pragma("user_version")) not in (1, SCHEMA_VERSION):
                raise UsageError(
                    f"{self.path} is a queue of version {version}, but this bcsdk reads versions "
                    f"1 to {SCHEMA_VERSION}; finish the run with the bcsdk version that started it"
                )
            if not self._read_only:
                os.chmod(self.path, 0o600)
            connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
            if version == 1 and self._read_only:
                self._context_column = "NULL"
            elif version == 1:
                connection.executescript(_UPGRADE_FROM_SCHEMA_1)

    @contextlib.contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        assert self._connection
        try:
            with self._connection:
                yield self._connection
        except sqlite3.Error as error:
            raise Error(f"cannot use the queue {self.path}: {error}") from None

    def _read_pragma(self, name: str) -> int:
        return int(self._fetch_rows(f"PRAGMA {name}")[0][0])

    def _fetch_rows(self, statement: str, *parameters: object) -> list[Any]:
        if self._connection is None:
            return []
        with self._begin_transaction() as connection:
            return connection.execute(statement, parameters).fetchall()

    def _execute_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        with self._begin_transaction() as connection:
            connection.executemany(statement, rows)


def _encode_request(request: PendingRequest) -> tuple[str | None, bytes, bytes]:
    """Return the columns `json_length`, `request` and `context`."""
    body, headers = wire.encode_request(request.inputs, request.parameters, pack=True)
    return headers.get(wire.JSON_LENGTH_HEADER), body, msgspec.json.encode(request.context)


def _decode_context(data: bytes | None) -> CaseContext:
    return msgspec.json.decode(data or b"{}", type=CaseContext)
