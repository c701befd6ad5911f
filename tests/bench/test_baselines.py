"""Each stage of each baseline backend, compared with the runtime's stage."""

import io
import subprocess
import sys
import typing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import ExplicitVRLittleEndian, JPEG2000Lossless, SecondaryCaptureImageStorage

import bcsdk
from bcsdk.engines.base import RuntimeOptions
from bcsdk.stages import AnyStage, BuildContext
from bcsdk_bench.baselines.image_reader import read_pixels
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend
from bcsdk_bench.baselines.reference_backend import ReferenceBackend
from bcsdk_bench.baselines.stages import STAGE_BUILDERS
from bcsdk_bench.kernels.synthetic_images import create_grayscale_texture, create_stained_tissue
from bcsdk_bench.peers.model_files import create_stage_spec

RNG = np.random.default_rng(0)
TISSUE = create_stained_tissue(150, 200)
GRAYSCALE = create_grayscale_texture(96)
MASK = np.full(TISSUE.shape[:2], 255, np.uint8) * (np.arange(200) < 100)
BREAST = (create_grayscale_texture(600) // 2 + 100) * (np.hypot(*np.ogrid[-300:300, :600]) < 250)
P, Q = RNG.dirichlet([1, 1], (2, 20))
MATRIX = RNG.normal(size=(4, 2)).astype(np.float32)
RECORD = {"early": MATRIX[:, :1], "subspace": MATRIX, "color": -MATRIX, "magnification": MATRIX[:2]}
ARRAYS = {
    "matrix.npy": MATRIX,
    "stack.npy": np.stack([MATRIX, MATRIX[::-1]]),
    "record.npy": np.array((*RECORD.values(),), [(n, "f4", m.shape) for n, m in RECORD.items()]),
}
PRIORS = {"image_prior": 0.6, "risk_prior": 0.1, "up": 0.5, "down": 0.2}

# The kind, its manifest fields, its inputs, and the tolerance of the mean difference. For images it
# is in gray levels: libraries round differently, and Pillow's box filter uses no partial pixels.
CASES = [
    ("resize", {"width": 64, "height": 48}, [TISSUE], 0.6),
    ("resize", {"width": 50, "height": 50, "method": "area"}, [TISSUE], 0.6),
    ("pillow_resize", {"width": 64, "height": 48}, [TISSUE], 0),
    ("tile_grid", {"size": 64, "most": 2}, [TISSUE], 3),
    ("tiles", {}, [TISSUE[:50, :50], TISSUE, MASK], 0),
    ("tissue_mask", {}, [TISSUE], 0),
    ("macenko", {}, [TISSUE, MASK], 0.5),
    ("macenko", {}, [TISSUE // 4 + 190, MASK], 0.5),
    ("breast", {}, [BREAST], 0),
    ("stretch", {}, [GRAYSCALE // 2], 0.1),
    ("gaussian", {"sigma": 1.5}, [GRAYSCALE], 0.3),
    ("median", {"radius": 2}, [GRAYSCALE], 0),
    ("clahe", {}, [create_grayscale_texture(224)], 12),  # scikit-image also stretches the result
    *(
        ("morphology", {"operation": name, "radius": 2, "footprint": shape}, [GRAYSCALE], 0)
        for name in ("erode", "dilate", "opening", "closing", "gradient", "top_hat")
        for shape in ("disk", "square")
    ),
    (
        "lbp_histogram",
        {"radii": (1.0, 2.0), "cells": 5, "method": "nri_uniform"},
        [GRAYSCALE],
        2e-3,
    ),
    ("odd_size", {"least": 10, "most": 50}, [GRAYSCALE], 0),
    ("color_statistics", {}, [TISSUE], 1e-4),
    ("select", {"columns": (1,)}, [P], 0),
    (
        "recode",
        {"categories": ((0, (3.0, 1.0)),), "missing": -999.0},
        [np.array([[1, 5], [3, 7]])],
        0,
    ),
    ("join", {}, [P, Q], 0),
    ("distance", {"file": "matrix.npy"}, [P.astype(np.float32)], 1e-5),
    ("distance", {"file": "stack.npy"}, [P.astype(np.float32)], 1e-5),
    ("histology_distance", {"file": "record.npy"}, [P.astype(np.float32), list(Q)], 1e-5),
    ("estimate", {"file": "matrix.npy", "logs": 1}, [P[:, :1], Q], 1e-6),
    ("fuse", {"rule": "logistic", "weights": (1.0, 0.5), "floor": 0.1}, [P, Q], 1e-9),
    ("fuse", {"rule": "entropy_f1", "f1": ((0.9, 0.8), (0.6, 0.7))}, [P, Q], 1e-9),
    ("fuse", {"rule": "product"}, [None, Q], 1e-9),
    ("sinkhorn", PRIORS, [P, Q], 1e-4),
    ("sinkhorn", PRIORS, [None, Q], 0),
]


@pytest.fixture(params=[ReferenceBackend, OptimizedBackend])
def backend(request):
    return request.param(thread_count=1)


@pytest.mark.parametrize(("kind", "fields", "inputs", "tolerance"), CASES)
def test_baseline_stage_matches_runtime(tmp_path, backend, kind, fields, inputs, tolerance):
    input_names = list("abc"[: len(inputs)])
    output_names = ["out", "mask"] if kind == "tissue_mask" else ["out"]
    stage = msgspec.convert(
        {"kind": kind, "inputs": input_names, "outputs": output_names, **fields}, AnyStage
    )
    spec = create_stage_spec(stage, tmp_path)
    array = ARRAYS[fields.get("file", "matrix.npy")]
    np.save(array_path := Path(f"{spec.path_stem}.npy"), array)
    context = BuildContext(RuntimeOptions(1), lambda name: array_path.read_bytes())
    expected = stage.build(context)(*inputs)
    actual = STAGE_BUILDERS[kind](spec, backend)(*inputs)
    if kind == "tissue_mask":
        expected, expected_mask = expected
        actual, actual_mask = actual
        assert np.array_equal(actual_mask > 0, expected_mask > 0)
    assert actual.shape == expected.shape
    assert np.abs(expected.astype(float) - actual).mean() <= tolerance


def test_every_stage_kind_has_baseline():
    kinds = {stage_class.__struct_config__.tag for stage_class in typing.get_args(AnyStage)}
    assert kinds == STAGE_BUILDERS.keys(), "add the kind to bcsdk_bench/baselines/stages.py"
    # test_peers.py covers the members, which need trained models. Baselines skip the stain check.
    assert {case[0] for case in CASES} == kinds - {"network", "forest", "odd_stain"}


def write_dicom(path, pixels, photometric="MONOCHROME2", compressed=False, **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID = SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, 12)
    if compressed:
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG2000", no_jp2=True)
        dataset.PixelData = encapsulate([stream.getvalue()])
        dataset.update({"BitsStored": 16, "HighBit": 15})
        dataset.file_meta.TransferSyntaxUID = JPEG2000Lossless
    dataset.update(attributes)
    dataset.save_as(path, enforce_file_format=True)


def test_baseline_decoding_matches_runtime(tmp_path, backend):
    pixels = create_grayscale_texture(96, np.uint16)
    Image.fromarray(TISSUE).save(tmp_path / "color.png")
    Image.fromarray(pixels).save(tmp_path / "16-bit.png")
    write_dicom(tmp_path / "uncompressed.dcm", pixels >> 4)
    write_dicom(tmp_path / "compressed.dcm", pixels >> 4, compressed=True)
    window = {"WindowCenter": 2000, "WindowWidth": 1500, "VOILUTFunction": "SIGMOID"}
    write_dicom(tmp_path / "window.dcm", pixels >> 4, "MONOCHROME1", **window)
    for path in tmp_path.iterdir():
        expected = bcsdk.read_image(path)[5:45, 10:40]
        actual = read_pixels(backend, str(path), (10, 5, 30, 40), expected.ndim == 3)
        assert np.abs(expected / (257 if expected.itemsize == 2 else 1) - actual).max() <= 1, path


def test_baselines_import_neither_bcsdk_nor_unused_libraries():
    script = """
import sys
from bcsdk_bench.baselines import optimized_backend, pipeline, reference_backend
assert not {"bcsdk", "bcsdk_kernels", "bcsdk_export", "torch", "cv2"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
