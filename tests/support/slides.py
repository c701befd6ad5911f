"""Small synthetic slides in each scanner's format, and a bundle that takes them.

The bundle's probability follows a tile's color, so a slide is drawn as a map with one character per
tile: "." is glass, "b" is benign tissue, and "M" is malignant tissue.
"""

import csv
import io
import struct

import cv2
import numpy as np
import tifffile
from PIL import Image
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset

from bcsdk.bundle.input_spec import ImageInput, InputSpec
from support.bundles import write_image_bundle

MPP = 1.0
TILE_SIZE = 32
STORED_TILE_SIDE = 64
PATIENT_NAME = "Doe^Jane"
LABEL_COLOR = 0, 255, 0  # which the bundle would classify, if it were read
COLORS = {".": (242, 242, 242), "b": (90, 80, 190), "M": (220, 90, 130), "?": (138, 98, 158)}

# 64 tiles of tissue, with a region of 3 by 2 malignant tiles and a stray one.
TUMOR_MAP = """
    ............
    ............
    ..bbbbbbbb..
    ..bMMMbbbb..
    ..bMMMbbbb..
    ..bbbbbbbb..
    ..bbbbbbbb..
    ..bbbbbbMb..
    ..bbbbbbbb..
    ..bbbbbbbb..
    ............
    ............
"""
NORMAL_MAP = TUMOR_MAP.replace("M", "b")


def write_slide_bundle(path, *, tile_size=TILE_SIZE, mpp=MPP, **changes):
    spec = ImageInput(subject="histology", color=True, mpp=mpp, tile_size=tile_size)
    return write_image_bundle(path, **{"inputs": InputSpec(spec)} | changes)


def draw_slide(tile_map, scale=1, colors=COLORS):
    """Return the pixels of `tile_map`, at `scale` times the bundle's resolution."""
    cells = np.array([list(line) for line in tile_map.split()])
    pixels = np.array([[colors[cell] for cell in row] for row in cells], np.int16)
    pixels, is_tissue = (a.repeat(8, axis=0).repeat(8, axis=1) for a in (pixels, cells != "."))
    pixels += (
        np.random.default_rng(0).integers(-25, 26, (*is_tissue.shape, 1)) * is_tissue[..., None]
    )
    size = [round(count * TILE_SIZE * scale) for count in cells.shape[::-1]]
    return cv2.resize(pixels.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)


def list_positions(tile_map, characters, side=TILE_SIZE):
    """Return the level-0 x and y of the tiles that are one of `characters`, in row-major order."""
    return [
        (column * side, row * side)
        for row, line in enumerate(tile_map.split())
        for column, cell in enumerate(line)
        if cell in characters
    ]


def read_tiles(directory):
    """Return the rows of tiles.csv by their level-0 x and y."""
    with open(directory / "tiles.csv", newline="") as file:
        return {(int(row["minx"]), int(row["miny"])): row for row in csv.DictReader(file)}


def write_tiff(path, pixels, mpp=MPP, downsamples=(1, 2), **options):
    """Write a generic pyramidal TIFF. `options` are those of `TiffWriter.write`."""
    options = {"tile": (STORED_TILE_SIDE,) * 2, "compression": "jpeg", "metadata": None} | options
    if mpp:
        options = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"} | options
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            tiff.write(_reduce(pixels, downsample), subfiletype=int(downsample > 1), **options)
    return path


def write_svs(path, pixels, mpp=MPP):
    """Write Aperio's layout, whose JPEG tiles are RGB, with a label and a macro image."""
    header = "Aperio Image Library v12\r\n"
    options = {"tile": (STORED_TILE_SIDE,) * 2, "compression": "jpeg", "metadata": None}
    options |= {"photometric": "rgb", "compressionargs": {"outcolorspace": "rgb"}}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, description=f"{header}|MPP = {mpp}|Patient = {PATIENT_NAME}", **options)
        tiff.write(_reduce(pixels, 8), description=header, metadata=None)
        tiff.write(_reduce(pixels, 2), description=header, **options)
        for name in ("label", "macro"):
            tiff.write(create_label(), description=f"{header}{name} 96x96", metadata=None)
    return path


def write_ndpi(path, pixels, mpp=MPP):
    """Write Hamamatsu's layout: one JPEG per level, and directories with 64-bit offsets."""
    data = bytearray(b"II*\0" + bytes(8))
    link_offset = 4
    for image, lens in (pixels, 10), (_reduce(pixels, 2), 5), (create_label(), -1):
        jpeg = _encode_jpeg(image, subsampling=0, restart_marker_blocks=4)
        height, width = image.shape[:2]
        start = len(data)
        data += struct.pack("<II", round(1e4 / mpp * abs(lens) / 10), 1) + jpeg
        longs = {256: width, 257: height, 259: 7, 262: 6, 273: start + 8, 277: 3, 278: height}
        longs |= {279: len(jpeg), 296: 3, 65420: 1}
        entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in longs.items()]
        entries += [struct.pack("<HHII", tag, 5, 1, start) for tag in (282, 283)]
        entries += [struct.pack("<HHIf", 65421, 11, 1, lens), struct.pack("<HHIi", 65424, 9, 1, 0)]
        entries.sort(key=lambda entry: entry[1::-1])
        struct.pack_into("<Q", data, link_offset, len(data))
        data += struct.pack("<H", len(entries)) + b"".join(entries)
        link_offset = len(data)
        data += bytes(8 + 4 * len(entries))
    path.write_bytes(data)
    return path


