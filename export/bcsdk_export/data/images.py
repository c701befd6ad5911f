"""Labeled images: a manifest, class directories, or BreakHis, BACH and CBIS-DDSM as published."""

import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bcsdk.bundle import ImageInput, InputSpec
from bcsdk.errors import ErrorCode, InputError, get_error_code
from bcsdk.images import is_image_name, read_picture
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.files import walk_directory
from bcsdk.inputs.image_validation import iter_validated_images, validate_image
from bcsdk.stages import Stage
from bcsdk.stages.graph import StageGraph
from bcsdk.system.files import name_os_errors
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array
from bcsdk_export.common.progress import logger, track_progress
from bcsdk_export.common.threads import create_training_context, get_thread_limit
from bcsdk_export.data.cbis import find_description_tables, read_cbis
from bcsdk_export.data.labels import (
    KNOWN_CLASSES,
    encode_labels,
    parse_class_name,
    raise_data_errors,
    sample_stratified_rows,
    validate_duplicate_labels,
)
from bcsdk_export.data.patient_hashes import MAX_HASH_COUNT, hash_patient_id
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.data.tables import (
    LabeledCases,
    assign_groups,
    compute_digest,
    create_image_batch,
    read_labeled_table,
)
from bcsdk_export.metrics.classification import GroundTruth

type LabelEncoder = Callable[[Sequence[str], bool], tuple[Array, Sequence[str], Sequence[str]]]

# SOB_B_A-14-22549AB-100-001 is patient 14-22549 at 100x. "AB" identifies one of their slides.
_BREAKHIS_NAME = re.compile(r"SOB_[BM]_[A-Z]+[-_](\d+-\d+)[A-Z]*-(\d+)-\d+", re.IGNORECASE)
_CBIS_PATIENT = re.compile(r"(?<![A-Za-z])P_\d{5}")
_BACH_TEST_DIRECTORY = "ICIAR2018_BACH_Challenge_TestDataset"  # published without labels


@dataclass(frozen=True)
class ImageSet:
    """Labeled images, all of which have been decoded and validated against `spec`."""

    spec: ImageInput
    images: list[ImageReference]
    truth: GroundTruth
    groups: Array  # the cases of one patient, and the copies of one image, share a group
    patients: list[str]  # "" if unknown
    content_hashes: list[bytes]  # the SHA-256 of each case's pixels
    sizes: Array  # (cases, 2): height and width
    magnifications: Sequence[int] = ()  # the BreakHis magnifications selected; empty for all

    @property
    def digest(self) -> str:
        """The SHA-256 of the pixels, labels and groups."""
        return compute_digest(*self.content_hashes, self.truth.labels, self.groups)

    def get_cases(self, rows: Array) -> CaseBatch:
        """Return the images at `rows` as a batch."""
        return create_image_batch([self.images[row] for row in rows])

    def sample_cases(self, count: int) -> CaseBatch:
        """Return up to `count` cases, stratified by class."""
        return self.get_cases(sample_stratified_rows(self.truth.labels, count))

    def read_pixels(self, row: int) -> Array:
        """Decode one image, as the first stage receives it."""
        image = self.images[row]
        return validate_image(read_picture(image.source), image.box, self.spec)

    def prepare_images(self, stages: Sequence[Stage], output: str) -> Array:
        """Run the per-case stages on every image, and return the value `output` of each.

        The result is memory-mapped from a temporary file.
        """
        return self.prepare_tiles(stages, output, tiled=False)[0]

    def prepare_tiles(
        self, stages: Sequence[Stage], output: str, *, tiled: bool = True
    ) -> tuple[Array, Array]:
        """Like `prepare_images`, for a stack of tiles. Return all tiles, and the row of each."""
        context = create_training_context(thread_count=1)
        graph = StageGraph(stages, [output], lambda stage: stage.build(context))
        values = _map_images(
            lambda pixels: graph.prepare_image(pixels)[output], self.images, self.spec, "preparing"
        )
        tile_rows = []
        with name_os_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            for row, value in enumerate(values):
                tiles = value if tiled else value[None]
                file.write(tiles.tobytes())
                tile_rows += [row] * len(tiles)
            file.flush()
            shape = (len(tile_rows), *tiles.shape[1:])
            return np.memmap(file, tiles.dtype, "r+", shape=shape), np.array(tile_rows)

    def describe_split(self, split: DataSplit) -> str:
        """Describe the class counts and the split, for `card.training_data`."""
        classes = self.truth.classes
        counts = zip(np.bincount(self.truth.labels), classes, strict=True)
        text = f"{len(self.images)} images ({', '.join(f'{n} {name}' for n, name in counts)})"
        if not (patient_count := len(set(self.patients) - {""})):
            return f"{text} without patient ids, split by image: new patients may score lower"
        text += f" of {patient_count} patients, split by patient"
        if unknown_count := self.patients.count(""):
            text += f", and {unknown_count} without a patient id by image"
        if not len(split.test):
            return text
        # The test images of a class may all belong to one patient, which the reader should know.
        groups = self.groups[split.test]
        labels = self.truth.labels[split.test]
        test_counts = [f"{len(set(groups[labels == i]))} {name}" for i, name in enumerate(classes)]
        return f"{text}. Patients reserved: {', '.join(test_counts)}"

    def hash_patients(self, split: DataSplit, held_out: Array | None = None) -> dict[str, Any]:
        """Create `card.training["patients"]`: the salted hashes of the training and test patients.

        `held_out` is each case's out-of-fold probability of malignancy. It is stored under a hash
        of the pixels, so that a fusion can later be fitted without retraining this model.
        """
        salt = self.digest[:16]
        rows = split.development
        return {
            "salt": salt,
            "magnifications": list(self.magnifications),
            "trained": sorted({self.hash_patient(row, salt) for row in rows}),
            "reserved": sorted({self.hash_patient(row, salt) for row in split.test}),
            "prevalence": float(self.truth.is_malignant[rows].mean()),
            "held_out": {}
            if held_out is None or len(rows) > MAX_HASH_COUNT
            else {self._hash_image(row, salt): round(float(held_out[row]), 6) for row in rows},
        }

    def get_held_out_probabilities(self, patient_hashes: Mapping[str, Any]) -> Array:
        """Look up each case's probability in the output of `hash_patients`. NaN if it is absent."""
        keys = (self._hash_image(row, patient_hashes["salt"]) for row in range(len(self.images)))
        return np.array([patient_hashes.get("held_out", {}).get(key, np.nan) for key in keys])

    def hash_patient(self, row: int, salt: str) -> str:
        """Hash the patient id of a case, or its content if it has no id."""
        patient_id = self.patients[row].casefold() or self.content_hashes[row].hex()
        return hash_patient_id(patient_id, salt)

    def find_listed_rows(
        self, patient_hashes: Mapping[str, Any], role: Literal["trained", "reserved"]
    ) -> Array:
        """Return the rows whose patient is listed under `role` in `card.training["patients"]`."""
        hashes = [self.hash_patient(row, patient_hashes["salt"]) for row in range(len(self.images))]
        return np.flatnonzero(np.isin(hashes, patient_hashes[role]))

    def _hash_image(self, row: int, salt: str) -> str:
        return hashlib.sha256(salt.encode() + self.content_hashes[row]).hexdigest()[:12]


