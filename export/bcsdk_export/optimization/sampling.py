"""Runs and times the teacher and its approximations on views of the development images.

A view is an image, either unchanged or with one random augmentation.
"""

import contextlib
import itertools
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from bcsdk.engines.base import IMAGE_BATCH_SIZES
from bcsdk.errors import InputError
from bcsdk.images import Picture
from bcsdk.inputs.image_validation import validate_image
from bcsdk.runtime.early_exit.downscaling import DownscaledDecoder
from bcsdk.stages.graph import StageGraph, StageValues
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array
from bcsdk_export.bundling.outlier_detection import compute_detection_score
from bcsdk_export.common.progress import track_progress
from bcsdk_export.optimization.teacher import CandidateNetwork, Teacher

# The names of the timed steps that decode an image and run the per-case stages.
FULL_DECODE = "decode"
DOWNSCALED_DECODE = "downscaled_decode"

_MIN_VIEW_COUNT = 40
_TIMED_IMAGE_COUNT = 9
_MIN_CROP_FRACTION = 0.75
# Standard deviations, on a log scale, of the gamma, the gamma of each channel, and the gain.
_GAMMA_STD = 0.12
_TINT_STD = 0.05
_GAIN_STD = 0.03

# (step name, function, the number of images that share one call's time) -> seconds per image
type StepTimer = Callable[[str, Callable[[], object], int], float]


@dataclass(frozen=True)
class SamplingOptions:
    """The limits, the seed and the timer for collecting views."""

    cpu_seconds: float
    seed: int = 0
    max_view_count: int = 1500  # kernel ridge regression is cubic in the view count
    max_pass_count: int = 8  # views per image
    timer: StepTimer | None = None  # None measures each step on this machine


@dataclass(frozen=True)
class ViewSamples:
    """Stage outputs with one row per view. The first view of each image is not augmented."""

    rows: Array  # the image of each view, as an index into the cohort's image set
    values: StageValues  # the outputs of each network, and the other inputs of the final stages
    seconds: dict[str, float]  # per image, for each network and decode step

    @property
    def original_indices(self) -> Array:
        """The indices of the views that are not augmented."""
        return np.unique(self.rows, return_index=True)[1]

    def score_outlier_detection(self, teacher: Teacher, network: CandidateNetwork) -> int:
        """Score how well the features of `network` can detect outliers. Higher is better."""
        size_bytes = len(teacher.files[network.stage.file])
        return compute_detection_score(size_bytes, self.values[network.feature_output].shape[1])

    def get_exact_seconds(self, teacher: Teacher) -> float:
        """Return the exact profile's time per image."""
        return self.seconds[FULL_DECODE] + sum(self.seconds[m.name] for m in teacher.members)

    def stack_probabilities(self, networks: Sequence[CandidateNetwork]) -> Array:
        """Return the probabilities with shape (views, networks, classes)."""
        return np.stack([self.values[network.name] for network in networks], axis=1)


