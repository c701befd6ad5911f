"""The token file: one line of JSON for each issued or revoked token, with only its hash.

The file is append-only, so it keeps its owner, its permissions and its history.
"""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import BinaryIO

import msgspec

from bcsdk.errors import UsageError, log_warning
from bcsdk.system.files import get_file_signature, lock_file, name_os_errors

_NODE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


class TokenRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One line of the token file."""

    node: str
    time: datetime
    sha256: str | None  # None revokes the node's token


def read_active_tokens(path: str) -> dict[str, TokenRecord]:
    """Return the record of each token that has not been revoked, by node."""
    with open(path, "rb") as file:
        try:
            records = msgspec.json.Decoder(TokenRecord).decode_lines(file.read())
        except ValueError as error:
            raise UsageError(f"{path} is not a file that `bcsdk token` wrote: {error}") from None
    latest_records = {record.node: record for record in records}
    return {node: record for node, record in latest_records.items() if record.sha256}


def issue_token(path: str, node: str) -> str:
    """Create a token for `node`, append its hash to the token file, and return it."""
    if not _NODE_NAME_PATTERN.fullmatch(node):
        raise UsageError(
            f"a node's name must be up to 64 letters, digits, '.', '-' or '_'; got {node!r}"
        )
    token = "bcsdk_" + secrets.token_urlsafe(32)
    with _lock_for_append(path, os.O_CREAT) as file:
        if node in read_active_tokens(path):
            raise UsageError(f"{node} has a token; revoke it first, or choose another name")
        _append_record(file, node, _hash_token(token.encode()))
    return token


def issue_token_to_file(path: str, node: str, output_path: str) -> None:
    """Issue a token, and write it to a new file that only its owner can read."""
    if os.path.realpath(output_path) == os.path.realpath(path):
        raise UsageError("-o names the node's file, which must differ from --tokens")
    descriptor = os.open(output_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with name_os_errors(output_path), open(descriptor, "w") as file:
        try:
            file.write(issue_token(path, node) + "\n")
        except BaseException:
            os.unlink(output_path)
            raise


def revoke_token(path: str, node: str) -> None:
    """Append a record that revokes the token of `node`."""
    with _lock_for_append(path, 0) as file:
        if node not in read_active_tokens(path):
            raise UsageError("that node has no token; `bcsdk token list` names those that do")
        _append_record(file, node, None)


class TokenStore:
    """Checks the token file for changes on every lookup, so a revocation applies immediately."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._signature = get_file_signature(path)
        self._nodes_by_hash = self._read_nodes()
        self._is_readable = True

    def find_node(self, token: bytes) -> str | None:
        """Return the node that `token` was issued to, or None if the token is not active."""
        signature = get_file_signature(self._path)
        if signature != self._signature or not self._is_readable:
            self._signature = signature
            try:
                self._nodes_by_hash, self._is_readable = self._read_nodes(), True
            except (OSError, UsageError) as error:  # the file may contain a revocation
                if self._is_readable:
                    log_warning("rejecting every token: %s", error)
                self._nodes_by_hash, self._is_readable = {}, False
        # The lookup's timing can leak part of a hash, but nothing about a token.
        return self._nodes_by_hash.get(_hash_token(token))

    def _read_nodes(self) -> dict[str | None, str]:
        return {record.sha256: node for node, record in read_active_tokens(self._path).items()}


def _hash_token(token: bytes) -> str:
    """A token is 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(token).hexdigest()


@contextlib.contextmanager
def _lock_for_append(path: str, extra_flags: int) -> Iterator[BinaryIO]:
    flags = os.O_WRONLY | os.O_APPEND | extra_flags
    with lock_file(path, opener=lambda name, _: os.open(name, flags, 0o600)) as file:
        yield file
        file.flush()
        with name_os_errors(path):
            os.fsync(file.fileno())


def _append_record(file: BinaryIO, node: str, sha256: str | None) -> None:
    record = TokenRecord(node, datetime.now(UTC).replace(microsecond=0), sha256)
    file.write(msgspec.json.encode(record) + b"\n")
