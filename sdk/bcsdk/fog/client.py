"""An HTTP client for one server, with TLS verification, a bearer token and retries."""

import contextlib
import os
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

import msgspec
import urllib3
from urllib3 import BaseHTTPResponse

from bcsdk.errors import Error, InputError, LinkError, UsageError
from bcsdk.fog.circuit_breaker import CircuitBreaker, RetryPolicy
from bcsdk.system.network import create_default_context, is_loopback

TOKEN_VARIABLE = "BCSDK_TOKEN"
MAX_CONCURRENT_REQUESTS = 4  # enough to keep the link busy while the server computes

_DEFAULT_TIMEOUT_SECONDS = 30.0
_MAX_TIMEOUT_SECONDS = 86400
_MAX_RESPONSE_BYTES = 64 << 20
_CHUNK_BYTES = 64 << 10  # the socket timeout applies per chunk, so a large body may take longer
_CANCEL_POLL_SECONDS = 0.2
_TOKEN_PATTERN = re.compile(rb"[!-~]{1,4096}")
_TRANSIENT_STATUSES = (408, 429)  # and every 5xx
_INVALID_BODY_STATUSES = (400, 413)
# By OpenSSL's X509_V_ERR code: a chain that ends at no trusted authority, a validity period that
# excludes the current time, and a host name or IP address mismatch.
_CERTIFICATE_REMEDIES = {
    **dict.fromkeys((2, 18, 19, 20, 21), "; --ca-file must contain the authority that signed it"),
    **dict.fromkeys((9, 10), "; check this machine's clock, or renew the certificate"),
    **dict.fromkeys((62, 64), "; the URL's host must be in its subjectAltName"),
}

type _FilePath = str | os.PathLike[str]
type _BodyAndHeaders = tuple[bytes, Mapping[str, str]]


class _ErrorBody(msgspec.Struct):
    error: str


class _ServerBusyError(LinkError):
    retry_after_seconds = 0


