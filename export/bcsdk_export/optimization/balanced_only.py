"""Adds the balanced profile to an existing bundle, and changes nothing else."""

from collections.abc import Sequence

import numpy as np

from bcsdk.bundle import Bundle, Manifest
from bcsdk_export.bundling.balanced import add_balanced_profile
from bcsdk_export.bundling.writer import read_derived_manifest, save_bundle
from bcsdk_export.data.cohort import load_cohort


def write_balanced_bundle(bundle: Bundle, data_paths: Sequence[str], output_path: str) -> Manifest:
    """Write `bundle` with margins from the images in `data_paths`, and return its manifest."""
    manifest = read_derived_manifest(bundle)
    cohort = load_cohort(data_paths, manifest)
    cases = cohort.image_set.get_cases(np.concatenate([cohort.development, cohort.test]))
    files = {name: bundle.read_file(name) for name in manifest.files}
    manifest = add_balanced_profile(manifest, files, cases)
    save_bundle(manifest, files, output_path)
    return manifest
