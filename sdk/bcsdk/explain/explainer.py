"""Run a model with its stage values recorded, and explain each result from them."""

import functools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bcsdk.bundle import Bundle, wrap_bundle_errors
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import BundleError, InputError, UsageError
from bcsdk.explain.explanation import Explanation, TransportExplanation
from bcsdk.explain.shapley import ShapExplainer, has_meta_learner, read_background
from bcsdk.images import Picture, read_picture
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.hashing import add_input_hashes
from bcsdk.inputs.image_validation import validate_image, validate_not_slide
from bcsdk.runtime.executor import LocalExecutor, select_engine
from bcsdk.runtime.model import CLASSES_ASSUMED_WARNING, Model
from bcsdk.runtime.pipeline import ExactRunner
from bcsdk.runtime.sessions import SessionPool
from bcsdk.stages import Stage, StageFunction
from bcsdk.stages.graph import StageValues, select_stages
from bcsdk.stages.transport import Sinkhorn
from bcsdk.system.parallel import map_ordered
from bcsdk_kernels.stages import shift_prior

if TYPE_CHECKING:
    from bcsdk.explain.cam.generator import ActivationRecord, CamGenerator

DEFAULT_MAX_SIDE = 1024


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """What to explain, and how."""

    rule: str | None = None
    operating_point: str | None = None
    target_class: str | None = None  # the class that maps show evidence for; None for malignancy
    max_side: int = DEFAULT_MAX_SIDE  # of an overlay, in pixels
    shap: bool | None = None  # None computes SHAP values for tables and stacks
    background_path: str | None = None  # a table of background rows for SHAP
    column_headers: tuple[tuple[str, str], ...] = ()  # see `ColumnAliases`


class _Trace(threading.local):
    """What the stages have computed for the case on the current thread."""

    values: StageValues
    activations: dict[str, list[ActivationRecord]]  # by stage name


class _SharedImageFile:
    """An image file that is decoded once for all its boxes, by the first thread that needs it."""

    def __init__(self, image: ImageReference) -> None:
        self.image = image
        self._lock = threading.Lock()
        self._decoded: Picture | None = None

    def decode_image(self) -> Picture:
        with self._lock:
            self._decoded = self._decoded or read_picture(self.image.source)
            return self._decoded


