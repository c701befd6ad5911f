"""Access control: clients are programs on this host, or nodes that have a token."""

import functools
from collections.abc import Mapping

from bcsdk.errors import Error, UsageError
from bcsdk.server.tokens import TokenStore
from bcsdk.system.network import is_loopback

type Headers = Mapping[bytes, bytes]

LOCAL_CLIENT = "(local)"  # the client's name on a server without tokens; not a valid node name


class HttpError(Error):
    """Rejects a request with an HTTP status and a message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def validate_exposure(host: str, has_tls: bool, has_tokens: bool) -> None:
    """Raise UsageError if `host` is not loopback and TLS or tokens are missing."""
    if not is_loopback(host) and not (has_tls and has_tokens):
        raise UsageError(
            f"other machines may reach {host or 'every address'}, so it needs TLS and tokens: pass "
            "--tls-cert, --tls-key and --tokens (see `bcsdk token`), or listen on 127.0.0.1"
        )


class Authenticator:
    """Checks a request's origin and its bearer token."""

    def __init__(self, tokens_path: str | None) -> None:
        self._tokens = None if tokens_path is None else TokenStore(tokens_path)

    def check_origin(self, headers: Headers) -> None:
        """Reject browsers: a web page can post to loopback, or read from it by DNS rebinding."""
        if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise HttpError(403, "requests from web pages are rejected")
        if self._tokens is None and not _is_loopback_header(headers.get(b"host", b"")):
            raise HttpError(403, "without --tokens, the Host must be localhost or its address")

    def authenticate_client(self, headers: Headers) -> str:
        """Return the client's name, or raise HttpError 401."""
        if self._tokens is None:
            return LOCAL_CLIENT
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and (node := self._tokens.find_node(token.strip())):
            return node
        raise HttpError(401, "send an active token, as `Authorization: Bearer TOKEN`")


@functools.lru_cache(16)
def _is_loopback_header(host_header: bytes) -> bool:
    text = host_header.decode("latin-1").lower()
    host = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    return is_loopback(host)
