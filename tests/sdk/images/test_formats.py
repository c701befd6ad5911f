"""JPEG, TIFF, BMP and Netpbm, and behavior common to all formats but DICOM."""

import io
import struct

import cv2
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps

from bcsdk.errors import InputError
from bcsdk.images import read_image, read_picture
from support.images import encode_image, make_linear_profile, make_noise, normalize_pixels

GRAYSCALE, RGB = make_noise(), make_noise((24, 31, 3))


def encode_tiff(*pages, **options):
    if options.get("compression") in ("lzw", "packbits") or "bitspersample" in options:
        pytest.importorskip("imagecodecs")
    with tifffile.TiffWriter(
        file := io.BytesIO(),
        byteorder=options.pop("byteorder", "<"),
        bigtiff=options.pop("bigtiff", False),
    ) as writer:
        for page in pages:
            writer.write(page, **options)
    return file.getvalue()


def assert_pixels_equal(pixels, expected):
    assert_array_equal(pixels, expected, strict=True)
    assert pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize("pixels", [GRAYSCALE, RGB], ids=["grayscale", "rgb"])
@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "BMP", "PPM"])
def test_lossless_formats_are_exact(format_name, pixels):
    assert_pixels_equal(read_image(encode_image(pixels, format_name)), pixels)


@pytest.mark.parametrize("pixels", [GRAYSCALE, RGB], ids=["grayscale", "rgb"])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
def test_16_bit_formats_are_exact(suffix, pixels):
    pixels_16_bit = pixels * np.uint16(257)
    data = cv2.imencode(
        suffix, pixels_16_bit[..., ::-1] if pixels_16_bit.ndim == 3 else pixels_16_bit
    )[1].tobytes()
    assert_pixels_equal(read_image(data), pixels_16_bit)


@pytest.mark.parametrize("mode", ["1", "P"])
@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "BMP"])
def test_bilevel_and_palette_match_pillow(format_name, mode):
    image = Image.fromarray(RGB).convert(mode)
    expected = np.asarray(image.convert("L" if mode == "1" else "RGB"))
    assert_pixels_equal(read_image(encode_image(image, format_name)), expected)


@pytest.mark.parametrize("is_top_down", [False, True])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_uncompressed_bmp_of_several_bands_matches_pillow(mode, is_top_down):
    image = Image.fromarray(make_noise((300, 301, 3))).convert(mode)
    data = bytearray(encode_image(image, "BMP"))
    if is_top_down:
        struct.pack_into("<i", data, 22, -300)
    expected = Image.open(io.BytesIO(data)).convert("L" if mode == "L" else "RGB")
    assert_pixels_equal(read_image(data), np.asarray(expected))
    with pytest.raises(InputError, match="truncated"):
        read_image(data[:-4])