class HttpClient:
    """Thread-safe. It follows no redirect and uses no proxy."""

    def __init__(
        self,
        url: str,
        *,
        token_file: _FilePath | None = None,
        ca_file: _FilePath | None = None,
        timeout: float | None = None,
        retry_policy: RetryPolicy | None = None,
    ) -> None:
        timeout = _DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
        if not isinstance(timeout, int | float) or not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise UsageError(
                f"timeout must be above 0 and at most {_MAX_TIMEOUT_SECONDS} s; got {timeout!r}"
            )
        address = _parse_server_url(url)
        if ca_file is not None and address.scheme != "https":
            raise UsageError("--ca-file requires an https:// URL; got http://")
        self.url = address.url.rstrip("/")
        self._base_path = (address.path or "").rstrip("/")
        self._timeout_seconds = timeout
        self._token = _read_token(token_file)
        tls = {"ssl_context": _create_tls_context(ca_file)} if address.scheme == "https" else {}
        self._pool = urllib3.connection_from_url(
            self.url, maxsize=4 * MAX_CONCURRENT_REQUESTS, timeout=timeout, retries=False, **tls
        )
        self._retry_policy = retry_policy or RetryPolicy()
        self._breaker = CircuitBreaker(self.url, self._retry_policy)
        self._is_cancelled = False

    def send_request(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> _BodyAndHeaders:
        """POST `body`, or GET if it is None, and retry after transient errors.

        Raises:
            LinkError: Every attempt failed, or the circuit breaker is open.
            InputError: The server rejected the body.
            UsageError: The server rejected this client, or its certificate is not trusted.
        """
        if not self.is_available():
            raise LinkError(self._breaker.error)
        elapsed_seconds = 0.0
        for attempt_index in range(self._retry_policy.retry_count + 1):
            start = time.monotonic()
            try:
                return self._send_once(path, body, headers)
            except LinkError as error:
                message = str(error)
                retry_after = (
                    error.retry_after_seconds if isinstance(error, _ServerBusyError) else 0
                )
            elapsed_seconds += time.monotonic() - start
            # Another thread may have opened the circuit meanwhile.
            if attempt_index == self._retry_policy.retry_count or self._breaker.error:
                break
            time.sleep(self._retry_policy.compute_backoff_seconds(attempt_index, retry_after))
        self._breaker.record_failure(message, elapsed_seconds)
        raise LinkError(message)

    @contextlib.contextmanager
    def open_stream(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> Iterator[BaseHTTPResponse]:
        """Make one attempt at a request, and yield its 200 response with the body unread."""
        headers = dict(headers)
        chunks = None
        if self._token:
            headers["authorization"] = f"Bearer {self._token}"
        if body is not None:
            headers["content-length"] = str(len(body))
            chunks = (body[i : i + _CHUNK_BYTES] for i in range(0, len(body), _CHUNK_BYTES))
        try:
            response = self._pool.urlopen(
                "GET" if body is None else "POST",
                self._base_path + path,
                chunks,
                headers,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            try:
                if response.status != 200:
                    raise self._convert_status_error(response)
                yield response
            finally:
                response.close()  # a fully read body has already released its connection
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise self._convert_transport_error(error) from None

    def is_available(self) -> bool:
        """Return whether the circuit breaker allows requests. It may probe the server first."""
        return self._breaker.is_closed(self._probe_health)

    def cancel_requests(self) -> None:
        """Make current and later `send_request` calls fail. Safe in a signal handler."""
        self._is_cancelled = True

    def _send_once(
        self, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> _BodyAndHeaders:
        """Send on a daemon thread, because a thread blocked on a socket cannot be cancelled."""
        future: Future[_BodyAndHeaders] = Future()

        def send_and_read() -> None:
            try:
                with self.open_stream(path, body, headers) as response:
                    result = self._read_body(response), response.headers
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)

        (thread := threading.Thread(target=send_and_read, daemon=True)).start()
        while not future.done():
            if self._is_cancelled:
                raise Error("the run was interrupted")
            thread.join(_CANCEL_POLL_SECONDS)
        return future.result()

    def _probe_health(self) -> None:
        # A rejection also shows that the server is reachable. The next request reports it.
        with (
            contextlib.suppress(UsageError, InputError),
            self.open_stream("/v2/health/ready") as response,
        ):
            self._read_body(response)

    def _read_body(self, response: BaseHTTPResponse) -> bytes:
        body = bytearray()
        deadline = time.monotonic() + self._timeout_seconds
        while chunk := response.read1(_CHUNK_BYTES):
            body += chunk
            if len(body) > _MAX_RESPONSE_BYTES:
                raise LinkError(f"response from {self.url} exceeded {_MAX_RESPONSE_BYTES} bytes")
            if time.monotonic() > deadline:
                raise LinkError(
                    f"response from {self.url} was incomplete after "
                    f"timeout={self._timeout_seconds:g} s"
                )
        return bytes(body)

    def _convert_status_error(self, response: BaseHTTPResponse) -> Exception:
        status = response.status
        detail = ""
        with contextlib.suppress(ValueError, RecursionError, LinkError):
            detail = msgspec.json.decode(self._read_body(response), type=_ErrorBody).error
        detail = detail.replace(self._token, "...") if self._token else detail
        detail = "".join(filter(str.isprintable, detail[:500]))
        message = f"{self.url} returned HTTP {status}" + (f": {detail}" if detail else "")
        if status in _TRANSIENT_STATUSES or status >= 500:
            error = _ServerBusyError(message)
            if (retry_after := response.headers.get("retry-after", "")[:6]).isdecimal():
                error.retry_after_seconds = int(retry_after)
            return error
        if status in _INVALID_BODY_STATUSES:
            return InputError(message)
        if status == 401:
            cause = "rejected the token" if self._token else "requires a token"
            message = f"{self.url} {cause}; give a valid one with --token-file or {TOKEN_VARIABLE}"
        elif status < 400:
            message += "; redirects are never followed, so give the server's own URL"
        return UsageError(message)

    def _convert_transport_error(self, error: BaseException) -> Exception:
        while inner := error.__cause__ or next(
            (argument for argument in error.args if isinstance(argument, BaseException)), None
        ):
            error = inner
        if isinstance(error, ssl.SSLCertVerificationError):
            return UsageError(
                f"the certificate of {self.url} is not trusted ({error.verify_message})"
                + _CERTIFICATE_REMEDIES.get(error.verify_code, "")
            )
        if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
            return UsageError(f"{self.url} does not use TLS; start the server with --tls-cert")
        if isinstance(error, TimeoutError):
            cause = f"no response within timeout={self._timeout_seconds:g} s"
        else:  # not str(error): a protocol error may quote what the server sent
            cause = getattr(error, "strerror", None) or "the connection was lost"
        return LinkError(f"the link to {self.url} is down ({cause})")


def _parse_server_url(url: str) -> urllib3.util.Url:
    """Parse and validate `url`. Messages never quote it, because it may contain a password."""
    try:
        address = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError, TypeError:
        address = urllib3.util.Url()
    if address.scheme not in ("http", "https") or not address.host:
        raise UsageError("the server's URL must look like https://host:8000")
    if address.auth or address.query or address.fragment:
        raise UsageError(
            "the server's URL must have no password, query or fragment; give a token with "
            f"--token-file or {TOKEN_VARIABLE}"
        )
    if address.scheme == "http" and not is_loopback(address.host.strip("[]")):
        raise UsageError(
            f"http:// would send pixels to {address.host} unencrypted; use https://, or a "
            "loopback address such as 127.0.0.1"
        )
    return address


def _read_token(path: _FilePath | None) -> str | None:
    if path is None:
        if not (token := os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))):
            return None
    else:
        try:
            with open(path, "rb") as file:
                token = file.read(8192)
        except OSError as error:  # omit the path, which could be a token passed by mistake
            raise UsageError(f"cannot read the token file: {error.strerror}") from None
    if not _TOKEN_PATTERN.fullmatch(token := token.strip()):
        source = TOKEN_VARIABLE if path is None else "the token file"
        raise UsageError(f"{source} must contain one token, as `bcsdk token add` prints it")
    return token.decode()


def _create_tls_context(ca_file: _FilePath | None) -> ssl.SSLContext:
    """Trust only the authorities in `ca_file`, or the system's if it is None."""
    if ca_file == "":
        raise UsageError("the --ca-file path is empty")
    try:
        return create_default_context(ssl.Purpose.SERVER_AUTH, ca_file)
    except OSError as error:
        raise UsageError(f"cannot read PEM certificates from {ca_file}: {error.strerror}") from None
