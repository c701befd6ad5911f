import numpy as np
import pytest
import torch
from skimage.color import rgb_from_hed

from bcsdk_export.networks.batch_augment import BatchAugmentation, augment_batch


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def list_orientations(image):
    return [np.rot90(view, turns) for view in (image, image[::-1]) for turns in range(4)]


def repeat_image(image, count):
    return torch.from_numpy(np.repeat(image[None], count, axis=0))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_default_gives_all_eight_orientations_exactly(channel_count):
    image = np.random.default_rng(0).integers(1, 256, (12, 12, channel_count), np.uint8)
    outputs = augment_batch(repeat_image(image, 100), BatchAugmentation()).numpy()
    assert {o.tobytes() for o in outputs} == {o.tobytes() for o in list_orientations(image)}


def test_crop_of_two_thirds_is_exact_and_contains_central_third():
    image = np.arange(1, 145, dtype=np.uint8).reshape(12, 12, 1)
    outputs = augment_batch(repeat_image(image, 400), BatchAugmentation(crop=2 / 3)).numpy()
    expected = {frozenset(image[y : y + 8, x : x + 8].flat) for y in range(5) for x in range(5)}
    assert {frozenset(output.flat) for output in outputs} == expected
    assert all(crop >= set(image[4:8, 4:8].flat) for crop in expected)
    uncropped = BatchAugmentation(crop=2 / 3, crop_probability=0)
    assert augment_batch(repeat_image(image, 2), uncropped).shape == (2, 12, 12, 1)


def test_stain_jitter_is_affine_in_each_of_scikit_images_stains():
    concentrations = np.array([[0.9, 0.5, 0.3], [0.5, 0.8, 0.3]])
    colors = (255 * np.exp(-concentrations @ rgb_from_hed)).round().astype(np.uint8)
    image = np.tile(colors, (2, 1, 1))
    outputs = augment_batch(repeat_image(image, 200), BatchAugmentation(stain=0.3)).numpy()
    jittered = -np.log(outputs.reshape(200, 4, 3) / 255) @ np.linalg.inv(rgb_from_hed)
    # A difference between two pixels cancels the offset, and leaves each stain's gain.
    differences = np.ptp(jittered, axis=1)
    log_gains = np.log(differences[:, :2] / np.ptp(concentrations, axis=0)[:2])
    assert np.abs(log_gains).max(axis=0) == pytest.approx([0.3, 0.3], abs=0.1)
    assert abs(np.corrcoef(log_gains.T)[0, 1]) < 0.2
    assert differences[:, 2].max() < 0.05