@pytest.mark.parametrize("channel_count", [2, 4])
@pytest.mark.parametrize(
    ("format_name", "options"), [("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})]
)
def test_alpha_is_composited_over_white(format_name, options, channel_count):
    image = Image.fromarray(make_noise((24, 31, channel_count)))
    white = Image.new("RGBA", image.size, "white")
    expected = Image.alpha_composite(white, image.convert("RGBA")).convert(image.mode[:-1])
    assert_allclose(read_image(encode_image(image, format_name, **options)), expected, atol=1)


@pytest.mark.parametrize("format_name", ["JPEG", "TIFF"])
def test_cmyk_matches_pillow(format_name):
    data = encode_image(Image.fromarray(make_noise((24, 31, 4)), "CMYK"), format_name)
    assert_allclose(read_image(data), Image.open(io.BytesIO(data)).convert("RGB"), atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied(format_name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(RGB, format_name, exif=exif)
    assert_pixels_equal(
        read_image(data), np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    )


def test_unreadable_exif_is_ignored():
    data = encode_image(RGB, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff")
    assert_pixels_equal(read_image(data), read_image(encode_image(RGB, "JPEG")))


@pytest.mark.parametrize("pixels", [GRAYSCALE, RGB], ids=["grayscale", "rgb"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_jpeg_matches_pillow(pixels, options):
    data = encode_image(pixels, "JPEG", **options)
    assert_pixels_equal(read_image(data), np.asarray(Image.open(io.BytesIO(data))))


def test_jpeg_zeroed_scan_header_is_accepted():
    data = encode_image(RGB, "JPEG")
    zeroed = data.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1)
    assert zeroed != data
    assert_pixels_equal(read_image(zeroed), read_image(data))


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("padding", [b"\0", bytes(40), b"\xff\xff"], ids=len)
@pytest.mark.parametrize(
    "marker", [b"\xff\xdb", b"\xff\xc4", b"\xff\xda", b"\xff\xd9"], ids=bytes.hex
)
def test_jpeg_padding_before_marker_is_ignored(marker, padding, is_progressive):
    data = encode_image(RGB, "JPEG", progressive=is_progressive)
    assert_pixels_equal(read_image(data.replace(marker, padding + marker)), read_image(data))


def test_jfif_version_is_ignored():
    data = encode_image(RGB, "JPEG")
    assert b"JFIF\0\1" in data
    assert_pixels_equal(read_image(data.replace(b"JFIF\0\1", b"JFIF\0\2")), read_image(data))


@pytest.mark.parametrize("is_lossless", [False, True])
def test_webp_matches_opencv(is_lossless):
    data = encode_image(RGB, "WEBP", lossless=is_lossless)
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert_pixels_equal(read_image(data), expected)


@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_only_profile_far_from_srgb_is_applied(format_name):
    def decode_with_profile(profile):
        return read_image(encode_image(RGB, format_name, icc_profile=profile))

    stored = decode_with_profile(b"")
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for ignored in (srgb_profile, make_linear_profile()[:140], make_linear_profile("gray")):
        assert_pixels_equal(decode_with_profile(ignored), stored)
    assert_allclose(decode_with_profile(make_linear_profile()), encode_srgb(stored), atol=2)


def test_grayscale_profile_is_applied():
    data = encode_image(GRAYSCALE | 16, "PNG", icc_profile=make_linear_profile("gray"))
    assert_allclose(read_image(data), encode_srgb(GRAYSCALE | 16), atol=2)


def encode_srgb(linear):
    """Apply the transfer function of IEC 61966-2-1 to 8-bit levels."""
    linear = linear / 255
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("format_name", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})]
)
def test_alpha_can_be_composited_over_black(format_name, options):
    image = Image.fromarray(make_noise((24, 31, 4)))
    (exif := Image.Exif())[274] = 3
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.rotate(180))
    actual = read_picture(encode_image(image, format_name, exif=exif, **options))
    assert_allclose(actual.composite_over_black(), expected.convert("RGB"), atol=1)


def test_jpeg_with_missing_data_raises():
    data = encode_image(make_noise((64, 64, 3)), "JPEG")
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_image(data[: len(data) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("bit_depth", [6, 12, 16])
def test_lossless_jpeg_is_scaled_to_full_range(bit_depth):
    imagecodecs = pytest.importorskip("imagecodecs")
    pixels = make_noise(max_value=2**bit_depth - 1)
    data = imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bit_depth)
    assert_allclose(normalize_pixels(read_image(data)), pixels / (2**bit_depth - 1), atol=0.002)


LAYOUTS = [
    {},
    {"rowsperstrip": 5},
    {"byteorder": ">"},
    {"bigtiff": True},
    {"tile": (16, 16)},
    {"compression": "zlib", "predictor": True},
    {"compression": "lzw", "byteorder": ">"},
    {"compression": "lzw", "byteorder": ">", "predictor": True, "rowsperstrip": 5},
    {"compression": "lzw", "predictor": True, "tile": (16, 16)},
    {"compression": "zlib", "tile": (16, 48)},
    {"compression": "packbits"},
]


@pytest.mark.parametrize("max_value", [255, 65535])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
class TestTiffLayouts:
    def test_grayscale_is_exact(self, layout, max_value):
        assert_pixels_equal(
            read_image(encode_tiff(make_noise(max_value=max_value), **layout)),
            make_noise(max_value=max_value),
        )

    def test_white_is_zero_is_inverted(self, layout, max_value):
        data = encode_tiff(make_noise(max_value=max_value), photometric="miniswhite", **layout)
        assert_pixels_equal(read_image(data), max_value - make_noise(max_value=max_value))

    def test_rgb_is_exact(self, layout, max_value):
        pixels = make_noise((24, 31, 3), max_value)
        assert_pixels_equal(read_image(encode_tiff(pixels, **layout)), pixels)

    def test_planes_are_interleaved(self, layout, max_value):
        planes = make_noise((3, 24, 31), max_value)
        data = encode_tiff(planes, photometric="rgb", planarconfig="separate", **layout)
        is_truncated_to_8_bits = layout.get("compression") == "packbits"
        expected = normalize_pixels(np.dstack(planes))
        assert_allclose(
            normalize_pixels(read_image(data)),
            expected,
            atol=1 / 255 if is_truncated_to_8_bits else 0,
        )

    def test_premultiplied_alpha_is_composited(self, layout, max_value):
        pixels = np.sort(make_noise((24, 31, 4), max_value), axis=2)
        data = encode_tiff(pixels, photometric="rgb", extrasamples=["assocalpha"], **layout)
        assert_allclose(read_image(data), pixels[..., :3] + (max_value - pixels[..., 3:]), atol=1)

    @pytest.mark.parametrize("orientation", [3, 6, 7])
    def test_orientation_is_applied(self, layout, max_value, orientation):
        pixels = make_noise(max_value=max_value)
        expected = {3: np.rot90(pixels, 2), 6: np.rot90(pixels, -1), 7: np.rot90(pixels, 2).T}
        data = encode_tiff(pixels, extratags=[(274, "H", 1, orientation)], **layout)
        assert_pixels_equal(read_image(data), expected[orientation])


@pytest.mark.parametrize("bit_depth", [2, 4, 10, 12, 14])
def test_tiff_packed_samples_are_scaled_to_full_range(bit_depth):
    pixels = make_noise((24, 32), 2**bit_depth - 1)
    data = encode_tiff(pixels, bitspersample=bit_depth)
    assert_allclose(normalize_pixels(read_image(data)), pixels / (2**bit_depth - 1), atol=1e-5)


def encode_directories(*directories, bigtiff=False):
    """Encode (pixels, options) pairs."""
    with tifffile.TiffWriter(file := io.BytesIO(), bigtiff=bigtiff) as writer:
        for pixels, options in directories:
            writer.write(pixels, **options)
    return file.getvalue()


@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("max_value", [255, 65535])
@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16)}, {"compression": "packbits"}], ids=str)
def test_tiff_thumbnail_is_ignored(layout, max_value, bigtiff):
    pixels = make_noise((24, 31, 3), max_value)
    thumbnail = RGB[::4, ::4]
    for directories in (
        [(pixels, layout), (thumbnail, {"subfiletype": 1})],
        [(pixels, layout), (thumbnail, layout | {"subfiletype": 1})],
        [(pixels, layout | {"subifds": 1}), (thumbnail, {"subfiletype": 1})],
        [(thumbnail, {"subfiletype": 1}), (pixels, layout)],
        [(thumbnail, {}), (pixels, layout)],
        [(thumbnail, {"subfiletype": 1, "subifds": 1}), (pixels, layout)],
    ):
        assert_pixels_equal(read_image(encode_directories(*directories, bigtiff=bigtiff)), pixels)


