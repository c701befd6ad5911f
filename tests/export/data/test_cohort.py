import shutil

import bcsdk
from bcsdk_export.data.cohort import UNLABELED, load_cohort
from support.tissue import make_tissue_image, save_image


def test_load_cohort_splits_new_patients_and_groups_duplicates(
    exact_bundle, ensemble_data, tmp_path
):
    for index in range(30):
        save_image(make_tissue_image(0.3, 2000 + index), tmp_path / f"new{index}.png")
    shutil.copy(ensemble_data.parent / "0.jpg", tmp_path / "copy of a training image.jpg")
    shutil.copy(ensemble_data.parent / "200.jpg", tmp_path / "copy of a test image.jpg")
    cohort = load_cohort([str(ensemble_data), str(tmp_path)], bcsdk.load(exact_bundle).manifest)
    groups = cohort.image_set.groups
    assert len(cohort.development) + len(cohort.test) == 290
    assert 105 < len(cohort.development) < 125
    assert (cohort.image_set.truth.labels == UNLABELED).sum() == 32
    assert set(groups[cohort.test]).isdisjoint(groups[:100])
