import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchstain.base.normalizers import MacenkoNormalizer

import bcsdk_kernels
from bcsdk_bench.kernels.synthetic_images import create_stained_tissue
from bcsdk_kernels.stain import (
    TISSUE_CRITERIA,
    NoTissueError,
    StainReference,
    macenko,
    stain_reference,
)

TARGET = create_stained_tissue(96, 96, seed=1)
REFERENCE = stain_reference(TARGET)


def run_torchstain(image, target):
    normalizer = MacenkoNormalizer(backend="torch")
    normalizer.fit(torch.tensor(target).permute(2, 0, 1))
    return normalizer.normalize(torch.tensor(image).permute(2, 0, 1), stains=False)[0].numpy()


def fit_reference(image, criterion="dense"):
    """Fit in float64. Return the stains as rows, the concentrations and their 99th percentiles."""
    densities = -np.log((image.reshape(-1, 3) + 1.0) / 240)
    tissue = densities[(densities >= 0.15).all(1)]
    if criterion == "stained" or len(tissue) < 32:
        tissue = densities[(densities > 0.3).any(1)]
    plane = np.linalg.eigh(np.cov(tissue.T))[1][:, 1:]
    across, along = (tissue @ plane).T
    extreme_angles = np.percentile(np.arctan2(along, across), [1, 99], method="nearest")
    stains = np.stack([np.cos(extreme_angles), np.sin(extreme_angles)], 1) @ plane.T
    stains = stains[np.argsort(-stains[:, 0])]
    concentrations = densities @ np.linalg.pinv(stains)
    return stains, concentrations, np.percentile(concentrations, 99, 0, method="nearest")


def assert_matches_numpy(image, criterion="dense"):
    stains, concentrations, max_concentrations = fit_reference(image, criterion)
    actual_stains = stain_reference(image, tissue=criterion)
    np.testing.assert_allclose([actual_stains.hematoxylin, actual_stains.eosin], stains, atol=5e-4)
    np.testing.assert_allclose(actual_stains.max_concentrations, max_concentrations, rtol=3e-3)
    scaled = concentrations * REFERENCE.max_concentrations / max_concentrations
    intensities = 240 * np.exp(-scaled @ [REFERENCE.hematoxylin, REFERENCE.eosin])
    errors = np.abs(
        macenko(image, REFERENCE, tissue=criterion)
        - np.minimum(intensities, 255).astype(int).reshape(image.shape)
    )
    assert errors.max() <= 1
    assert errors.mean() < 0.1


@pytest.mark.parametrize("pixel_count", [127, 128, 129, 1023, 1024, 1025, 2049, 9000])
def test_macenko_matches_numpy_around_vector_and_chunk_sizes(isa, pixel_count):
    shuffled = np.random.default_rng(pixel_count).permutation(
        create_stained_tissue(100, 100).reshape(-1, 3)
    )
    for criterion in TISSUE_CRITERIA:
        assert_matches_numpy(shuffled[None, :pixel_count], criterion)


def test_macenko_does_not_overflow_on_extreme_pixels(isa):
    image = create_stained_tissue(64, 64)
    image[:8, :, 1] = 0
    image[8:12] = 0
    image[12:20] = 255
    assert_matches_numpy(image)


def test_macenko_accepts_tissue_with_one_bright_channel(isa):
    image = create_stained_tissue(200, 200)
    image[..., 2] = 210 + image[..., 2] // 6
    assert_matches_numpy(image)


def test_macenko_ignores_gray_artifact_in_bright_tissue():
    image = create_stained_tissue(200, 200)
    image[..., 2] = 210 + image[..., 2] // 6
    expected = macenko(image, REFERENCE).astype(int)
    image[:7, :7] = 150
    assert np.abs(macenko(image, REFERENCE) - expected).mean() < 3


def test_percentiles_are_exact_with_unrepresentative_sample(isa):
    image = create_stained_tissue(256, 256).reshape(1, -1, 3)
    sampled = np.arange(0, 1024, 16) * 0x9E3779B9 % 2**32 * image.shape[1] >> 32
    image[0, sampled] = (20, 10, 50)
    assert_matches_numpy(image)


@pytest.mark.parametrize("seed", range(2, 6))
def test_macenko_is_within_one_level_of_torchstain(isa, seed):
    image = create_stained_tissue(120, 150, seed)
    errors = np.abs(macenko(image, REFERENCE) - run_torchstain(image, TARGET))
    assert errors.max() <= 1
    assert errors.mean() < 0.1


