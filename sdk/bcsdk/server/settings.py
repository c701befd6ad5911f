"""The server's configuration. This module works without the `serve` extra."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from bcsdk.loading import LoadOptions


@dataclass(frozen=True)
class ServerSettings:
    """What a server, or each of its replicas, serves and accepts."""

    bundle_paths: Sequence[str]
    load_options: LoadOptions = field(default_factory=LoadOptions)
    tokens_path: str | None = None  # the file that `bcsdk token` maintains
    audit_path: str | None = None
    max_body_mb: int = 128
    max_queue: int = 64  # in images; a full batch of rows counts as one


def get_default_audit_path() -> str:
    """Return the audit log's path under the XDG state directory."""
    state_directory = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state_directory, "bcsdk", "audit.jsonl")
