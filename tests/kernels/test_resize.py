import cv2
import numpy as np
import pytest

from bcsdk_kernels.resize import resize_bilinear


def assert_matches_opencv(image, height, width):
    expected = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR_EXACT)
    np.testing.assert_array_equal(resize_bilinear(image, height, width), expected, strict=True)


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
def test_resize_matches_opencv_at_random_sizes(isa, channels):
    rng = np.random.default_rng(0)
    for *shape, height, width in rng.integers(1, 70, (100, 4)).tolist():
        assert_matches_opencv(rng.integers(0, 256, (*shape, *channels), np.uint8), height, width)


@pytest.mark.parametrize("side", [224, 256, 299, 768])
def test_resize_rounds_tied_weights_like_opencv(side):
    row = np.random.default_rng(0).integers(0, 256, (1, 1600), np.uint8)
    for length in range(1, 1600, 3):
        assert_matches_opencv(row[:, :length], 1, side)


def test_resize_matches_opencv_when_halving_view():
    image = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)
    assert_matches_opencv(image[5:85, 10:70], 40, 30)


def test_resize_rejects_invalid_arguments():
    with pytest.raises(TypeError, match="must be uint8"):
        resize_bilinear(np.zeros((4, 4)), 2, 2)
    with pytest.raises(ValueError, match="1 to 4 channels"):
        resize_bilinear(np.zeros((4, 4, 5), np.uint8), 2, 2)
    with pytest.raises(ValueError, match="empty"):
        resize_bilinear(np.zeros((4, 4), np.uint8), 0, 2)