def test_tiff_truncated_after_thumbnail_raises():
    data = encode_directories((RGB[::4, ::4], {"subfiletype": 1}), (RGB, {}))
    with pytest.raises(InputError, match="only its thumbnail"):
        read_image(data[: tifffile.TiffFile(io.BytesIO(data)).pages[1].offset])


@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16)}], ids=str)
@pytest.mark.parametrize("steps", [(2,), (2, 4), (4, 8)], ids=str)
def test_tiff_pyramid_in_subifds_is_a_slide(steps, layout, bigtiff):
    levels = [(RGB[::step, ::step], layout | {"subfiletype": 1}) for step in steps]
    data = encode_directories((RGB, layout | {"subifds": len(steps)}), *levels, bigtiff=bigtiff)
    with pytest.raises(InputError, match="whole-slide"):
        read_image(data)


def test_tiff_stack_under_one_directory_raises():
    def encode_planes(planes, **options):
        tifffile.imwrite(file := io.BytesIO(), planes, **options)
        return file.getvalue()

    stack = make_noise((5, 16, 16))
    for options in (
        {"imagej": True, "truncate": True},
        {"truncate": True},
        {"volumetric": True, "tile": (16, 16)},
    ):
        with pytest.raises(InputError, match="stack of several planes"):
            read_image(encode_planes(stack, **options))
    assert_pixels_equal(read_image(encode_planes(stack[0], imagej=True)), stack[0])


