"""Grouping of evaluation cases by patient, and matching against the hashes in a model card."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from bcsdk.bundle import InputSpec
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.image_validation import iter_validated_images
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array
from bcsdk_export.common.progress import track_progress
from bcsdk_export.data.images import hash_pixels
from bcsdk_export.data.patient_hashes import hash_patient_id
from bcsdk_export.data.tables import assign_groups, compute_digest
from bcsdk_export.evaluation.dataset import EvaluationDataset

_MAX_RECORDED_HASHES = 5000


@dataclass(frozen=True)
class PatientIdentities:
    """The patient of each case. A case without a patient id counts as a separate patient."""

    ids: list[str]  # case-folded; "" if unknown
    contents: list[bytes]  # the hash of an image, or the bytes of a table row
    groups: Array

    def take(self, mask: Array) -> Self:
        """Select cases by mask."""
        return type(self)(
            list(compress(self.ids, mask)), list(compress(self.contents, mask)), self.groups[mask]
        )

    def match_hashes(self, patient_hashes: Mapping[str, Any]) -> Array:
        """Return whether each case's patient is listed as "trained", by id or by any case."""
        salt = patient_hashes["salt"]
        listed = set(patient_hashes["trained"])
        listed_ids = {name for name in set(self.ids) if hash_patient_id(name, salt) in listed}
        is_listed = [
            patient_id in listed_ids or hash_patient_id(content.hex(), salt) in listed
            for patient_id, content in zip(self.ids, self.contents, strict=True)
        ]
        return np.isin(self.groups, self.groups[is_listed])

    def to_hashes(self) -> dict[str, Any]:
        """Hash the patients for a model card. A subset suffices to recognize a large cohort."""
        salt = compute_digest(*self.contents)[:16]
        pairs = zip(self.ids, self.contents, strict=True)
        identifiers = {patient_id or content.hex() for patient_id, content in pairs} - {""}
        hashes = sorted(hash_patient_id(identifier, salt) for identifier in identifiers)
        return {"salt": salt, "trained": hashes[:_MAX_RECORDED_HASHES]}


def identify_patients(
    dataset: EvaluationDataset, rows: Array, input_spec: InputSpec, thread_count: int
) -> PatientIdentities:
    """Group the cases at `rows` by patient id and by image content."""
    ids = [dataset.patients[row].casefold() for row in rows]
    cases = dataset.cases.select_cases(rows.tolist())
    contents = [b""] * len(rows)
    if spec := input_spec.image:

        def hash_images(batch: CaseBatch) -> list[bytes]:
            return [
                b"" if isinstance(pixels, str) else hash_pixels(pixels)
                for _, pixels in iter_validated_images(batch.images, spec)
            ]

        hashes = chain.from_iterable(
            map_ordered(hash_images, cases.split_by_files(1), thread_count)
        )
        for row, content in zip(track_progress(cases.images, "patients"), hashes, strict=True):
            contents[row] = content
    # Equal images belong to one patient, but equal table rows need not.
    groups = assign_groups(ids, [content or b"%d" % row for row, content in enumerate(contents)])
    if not spec and cases.table is not None:
        contents = [row.tobytes() for row in cases.table]
    return PatientIdentities(ids, contents, groups)