class ViewSampler:
    """Runs the teacher's members on full decodes, and `approximations` on downscaled decodes.

    `max_levels` gives the maximum downscale level of each codec, and is empty for no downscaling.
    """

    def __init__(
        self,
        teacher: Teacher,
        approximations: Sequence[CandidateNetwork],
        max_levels: Mapping[str, int],
    ) -> None:
        self._teacher = teacher
        self._networks = [*teacher.members, *approximations]
        self._image_set = teacher.cohort.image_set
        stages = teacher.manifest.stages
        other_inputs = teacher.criterion.required_inputs
        outputs = [*other_inputs, *(member.name for member in teacher.members)]
        self._decoder = DownscaledDecoder(
            stages, outputs, teacher.build_stage, self._image_set.spec, max_levels
        )
        self._other_inputs_graph = StageGraph(stages, other_inputs, teacher.build_stage)

    def sample_inputs(self, network: CandidateNetwork, image_count: int) -> list[Array]:
        """Return the inputs of `network` for up to `image_count` images, one array per tile."""
        inputs = []
        rows = np.random.default_rng(0).permutation(self._teacher.cohort.development)
        for row in rows[:image_count]:
            with contextlib.suppress(InputError):
                values, _ = self._decoder.decode_and_prepare(self._image_set.images[row])
                value = values[network.stage.inputs[0]]
                inputs += list(value) if network.stage.tiled else [value]
        return inputs

    def collect_views(self, options: SamplingOptions) -> ViewSamples:
        """Make passes over the development images until a limit of `options` is reached."""
        teacher = self._teacher
        rng = np.random.default_rng(options.seed)
        order = rng.permutation(teacher.cohort.development)
        rows = np.tile(order, options.max_pass_count)[: options.max_view_count]
        seeds = [int(rng.integers(2**31)) if i >= len(order) else None for i in range(len(rows))]
        table = teacher.cohort.get_cases(rows, options.seed).table
        for network in self._networks:  # build before the workers start, and outside the budget
            teacher.build_stage(network.stage)

        def try_run_view(index: int) -> StageValues | None:
            table_row = None if table is None else table[index : index + 1]
            try:
                return self._run_view(rows[index], seeds[index], table_row)
            except InputError:  # an augmented crop may contain no tissue
                return None

        views: dict[int, StageValues] = {}
        deadline = time.process_time() + options.cpu_seconds
        indices = itertools.takewhile(
            lambda _: len(views) < _MIN_VIEW_COUNT or time.process_time() < deadline,
            range(len(rows)),
        )
        results = map_ordered(try_run_view, indices, teacher.worker_count)
        for index, view in enumerate(track_progress(results, "views", len(rows))):
            if view is not None:
                views[index] = view
        if not views:
            raise InputError("the bundle rejects all of the images that it was trained on")
        templates = {name: value for view in views.values() for name, value in view.items()}
        values = {
            name: np.concatenate([view.get(name, template * np.nan) for view in views.values()])
            for name, template in templates.items()
        }
        # A device without bfloat16 runs these networks in FP32, and the rounding difference is far
        # larger than the features' normal variation. Mix both, so that the fits hold for both.
        for network in self._networks:
            if network.kind == "bfloat16" and network.member_index is not None:
                member = teacher.members[network.member_index]
                values[network.feature_output][::2] = values[member.feature_output][::2]
        view_rows = rows[list(views)]
        seconds = self._time_steps(view_rows[:_TIMED_IMAGE_COUNT], options.timer or self._time_step)
        return ViewSamples(view_rows, values, seconds)

    def _time_steps(self, rows: Array, timer: StepTimer) -> dict[str, float]:
        """Return the median seconds per image of each network and decode step."""
        teacher = self._teacher
        # On a GPU, the networks run on full batches while several workers decode.
        batch_size = IMAGE_BATCH_SIZES[teacher.options.device]
        decoder_count = teacher.worker_count if teacher.options.device == "cuda" else 1
        seconds = defaultdict[str, list[float]](list)
        for row in rows:
            decode = partial(self._decoder.decode_and_prepare, self._image_set.images[row])
            decode_full = partial(decode, downscale=False)
            values, _ = decode_full()
            seconds[FULL_DECODE].append(timer(FULL_DECODE, decode_full, decoder_count))
            if self._decoder.can_downscale:
                seconds[DOWNSCALED_DECODE].append(timer(DOWNSCALED_DECODE, decode, decoder_count))
            for network in self._networks:
                batch = [values[network.stage.inputs[0]]] * batch_size
                run_batch = partial(teacher.build_stage(network.stage), batch)
                seconds[network.name].append(timer(network.name, run_batch, batch_size))
        return {name: float(np.median(samples)) for name, samples in seconds.items()}

    def _time_step(self, _name: str, function: Callable[[], object], image_count: int) -> float:
        """Time the second of two consecutive calls.

        The first call warms the CPU cache. The other candidates evict more of a network's weights
        here than the stages of the final cascade will.
        """
        clock = time.perf_counter if self._teacher.options.device == "cuda" else time.process_time
        return timeit.repeat(function, timer=clock, repeat=2, number=1)[1] / image_count

    def _run_view(self, row: int, seed: int | None, table_row: Array | None) -> StageValues:
        """Run every network on the image at `row`, augmented with `seed` unless that is None."""
        image = self._image_set.images[row]
        full, full_image = self._decoder.decode_and_prepare(image, downscale=False)
        downscaled, downscaled_image = (
            self._decoder.decode_and_prepare(image)
            if self._decoder.can_downscale
            else (full, full_image)
        )
        if seed is not None:

            def prepare_augmented(decoded: Picture) -> StageValues:
                pixels = augment_image(
                    validate_image(decoded, image.box, self._image_set.spec), seed
                )
                return self._decoder.prepare_pixels(pixels, decoded.downscale_levels)

            full = prepare_augmented(full_image)
            is_downscaled = downscaled_image.downscale_levels > 0
            downscaled = prepare_augmented(downscaled_image) if is_downscaled else full
        has_row = table_row is not None and not np.isnan(table_row).all()
        others = self._other_inputs_graph.run(table_row if has_row else None, [downscaled])
        values = {
            name: others[name] for name in self._teacher.criterion.required_inputs if name in others
        }
        for network in self._networks:
            network_input = (full if network.kind == "exact" else downscaled)[
                network.stage.inputs[0]
            ]
            outputs = self._teacher.build_stage(network.stage)([network_input])
            values.update(zip(network.stage.outputs, outputs, strict=True))
        return values


def augment_image(pixels: Array, seed: int) -> Array:
    """Crop, rotate, flip and recolor an image. A seed gives the same view at any resolution."""
    rng = np.random.default_rng(seed)
    crop_fraction = rng.uniform(_MIN_CROP_FRACTION, 1)
    (top, left), (height, width) = (
        (pixels.shape[:2] * fractions).astype(int)
        for fractions in (rng.uniform(0, 1 - crop_fraction, 2), np.full(2, crop_fraction))
    )
    crop = np.rot90(pixels[top : top + height, left : left + width], int(rng.integers(4)))
    channel_count = np.atleast_3d(pixels).shape[2]
    gamma = np.exp(rng.normal(0, _GAMMA_STD) + rng.normal(0, _TINT_STD, channel_count))
    curves = np.linspace(0, 1, 256)[None, :, None] ** gamma * np.exp(rng.normal(0, _GAIN_STD))
    lookup_table = np.rint(255 * curves.clip(0, 1)).astype(np.uint8)
    return cv2.LUT(np.ascontiguousarray(crop[:, :: rng.choice([1, -1])]), lookup_table)
