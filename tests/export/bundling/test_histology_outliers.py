"""The outlier score of color histology."""

import io

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.stages import BuildContext, HistologyOutlier
from bcsdk_export.bundling.outlier_detection import create_zoomed_images, serialize_array
from bcsdk_export.bundling.outlier_models import HistologySamples, fit_histology_model
from bcsdk_kernels.stages import compute_color_statistics, compute_histology_distances
from support.server import start_server
from support.tissue import make_tissue_image

FEATURE_COUNT = 300
ZOOM_DIRECTION = np.random.default_rng(9).normal(size=FEATURE_COUNT)


def create_samples(seed, count=600):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, FEATURE_COUNT))
    indices = np.arange(0, count, 3)
    zoomed = features[indices, None] + np.outer([-1, 1], ZOOM_DIRECTION)
    colors = rng.normal(size=(count, 12)) @ np.triu(np.ones((12, 12)))
    return HistologySamples(features, colors, np.arange(count) // 10, indices, zoomed)


def test_color_distance_is_proportional_to_shrunk_mahalanobis_distance():
    samples, new = create_samples(0), create_samples(1, 20)
    model, _ = fit_histology_model(samples)
    covariance = np.cov(samples.colors.T) + 0.01 * np.diag(samples.colors.var(axis=0))
    mean = samples.colors.mean(axis=0, keepdims=True)
    expected = cdist(new.colors, mean, "mahalanobis", VI=np.linalg.inv(covariance))[:, 0] ** 2
    actual = compute_histology_distances(model, new.features, new.colors)[:, 2]
    assert actual / actual[0] == pytest.approx(expected / expected[0])


def test_score_flags_other_color_or_magnification_but_few_new_patients():
    model, flagged_fraction = fit_histology_model(create_samples(0))
    new = create_samples(1)

    def compute_flagged_fraction(features, colors):
        return np.mean(compute_histology_distances(model, features, colors).sum(axis=1) > 1)

    assert flagged_fraction == pytest.approx(0.03, abs=0.005)
    assert compute_flagged_fraction(new.features, new.colors) <= 0.05
    assert compute_flagged_fraction(new.features, new.colors + 8 * np.eye(12)[0]) > 0.95
    assert compute_flagged_fraction(new.features + 0.3 * ZOOM_DIRECTION, new.colors) > 0.9


def test_fit_accepts_constant_feature_and_no_zoomed_images():
    samples = create_samples(0, 60)
    samples.features[:, 0] = 0
    model, _ = fit_histology_model(
        samples._replace(zoomed_indices=np.arange(0), zoomed_features=samples.zoomed_features[:0])
    )
    rounded = samples.features + 1e-6
    assert compute_histology_distances(model, rounded, samples.colors).sum(axis=1).max() < 1


def test_color_statistics_describe_background_tissue_and_nuclei():
    image = np.full((100, 100, 3), (127, 63, 127), np.uint8)
    image[:20] = 255
    image[80:] = 63, 15, 31
    tissue, nuclei = np.log([[2, 4, 2], [4, 16, 8]])
    expected = [0, 0, 0]
    for density in (tissue, nuclei, nuclei):
        total = density.sum() + 0.05
        expected += np.log(total), *(density[[0, 2]] - density[1]) / total
    assert compute_color_statistics(image) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("side", [1, 3, 300])
@pytest.mark.parametrize("level", [0, 255])
def test_color_statistics_of_uniform_image_are_finite(side, level):
    assert np.isfinite(compute_color_statistics(np.full((side, side, 3), level, np.uint8))).all()


def test_zoomed_images_have_half_and_twice_the_magnification():
    image = make_tissue_image(0.5, 0, 64, 48)
    zoomed_out, zoomed_in = create_zoomed_images(image)
    halved = cv2.resize(image, (32, 24), interpolation=cv2.INTER_AREA)
    assert zoomed_out.shape == image.shape
    assert np.array_equal(zoomed_out[24:, 32:], halved[::-1, ::-1])
    assert np.array_equal(zoomed_in, image[12:36, 16:48])


def test_file_that_is_not_a_record_is_rejected():
    stage = HistologyOutlier(inputs=("a", "b"), outputs=("c",), file="a.npy")
    context = BuildContext(RuntimeOptions(1), lambda _: serialize_array(np.ones((3, 3))))
    with pytest.raises(ValueError, match="must be a record"):
        stage.build(context)


def test_every_guard_has_the_histology_score_and_no_case_features(fast_bundle):
    with Bundle(fast_bundle) as bundle:
        manifest = bundle.manifest
        stages = {stage.name: stage for stage in manifest.stages}
        record = np.load(io.BytesIO(bundle.read_file(stages["unfamiliar"].file)))
    guards = [stages[early_exit.outlier_score] for early_exit in manifest.fast.exits]
    assert {type(stage) for stage in (stages["unfamiliar"], *guards)} == {HistologyOutlier}
    shapes = [record[name].shape for name in record.dtype.names]
    assert shapes == [(17, 16), (10, 16), (13, 12), (2, 16)]


def test_other_site_is_flagged_under_both_profiles_and_split(fast_bundle, held_out_images):
    image = bcsdk.read_image(held_out_images[0])
    tinted = (image * (1, 0.8, 0.9)).astype(np.uint8)
    with start_server(fast_bundle) as server:
        for options in ({}, {"profile": "fast"}, {"cloud": server.url}):
            model = bcsdk.load(fast_bundle, **options)
            assert "feature_outlier" not in model.predict(image).reason_codes
            assert "feature_outlier" in model.predict(tinted).reason_codes