def load_images(
    path: str, spec: ImageInput, *, binary: bool = True, magnifications: Sequence[int] = ()
) -> ImageSet:
    """Find and decode every image, and raise an InputError that lists any invalid ones."""
    labeled = find_images(path, spec)
    return read_image_set(labeled, spec, binary=binary, magnifications=magnifications)


def find_images(path: str, spec: ImageInput, *, allow_unlabeled: bool = False) -> LabeledCases:
    """List the images of a data set. With `allow_unlabeled`, a missing label is ""."""
    if find_description_tables(path):
        return read_cbis(path, whole_images=spec.framing == "whole")
    if os.path.isdir(path):
        return _read_class_directories(path, allow_unlabeled)
    return read_labeled_table(path, InputSpec(spec), allow_unlabeled=allow_unlabeled)


def remove_blank_images(labeled: LabeledCases, spec: ImageInput) -> LabeledCases:
    """Return the cases that are not background, which tiles cut from a slide often are."""
    images = labeled.cases.images
    results = track_progress(iter_validated_images(images, spec), "finding tissue", len(images))
    rows = [
        row
        for row, pixels in results
        if not (isinstance(pixels, str) and get_error_code(pixels) == ErrorCode.BLANK_IMAGE)
    ]
    if blank_count := len(images) - len(rows):
        logger.warning("skipped %d of %d images, which show no tissue", blank_count, len(images))
    return LabeledCases.from_images(
        [images[row] for row in rows],
        [labeled.labels[row] for row in rows],
        [labeled.patients[row] for row in rows],
    )


