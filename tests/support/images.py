"""Synthetic pixel arrays, image files and DICOM datasets."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

PATIENT_NAME = "Zebedee"


def make_noise(shape=(24, 31), max_value=255, seed=0):
    """Return uniform integers in [0, max_value], as uint8 or uint16."""
    dtype = np.uint8 if max_value < 256 else np.uint16
    return np.random.default_rng(seed).integers(0, max_value, shape, dtype, endpoint=True)


def normalize_pixels(pixels):
    """Scale the dtype's range to [0, 1]."""
    return pixels / np.iinfo(pixels.dtype).max


def encode_image(image, format_name, **options):
    """Encode an array or a Pillow image with Pillow."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format_name, **options)
    return file.getvalue()


def make_linear_profile(color_space="rgb"):
    """Return an ICC profile with gamma 1, and with sRGB's primaries unless it is "gray"."""
    import imagecodecs

    primaries = [0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1] if color_space == "rgb" else None
    return imagecodecs.cms_profile(
        color_space, whitepoint=[0.3127, 0.329, 1], primaries=primaries, gamma=1.0
    )


def make_dicom_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def make_dicom_dataset(pixels, syntax=uid.ExplicitVRLittleEndian, frame=None, **attributes):
    """Return a mammogram of `pixels`, or of their compressed `frame`. None omits an attribute."""
    is_color = pixels.ndim == 3
    bits_stored = attributes.get("BitsStored", 8 * pixels.itemsize)
    defaults = {
        "SOPClassUID": uid.DigitalMammographyXRayImageStorageForPresentation,
        "SOPInstanceUID": "2.25.1",
        "Modality": "MG",
        "PatientName": PATIENT_NAME,
        "PatientID": PATIENT_NAME,
        "Rows": pixels.shape[0],
        "Columns": pixels.shape[1],
        "SamplesPerPixel": 3 if is_color else 1,
        "PlanarConfiguration": 0 if is_color else None,
        "PhotometricInterpretation": "RGB" if is_color else "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": bits_stored,
        "HighBit": bits_stored - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes() if frame is None else encaps.encapsulate([bytes(frame)]),
    }
    dataset = make_dicom_item(
        **{key: value for key, value in (defaults | attributes).items() if value is not None}
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def encode_dataset(dataset):
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_dicom(pixels, *args, **attributes):
    """Return the file for `make_dicom_dataset(pixels, *args, **attributes)`."""
    return encode_dataset(make_dicom_dataset(pixels, *args, **attributes))


def encode_jpeg_ls_dicom(pixels, **attributes):
    """Return a lossless JPEG-LS file. pydicom has no encoder for it without pyjpegls."""
    import imagecodecs

    return encode_dicom(pixels, uid.JPEGLSLossless, imagecodecs.jpegls_encode(pixels), **attributes)


def run_dcmtk(directory, data, program, *options):
    """Return the output file of a DCMTK program for the input file `data`."""
    if not shutil.which(program):
        pytest.skip("DCMTK is not installed")
    (directory / "in").write_bytes(data)
    subprocess.run([program, "-q", *options, directory / "in", directory / "out"], check=True)
    return (directory / "out").read_bytes()
