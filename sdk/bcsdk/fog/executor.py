"""Split inference: the node decodes and preprocesses each case, and a server runs the networks."""

import hashlib
import os
import threading
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np

from bcsdk import wire
from bcsdk.bundle import Bundle, Manifest, wrap_bundle_errors
from bcsdk.bundle.partition import count_node_exits, select_exit_stages, select_table_stages
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import ErrorCode, InputError, LinkError, get_error_code, log_warning
from bcsdk.fog.client import MAX_CONCURRENT_REQUESTS, HttpClient
from bcsdk.fog.deidentification import deidentify_image, validate_may_leave_node
from bcsdk.fog.remote_model import CaseContext, PendingRequest, RemoteModel
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.hashing import add_input_hashes
from bcsdk.inputs.parser import CaseParser
from bcsdk.inputs.prepared import GraphPartition
from bcsdk.runtime.early_exit.cascade import CascadeRunner
from bcsdk.runtime.executor import StageWrapper, create_local_executor
from bcsdk.runtime.pipeline import Pipeline, prepare_images
from bcsdk.runtime.results import Location, ResultBatch, RoutedResult
from bcsdk.stages import Stage
from bcsdk.stages.graph import StageGraph, StageValues, select_stages
from bcsdk.system.fork import fork_guard
from bcsdk.types import Array

_CONVERSION_ERROR = "the case was queued for another bundle, {}; send it again"


class UnsentRequest(NamedTuple):
    """A case that the server did not receive and that the node cannot predict."""

    request: PendingRequest
    error: LinkError


