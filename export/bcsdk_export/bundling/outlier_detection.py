"""Adds outlier detectors to an image bundle: one on a network's features, one on stain color."""

import contextlib
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import cv2
import numpy as np
import onnx
from msgspec.structs import replace

from bcsdk.bundle.manifest import Manifest
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import InputError
from bcsdk.stages import (
    BuildContext,
    ColorStatistics,
    FeatureOutlier,
    HistologyOutlier,
    Join,
    Network,
    PillowResize,
    Resize,
    Stage,
    StageBuilder,
    StainOutlier,
)
from bcsdk.stages.graph import StageGraph, select_stages
from bcsdk.stages.outliers import FEATURE_OUTLIER_REASON, STAIN_OUTLIER_REASON, HistologyModel
from bcsdk.types import Array
from bcsdk_export.bundling.outlier_models import (
    HistologySamples,
    fit_distance,
    fit_histology_model,
    fit_stain_limit,
)
from bcsdk_export.common.progress import track_progress
from bcsdk_export.common.threads import get_thread_limit
from bcsdk_export.data.images import ImageSet
from bcsdk_kernels.stages import compute_stain_deviation

# Value names in stored manifests.
OUTLIER_FLAG = "unfamiliar"
STAIN_FLAG = "other_stain"
_COLOR_OUTPUT = "color_statistics"

# A small network trained from scratch detects outliers poorly. It has few features, or a small
# file if it flattens its last feature map.
_MIN_FEATURE_COUNT = 256
_MIN_NETWORK_BYTES = 1 << 20
_MAX_TRAINING_CASES = 400
_MAX_TEST_CASES = 200
_ZOOM_DIVISOR = 3  # 1 training image in this many is also measured at other magnifications
_MIN_ZOOMED_CASES = 40


def find_image_networks(stages: Sequence[Stage], files: Mapping[str, bytes]) -> Iterator[Network]:
    """Yield the stages that run a network on pixels."""
    per_case_values = {"image"}.union(*(stage.outputs for stage in stages if stage.per_case))
    for stage in stages:
        if isinstance(stage, Network) and stage.inputs[0] in per_case_values:
            graph = onnx.load_from_string(files[stage.file]).graph
            if len(graph.input[0].type.tensor_type.shape.dim) == 4:
                yield stage


def add_feature_output(network: Network) -> Network:
    """Return `network` with a name for its graph's second output, the pooled features."""
    if len(network.outputs) > 1:
        return network
    return replace(network, outputs=(network.name, f"{network.name}_features"))


def serialize_array(array: Array) -> bytes:
    """Return `array` as a float32 .npy file."""
    buffer = io.BytesIO()
    np.save(buffer, array.astype(np.float32))
    return buffer.getvalue()


def _serialize_record(model: HistologyModel) -> bytes:
    """Return `model` as an .npy file of one record, with a float32 matrix per field."""
    fields = [(name, "<f4", matrix.shape) for name, matrix in model._asdict().items()]
    buffer = io.BytesIO()
    np.save(buffer, np.array(tuple(model), fields))
    return buffer.getvalue()


