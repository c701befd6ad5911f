import pytest
from PIL import Image

from bcsdk_export.synthetic import stained_tissue
from support.bundles import write_image_bundle
from support.tables import create_wdbc_cells, to_csv


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """The current directory, with a table, three images and an image bundle."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cases.csv").write_text(to_csv(create_wdbc_cells()))
    (tmp_path / "slides/inner").mkdir(parents=True)
    for seed, name in enumerate(["slides/a.png", "slides/inner/b.TIF", "slides/z.jpg"]):
        Image.fromarray(stained_tissue(64, 48, seed)).save(name)
    write_image_bundle("color.bcsdk")
    return tmp_path