class Explainer:
    """Explains the results of `model`, which runs an open bundle under the exact profile."""

    def __init__(
        self, bundle: Bundle, runtime_options: RuntimeOptions, options: ExplainOptions
    ) -> None:
        manifest = bundle.manifest
        decision = manifest.get_decision(options.rule)
        sessions = SessionPool(bundle, select_engine(bundle, runtime_options, options.rule))
        self._build_stage = functools.cache(
            lambda stage: stage.build(sessions.create_build_context())
        )
        self._trace = _Trace()
        self._cam_generator: CamGenerator | None = None
        with wrap_bundle_errors(bundle.origin):
            if manifest.inputs.image:
                from bcsdk.explain.cam import generator  # imports OpenCV

                self._cam_generator = generator.CamGenerator(
                    bundle, decision, sessions, options.target_class, options.max_side
                )
            elif options.target_class is not None:
                raise UsageError("--class applies to image maps, but this model takes tables")
            # `wrap_stage` would also read and open the original of each network that has a map.
            self._runner = ExactRunner(
                manifest, self._build_traced_stage, options.rule, options.operating_point
            )
        executor = LocalExecutor(bundle, sessions, self._runner)
        self.model = Model(manifest, executor, options.column_headers)
        stages = select_stages(manifest.stages, [decision.probabilities])
        self._fusion_stage = next((stage for stage in stages if isinstance(stage, Sinkhorn)), None)
        path = options.background_path
        background = read_background(path, self.model.parser) if path else None
        is_shap_default = bool(self.model.columns) or has_meta_learner(manifest, decision)
        self._shap_explainer = None
        if is_shap_default if options.shap is None else options.shap:
            self._shap_explainer = ShapExplainer(
                manifest, self.model.policy, self._build_stage, background
            )

    def explain_batches(
        self, batches: Iterable[CaseBatch]
    ) -> Iterator[tuple[Explanation, dict[str, bytes]]]:
        """Yield each case's explanation in order, with its PNG overlays by file name."""
        cases = _split_cases(map(add_input_hashes, batches))
        for explanation, overlays, values in map_ordered(
            lambda item: self._explain_case(*item), cases, self.model.worker_count
        ):
            if self._shap_explainer and explanation.result.status == "ok":
                try:
                    explanation.shap = dict(self._shap_explainer.compute_attributions(values))
                except InputError as error:
                    explanation.notes.append(f"There are no SHAP values: {error}.")
            yield explanation, overlays

    def _build_traced_stage(self, stage: Stage) -> StageFunction:
        trace = self._trace

        def record_activations(record: ActivationRecord) -> None:
            trace.activations.setdefault(stage.name, []).append(record)

        generator = self._cam_generator
        network_function = generator.build_network(stage, record_activations) if generator else None
        function = network_function or self._build_stage(stage)

        def run_stage(*inputs: Any) -> Any:
            result = function(*inputs)
            outputs = result if len(stage.outputs) > 1 else [result]
            trace.values.update(zip(stage.outputs, outputs, strict=False))
            return result

        return run_stage

    def _explain_case(
        self, case: CaseBatch, file: _SharedImageFile | None
    ) -> tuple[Explanation, dict[str, bytes], StageValues]:
        manifest = self.model.manifest
        values = self._trace.values = {}
        self._trace.activations = {}
        image = case.images.get(0)
        if image and file and manifest.inputs.image and not case.errors:
            try:
                reasons: list[str] = []
                validate_not_slide(image, file.decode_image(), manifest.inputs.image)
                values["image"] = validate_image(
                    file.decode_image(), image.box, manifest.inputs.image, reasons
                )
                prepared = self._runner.graph.prepare_image(values["image"])
                case = replace(case, images={0: image.with_prepared(prepared)})
                if reasons:
                    case = replace(case, reasons={0: reasons})
            except InputError as error:
                case = replace(case, errors={0: image.format_error(error)})
        if case.table is not None and not np.isnan(case.table).all():
            values["table"] = case.table
        (result,) = self.model.predict_batch(case)
        notes = [CLASSES_ASSUMED_WARNING] if manifest.card.classes_assumed else []
        explanation = Explanation(result=result, notes=notes)
        overlays: dict[str, bytes] = {}
        if result.status == "ok":
            if self._cam_generator and image and file and (spec := manifest.inputs.image):
                pixels = file.decode_image().pixels
                box = image.box and spec.pad_box(image.box, pixels.shape[1], len(pixels))
                explanation.maps, overlays = self._cam_generator.render_maps(
                    pixels, box, values, self._trace.activations
                )
            if self._fusion_stage:
                explanation.transport = _explain_transport(self._fusion_stage, values, self.model)
        return explanation, overlays, values


def load_explainer(
    bundle_path: str, runtime_options: RuntimeOptions, options: ExplainOptions
) -> Explainer:
    """Load a bundle file for explanation. Raise BundleError if it is untrained."""
    with Bundle(bundle_path) as bundle:
        if bundle.manifest.card.untrained:
            raise BundleError(f"{bundle.origin} is untrained, so there is nothing to explain")
        return Explainer(bundle, runtime_options, options)


def _split_cases(
    batches: Iterable[CaseBatch],
) -> Iterator[tuple[CaseBatch, _SharedImageFile | None]]:
    """Yield batches of one case. Consecutive boxes of one file share its decoding."""
    for batch in batches:
        file: _SharedImageFile | None = None
        for index in range(len(batch)):
            if (image := batch.images.get(index)) and not (file and image.is_same_file(file.image)):
                file = _SharedImageFile(image)
            yield batch.select_cases([index]), file


def _explain_transport(
    stage: Sinkhorn, values: StageValues, model: Model
) -> TransportExplanation | None:
    """Explain the fusion of one case. Return None if it lacks the image or the record."""
    if not values.keys() >= set(stage.inputs):
        return None
    image, risk, fused = (values[name][:, 1].astype(float) for name in (*stage.inputs, stage.name))
    is_image_positive = image.item() >= model.policy.operating_point.threshold
    return TransportExplanation(
        file="transport.svg",
        image=image.item(),
        risk=risk.item(),
        risk_at_image_prior=shift_prior(risk, stage.risk_prior, stage.image_prior).item(),
        plan=stage.compute_plans(image, risk)[0].tolist(),
        up=stage.up,
        down=stage.down,
        fused=fused.item(),
        moved=(fused - image).item(),
        label_of_image_alone=model.classes[1 if is_image_positive else 0],
    )