def write_mrxs(path, pixels, mpp=MPP, margin_tile_count=0):
    """Write 3DHistech's layout, with unscanned stored tiles above and left of `pixels`."""
    side = STORED_TILE_SIDE
    rows, columns = (length // side + margin_tile_count for length in pixels.shape[:2])
    directory = path.with_suffix("")
    directory.mkdir()
    path.write_bytes(_encode_jpeg(create_label()))
    data = bytearray()
    records = []
    for (row, column), tile in _split_tiles(pixels):
        jpeg = _encode_jpeg(tile)
        number = (row + margin_tile_count) * columns + column + margin_tile_count
        records += number, len(data), len(jpeg), 0
        data += jpeg
    (directory / "Data0000.dat").write_bytes(data)
    # After the header: two root pointers, the level's pointer, an empty page, and the tiles' page.
    header = b"01.02slide01"
    start = len(header)
    numbers = start + 8, 0, start + 12, 0, start + 20, len(records) // 4, 0, *records
    (directory / "Index.dat").write_bytes(header + struct.pack(f"<{len(numbers)}i", *numbers))
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID=slide01\nIMAGENUMBER_X={columns}\nIMAGENUMBER_Y={rows}\n"
        "OBJECTIVE_MAGNIFICATION=10\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=0\nINDEXFILE=Index.dat\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        f"[LEVEL]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X={mpp}\n"
        f"MICROMETER_PER_PIXEL_Y={mpp}\nIMAGE_FORMAT=JPEG\nIMAGE_FILL_COLOR_BGR=0\n"
        f"DIGITIZER_WIDTH={side}\nDIGITIZER_HEIGHT={side}\nIMAGE_CONCAT_FACTOR=0\n"
    )
    return path


def write_dicom_slide(path, pixels, mpp=MPP, **attributes):
    """Write a series of a label and two levels. `path` is the label, which sorts first."""
    series_uid = uid.generate_uid(entropy_srcs=[str(path)])
    files = {
        path: (create_label(STORED_TILE_SIDE), "ORIGINAL PRIMARY LABEL NONE", mpp),
        path.with_stem(f"{path.stem}_0"): (pixels, "ORIGINAL PRIMARY VOLUME NONE", mpp),
        path.with_stem(f"{path.stem}_1"): (
            _reduce(pixels, 2),
            "DERIVED PRIMARY VOLUME RESAMPLED",
            2 * mpp,
        ),
    }
    for file_path, (image, image_type, level_mpp) in files.items():
        frames = [_encode_jpeg(tile, subsampling=1) for _, tile in _split_tiles(image)]
        measures = _create_dataset(PixelSpacing=[level_mpp / 1000] * 2)
        dataset = _create_dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(entropy_srcs=[str(file_path), "instance"]),
            SeriesInstanceUID=series_uid,
            PatientName=PATIENT_NAME,
            Modality="SM",
            ImageType=image_type.split(),
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=image.shape[1],
            TotalPixelMatrixRows=len(image),
            TotalPixelMatrixFocalPlanes=1,
            Rows=STORED_TILE_SIDE,
            Columns=STORED_TILE_SIDE,
            NumberOfFrames=len(frames),
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            SharedFunctionalGroupsSequence=[_create_dataset(PixelMeasuresSequence=[measures])],
            PixelData=encaps.encapsulate(frames),
            **attributes,
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        dataset.save_as(file_path, enforce_file_format=True)
    return path


SLIDE_WRITERS = {
    "tif": write_tiff,
    "svs": write_svs,
    "ndpi": write_ndpi,
    "mrxs": write_mrxs,
    "dcm": write_dicom_slide,
}


def create_label(side=96):
    pixels = np.full((side, side, 3), LABEL_COLOR, np.uint8)
    pixels[::4] //= 2
    return pixels


def damage_tile(path, row, column, level=0):
    """Overwrite the second half of a stored tile of a TIFF file with zeros."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        index = row * page.chunked[1] + column
        offset, byte_count = page.dataoffsets[index], page.databytecounts[index]
    with open(path, "r+b") as file:
        file.seek(offset + byte_count // 2)
        file.write(bytes(byte_count - byte_count // 2))


def _reduce(pixels, factor):
    return cv2.resize(pixels, None, None, 1 / factor, 1 / factor, cv2.INTER_AREA)


def _split_tiles(pixels):
    side = STORED_TILE_SIDE
    for row, column in np.ndindex(len(pixels) // side, pixels.shape[1] // side):
        yield (row, column), pixels[row * side :, column * side :][:side, :side]


def _encode_jpeg(pixels, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95, **options)
    return buffer.getvalue()


def _create_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset
