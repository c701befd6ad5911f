"""The PNG decoder, compared with libpng."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bcsdk.errors import InputError
from bcsdk.images import read_image
from support.images import encode_image, make_noise, normalize_pixels


def encode_png(header, rows, chunk_bytes=1 << 30, **chunks):
    parts = {"IHDR": struct.pack(">IIBBBBB", *header, 0, 0, 0), **chunks}
    typed_chunks = [name.encode() + body for name, body in parts.items()]
    data = zlib.compress(rows)
    typed_chunks += [
        b"IDAT" + data[offset : offset + chunk_bytes] for offset in range(0, len(data), chunk_bytes)
    ]
    typed_chunks.append(b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4) for body in typed_chunks
    )


def decode_with_libpng(data):
    """Return RGB in [0, 1], composited over white."""
    pixels = normalize_pixels(
        np.atleast_3d(cv2.imdecode(np.frombuffer(data, "B"), cv2.IMREAD_UNCHANGED))
    )
    alpha = pixels[..., 3:] if pixels.shape[2] == 4 else 1
    return pixels[..., 2::-1] * alpha + 1 - alpha


def assert_matches_reference(pixels, expected, name=""):
    error = np.abs(np.atleast_3d(normalize_pixels(pixels)) - expected).max()
    assert error <= 0.501 / np.iinfo(pixels.dtype).max, name
    assert pixels.flags.c_contiguous and pixels.flags.writeable


PIXEL_FORMATS = [(0, 1, bit_depth) for bit_depth in (1, 2, 4, 8, 16)] + [
    (3, 1, bit_depth) for bit_depth in (1, 2, 4, 8)
]
PIXEL_FORMATS += [
    (color_type, channel_count, bit_depth)
    for color_type, channel_count in [(2, 3), (4, 2), (6, 4)]
    for bit_depth in (8, 16)
]


@pytest.mark.parametrize(("color_type", "channel_count", "bit_depth"), PIXEL_FORMATS)
@given(width=st.integers(1, 70), height=st.integers(1, 70), seed=st.integers(0, 99))
def test_every_pixel_format_and_filter_matches_libpng(
    color_type, channel_count, bit_depth, width, height, seed
):
    rows = make_noise((height, 1 + (width * channel_count * bit_depth + 7) // 8), seed=seed)
    rows[:, 0] %= 5
    palette = (
        {"PLTE": make_noise(3 << bit_depth).tobytes(), "tRNS": b"\x80\0"} if color_type == 3 else {}
    )
    data = encode_png((width, height, bit_depth, color_type), rows.tobytes(), **palette)
    assert_matches_reference(read_image(data), decode_with_libpng(data))


def test_pngsuite_matches_libpng(real_data, capfd):
    paths = sorted((real_data / "pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        expected = decode_with_libpng(path.read_bytes())
        capfd.readouterr()  # discard libpng's warnings
        with Image.open(path) as image:
            # OpenCV ignores the transparent color of a grayscale image.
            if image.mode in ("L", "I;16") and "transparency" in image.info:
                key = image.info["transparency"] / (2 ** path.read_bytes()[24] - 1)
                expected[np.isclose(expected, key)] = 1
        assert_matches_reference(read_image(path), expected, path.name)


@pytest.mark.parametrize(("color_type", "channel_count"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sizes_around_vector_width_match_libpng(isa, color_type, channel_count):
    for size in range(1, 36):
        rows = make_noise((size, 1 + (36 - size) * channel_count), seed=size)
        rows[:, 0] %= 5
        data = encode_png((36 - size, size, 8, color_type), rows.tobytes())
        assert_matches_reference(read_image(data), decode_with_libpng(data))


@pytest.mark.parametrize("max_value", [0, 3, 255])
@pytest.mark.parametrize("chunk_bytes", [7, 8192, 1 << 30])
def test_output_is_independent_of_chunk_size(max_value, chunk_bytes):
    rows = make_noise((200, 1 + 700)) & max_value
    rows[:, 0] %= 5
    data = encode_png((700, 200, 8, 0), rows.tobytes(), chunk_bytes)
    assert_matches_reference(read_image(data), decode_with_libpng(data))


@pytest.mark.parametrize("max_value", [3, 255])
def test_paeth_filter_matches_libpng(isa, max_value):
    rows = make_noise((500, 2001), max_value)
    rows[:, 0] = 4
    data = encode_png((2000, 500, 8, 0), rows.tobytes())
    assert_matches_reference(read_image(data), decode_with_libpng(data))


def test_smooth_image_round_trips():
    pixels = cv2.GaussianBlur(make_noise((460, 700, 3)), (0, 0), 2)
    np.testing.assert_array_equal(read_image(encode_image(pixels, "PNG")), pixels)


def test_transparent_color_becomes_white():
    data = encode_png((4, 1, 2, 0), bytes([0, 0b00_01_10_11]), tRNS=b"\0\1")
    assert read_image(data).tolist() == [[0, 255, 170, 255]]


def test_corruption_of_any_byte_raises():
    data = encode_image(make_noise((6, 5, 3)), "PNG")
    for offset in range(len(data) - 12):
        with pytest.raises(InputError):
            read_image(data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode_png((2, 2, 8, 0), bytes(3)), "does not match its dimensions"),
        (encode_png((2, 2, 8, 0), bytes(10**7)), "does not match its dimensions"),
        (encode_png((2, 1, 8, 0), b"\5ab"), "unknown filter"),
        (encode_png((2, 1, 8, 3), b"\0\0\1", PLTE=b"abc"), "outside the palette"),
        (encode_png((2, 1, 3, 0), b"\0\0"), "invalid header"),
        (encode_png((0, 1, 8, 0), b"\0"), "no pixels"),
        (encode_png((2, 1, 8, 0), b"\0ab", acTL=struct.pack(">II", 2, 0)), "animated"),
        (encode_png((10**5, 10**5, 8, 2), b""), "100000x100000, over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_png_raises(data, cause):
    with pytest.raises(InputError, match=cause):
        read_image(data)
