"""The cases to time: a seeded sample of the inputs, each of which the model predicts."""

import contextlib
import csv
import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.input_spec import Column
from bcsdk.errors import InputError, UsageError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.files import read_paths
from bcsdk.inputs.image_validation import iter_validated_images
from bcsdk.inputs.tables.boxes import BOX_NAMES
from bcsdk.runtime.executor import LocalExecutor
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import ResultBatch
from bcsdk.runtime.self_test_cases import get_self_test_cases
from bcsdk.types import Array

MAX_CASE_COUNT = 20_000  # reading stops after this many cases
_MIN_IMAGE_COUNT = 8

type ImageCase = dict[str, Any]  # has `image`, and optionally a box and column values
type Case = Any  # an ImageCase, or a row in the order of the model's columns


@dataclass
class Workload:
    """The valid cases of the inputs, and the error messages of the invalid ones."""

    columns: tuple[Column, ...]
    images: list[ImageCase] = field(default_factory=list)
    rows: list[Array] = field(default_factory=list)  # including the rows of image cases
    exit_numbers: list[int | None] = field(default_factory=list)  # one per image
    errors: list[str] = field(default_factory=list)
    unchecked_images: list[CaseBatch] = field(default_factory=list)  # skipped for lack of time

    @property
    def cases(self) -> Sequence[Case]:
        """The images, if there are any: rows are so fast that they would skew the percentiles."""
        return self.images or self.rows

    def create_matrix(self, row_count: int) -> Array:
        """Return the rows, repeated or truncated to `row_count`."""
        return np.resize(self.rows, (row_count, len(self.columns)))

    def add_batch(self, model: Model, batch: CaseBatch) -> None:
        """Predict `batch`, and record each case or its error message."""
        results = model.predict_batch(batch)
        self.errors += [str(results.errors[index]) for index in sorted(results.errors)]
        for index in range(len(batch)):
            if index not in results.errors:
                if (row := get_row(batch, index)) is not None:
                    self.rows.append(row)
                if index in batch.images:
                    self.images.append(self._create_image_case(batch, index))
                    self.exit_numbers.append(get_exit_number(results, index))

    def iter_extra_images(self, model: Model) -> Iterator[ImageCase]:
        """Yield the unchecked images that can be decoded and preprocessed. No network runs."""
        assert isinstance(model.executor, LocalExecutor)
        spec = model.manifest.inputs.image
        for batch in reversed(self.unchecked_images):
            if spec and not batch.errors:
                ((_, pixels),) = iter_validated_images(batch.images, spec)
                if not isinstance(pixels, str):  # a string is an error message
                    with contextlib.suppress(InputError):
                        model.executor.exact_runner.graph.prepare_image(pixels)
                        yield self._create_image_case(batch, 0)

    def write_input(self, cases: Sequence[Case], csv_path: Path) -> str:
        """Return an INPUT for `bcsdk infer`: a single image's own path, or else a new CSV file."""
        records = [case if isinstance(case, dict) else self._to_record(case) for case in cases]
        column_names = list(dict.fromkeys(name for record in records for name in record))
        if len(records) == 1 and column_names == ["image"]:
            return str(records[0]["image"])
        with csv_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.DictWriter(file, column_names)
            writer.writeheader()
            writer.writerows(records)
        return str(csv_path)

    def _create_image_case(self, batch: CaseBatch, index: int) -> ImageCase:
        image = batch.images[index]
        box = dict(zip(BOX_NAMES, image.box, strict=True)) if image.box else {}
        record = {} if (row := get_row(batch, index)) is None else self._to_record(row)
        return {"image": str(Path(image.path or "").absolute()), **box, **record}

    def _to_record(self, row: Array) -> dict[str, float | str]:
        cells = zip(self.columns, row.tolist(), strict=True)
        return {
            column.name: column.to_cell(value) for column, value in cells if not math.isnan(value)
        }


def get_row(batch: CaseBatch, index: int) -> Array | None:
    """Return a case's row, or None if all its values are missing."""
    table = batch.table
    return None if table is None or np.isnan(table[index]).all() else table[index]


def get_exit_number(results: ResultBatch, index: int = 0) -> int | None:
    """Return the 1-based number of the early exit that a case took, or None if it took none."""
    indices = results.exit_indices
    return None if indices is None or np.isnan(indices[index]) else int(indices[index]) + 1


def vary_paths(images: Iterable[ImageCase]) -> Iterator[ImageCase]:
    """Prefix every second path with "/.": adjacent cases with equal paths may be decoded once."""
    for case, prefix in zip(images, itertools.cycle(("", "/."))):
        yield case | {"image": prefix + case["image"]}


def collect_workload(model: Model, batches: Iterable[CaseBatch], check_seconds: float) -> Workload:
    """Check every row, and images for about `check_seconds`. Raise InputError if none is valid."""
    workload = Workload(model.parser.aliases.columns)
    case_count = 0
    for batch in batches:
        workload.unchecked_images += [batch.select_cases([index]) for index in batch.images]
        if row_indices := [index for index in range(len(batch)) if index not in batch.images]:
            workload.add_batch(model, batch.select_cases(row_indices))
        if (case_count := case_count + len(batch)) >= MAX_CASE_COUNT:
            break
    random.Random(0).shuffle(workload.unchecked_images)  # directories are sorted by class, patient
    deadline = time.perf_counter() + check_seconds
    while workload.unchecked_images and (
        len(workload.images) < _MIN_IMAGE_COUNT or time.perf_counter() < deadline
    ):
        workload.add_batch(model, workload.unchecked_images.pop())
    if not workload.cases:
        cause = workload.errors[0] if workload.errors else "the input contains no cases"
        raise InputError(f"there is no case to time: {cause}")
    return workload


def read_inputs(
    model: Model, bundle_path: str, inputs: Sequence[str], scratch_directory: Path
) -> Iterable[CaseBatch]:
    """Read `inputs`, or else the self-test cases, whose images are written to scratch files."""
    if inputs:
        return read_paths(inputs, model.parser)
    with Bundle(bundle_path) as bundle:
        cases: list[dict[str, Any]] = get_self_test_cases(bundle)
    if not cases:
        raise UsageError("this bundle has no self-test cases; specify an INPUT to time it on")
    for index, case in enumerate(cases):
        if "image" in case:
            (path := scratch_directory / f"self-test-{index}.png").write_bytes(case["image"])
            case["image"] = path
    return [model.parser.parse_cases(cases)]
