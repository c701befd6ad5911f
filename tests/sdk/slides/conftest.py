import pytest

import bcsdk
from support.slides import TUMOR_MAP, draw_slide, write_slide_bundle, write_tiff


@pytest.fixture(scope="session")
def bundle_path(tmp_path_factory):
    return write_slide_bundle(tmp_path_factory.mktemp("slides") / "model.bcsdk")


@pytest.fixture(scope="session")
def model(bundle_path):
    return bcsdk.load(bundle_path, threads=1)


@pytest.fixture
def slide_path(tmp_path):
    return write_tiff(tmp_path / "tumor.tif", draw_slide(TUMOR_MAP))


@pytest.fixture
def small_blocks(monkeypatch):
    """Divide the test slides into several blocks, as a real slide is."""
    monkeypatch.setattr("bcsdk.slides.grid._MAX_BLOCK_TILES_PER_SIDE", 3)
