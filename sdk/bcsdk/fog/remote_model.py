"""A model on a server: verify that it matches the node's, and send it cases."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import msgspec
import numpy as np

from bcsdk import wire
from bcsdk.errors import InputError, LinkError, UsageError
from bcsdk.fog.client import HttpClient
from bcsdk.inputs.batch import escape_surrogates
from bcsdk.runtime.results import Location, Result, ResultMetadata, RoutedResult, add_reasons
from bcsdk.types import Array, Box

_MAX_IMAGES_PER_REQUEST = 8
_MAX_ROWS_PER_REQUEST = 1024


class CaseContext(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the node keeps about a case, to complete its result or to prepare it again."""

    source: str | None = None
    input_hash: str | None = None
    reasons: tuple[str, ...] = ()  # for review, from the node's validation
    image_path: bytes | None = None  # absolute
    box: Box | None = None
    # Bundles with equal hashes give the same meaning to a row, and to prepared tensors.
    columns_hash: str | None = None
    preprocessing_hash: str | None = None


class PendingRequest(msgspec.Struct, frozen=True):
    """One case to send to the server. Only `inputs` and `parameters` leave the node."""

    inputs: dict[str, Array]  # each with a first axis of length 1
    parameters: wire.RequestParameters
    case_id: str | None
    error_prefix: str  # the file and row, for error messages
    context: CaseContext = CaseContext()


class RemoteModel:
    """The server's copy of the model that `metadata` describes."""

    def __init__(self, client: HttpClient, metadata: ResultMetadata) -> None:
        model = metadata.model
        self.client = client
        self.identity = wire.ModelIdentity(model["digest"], model["rule"], model["operating_point"])
        # Totals over the completed inference requests.
        self.round_trip_seconds = 0.0
        self.server_seconds = 0.0
        self._totals_lock = threading.Lock()
        self._metadata = metadata
        self._path = (
            f"/v2/models/{quote(model['name'], safe='')}"
            f"/versions/{quote(model['version'], safe='')}"
        )
        self.is_verified = False

    def verify_model_identity(self) -> None:
        """Compare identities once, before any case is sent. Each request also carries ours."""
        if self.is_verified:
            return
        try:
            body, _ = self.client.send_request(self._path)
            actual = msgspec.json.decode(body, type=wire.ModelMetadata).parameters
        except (msgspec.DecodeError, InputError, UnicodeError, RecursionError) as error:
            raise UsageError(f"{self.client.url} is not a bcsdk server ({error})") from None
        self._validate_identity(self.identity, actual)
        self.is_verified = True

    def predict_requests(
        self, requests: Sequence[PendingRequest]
    ) -> list[RoutedResult | LinkError]:
        """Return a result or a LinkError per request, in order.

        Raise UsageError if the server rejects this node or runs a different model.
        """
        outcomes: dict[int, RoutedResult | LinkError] = {}
        for indices in _group_requests(requests):
            try:
                results = self._send_group([requests[index] for index in indices])
                outcomes.update(zip(indices, results, strict=True))
            except LinkError as error:
                outcomes.update(dict.fromkeys(indices, error.with_traceback(None)))
        return [outcomes[index] for index in range(len(requests))]

    def _send_group(self, requests: list[PendingRequest]) -> list[RoutedResult]:
        self.verify_model_identity()
        inputs = {
            name: np.concatenate([request.inputs[name] for request in requests])
            for name in requests[0].inputs
        }
        try:
            results = self._send_inputs(inputs, requests[0].parameters, len(requests))
        except InputError as error:
            results = [self._metadata.create_error_result(None, error.message)] * len(requests)
        return list(map(self.complete_result, requests, results, strict=True))

    def complete_result(
        self, request: PendingRequest, result: Result, location: Location = "cloud"
    ) -> RoutedResult:
        """Add what only the node knows to `result`."""
        context = request.context
        fields: dict[str, Any] = vars(result) | {
            "id": request.case_id,
            "source": context.source,
            "input_hash": context.input_hash,
            "judged": location,
        }
        if result.error is not None:
            fields["error"] = request.error_prefix + escape_surrogates(result.error)
        else:
            fields["warning_codes"] = list(self._metadata.warning_codes)
        routed = RoutedResult(**fields)
        return add_reasons(routed, context.reasons) if context.reasons else routed

    def _send_inputs(
        self, inputs: dict[str, Array], parameters: wire.RequestParameters, case_count: int
    ) -> list[Result]:
        """Raise InputError if the server rejects the request, and LinkError for a bad response."""
        request_body = wire.encode_request(inputs, parameters, pack=True)
        start = time.perf_counter()
        body, headers = self.client.send_request(self._path + "/infer", *request_body)
        with contextlib.suppress(InputError):
            response = wire.decode_response(body, headers.get(wire.JSON_LENGTH_HEADER))
            with self._totals_lock:
                self.round_trip_seconds += time.perf_counter() - start
                self.server_seconds += response.parameters.server_ms / 1000
            self._validate_identity(parameters, response.parameters)
            results = response.decode_results()
            if len(results) == case_count and all(map(self._is_valid_result, results)):
                return results
        raise LinkError(f"response from {self.client.url} does not have a valid result per case")

    def _is_valid_result(self, result: Result) -> bool:
        if result.model != self._metadata.model:
            return False
        if result.status == "error":
            prediction = result.label, result.probability, result.probabilities
            return bool(result.error) and prediction == (None, None, None)
        return (
            result.error is None
            and result.probability is not None
            and tuple(result.probabilities or ()) == self._metadata.classes
            and result.label in self._metadata.classes
        )

    def _validate_identity(self, expected: wire.ModelIdentity, actual: wire.ModelIdentity) -> None:
        if mismatch := expected.find_mismatch(actual):
            raise UsageError(
                f"cannot use {self.client.url}: {mismatch}; give the node and the server the same "
                "bundle, --rule and --operating-point"
            )


def _group_requests(requests: Sequence[PendingRequest]) -> Iterator[tuple[int, ...]]:
    """Yield the indices of requests whose tensors can be stacked. A whole image is sent alone."""
    groups: dict[object, list[int]] = {}
    for index, request in enumerate(requests):
        shapes = tuple((name, tensor.shape) for name, tensor in request.inputs.items())
        is_whole_image = wire.IMAGE in request.inputs or wire.PIXELS in request.inputs
        groups.setdefault(index if is_whole_image else (shapes, request.parameters), []).append(
            index
        )
    for indices in groups.values():
        has_only_rows = list(requests[indices[0]].inputs) == [wire.ROWS]
        max_size = _MAX_ROWS_PER_REQUEST if has_only_rows else _MAX_IMAGES_PER_REQUEST
        yield from itertools.batched(indices, max_size, strict=False)
