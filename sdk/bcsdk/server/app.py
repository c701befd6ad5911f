"""The routes, their access control, and the threads that reload bundles and sync the audit log."""

import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from bcsdk._version import __version__
from bcsdk.errors import Error, InputError, log_warning
from bcsdk.runtime.model import Model
from bcsdk.server.auth import Authenticator, Headers, HttpError
from bcsdk.server.batching import Batcher
from bcsdk.server.inference import InferenceHandler
from bcsdk.server.metrics import ServerMetrics
from bcsdk.server.registry import ModelRegistry, ServedModel
from bcsdk.server.settings import ServerSettings
from bcsdk.service.audit import UNWRITABLE_MESSAGE, AuditLog, AuditLogError

POLL_SECONDS = 1.0
CLIENT_SCOPE_KEY = "bcsdk.client"  # the client's name, in the scope of an authenticated request
_EXTENSIONS = "binary_tensor_data", "classification", "model_configuration"
_UNKNOWN_ROUTE_MESSAGE = (
    "there is no such route; a model has /v2/models/NAME, and below it /infer, /ready, /config "
    "and /bundle"
)
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _HttpRequest:
    """A request that has passed access control."""

    scope: Scope
    headers: Headers
    receive: Receive
    client: str


type _Handler = Callable[[_HttpRequest], Awaitable[Response]]


@dataclass
class _RouteApp:
    """Raw ASGI, since Starlette's wrapper and middleware take longer than predicting a row."""

    handler: _Handler
    authenticator: Authenticator
    metrics: ServerMetrics
    get_model: Callable[[_HttpRequest], ServedModel]
    is_public: bool
    methods: tuple[str, ...]  # empty to allow any

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = dict(scope["headers"])
            self.authenticator.check_origin(headers)
            client = "" if self.is_public else self.authenticator.authenticate_client(headers)
            scope[CLIENT_SCOPE_KEY] = client
            request = _HttpRequest(scope, headers, receive, client)
            if self.methods and scope["method"] not in self.methods:
                response = self._reject_method(request)
            else:
                response = await self.handler(request)
        except HttpError as error:
            response = self._reject_request(error.status, str(error))
        except InputError as error:
            response = self._reject_request(400, str(error))
        except AuditLogError as error:
            response = self._reject_request(503, str(error))
        except MemoryError:
            response = self._reject_request(503, "the server is out of memory")
        except Exception as error:
            logger.error(
                "bcsdk: a request failed: %s", error, exc_info=not isinstance(error, Error)
            )
            response = self._reject_request(500, "internal server error; see the server's log")
        # A download whose file is overwritten is truncated, which the client detects.
        with contextlib.suppress(HttpError):
            await response(scope, receive, send)

    def _reject_method(self, request: _HttpRequest) -> Response:
        if request.scope["path_params"]:
            self.get_model(request)  # 404 takes precedence
        message = f"this route takes {self.methods[0]}; got {request.scope['method']}"
        response = self._reject_request(405, message)
        response.headers["allow"] = ", ".join(self.methods)
        return response

    def _reject_request(self, status: int, message: str) -> Response:
        self.metrics.get_rejection_counter(status).inc()
        return JSONResponse({"error": message}, status, _ERROR_HEADERS.get(status))


