"""Stages that run a trained model."""

import numpy as np
import pytest

from bcsdk.stages import Network
from support.bundles import LARGE_BUNDLE_IMAGES


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tiled_network_averages_tiles_per_case(device):
    stage = Network(inputs=("tiles",), outputs=("mean",), file="", tiled=True)
    cases = [np.stack(LARGE_BUNDLE_IMAGES[:count]) for count in (3, 1, 7)]
    actual = stage.wrap_session(lambda batch: [batch.mean(axis=(1, 2))], np.uint8, device)(cases)
    np.testing.assert_allclose(actual, [tiles.mean(axis=(0, 1, 2)) for tiles in cases])
