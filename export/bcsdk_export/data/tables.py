"""Labeled tables and image manifests, and the grouping of cases by patient."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bcsdk.bundle import InputSpec
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.inputs.tables.binding import ColumnAliases
from bcsdk.inputs.tables.reader import read_table
from bcsdk.types import Array
from bcsdk_export.data.labels import (
    KNOWN_CLASSES,
    LABEL_NAMES,
    PATIENT_NAMES,
    parse_class_name,
    raise_data_errors,
)

_EXPECTED_LABEL = f"the label must be one of {', '.join(KNOWN_CLASSES)}, or B, M, 0 or 1"


@dataclass(frozen=True)
class LabeledCases:
    """Cases, each with a class name and a patient id ("" if unknown)."""

    cases: CaseBatch
    labels: list[str]
    patients: list[str]
    has_numeric_labels: bool = False  # 0 and 1, whose meaning some data sets reverse

    @classmethod
    def from_images(
        cls, images: Sequence[ImageReference], labels: list[str], patients: list[str]
    ) -> Self:
        """Create one case per image."""
        return cls(create_image_batch(images), labels, patients)


def create_image_batch(images: Sequence[ImageReference]) -> CaseBatch:
    """Create a batch with one case per image, whose id is the image's path."""
    return CaseBatch([image.path for image in images], None, dict(enumerate(images)))


def read_labeled_table(
    path: str,
    input_spec: InputSpec,
    role_aliases: Mapping[str, Sequence[str]] | None = None,
    *,
    allow_unlabeled: bool = False,
) -> LabeledCases:
    """Read a table or an image manifest, and raise an InputError that lists any invalid rows.

    With `allow_unlabeled`, the label is "" if its cell is empty or its column is absent.
    """
    roles = {"label": LABEL_NAMES, "patient": PATIENT_NAMES, **(role_aliases or {})}
    aliases = ColumnAliases(input_spec, roles, [] if allow_unlabeled else ["label"])
    batches = list(read_table(path, aliases))
    labels, patients = [], []
    has_numeric_labels = False
    for batch in batches:
        default_labels = [""] * len(batch) if allow_unlabeled else []
        for row, text in enumerate(batch.extras.get("label", default_labels)):
            labels.append(parse_class_name(text) or "")
            has_numeric_labels |= text[:1].isdigit()
            if not labels[-1] and (text or not allow_unlabeled):
                batch.errors.setdefault(row, f"{_EXPECTED_LABEL}; got {text!r}")
            if not input_spec.table and row not in batch.images:
                batch.errors.setdefault(row, "the path is missing")
        patients += batch.extras.get("patient", [""] * len(batch))
    cases = CaseBatch.from_batches(batches)
    raise_data_errors([cases.errors[row] for row in sorted(cases.errors)])
    return LabeledCases(cases, labels, patients, has_numeric_labels)


def assign_groups(patients: Sequence[str], contents: Sequence[bytes]) -> Array:
    """Return a group index per case. Cases with the same patient id or content share a group."""
    nodes: dict[object, int] = {}
    edges = [
        [nodes.setdefault(key, len(nodes)) for key in (content, patient.casefold() or content)]
        for patient, content in zip(patients, contents, strict=True)
    ]
    content_nodes, patient_nodes = np.array(edges).T
    shape = len(nodes), len(nodes)
    adjacency = coo_array((np.ones(len(edges)), (content_nodes, patient_nodes)), shape=shape)
    return np.asarray(connected_components(adjacency, directed=False)[1][content_nodes])


def compute_digest(*parts: Array | bytes) -> str:
    """Return the SHA-256 of a data set, so that training resumes only on the same data."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.tobytes())
    return digest.hexdigest()
