"""The start of every image recipe: the labeled images, and the stages that all members share."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import ModelCard
from bcsdk.errors import InputError
from bcsdk.images import read_picture
from bcsdk.inputs.batch import ImageReference
from bcsdk.inputs.image_validation import detect_whole_mammogram
from bcsdk.stages import BreastCrop, Resize, Stretch
from bcsdk.types import Array
from bcsdk_export.bundling.builder import (
    RESEARCH_ONLY,
    BundleBuilder,
    HeldOutPredictions,
    TrainingResult,
)
from bcsdk_export.bundling.size_check import add_size_check, compute_side_range
from bcsdk_export.common.config import convert_config
from bcsdk_export.data.images import ImageSet, find_images, load_images, read_image_set
from bcsdk_export.data.mammograms import remove_boxes
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.synthetic import generate_breast, generate_lesion, stained_tissue
from bcsdk_export.training.model_card import PROBE_BASELINE
from bcsdk_export.training.untrained import write_synthetic_images

Framing = Literal["auto", "crop", "whole"]

# Width and height. At the default input size, the second is split into tiles.
_HISTOLOGY_SELF_TEST_SIZES = ((350, 230), (460, 230), (224, 224), (256, 256))
_MAMMOGRAM_SELF_TEST_COUNT = 4
_SAMPLE_COUNT = 15  # images that are inspected to detect the framing and the contrast


@dataclass(frozen=True)
class ImageTask:
    """Labeled images, and a builder whose value `source` is the image for the members."""

    data: ImageSet
    builder: BundleBuilder
    subject: str  # describes the input in the model card
    self_test_images: list[Array]
    parity_case_count: int
    source: str = "image"
    flags: dict[str, str] = field(default_factory=dict)  # for each of the builder's decisions

    def add_resize(self, output: str, side: int) -> str:
        """Add a stage that resizes `source` to a square, and return `output`."""
        return self.builder.add_stages(
            Resize(inputs=(self.source,), outputs=(output,), width=side, height=side, method="area")
        )

    def create_result(
        self,
        split: DataSplit,
        held_out: HeldOutPredictions,
        metadata: dict[str, Any],
        credit: str,
        *,
        outcome: str = "Benign or malignant",
        method: str = "",
        notes: Sequence[str] = (),
        malignancy: Array | None = None,
    ) -> TrainingResult:
        """Write the model card. It stores `malignancy`, each case's held-out probability.

        `method` says how the metrics were measured, if not by cross-validation of every fold.
        """
        method = method or (
            f"Metrics are from {len(split.folds)}-fold cross-validation of "
            f"{len(split.development)} images, with 95% intervals. The bundle was trained on those "
            f"images; {len(split.test)} more were reserved as a test set."
        )
        if PROBE_BASELINE in held_out.repeats[0].predictions:
            method += (
                " The linear probe is logistic regression on frozen features of the whole image, "
                "with the same folds."
            )
        card = ModelCard(
            intended_use=f"{outcome}, from {self.subject}. {RESEARCH_ONLY}",
            training_data=f"{self.data.describe_split(split)}. {credit}".strip(),
            notes=(method, *notes),
            training=metadata | {"patients": self.data.hash_patients(split, malignancy)},
        )
        parity_cases = self.data.sample_cases(self.parity_case_count)
        self_test = [{"image": image} for image in self.self_test_images]
        return TrainingResult(self.builder, card, parity_cases, self_test, held_out, self.data)


def load_histology(
    name: str, path: str, binary: bool, magnifications: Sequence[int], mpp: float | None
) -> ImageTask:
    """Load H&E micrographs of `mpp` micrometers per pixel, if known, for the bundle `name`."""
    spec = ImageInput(subject="histology", color=True)
    data = declare_mpp(load_images(path, spec, binary=binary, magnifications=magnifications), mpp)
    return ImageTask(
        data,
        create_builder(name, data),
        "a micrograph of breast tissue stained with haematoxylin and eosin",
        [stained_tissue(*size, seed) for seed, size in enumerate(_HISTOLOGY_SELF_TEST_SIZES)],
        parity_case_count=32,
    )


def declare_mpp(data: ImageSet, mpp: float | None) -> ImageSet:
    """Return `data` with a spec that takes slides, in tiles of the images' median area."""
    if mpp is None:
        return data
    tile_size = round(np.median(data.sizes.prod(axis=1)) ** 0.5)
    spec = msgspec.to_builtins(data.spec) | {"mpp": mpp, "tile_size": tile_size}
    return replace(data, spec=convert_config(spec, ImageInput))  # validates the size