class ServerApp:
    """The ASGI application. It loads and self-tests the bundles, and runs threads until `close`."""

    def __init__(self, settings: ServerSettings) -> None:
        self._authenticator = Authenticator(settings.tokens_path)
        self._metrics = metrics = ServerMetrics()
        self._audit_log = None if settings.audit_path is None else AuditLog(settings.audit_path)
        self.registry = ModelRegistry(
            settings.bundle_paths, settings.load_options, self._audit_model_load
        )
        worker_count = max(served.model.worker_count for served in self.registry)
        self._batcher = Batcher(worker_count, settings.max_queue, metrics.batch_sizes.observe)
        self._inference = InferenceHandler(settings, self._batcher, metrics, self._audit_log)
        self._closed_event = threading.Event()
        self._is_reload_requested = False
        # Each has its own thread, since a large bundle takes a minute to load.
        tasks = [self._reload_bundles, *([self._audit_log.sync_file] if self._audit_log else [])]
        self._threads = [
            threading.Thread(target=self._run_periodically, args=[task], daemon=True)
            for task in tasks
        ]
        for thread in self._threads:
            thread.start()
        self._router = self._create_router()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router.app(scope, receive, send)

    def request_reload(self) -> None:
        """Make the next poll try every bundle file, changed or not."""
        self._is_reload_requested = True

    def close(self) -> None:
        """Finish the queued cases, and stop the threads."""
        if self._closed_event.is_set():
            return
        self._closed_event.set()
        self._batcher.close()
        self._inference.close()
        for thread in self._threads:
            thread.join()
        if self._audit_log:
            self._audit_log.close()

    def _create_router(self) -> Router:
        def wrap_handler(handler: _Handler, *methods: str) -> _RouteApp:
            is_public = handler in (self._get_liveness, self._get_readiness)
            methods += ("HEAD",) if "GET" in methods else ()
            return _RouteApp(
                handler, self._authenticator, self._metrics, self._get_model, is_public, methods
            )

        model_path = "/v2/models/{name:path}"
        model_routes = [
            ("/infer", "POST", self._run_inference),
            ("/ready", "GET", self._get_model_readiness),
            ("/bundle", "GET", self._download_bundle),
            ("/config", "GET", self._get_model_config),
            ("", "GET", self._get_model_metadata),
        ]
        table = [
            *(
                (prefix + suffix, method, handler)
                for suffix, method, handler in model_routes
                for prefix in (model_path + "/versions/{version:path}", model_path)
            ),
            ("/v2/health/live", "GET", self._get_liveness),
            ("/v2/health/ready", "GET", self._get_readiness),
            ("/v2", "GET", self._get_server_metadata),
            ("/metrics", "GET", self._get_metrics),
        ]
        return Router(
            [Route(path, wrap_handler(handler, method)) for path, method, handler in table],
            redirect_slashes=False,
            default=wrap_handler(self._reject_unknown_route),
            lifespan=self._close_on_shutdown,
        )

    @contextlib.asynccontextmanager
    async def _close_on_shutdown(self, _: object) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(self.close)

    def _run_periodically(self, task: Callable[[], None]) -> None:
        while not self._closed_event.wait(POLL_SECONDS):
            try:
                task()
            except OSError as error:
                log_warning("%s", error)

    def _reload_bundles(self) -> None:
        if force := self._is_reload_requested:
            self._is_reload_requested = False
        for is_accepted in self.registry.poll_files(force):
            self._metrics.get_reload_counter("taken" if is_accepted else "refused").inc()

    def _audit_model_load(self, model: Model) -> None:
        if self._audit_log:
            self._audit_log.write_records(
                {"event": "load", "model": model.manifest.name, "digest": model.digest}
            )

    def _get_model(self, request: _HttpRequest) -> ServedModel:
        parameters = request.scope["path_params"]
        name, version = parameters["name"], parameters.get("version")
        try:
            return self.registry.get_model(name, version)
        except HttpError:
            # A name or version may contain slashes, so an unknown suffix matches as part of it.
            if "/" in (version or name):
                raise HttpError(404, _UNKNOWN_ROUTE_MESSAGE) from None
            raise

    async def _run_inference(self, request: _HttpRequest) -> Response:
        body, headers = await self._inference.handle_request(
            self._get_model(request), request.client, request.headers, request.receive
        )
        return Response(body, headers=headers)

    async def _get_liveness(self, request: _HttpRequest) -> Response:
        return JSONResponse({"live": True})

    async def _get_readiness(self, request: _HttpRequest, **fields: str) -> Response:
        if self._audit_log and not self._audit_log.is_writable():
            return JSONResponse({**fields, "ready": False, "error": UNWRITABLE_MESSAGE}, 503)
        return JSONResponse({**fields, "ready": True})

    async def _get_model_readiness(self, request: _HttpRequest) -> Response:
        return await self._get_readiness(request, name=self._get_model(request).name)

    async def _get_model_config(self, request: _HttpRequest) -> Response:
        return JSONResponse(self._get_model(request).get_config())

    async def _get_server_metadata(self, request: _HttpRequest) -> Response:
        return JSONResponse({"name": "bcsdk", "version": __version__, "extensions": _EXTENSIONS})

    async def _get_model_metadata(self, request: _HttpRequest) -> Response:
        served = self._get_model(request)
        versions = [other.version for other in self.registry if other.name == served.name]
        return JSONResponse(served.get_metadata(versions))

    async def _download_bundle(self, request: _HttpRequest) -> Response:
        served = self._get_model(request)
        digest = served.model.digest
        headers = {"etag": f'"{digest}"'}
        if headers["etag"].encode() in request.headers.get(b"if-none-match", b""):
            return Response(None, 304, headers)
        is_thin = QueryParams(request.scope["query_string"]).get("thin") == "1"
        size_bytes, chunks = await run_in_threadpool(served.stream_bundle, is_thin)
        if self._audit_log:
            self._audit_log.write_records(
                {
                    "event": "download",
                    "caller": request.client,
                    "model": served.name,
                    "digest": digest,
                }
            )
        headers["content-length"] = str(size_bytes)
        return StreamingResponse(chunks, 200, headers, "application/zip")

    async def _get_metrics(self, request: _HttpRequest) -> Response:
        metrics = self._metrics
        metrics.queue_fullness.set(self._batcher.fullness)
        metrics.model_info.clear()
        for served in self.registry:
            metrics.model_info.labels(served.name, served.version, served.model.digest).set(1)
        text, media_type = metrics.encode_metrics()
        return Response(text, headers={"content-type": media_type})

    async def _reject_unknown_route(self, request: _HttpRequest) -> Response:
        raise HttpError(404, _UNKNOWN_ROUTE_MESSAGE)