class DetectorFitter:
    """Fits an outlier stage to the value `feature_name` of `stages`, on the images of `data`.

    If `stages` include color statistics, it is a `HistologyOutlier`, and else a `FeatureOutlier`.
    """

    def __init__(
        self, stages: Sequence[Stage], feature_name: str, build_stage: StageBuilder, data: ImageSet
    ) -> None:
        self._data = data
        self._feature_name = feature_name
        self._color_names = [s.name for s in stages if isinstance(s, ColorStatistics)][:1]
        self._feature_graph = StageGraph(stages, [feature_name], build_stage)
        self._color_graph = StageGraph(stages, self._color_names, build_stage)

    def compute_features(self, pixels: Array) -> Array:
        """Preprocess one image, and return the network's features."""
        values = self._feature_graph.run(None, [self._feature_graph.prepare_image(pixels)])
        features: Array = values[self._feature_name][0]
        return features

    def fit_stage(
        self, rows: Array, features: Array, name: str, file: str
    ) -> tuple[FeatureOutlier, bytes, float]:
        """Fit the stage `name` to `features`, which belong to the images at `rows`.

        Return the stage, the content of `file`, and the fraction of held-out images flagged.
        """
        inputs = self._feature_name, *self._color_names
        if not self._color_names:
            parameters, flagged_fraction = fit_distance(features, self._data.groups[rows])
            stage = FeatureOutlier(inputs=inputs, outputs=(name,), file=file)
            return stage, serialize_array(parameters), flagged_fraction
        model, flagged_fraction = fit_histology_model(self._measure_images(rows, features))
        stage = HistologyOutlier(inputs=inputs, outputs=(name,), file=file)
        return stage, _serialize_record(model), flagged_fraction

    def _measure_images(self, rows: Array, features: Array) -> HistologySamples:
        """Compute each image's color statistics, and the zoomed features of a random subset."""
        zoomed_count = max(min(len(rows), _MAX_TRAINING_CASES) // _ZOOM_DIVISOR, _MIN_ZOOMED_CASES)
        selected = set(np.random.default_rng(0).permutation(len(rows))[:zoomed_count].tolist())
        colors = []
        zoomed = {}
        for index, row in enumerate(track_progress(rows, "magnifications")):
            pixels = self._data.read_pixels(row)
            colors.append(self._color_graph.prepare_image(pixels)[self._color_names[0]])
            if index in selected:
                with contextlib.suppress(InputError):  # the center may contain no tissue
                    zoomed[index] = list(map(self.compute_features, create_zoomed_images(pixels)))
        return HistologySamples(
            features,
            np.array(colors),
            self._data.groups[rows],
            np.array(list(zoomed), np.intp),
            np.reshape(list(zoomed.values()), (len(zoomed), 2, features.shape[1])),
        )


def create_zoomed_images(pixels: Array) -> tuple[Array, Array]:
    """Return an RGB image at half its magnification, extended by reflection, and its center."""
    height, width = (max(side // 2, 1) for side in pixels.shape[:2])
    halved = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    center = pixels[height // 2 :, width // 2 :][:height, :width]
    return np.pad(halved, ((0, height), (0, width), (0, 0)), "symmetric"), center.copy()


def add_outlier_detection(manifest: Manifest, files: dict[str, bytes], data: ImageSet) -> Manifest:
    """Return `manifest` with outlier flags in every rule, and add the detector's file to `files`.

    The detectors are fitted on the cases of `data` that the bundle was trained on. If no network
    outputs features, `manifest` is returned unchanged.
    """
    network = _select_network(manifest, files)
    if network is None:
        return manifest
    stages = [add_feature_output(stage) if stage is network else stage for stage in manifest.stages]
    context = BuildContext(RuntimeOptions(get_thread_limit()), files.__getitem__)
    build_stage = functools.cache(lambda stage: stage.build(context))
    stain_inputs: tuple[str, ...] = ()
    if data.spec.subject == "histology" and data.spec.color:
        stain_inputs = _get_stain_inputs(manifest, network)
        stages.append(ColorStatistics(inputs=stain_inputs or ("image",), outputs=(_COLOR_OUTPUT,)))
    feature_name = add_feature_output(network).outputs[1]
    fitter = DetectorFitter(stages, feature_name, build_stage, data)

    def measure_cases(
        role: Literal["trained", "reserved"], max_count: int, output: str
    ) -> tuple[Array, Array, Array]:
        graph = StageGraph(stages, [output, *stain_inputs], build_stage)
        rows = data.find_listed_rows(manifest.card.training["patients"], role)
        rows = np.random.default_rng(0).permutation(rows)[:max_count]
        values = []
        deviations = []
        for row in track_progress(rows, "features"):
            case = graph.prepare_image(data.read_pixels(row))
            values.append(graph.run(None, [case])[output][0])
            deviations += [compute_stain_deviation(case[name]) for name in stain_inputs]
        return rows, np.array(values), np.array(deviations)

    rows, features, deviations = measure_cases("trained", _MAX_TRAINING_CASES, feature_name)
    file = f"{OUTLIER_FLAG}.npy"
    stage, files[file], flagged_fraction = fitter.fit_stage(rows, features, OUTLIER_FLAG, file)
    stages.append(stage)
    note = (
        f"An image that is an outlier in the features of {network.name} is flagged for review: "
        f"{flagged_fraction:.1%} of cross-validated images"
    )
    _, scores, test_deviations = measure_cases("reserved", _MAX_TEST_CASES, OUTLIER_FLAG)
    if len(scores):
        note += f" and {np.mean(scores > 0):.1%} of the test set"
    flags = {OUTLIER_FLAG: FEATURE_OUTLIER_REASON}
    if stain_inputs:
        limit, flagged_fraction = fit_stain_limit(deviations, data.groups[rows])
        outputs = (f"{STAIN_FLAG}_colour",)
        stages += [
            StainOutlier(inputs=stain_inputs, outputs=outputs, limit=limit),
            Join(inputs=outputs, outputs=(STAIN_FLAG,)),
        ]
        flags[STAIN_FLAG] = STAIN_OUTLIER_REASON
        note += f". So is an image with another stain's colors: {flagged_fraction:.1%}"
        if len(test_deviations):
            note += f" and {np.mean(test_deviations > limit):.1%}"
    return replace(
        manifest,
        stages=tuple(stages),
        decisions={
            rule: replace(decision, flags=decision.flags | flags)
            for rule, decision in manifest.decisions.items()
        },
        card=replace(manifest.card, notes=(*manifest.card.notes, f"{note}.")),
    )


def has_outlier_detection(manifest: Manifest) -> bool:
    """Return whether `manifest` already has the feature outlier stage."""
    return any(stage.name == OUTLIER_FLAG for stage in manifest.stages)


def compute_detection_score(size_bytes: int, feature_count: int) -> int:
    """Score a network as an outlier detector: by its file size first, then its feature count."""
    size_score = _MIN_FEATURE_COUNT if size_bytes >= _MIN_NETWORK_BYTES else 0
    return size_score + min(feature_count, _MIN_FEATURE_COUNT)


def _get_stain_inputs(manifest: Manifest, network: Network) -> tuple[str, ...]:
    """Return the first resize's output, if any: a small image with unnormalized colors."""
    first = select_stages(manifest.stages, network.outputs)[0]
    return first.outputs if isinstance(first, Resize | PillowResize) else ()


def _select_network(manifest: Manifest, files: Mapping[str, bytes]) -> Network | None:
    """Return the default rule's network with the best detection score; the smallest on a tie."""
    stages = select_stages(manifest.stages, manifest.get_decision().value_names)
    ranks = {}
    for stage in find_image_networks(stages, files):
        outputs = onnx.load_from_string(files[stage.file]).graph.output
        if len(outputs) > 1:
            feature_count = outputs[1].type.tensor_type.shape.dim[-1].dim_value
            size_bytes = len(files[stage.file])
            ranks[stage] = -compute_detection_score(size_bytes, feature_count), size_bytes
    return min(ranks, key=ranks.__getitem__, default=None)