def load_mammograms(name: str, path: str, framing: Framing) -> ImageTask:
    """Load mammograms for the bundle `name`.

    The framing "auto" is "whole" if most images are whole mammograms without a box, else "crop".
    """
    spec = ImageInput(
        subject="mammogram", color=False, framing=None if framing == "auto" else framing
    )
    labeled = find_images(path, spec)
    is_whole = framing == "whole" or (
        framing == "auto" and _is_mostly_whole(list(labeled.cases.images.values()))
    )
    spec = msgspec.structs.replace(spec, framing="whole" if is_whole else "crop")
    data = read_image_set(remove_boxes(labeled) if is_whole else labeled, spec)
    side_range = compute_side_range(data.sizes)
    data = replace(data, spec=msgspec.structs.replace(spec, side_range=side_range))

    builder = create_builder(name, data)
    flags = add_size_check(builder, *side_range)
    source = "image"
    if is_whole:
        source = builder.add_stages(BreastCrop(inputs=(source,), outputs=("breast",)))
    elif all(np.ptp(data.read_pixels(row)) == 255 for row in _sample_rows(len(data.images))):
        # The reader stretches each DICOM crop that has no window. A box cropped from a whole image
        # is not stretched, and would have less contrast than the training images.
        source = builder.add_stages(Stretch(inputs=(source,), outputs=("stretched",)))
    generate_image, side = (generate_breast, 256) if is_whole else (generate_lesion, 48)
    return ImageTask(
        data,
        builder,
        "a whole mammogram" if is_whole else "a lesion cut from a mammogram",
        [generate_image(side, side, seed) for seed in range(_MAMMOGRAM_SELF_TEST_COUNT)],
        parity_case_count=100,  # so that the 1% of cases that may differ is at least one case
        source=source,
        flags=flags,
    )


def write_synthetic_histology(directory: Path) -> str:
    """Write a synthetic data set for `load_histology`, and return its path."""
    return write_synthetic_images(directory, stained_tissue, 224, 224)


def write_synthetic_mammograms(directory: Path, framing: Framing) -> str:
    """Write a synthetic data set for `load_mammograms`, and return its path."""
    generate_image, side = (generate_breast, 256) if framing == "whole" else (generate_lesion, 64)
    return write_synthetic_images(directory, generate_image, side, 1024)


def create_builder(name: str, data: ImageSet) -> BundleBuilder:
    """Return an empty builder with the classes and the input of `data`."""
    truth = data.truth
    return BundleBuilder(name, tuple(truth.classes), tuple(truth.malignant), InputSpec(data.spec))


def _sample_rows(row_count: int) -> list[int]:
    rows = np.linspace(0, row_count - 1, _SAMPLE_COUNT, dtype=int)
    return sorted(set(rows.tolist())) if row_count else []


def _is_mostly_whole(images: list[ImageReference]) -> bool:
    votes = []
    for image in (images[row] for row in _sample_rows(len(images))):
        # `read_image_set` runs next, and reports every unreadable image.
        with contextlib.suppress(InputError):
            votes.append(
                image.box is None and bool(detect_whole_mammogram(read_picture(image.source)))
            )
    return 2 * sum(votes) > len(votes)