class FogExecutor:
    """Routes each case to a `RemoteModel` or a `LocalExecutor`. Its results are `RoutedResult`s.

    `placement` is "split", "cloud" or "auto", as for `bcsdk.load`. `bundle` may be thin.
    """

    def __init__(
        self,
        bundle: Bundle,
        options: RuntimeOptions,
        client: HttpClient,
        *,
        placement: str,
        rule: str | None = None,
        operating_point: str | None = None,
        profile: str | None = None,
        wrap_stage: StageWrapper | None = None,
    ) -> None:
        def has_files(stages: Iterable[Stage]) -> bool:
            return all(bundle.omitted_files.isdisjoint(stage.files) for stage in stages)

        manifest = bundle.manifest
        if placement == "auto" and manifest.fast:  # this placement is a request for early exits
            profile = profile or "fast"
        partition = GraphPartition(manifest, rule)
        self.placement = placement
        self.has_all_networks = has_files(
            select_stages(manifest.stages, partition.required_outputs)
        )
        self._image_spec = manifest.inputs.image
        self._columns_hash = _hash_columns(manifest)
        self._preprocessing_hash = _hash_preprocessing(bundle, partition)
        self._predicts_rows = placement == "auto" and has_files(select_table_stages(manifest))
        exit_count = count_node_exits(manifest) if placement == "auto" else 0
        if not has_files(select_exit_stages(manifest, exit_count)):
            exit_count = 0
        self._local = local = create_local_executor(
            bundle,
            options,
            rule=rule,
            operating_point=operating_point,
            profile=profile,
            wrap_stage=wrap_stage,
            thin_exit_count=None if self.has_all_networks else exit_count,
        )
        self.options = local.options
        self.fallback = local.fallback
        self.metadata = replace(local.metadata, has_locations=True)
        self.remote_model = RemoteModel(client, self.metadata)
        with wrap_bundle_errors(bundle.origin):
            self._preprocessing_graph = StageGraph(
                manifest.stages, partition.tensor_specs, local.exact_runner.build_stage
            )
        self._exit_runner = None
        if local.cascade_runner and exit_count:
            self._exit_runner = CascadeRunner(
                local.cascade_runner.base_runner, local.options, exit_count
            )
        elif placement == "auto" and self._image_spec:
            if not manifest.fast:
                cause = "the bundle has no fast profile, and so no early exits"
            elif not local.cascade_runner:
                cause = f"early exits require the fast profile, but {self.metadata.profile} runs"
            else:
                cause = "the fast profile's first exit requires large networks"
            log_warning("auto sends every image: %s", cause)
        identity = self.remote_model.identity
        server_profile = None if profile == "fast" else profile
        if self._exit_runner:  # a case that has tried the exits here need not try them again
            server_profile = "balanced" if manifest.balanced else "exact"
        self._parameters = wire.RequestParameters(
            identity.digest,
            identity.rule,
            identity.operating_point,
            server_profile,
            cast(Any, placement),
            binary_data_output=True,
        )
        # More batches are in flight than may use the CPU, because some wait for the network.
        self._cpu_slots = threading.Semaphore(local.worker_count)
        min_workers = 1 if options.max_memory_mb else MAX_CONCURRENT_REQUESTS
        self.worker_count = max(local.worker_count, min_workers)

    def warm_up(self) -> None:
        """Load the networks if early exits run here. Otherwise only a fallback needs them."""
        if self._exit_runner:
            self._local.warm_up()

    def validate_free_memory(self, size_bytes: int, description: str) -> None:
        """Apply the node's memory budget."""
        self._local.validate_free_memory(size_bytes, description)

    def create_single_row_predictor(self, parser: CaseParser) -> None:
        """Return None: every case has to be routed."""

    def predict_batch(self, batch: CaseBatch, *, exact: bool = False) -> ResultBatch:
        """Predict a batch. Raise LinkError if the server is unreachable and the bundle is thin."""
        results = []
        for outcome in self.try_predict_batch(batch, exact=exact):
            if isinstance(outcome, UnsentRequest):
                raise LinkError(
                    f"{outcome.error}, and this thin bundle cannot predict without the server"
                )
            results.append(outcome)
        return ResultBatch.from_routed_results(self.metadata, results)

    def try_predict_batch(
        self, batch: CaseBatch, *, exact: bool = False
    ) -> list[RoutedResult | UnsentRequest]:
        """Return each case's result in order, or its request if that could not be sent."""
        # The steps below add errors, reasons and preprocessed images to this copy.
        batch = replace(
            batch, images=dict(batch.images), errors=dict(batch.errors), reasons=dict(batch.reasons)
        )
        outcomes: dict[int, RoutedResult | UnsentRequest] = {}
        with fork_guard, self._cpu_slots, self._local.sessions.acquire_slot():
            if self.placement == "cloud":
                image_inputs = self._deidentify_images(batch)
            else:
                image_inputs = self._preprocess_images(batch, outcomes, exact)
                self._withhold_identifying_images(batch, image_inputs)
        if self.has_all_networks:  # an image that may not leave the node is predicted here
            for index, message in list(batch.errors.items()):
                if get_error_code(message) == ErrorCode.PRIVACY_RESTRICTED:
                    del batch.errors[index]
        parameters = (
            msgspec.structs.replace(self._parameters, profile="exact")
            if exact
            else self._parameters
        )
        requests = self._create_requests(batch, image_inputs, parameters)
        local_indices = set(range(len(batch))).difference(requests, outcomes)
        outcomes |= self._predict_locally(batch, local_indices, "node", exact=True)

        responses = self.remote_model.predict_requests([*requests.values()])
        for (index, request), response in zip(requests.items(), responses, strict=True):
            outcomes[index] = (
                UnsentRequest(request, response) if isinstance(response, LinkError) else response
            )
        if self.has_all_networks:
            unsent = [index for index in requests if isinstance(outcomes[index], UnsentRequest)]
            is_exact = parameters.profile not in (None, self._local.metadata.profile)
            outcomes |= self._predict_locally(batch, unsent, "fallback", exact=is_exact)
        return [outcomes[index] for index in range(len(batch))]

    def convert_request(self, request: PendingRequest) -> PendingRequest:
        """Return this model's request for a case that was queued for another model.

        Raise InputError if this model cannot use the queued tensors, and they cannot be rebuilt.
        """
        context = request.context
        identity = self.remote_model.identity
        inputs = request.inputs
        is_same_bundle = request.parameters.digest == identity.digest
        is_same_graph = is_same_bundle and request.parameters.rule == identity.rule
        if (
            wire.ROWS in inputs
            and not is_same_bundle
            and context.columns_hash != self._columns_hash
        ):
            raise InputError(
                _CONVERSION_ERROR.format("whose columns may differ"), ErrorCode.BUNDLE_CHANGED
            )
        is_prepared = any(name.startswith(wire.PREPARED_PREFIX) for name in inputs)
        if (
            is_prepared
            and not is_same_graph
            and context.preprocessing_hash != self._preprocessing_hash
        ):
            inputs = self._preprocess_again(request)
        parameters = msgspec.structs.replace(
            self._parameters, placement=request.parameters.placement
        )
        context = msgspec.structs.replace(
            context, columns_hash=self._columns_hash, preprocessing_hash=self._preprocessing_hash
        )
        return msgspec.structs.replace(
            request, inputs=inputs, parameters=parameters, context=context
        )

    def _preprocess_again(self, request: PendingRequest) -> dict[str, Array]:
        """Read the image from its file, if that still has the content that was queued."""
        context = request.context
        row = request.inputs.get(wire.ROWS)
        image = ImageReference(os.fsdecode(context.image_path or b""), context.box)
        batch = add_input_hashes(CaseBatch([request.case_id], row, {0: image}))
        if batch.input_hashes != [context.input_hash]:
            cause = "whose preprocessing may differ, and its image file cannot be read again"
            raise InputError(_CONVERSION_ERROR.format(cause), ErrorCode.BUNDLE_CHANGED)
        image_inputs = self._preprocess_images(batch, {}, exact=True)
        if batch.errors:  # the request's prefix has the path
            message = batch.errors[0]
            raise InputError(message.removeprefix(image.format_error("")), get_error_code(message))
        return image_inputs[0] | ({} if row is None else {wire.ROWS: row})

    def _create_requests(
        self,
        batch: CaseBatch,
        image_inputs: dict[int, dict[str, Array]],
        parameters: wire.RequestParameters,
    ) -> dict[int, PendingRequest]:
        """Create requests for `image_inputs`, and for lone rows unless the node predicts those."""
        has_row = self._local.exact_runner.get_row_mask(batch)
        rows = set() if self._predicts_rows else set(np.flatnonzero(has_row).tolist())
        sources = batch.get_sources()
        requests = {}
        for index in sorted(image_inputs.keys() | rows.difference(batch.images, batch.errors)):
            inputs = image_inputs.get(index, {})
            if batch.table is not None and has_row[index]:
                inputs = inputs | {wire.ROWS: batch.table[index : index + 1]}
            image = batch.images.get(index)
            path = image and image.path
            context = CaseContext(
                sources[index],
                batch.input_hashes[index] if batch.input_hashes else None,
                tuple(batch.reasons.get(index, ())),
                os.fsencode(os.path.abspath(path)) if path else None,
                image.box if image else None,
                self._columns_hash,
                self._preprocessing_hash,
            )
            requests[index] = PendingRequest(
                inputs, parameters, batch.ids[index], batch.format_error_prefix(index), context
            )
        return requests

    def _predict_locally(
        self, batch: CaseBatch, indices: Collection[int], location: Location, *, exact: bool
    ) -> dict[int, RoutedResult]:
        if not (indices := sorted(indices)):
            return {}
        with fork_guard, self._cpu_slots:
            results = self._local.predict_batch(batch.select_cases(indices), exact=exact)
        return {
            index: RoutedResult.from_result(result, location)
            for index, result in zip(indices, results, strict=True)
        }

    def _deidentify_images(self, batch: CaseBatch) -> dict[int, dict[str, Array]]:
        """Return the tensors to send for each whole image. Failures go to `batch.errors`."""
        inputs = {}
        for index, image in batch.images.items():
            if self._image_spec and index not in batch.errors:
                try:
                    reasons = list(batch.reasons.get(index, ()))
                    inputs[index] = deidentify_image(image, self._image_spec, reasons)
                    if reasons:
                        batch.reasons[index] = reasons
                except InputError as error:
                    batch.errors[index] = image.format_error(error)
        return inputs

    def _withhold_identifying_images(
        self, batch: CaseBatch, image_inputs: dict[int, dict[str, Array]]
    ) -> None:
        """Move such images to `batch.errors`: burned-in text survives preprocessing."""
        for index in list(image_inputs):
            try:
                validate_may_leave_node(batch.images[index])
            except InputError as error:
                batch.errors[index] = batch.images[index].format_error(error)
                del image_inputs[index]

    def _preprocess_images(
        self, batch: CaseBatch, outcomes: dict[int, RoutedResult | UnsentRequest], exact: bool
    ) -> dict[int, dict[str, Array]]:
        """Return the tensors to send for each image that takes no early exit here.

        Early results go to `outcomes` and failures to `batch.errors`. `batch.images` keeps the
        preprocessed values, so that a fallback does not decode again.
        """
        prepared: dict[int, StageValues] = {}
        undecoded = batch
        if (runner := self._exit_runner) and not exact:
            prepared, downscaled = runner.prepare_downscaled_images(batch, batch.errors)
            indices = sorted(prepared)
            images = {i: batch.images[n].with_prepared(prepared[n]) for i, n in enumerate(indices)}
            results = Pipeline(runner, self.metadata.model["digest"]).predict_batch(
                replace(batch.select_cases(indices), images=images)
            )
            for index, result in zip(indices, results, strict=True):
                if result.error is None:  # a case that takes no exit has an error result
                    outcomes[index] = RoutedResult.from_result(result, "node")
                if result.error is None or index in downscaled:
                    del prepared[index]
            # The server needs values from the full resolution.
            images = {index: batch.images[index] for index in downscaled if index not in outcomes}
            undecoded = replace(batch, images=images)
        prepared |= prepare_images(
            undecoded, self._image_spec, batch.errors, self._preprocessing_graph.prepare_image
        )
        batch.images.update({i: batch.images[i].with_prepared(v) for i, v in prepared.items()})
        return {
            index: {wire.PREPARED_PREFIX + name: value[None] for name, value in values.items()}
            for index, values in prepared.items()
        }


def _hash_columns(manifest: Manifest) -> str:
    """Hash what determines the meaning of a row's numbers."""
    columns = manifest.inputs.table.columns if manifest.inputs.table else ()
    return _hash_json([(c.name, c.codes, c.unknown_code, c.category_labels) for c in columns])


def _hash_preprocessing(bundle: Bundle, partition: GraphPartition) -> str:
    """Hash what determines an image's prepared tensors."""
    stages = select_stages(bundle.manifest.stages, partition.tensor_specs)
    digest = bundle.digest if any(stage.files for stage in stages) else None
    return _hash_json([bundle.manifest.inputs.image, stages, [*partition.tensor_specs], digest])


def _hash_json(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