@pytest.mark.parametrize(("directory", "step"), [("breakhis-png", 2), ("bach", 32)])
def test_macenko_matches_torchstain_on_real_slides(real_data, directory, step):
    paths = sorted((real_data / directory).glob("*/*"))[::step]
    target, *images = (np.asarray(Image.open(path).convert("RGB")) for path in paths)
    assert len(images) >= 7
    for image in images:
        errors = np.abs(macenko(image, stain_reference(target)) - run_torchstain(image, target))
        assert errors.mean() < 0.2


def test_real_slides_are_neither_rejected_nor_saturated(real_data):
    paths = sorted((real_data / "bach").glob("i*/*"))
    assert paths
    for path in paths:
        image = np.asarray(Image.open(path).resize((224, 224)))
        assert min(stain_reference(image).max_concentrations) > 0
        normalized = macenko(image, REFERENCE, tissue="stained")
        stained = image.min(-1) < 176
        assert (normalized[stained].min(-1) == 255).mean() < 0.01


def test_macenko_rejects_unknown_tissue_criterion():
    with pytest.raises(ValueError, match="dense, stained; got 'pale'"):
        macenko(TARGET, REFERENCE, tissue="pale")


def test_macenko_is_independent_of_isa_and_thread_count(isa):
    # Larger than the kernel's density cache, so later chunks are recomputed on each pass.
    image = np.tile(create_stained_tissue(301, 299), (7, 7, 1))
    actual_stains = stain_reference(image, threads=3)
    normalized = macenko(image, REFERENCE, threads=3)
    bcsdk_kernels.set_isa(bcsdk_kernels.supported_isas()[0])
    assert actual_stains == stain_reference(image, threads=1)
    assert np.array_equal(normalized, macenko(image, REFERENCE, threads=1))
    assert np.array_equal(normalized[-301:, -299:], normalized[:301, :299])


def test_macenko_preserves_reference_image():
    assert np.abs(macenko(TARGET, REFERENCE).astype(int) - TARGET).mean() < 1.5


def test_stain_reference_round_trips_through_json():
    serialized = json.dumps(dataclasses.asdict(REFERENCE))
    assert StainReference(**json.loads(serialized)) == REFERENCE


def test_macenko_is_independent_of_memory_layout():
    image = create_stained_tissue(80, 90)
    for view in (image[::-1, ::2], image.transpose(1, 0, 2), np.broadcast_to(image, image.shape)):
        np.testing.assert_array_equal(macenko(view, REFERENCE), macenko(view.copy(), REFERENCE))


def make_constant_image(color, side=100):
    return np.full((side, side, 3), color, np.uint8)


def make_sparse_image():
    image = make_constant_image(245)
    image[:10, :10] = TARGET[40:50, 40:50]
    return image


@pytest.mark.parametrize(
    "image",
    [
        make_constant_image(255),
        make_constant_image(0),
        make_constant_image((180, 90, 160)),
        make_constant_image((180, 90, 160), side=1),
        np.random.default_rng(0).integers(225, 256, (100, 100, 3), np.uint8),
        np.random.default_rng(0).integers(190, 215, (100, 100, 3), np.uint8),
        make_sparse_image(),
        TARGET[..., [1, 1, 1]],
    ],
    ids=[
        "white",
        "black",
        "one color",
        "one pixel",
        "background",
        "dim background",
        "sparse tissue",
        "grayscale",
    ],
)
def test_image_without_tissue_raises_no_tissue_error(isa, image):
    with pytest.raises(NoTissueError, match="no tissue"):
        stain_reference(image)
    with pytest.raises(NoTissueError, match="no tissue"):
        macenko(image, REFERENCE)


@pytest.mark.parametrize(
    ("image", "reference", "error", "message"),
    [
        (TARGET / 255, REFERENCE, TypeError, "uint8; got float64"),
        (TARGET[..., 0], REFERENCE, ValueError, "RGB"),
        (TARGET[..., [0, 1, 2, 2]], REFERENCE, ValueError, "without alpha"),
        (TARGET[:0], REFERENCE, ValueError, "not empty"),
        (TARGET, TARGET, TypeError, "stain_reference"),
    ],
)
def test_macenko_rejects_invalid_arguments(image, reference, error, message):
    with pytest.raises(error, match=message):
        macenko(image, reference)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eosin": (1, 0)}, "3 finite numbers"),
        ({"eosin": (np.nan, 0, 1)}, "3 finite numbers"),
        ({"eosin": (0, 0, 0)}, "length 1"),
        ({"max_concentrations": (1, -1)}, "above 0"),
    ],
)
def test_macenko_rejects_invalid_reference(overrides, message):
    with pytest.raises(ValueError, match=message):
        macenko(TARGET, dataclasses.replace(REFERENCE, **overrides))
