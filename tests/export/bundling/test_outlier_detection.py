import numpy as np
import pytest
from skimage import color
from sklearn.decomposition import PCA

from bcsdk.bundle.archive import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.runtime.model import create_local_model
from bcsdk.stages.outliers import STAIN_OUTLIER_REASON
from bcsdk_export.bundling.outlier_detection import add_outlier_detection
from bcsdk_export.bundling.outlier_models import fit_distance, fit_stain_limit
from bcsdk_export.bundling.writer import create_in_memory_bundle
from bcsdk_export.data.images import load_images
from bcsdk_kernels.stages import compute_squared_distance, compute_stain_deviation
from support.ensemble import IMAGE_SPEC, write_dataset, write_ensemble
from support.tissue import make_tissue_image


def sample_patients(generator, patient_count, basis):
    """Return ten cases per patient, distributed around that patient's mean."""
    factors = generator.normal(size=(patient_count, 1, 6)) + generator.normal(
        size=(patient_count, 10, 6)
    )
    return factors.reshape(-1, 6) @ basis + generator.normal(size=(patient_count * 10, 300))


def test_distance_flags_other_subspace_but_not_new_patients():
    generator = np.random.default_rng(0)
    basis = generator.normal(size=(6, 300))
    parameters, flagged_fraction = fit_distance(
        sample_patients(generator, 30, basis), np.arange(300) // 10
    )
    assert flagged_fraction <= 0.02
    assert (
        np.mean(compute_squared_distance(parameters, sample_patients(generator, 50, basis)) > 1)
        < 0.05
    )
    others = sample_patients(generator, 50, generator.normal(size=(6, 300)) / 2)
    assert np.mean(compute_squared_distance(parameters, others) > 1) > 0.95


def test_distance_correlates_with_probabilistic_pca():
    generator = np.random.default_rng(1)
    basis = generator.normal(size=(6, 300))
    train = sample_patients(generator, 40, basis)
    new = sample_patients(generator, 10, basis)
    parameters, _ = fit_distance(train, np.arange(400) // 10)
    parameters = parameters[0]
    reference = PCA(32).fit(train * parameters[1]).score_samples(new * parameters[1])
    assert np.corrcoef(compute_squared_distance(parameters, new), -reference)[0, 1] > 0.98


def test_distance_detects_shift_in_few_early_features():
    generator = np.random.default_rng(2)
    parameters, _ = fit_distance(generator.normal(size=(300, 2000)), np.arange(300))
    tinted = generator.normal(size=(100, 2000))
    tinted[:, :10] += 4
    assert np.mean(compute_squared_distance(parameters[0], tinted) > 1) < 0.5
    assert np.mean(compute_squared_distance(parameters, tinted) > 1) > 0.95


def replace_stains(pixels, stains):
    """Replace hematoxylin with `stains[0]`, and eosin with `stains[1]`."""
    concentrations = (-np.log((pixels + 1.0) / 256) @ color.hed_from_rgb)[..., :2].clip(0)
    return (255 * np.exp(-concentrations @ stains)).astype(np.uint8)


def test_stain_detector_flags_other_stains_but_not_tinted_illumination(tmp_path):
    data = write_dataset(tmp_path, 60)
    with Bundle(write_ensemble(tmp_path / "a.bcsdk", data, trained_count=40)) as bundle:
        files = {name: bundle.read_file(name) for name in bundle.manifest.files}
        manifest = add_outlier_detection(bundle.manifest, files, load_images(str(data), IMAGE_SPEC))
    model = create_local_model(create_in_memory_bundle(manifest, files), RuntimeOptions(1))

    def compute_flagged_fraction(images):
        return np.mean(
            [STAIN_OUTLIER_REASON in result.reasons for result in model.predict_many(images)]
        )

    new = [make_tissue_image(0.3, 700 + seed) for seed in range(20)]
    assert compute_flagged_fraction(new) <= 0.05
    assert (
        compute_flagged_fraction([(pixels * (0.95, 1, 0.7)).astype(np.uint8) for pixels in new])
        <= 0.05
    )
    for stains in (color.rgb_from_hdx[:2], color.rgb_from_fgx[:2], color.rgb_from_ahx[1::-1]):
        assert compute_flagged_fraction([replace_stains(pixels, stains) for pixels in new]) >= 0.95
    assert "another stain's colors" in manifest.card.notes[-1]


def test_stain_deviation_is_density_toward_nearest_foreign_hue():
    concentrations = np.linspace(0, 2, 56 * 56).reshape(56, 56, 1) ** 3
    dab, eosin = (255 * np.exp(-concentrations / 4 * color.rgb_from_hed[row]) for row in (2, 1))
    towards_brown = np.cos(np.radians([230, 110, -10])) @ color.rgb_from_hed[2]
    expected = towards_brown / color.rgb_from_hed[2].mean()
    assert compute_stain_deviation(dab.astype(np.uint8)) == pytest.approx(expected, abs=0.02)
    assert compute_stain_deviation(eosin.astype(np.uint8)) < 0.01
    assert compute_stain_deviation(np.full((8, 8, 3), 90, np.uint8)) == 0


def test_stain_limit_counts_held_out_outlier_patient():
    deviations = np.r_[np.full(90, 0.1), np.full(10, 0.5)]
    assert fit_stain_limit(deviations, np.arange(100) // 10) == pytest.approx((0.55, 0.1))