@pytest.mark.parametrize("max_value", [0, 1, 15, 255])
def test_tiff_lzw_with_full_code_table_is_exact(max_value):
    pixels = make_noise((300, 301, 3)) & max_value
    for tags in ({278: 300}, {278: 7, 317: 2}):  # RowsPerStrip and Predictor
        data = encode_image(pixels, "TIFF", compression="tiff_lzw", tiffinfo=tags)
        assert_pixels_equal(read_image(data), pixels)


@pytest.mark.parametrize("max_value", [255, 65535])
@pytest.mark.parametrize("compression", ["zlib", "lzw"])
def test_corrupt_compressed_tiff_raises(compression, max_value):
    data = bytearray(
        encode_tiff(make_noise((64, 64), max_value), compression=compression, rowsperstrip=4)
    )
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(600)
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_image(data)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P5 3 1 15\n\0\5\x0f", [[0, 85, 255]]),
        (b"P5\n# a comment\n2 1\n1023\n\x03\xff\x01\x55", [[65535, 21845]]),
        (b"P2\r\n2 2\r\n100\r\n0 20\r\n40 100\r\n", [[0, 51], [102, 255]]),
        (b"P3 1 1 255 1 2 3", [[[1, 2, 3]]]),
    ],
)
def test_netpbm_is_scaled_by_maxval(data, expected):
    assert read_image(data).tolist() == expected


def enlarge_dimensions(data, offset, layout):
    return (
        data[:offset] + struct.pack(layout, 60000, 60000) + data[offset + struct.calcsize(layout) :]
    )


JPEG = encode_image(RGB, "JPEG")
INVALID_FILES = {
    "multi-page": [encode_tiff(GRAYSCALE, GRAYSCALE)],
    "whole-slide": [encode_tiff(RGB, RGB[::2, ::2], tile=(16, 16))],
    "animated WebP": [
        encode_image(RGB, "WEBP", save_all=True, append_images=[Image.fromarray(~RGB)])
    ],
    "floating-point": [encode_tiff(GRAYSCALE.astype(np.float32))],
    "16 bits, compression 34925": [encode_tiff(make_noise(max_value=65535), compression="lzma")],
    "16-bit signed": [encode_tiff(GRAYSCALE.astype(np.int16))],
    "32-bit integer": [encode_tiff(GRAYSCALE.astype(np.uint32))],
    "outside 0 to maxval=15": [b"P5 1 1 15\n\x10", b"P2 1 1 15 -1"],
    "does not match its dimensions": [b"P2 2 1 15 1", b"P2 2 1 15 1 x"],
    "60000x60000, over the limit": [
        b"P5 60000 60000 255\n",
        enlarge_dimensions(encode_image(RGB, "BMP"), 18, "<II"),
        enlarge_dimensions(JPEG, JPEG.index(b"\xff\xc0") + 5, ">HH"),
        encode_tiff(GRAYSCALE)
        .replace(b"\1\0\0\0\x1f\0", b"\1\0\0\0`\xea")
        .replace(b"\0\x18\0", b"\0`\xea"),
    ],
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_raises(cause):
    for data in INVALID_FILES[cause]:
        with pytest.raises(InputError, match=cause):
            read_image(data)
