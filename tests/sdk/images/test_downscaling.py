"""Decoding at 1/2**n scale."""

import io
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from bcsdk import InputError
from bcsdk.bundle.input_spec import ImageInput
from bcsdk.engines.base import RuntimeOptions
from bcsdk.images import Reduction, read_picture
from bcsdk.inputs.batch import ImageReference
from bcsdk.runtime.early_exit.downscaling import DownscaledDecoder
from bcsdk.stages import BreastCrop, BuildContext, Gaussian, Join, Resize, SizeOutlier
from bcsdk_export.synthetic import generate_breast, stained_tissue
from support.images import encode_dicom, encode_image

MAX_LEVELS = {"jpeg": 3, "jpeg2000": 5}


def encode_jpeg2000_dicom(pixels, bit_depth, **options):
    imagecodecs = pytest.importorskip("imagecodecs")
    frame = imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", bitspersample=bit_depth, **options)
    window = {"WindowCenter": pixels.mean(), "WindowWidth": 2**bit_depth}
    return encode_dicom(pixels, uid.JPEG2000Lossless, frame, BitsStored=bit_depth, **window)


@pytest.mark.parametrize(("min_side", "levels"), [(200, 0), (99, 1), (49, 2), (4, 3)])
def test_downscaled_jpeg_matches_pillow_draft(min_side, levels):
    data = encode_image(stained_tissue(301, 199, 0), "JPEG", subsampling=0)
    image = read_picture(data, Reduction(min_side, MAX_LEVELS))
    reference = Image.open(io.BytesIO(data))
    reference.draft("RGB", (301 >> levels, 199 >> levels))
    assert image.downscale_levels == levels
    np.testing.assert_allclose(image.pixels, np.asarray(reference, int), atol=2)
    assert read_picture(data, Reduction(min_side, {"jpeg2000": 5})).downscale_levels == 0


@pytest.mark.parametrize("shape", [(256, 320), (257, 321), (263, 311)])
@pytest.mark.parametrize(("bit_depth", "dtype"), [(8, "u1"), (12, "u2"), (12, "i2"), (16, "u2")])
def test_downscaled_jpeg2000_matches_subsampled_image(shape, bit_depth, dtype):
    smooth = cv2.GaussianBlur(generate_breast(*shape[::-1], 0) / 256, (0, 0), 12)
    data = encode_jpeg2000_dicom(
        ((smooth - (0.5 if dtype == "i2" else 0)) * 2**bit_depth).astype(dtype),
        bit_depth,
        resolutions=4,
    )
    full = read_picture(data).pixels
    for min_side, levels in ((128, 1), (40, 2), (4, 3)):  # the stream has no fourth level
        image = read_picture(data, Reduction(min_side, MAX_LEVELS))
        assert (image.codec, image.downscale_levels) == ("jpeg2000", levels)
        sampled = full[:: 1 << levels, :: 1 << levels].astype(int)
        np.testing.assert_allclose(image.pixels, sampled, atol=np.iinfo(full.dtype).max / 60)


@pytest.mark.parametrize("min_side", [200, 100, 20])
def test_htj2k_is_independent_of_codecs_extra(min_side, monkeypatch):
    pixels = generate_breast(263, 311, 0) * np.uint16(13)
    frame = pytest.importorskip("imagecodecs").htj2k_encode(pixels, reversible=True)
    data = encode_dicom(pixels, uid.HTJ2KLossless, frame)
    actual = read_picture(data, Reduction(min_side, MAX_LEVELS))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert (
        actual.compute_hash() == read_picture(data, Reduction(min_side, MAX_LEVELS)).compute_hash()
    )


def test_truncated_file_raises_when_downscaled():
    pixels = generate_breast(256, 256, 0)
    frame = encode_image(pixels, "JPEG2000", no_jp2=True)
    for data in (
        encode_image(pixels, "JPEG")[:-400],
        encode_dicom(pixels, uid.JPEG2000Lossless, frame[:-400]),
    ):
        with pytest.raises(InputError, match="truncated"):
            read_picture(data, Reduction(32, MAX_LEVELS))


def create_decoder(*leading_stages):
    stages = [
        SizeOutlier(inputs=("image",), outputs=("size",), min_side=900, max_side=1100),
        *leading_stages,
        Resize(inputs=(leading_stages[-1].name,), outputs=("small",), width=64, height=64),
        Join(inputs=("small", "size"), outputs=("all",)),
    ]
    context = BuildContext(RuntimeOptions(1), {}.__getitem__)
    spec = ImageInput(subject="mammogram", color=False)
    return DownscaledDecoder(stages, ["all"], lambda stage: stage.build(context), spec, MAX_LEVELS)


def test_narrow_breast_is_decoded_again_at_larger_scale():
    wide, narrow = (
        generate_breast(1024, 1024, 0),
        np.pad(generate_breast(256, 1024, 0), ((0, 0), (0, 768))),
    )
    decoder = create_decoder(BreastCrop(inputs=("image",), outputs=("breast",)))
    results = [
        decoder.decode_and_prepare(ImageReference(encode_image(pixels, "JPEG")))
        for pixels in (wide, narrow)
    ]
    assert [image.downscale_levels for _, image in results] == [2, 1]
    assert all(values["size"] <= 0 for values, _ in results)


def test_boxes_and_pixel_sized_filters_disable_downscaling():
    data = encode_image(generate_breast(1024, 1024, 0), "JPEG")
    decoder = create_decoder(BreastCrop(inputs=("image",), outputs=("breast",)))
    assert (
        decoder.decode_and_prepare(ImageReference(data, (0, 0, 900, 900)))[1].downscale_levels == 0
    )
    filtering_decoder = create_decoder(Gaussian(inputs=("image",), outputs=("smooth",), sigma=2))
    assert filtering_decoder.decode_and_prepare(ImageReference(data))[1].downscale_levels == 0