def read_image_set(
    labeled: LabeledCases,
    spec: ImageInput,
    *,
    binary: bool = True,
    magnifications: Sequence[int] = (),
    encode: LabelEncoder = encode_labels,
) -> ImageSet:
    """Decode, validate and hash the images of `labeled`.

    `magnifications` filters BreakHis files. Other files have no magnification, and are all kept.
    """
    images, class_names, patients = [], [], []
    for row, image in labeled.cases.images.items():
        patient, magnification = parse_file_name(image)
        if not magnification or not magnifications or magnification in magnifications:
            images.append(image)
            class_names.append(labeled.labels[row])
            patients.append(labeled.patients[row] or patient)
    if not images:
        condition = f" at the magnifications {list(magnifications)}" if magnifications else ""
        raise InputError(f"the data holds no images{condition}")
    labels, classes, malignant = encode(class_names, binary)
    results = list(
        _map_images(lambda pixels: (hash_pixels(pixels), pixels.shape[:2]), images, spec, "reading")
    )
    hashes = [content_hash for content_hash, _ in results]
    case_ids = [image.format_id(image.path or "") for image in images]
    validate_duplicate_labels(case_ids, hashes, labels, classes)
    groups = assign_groups(patients, hashes)
    truth = GroundTruth(labels, classes, malignant, groups)
    sizes = np.array([size for _, size in results])
    return ImageSet(spec, images, truth, groups, patients, hashes, sizes, magnifications)


def parse_file_name(image: ImageReference) -> tuple[str, int]:
    """Return the patient id and magnification in a BreakHis or CBIS-DDSM path; else "" and 0."""
    path = Path(image.path or "")
    if match := _BREAKHIS_NAME.search(path.stem):
        return match[1], int(match[2])
    # NBIA's downloader names every file 1-1.dcm or similar, so only a directory has the patient.
    matches = map(_CBIS_PATIENT.search, [path.stem, *path.parts[-2::-1]])
    return next((match[0] for match in matches if match), ""), 0


def hash_pixels(pixels: Array) -> bytes:
    """Return the SHA-256 of decoded pixels, which is independent of the file format."""
    return hashlib.sha256(pixels.data).digest()


def _read_class_directories(root: str, allow_unlabeled: bool) -> LabeledCases:
    images, labels, errors = [], [], []
    class_by_path = {}
    skipped_directories: Counter[Path] = Counter()
    for path in walk_directory(root, is_image_name):
        if isinstance(path, OSError):
            errors.append(f"{path.filename}: {path.strerror}")
        elif directory := _find_unlabeled_bach_directory(Path(path), root):
            skipped_directories[directory] += 1
        else:
            class_by_path[path] = _parse_directory_class(Path(path).relative_to(root).parts[:-1])
    for directory, count in skipped_directories.items():
        logger.warning("%s: skipped %d files, which BACH gives no image label", directory, count)
    # The name of `root` is a label only if no subdirectory has one: a data set in a directory named
    # "cancer" may contain other classes too.
    root_name = Path(os.path.abspath(root)).name
    if len(root_name) > 1 and not any(class_by_path.values()):
        class_by_path = dict.fromkeys(class_by_path, parse_class_name(root_name))
    for path, label in class_by_path.items():
        if label or (allow_unlabeled and Path(path).suffix):
            images.append(ImageReference(path))
            labels.append(label or "")
        elif Path(path).suffix:  # an unlabeled file without a suffix is a README or similar
            errors.append(
                f"{path}: no label; move it to a directory named {', '.join(KNOWN_CLASSES)}"
            )
    raise_data_errors(errors)
    return LabeledCases.from_images(images, labels, [""] * len(images))


def _find_unlabeled_bach_directory(path: Path, root: str) -> Path | None:
    """Return the directory below `root` of BACH's slides or test set, if `path` is in one."""
    for parent in path.relative_to(root).parents[-2::-1]:
        directory = root / parent
        has_slides = parent.name == "WSI" and directory.with_name("Photos").is_dir()
        if has_slides or parent.name == _BACH_TEST_DIRECTORY:
            return directory
    return None


def _parse_directory_class(directory_names: Sequence[str]) -> str | None:
    """Return the class that the innermost directory names.

    Names of one character have lower priority, because they also number folds and batches.
    """
    matches = [name for name in directory_names if parse_class_name(name)]
    matches = [name for name in matches if len(name) > 1] or matches
    return parse_class_name(matches[-1]) if matches else None


def _map_images[T](
    function: Callable[[Array], T], images: list[ImageReference], spec: ImageInput, description: str
) -> Iterator[T]:
    """Yield `function(pixels)` for each image in order. Finally raise InputError for all errors."""

    def process_batch(batch: CaseBatch) -> list[T | InputError]:
        results: list[T | InputError] = []
        for row, pixels in iter_validated_images(batch.images, spec):
            try:
                if isinstance(pixels, str):
                    raise InputError(pixels)
                results.append(function(pixels))
            except InputError as error:
                results.append(InputError(f"{batch.images[row].path}: {error}"))
        return results

    batches = create_image_batch(images).split_by_files(1)
    results = chain.from_iterable(map_ordered(process_batch, batches, get_thread_limit()))
    errors = []
    for result in track_progress(results, description, len(images)):
        if isinstance(result, InputError):
            errors.append(str(result))
        elif not errors:
            yield result
    raise_data_errors(errors)
