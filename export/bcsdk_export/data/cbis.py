"""CBIS-DDSM as downloaded: description tables, and a DICOM directory per image and per lesion.

Only the first component of a path in the tables, such as Mass-Training_P_00001_LEFT_CC_1, exists on
disk, because the downloader renames everything below it. The tables also do not reliably say which
of a lesion's two files is the crop and which is the mask.

Kaggle's copy has the same tables in `csv/`, and JPEG files in `jpeg/SERIES_UID/`. The series UID is
the last directory of a path in the tables.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import ImageInput, InputSpec
from bcsdk.errors import ErrorCode, InputError
from bcsdk.images import is_image_name, read_image
from bcsdk.inputs.batch import ImageReference
from bcsdk.inputs.files import walk_directory
from bcsdk.inputs.tables.binding import ColumnAliases
from bcsdk.inputs.tables.reader import read_table
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array
from bcsdk_export.common.progress import logger, track_progress
from bcsdk_export.common.threads import get_thread_limit
from bcsdk_export.data.labels import MALIGNANT_CLASSES, raise_data_errors
from bcsdk_export.data.mammograms import CBIS_CASE_NAME, get_cbis_view
from bcsdk_export.data.tables import LabeledCases, read_labeled_table

_TABLE_NAME = re.compile(r"(?i)(mass|calc)_case_description_(train|test)_set.*\.(csv|xlsx)")
_INPUT_SPEC = InputSpec(ImageInput(subject="mammogram", color=False))
_JPEG_MASK_TOLERANCE = 0.2  # the compression noise around a mask's two values, over their range
_MAX_JPEG_MASK_OUTLIER_FRACTION = 0.01


class _DescriptionRow(NamedTuple):
    patient: str
    label: str
    directory: str  # the case directory of the whole image or the lesion
    series_uids: tuple[str, ...]


def find_description_tables(path: str) -> list[str]:
    """Return `path` if it is a description table, or the tables up to two levels below it."""
    root = Path(path)
    candidates = chain(root.glob("*"), root.glob("*/*")) if root.is_dir() else [root]
    return sorted(str(file) for file in candidates if _TABLE_NAME.fullmatch(file.name))


def read_cbis(path: str, whole_images: bool) -> LabeledCases:
    """Read one case per lesion crop, or one per whole image, which is malignant if any lesion is.

    `path` is a directory, or one table next to the images. Rows without files are skipped.
    """
    root = path if os.path.isdir(path) else os.path.dirname(path) or "."
    files_by_directory = _group_files(root)
    if os.path.isdir(jpeg_root := os.path.join(os.path.dirname(os.path.abspath(root)), "jpeg")):
        files_by_directory = _group_files(jpeg_root) | files_by_directory

    def get_case_name(row: _DescriptionRow) -> str:
        # A mammogram with both a mass and a calcification is published twice.
        return (whole_images and get_cbis_view(row.directory)) or row.directory

    cases: dict[str, tuple[str, str]] = {}
    files: dict[str, list[str]] = {}
    table_paths = find_description_tables(path)
    for row in _read_description_rows(table_paths, whole_images):
        name = get_case_name(row)
        if name not in cases or row.label in MALIGNANT_CLASSES:
            cases[name] = row.patient, row.label
        files[name] = (
            files.get(name)
            or files_by_directory.get(row.directory)
            or [file for uid in row.series_uids for file in files_by_directory.get(uid, ())]
        )
    if whole_images and not os.path.isdir(path):  # the other tables list the images' other lesions
        for row in _read_description_rows(find_description_tables(root), whole_images):
            if row.label in MALIGNANT_CLASSES and get_case_name(row) in cases:
                cases[get_case_name(row)] = row.patient, row.label
    names = [name for name in cases if files[name]]
    unit = "whole images" if whole_images else "lesions"
    if not names:
        raise InputError(
            f"{path}: none of the {len(cases)} {unit} in the CBIS-DDSM tables was found; expected "
            "directories such as Mass-Training_P_00001_LEFT_CC_1 next to the tables or below them, "
            "or jpeg/SERIES_UID next to csv/"
        )
    if missing_count := len(cases) - len(names):
        logger.warning(
            "%s: skipped %d of %d %s, which have no files", path, missing_count, len(cases), unit
        )

    def select_image(name: str) -> ImageReference | str:
        paths = files[name]
        try:
            return ImageReference(paths[0]) if whole_images else _select_crop(paths)
        except InputError as error:
            return f"{name}: {error}"

    pending = map_ordered(select_image, names, get_thread_limit())
    results = list(track_progress(pending, unit, len(names)))
    raise_data_errors([result for result in results if isinstance(result, str)])
    patients, labels = zip(*(cases[name] for name in names), strict=True)
    images = [result for result in results if isinstance(result, ImageReference)]
    return LabeledCases.from_images(images, list(labels), list(patients))


def _read_description_rows(
    table_paths: Sequence[str], whole_images: bool
) -> Iterator[_DescriptionRow]:
    column = "image file path" if whole_images else "cropped image file path"
    for table_path in table_paths:
        table = read_labeled_table(table_path, _INPUT_SPEC, {"image": (column,)})
        # A crop may be in the series that the table gives for its mask.
        mask_paths = [] if whole_images else _read_mask_paths(table_path)
        for row, image in table.cases.images.items():
            paths = [image.path or "", *mask_paths[row : row + 1]]
            yield _DescriptionRow(
                table.patients[row],
                table.labels[row],
                _find_case_directory(paths[0]) or paths[0],
                tuple(Path(path.replace("\\", "/")).parent.name for path in paths),
            )


def _read_mask_paths(table_path: str) -> list[str]:
    roles = {"image": ("cropped image file path",), "mask": ("ROI mask file path",)}
    batches = read_table(table_path, ColumnAliases(_INPUT_SPEC, roles, []))
    return [path for batch in batches for path in batch.extras.get("mask", ())]


def _find_case_directory(path: str) -> str | None:
    return next(filter(CBIS_CASE_NAME.fullmatch, Path(path).parts[-2::-1]), None)


def _group_files(root: str) -> dict[str, list[str]]:
    """Group the image files under `root` by their case directory, or else by their parent."""
    files = defaultdict(list)
    for path in walk_directory(root, is_image_name):
        if isinstance(path, OSError):
            raise InputError(f"{path.filename}: {path.strerror}", ErrorCode.FILE_UNREADABLE)
        files[_find_case_directory(path) or Path(path).parent.name].append(path)
    return dict(files)


def _select_crop(paths: Sequence[str]) -> ImageReference:
    """Select the file that is not a binary mask. Masks are usually larger, so are read last."""
    for path in sorted(paths, key=os.path.getsize):
        pixels = read_image(path)
        if not _is_mask(pixels, is_lossy=path.lower().endswith((".jpg", ".jpeg"))):
            # A box marks the image as a crop, even if it looks like a whole mammogram.
            return ImageReference(path, (0, 0, pixels.shape[1], len(pixels)))
    raise InputError("expected a cropped image, but every file is a binary mask")


def _is_mask(pixels: Array, is_lossy: bool) -> bool:
    minimum, maximum = int(pixels.min()), int(pixels.max())
    tolerance = int(_JPEG_MASK_TOLERANCE * (maximum - minimum)) if is_lossy else 0
    max_count = _MAX_JPEG_MASK_OUTLIER_FRACTION * pixels.size if is_lossy else 0
    is_intermediate = (pixels > minimum + tolerance) & (pixels < maximum - tolerance)
    return bool(np.count_nonzero(is_intermediate) <= max_count)
