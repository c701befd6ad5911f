"""Synthetic histology data sets, whose classes differ in nucleus density."""

import numpy as np
from PIL import Image

from bcsdk_export.synthetic import stained_tissue


def make_tissue_image(grade, seed, width=64, height=64):
    """Return RGB pixels whose nucleus density is proportional to `grade`, in [0, 1]."""
    pixels = stained_tissue(width, height, seed)
    nuclei = np.random.default_rng(seed).random((height // 4, width // 4)) < 0.6 * grade
    pixels[nuclei.repeat(4, 0).repeat(4, 1)] //= 3
    return pixels


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_breakhis(root, patient_count=6):
    """Write BreakHis's layout. Each patient of each class has two 100X images and one 40X."""
    for grade, (class_name, code) in enumerate([("benign", "B_A"), ("malignant", "M_DC")]):
        for patient in range(100 * grade, 100 * grade + patient_count):
            directory = root / class_name / "SOB" / "kind" / f"SOB_{code}_14-{patient}AB"
            for index, magnification in enumerate([100, 100, 40]):
                file_name = f"SOB_{code}-14-{patient}AB-{magnification}-00{index}.png"
                pixels = make_tissue_image(grade, 3 * patient + index)
                save_image(pixels, directory / f"{magnification}X" / file_name)


def write_bach(root, images_per_class=6):
    """Write BACH's layout, with its four classes."""
    for label, class_name in enumerate(["Normal", "Benign", "InSitu", "Invasive"]):
        for index in range(images_per_class):
            pixels = make_tissue_image(label / 3, 100 * label + index)
            save_image(pixels, root / "Photos" / class_name / f"{index}.tif")
