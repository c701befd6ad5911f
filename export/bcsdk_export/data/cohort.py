"""Images for a trained bundle, split by whether the bundle was trained on their patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bcsdk.bundle import InputSpec, Manifest
from bcsdk.errors import UsageError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.types import Array
from bcsdk_export.data.images import ImageSet, find_images, read_image_set
from bcsdk_export.data.labels import BINARY_CLASSES, to_binary_class
from bcsdk_export.data.mammograms import remove_boxes
from bcsdk_export.data.tables import LabeledCases

UNLABELED = -1


@dataclass(frozen=True)
class Cohort:
    """`development` and `test` are row indices of `image_set`. Nothing is fitted on `test`."""

    image_set: ImageSet
    development: Array
    test: Array
    input_spec: InputSpec

    def get_cases(self, rows: Array, seed: int) -> CaseBatch:
        """Return the images at `rows`, with random table rows if the bundle also takes a table.

        If the table allows missing values, every second case has no table row.
        """
        cases = self.image_set.get_cases(rows)
        if (table := self.input_spec.table) is None:
            return cases
        rng = np.random.default_rng(seed)
        columns = [
            rng.choice(column.codes, len(rows))
            if column.codes
            else np.interp(rng.random(len(rows)), (0, 1), column.training_range or (0, 1))
            for column in table.columns
        ]
        values = np.column_stack(columns).astype(np.float64)
        if table.allow_missing:
            values[::2] = np.nan
        return replace(cases, table=values)


def load_cohort(paths: Sequence[str], manifest: Manifest) -> Cohort:
    """Load labeled or unlabeled images, and split them as the model card lists their patients.

    Half of the patients that the card does not list go to the test set.
    """
    if (spec := manifest.inputs.image) is None:
        raise UsageError(f"{manifest.name} takes no images, so it has nothing to optimize")
    # An imported model may list no patients.
    hashes = manifest.card.training.get("patients") or {"salt": "", "trained": [], "reserved": []}

    def encode_labels(names: Sequence[str], _: bool) -> tuple[Array, Sequence[str], Sequence[str]]:
        classes = manifest.classes
        if set(classes) == set(BINARY_CLASSES):
            names = [name and to_binary_class(name) for name in names]
        labels = [classes.index(name) if name in classes else UNLABELED for name in names]
        return np.array(labels), classes, manifest.malignant

    datasets = [find_images(path, spec, allow_unlabeled=True) for path in paths]
    labeled = LabeledCases(
        CaseBatch.from_batches([dataset.cases for dataset in datasets]),
        [label for dataset in datasets for label in dataset.labels],
        [patient for dataset in datasets for patient in dataset.patients],
    )
    image_set = read_image_set(
        remove_boxes(labeled) if spec.framing == "whole" else labeled,
        spec,
        magnifications=hashes.get("magnifications", ()),
        encode=encode_labels,
    )
    # A group is a patient and all copies of their images. The parity of its hash assigns it.
    groups = image_set.groups
    odd_rows = [
        row
        for row in np.unique(groups, return_index=True)[1]
        if int(image_set.hash_patient(row, hashes["salt"]), 16) % 2
    ]
    is_test = np.isin(groups, groups[[*image_set.find_listed_rows(hashes, "reserved"), *odd_rows]])
    is_test &= ~np.isin(groups, groups[image_set.find_listed_rows(hashes, "trained")])
    # Duplicate images count once.
    content_hashes = [content_hash.hex() for content_hash in image_set.content_hashes]
    rows = np.sort(np.unique(content_hashes, return_index=True)[1])
    return Cohort(image_set, rows[~is_test[rows]], rows[is_test[rows]], manifest.inputs)
