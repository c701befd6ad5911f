"""The grayscale pipeline of DICOM PS3.3 C.11: modality LUT, then VOI, then at most one inversion.

The steps run on a table of every possible code, which is applied to the image once, in place. No
floating-point copy of the image is allocated.
"""

import numpy as np
from pydicom import Dataset

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import CorruptImageError, Pixels, apply_lookup_table, split_rows
from bcsdk.images.dicom.codecs import DecodedSamples, truncate_bits
from bcsdk.images.dicom.header import DicomHeader, PixelLayout, find_number, get_number, get_values
from bcsdk.images.dicom.value_range import find_value_range


def render_grayscale(samples: DecodedSamples, header: DicomHeader, layout: PixelLayout) -> Pixels:
    """Return the displayed pixels, or raise InputError if they have no contrast.

    `samples.codes` may be overwritten.
    """
    stored_values = samples.build_value_table(layout)
    is_content = ~_compute_padding_mask(stored_values, header, layout)
    modality_values = _apply_modality_transform(stored_values, header)
    intensities = _apply_voi_transform(modality_values, header)
    if intensities is None:
        intensities = _normalize_range(modality_values, is_content, samples.codes, layout)
    # Every 64th row almost always shows contrast, which saves a pass over the image.
    if not any(
        _has_contrast(intensities[is_content & _find_used_codes(samples.codes[::step])])
        for step in (64, 1)
    ):
        if np.unique(stored_values[is_content & _find_used_codes(samples.codes)]).size > 1:
            raise InputError(
                "the DICOM is blank as displayed: its window or LUT lies outside its pixel values",
                ErrorCode.BLANK_IMAGE,
            )
        raise InputError(
            "the DICOM is blank: its pixels are constant, apart from any padding",
            ErrorCode.BLANK_IMAGE,
        )
    if is_inverted(header, layout):
        intensities = 1 - intensities
    dtype = np.uint16 if layout.bits_stored > 8 else np.uint8
    table = np.rint(intensities * is_content * np.iinfo(dtype).max).astype(dtype)
    return apply_lookup_table(table, samples.codes, in_place=True)


def is_inverted(header: DicomHeader, layout: PixelLayout) -> bool:
    """Return whether low values display as white. INVERSE restates MONOCHROME1, not cancels it."""
    return (
        layout.color_space == "MONOCHROME1" or header.get_text("PresentationLUTShape") == "INVERSE"
    )


def get_voi_function(dataset: Dataset) -> str:
    """Return VOILUTFunction in upper case, or an empty string if it is absent."""
    return "".join(get_values(dataset, "VOILUTFunction")).strip().upper()


def find_first_lut(dataset: Dataset, keyword: str) -> Dataset | None:
    """Return the first item of the sequence `keyword` that has LUTDescriptor and LUTData."""
    luts: list[Dataset] = get_values(dataset, keyword)
    return next(
        (lut for lut in luts if get_values(lut, "LUTDescriptor") and get_values(lut, "LUTData")),
        None,
    )


def _compute_padding_mask(
    stored_values: Pixels, header: DicomHeader, layout: PixelLayout
) -> Pixels:
    if (value := header.get_number("PixelPaddingValue")) is None:
        return np.zeros(len(stored_values), bool)
    limit = header.get_number("PixelPaddingRangeLimit")
    # Files often encode these attributes as US where SS is correct, or the reverse.
    bounds = np.array([value, value if limit is None else limit], int)
    bounds = truncate_bits(bounds, 16, layout.is_signed)
    is_padding: Pixels = (bounds.min() <= stored_values) & (stored_values <= bounds.max())
    return is_padding


def _apply_modality_transform(stored_values: Pixels, header: DicomHeader) -> Pixels:
    group = header.get_functional_group("PixelValueTransformationSequence")
    if lut := find_first_lut(group, "ModalityLUTSequence"):
        return _apply_lut(stored_values, lut, header.byte_order)[0]
    slope = get_number(group, "RescaleSlope") or 1.0
    return stored_values * slope + (get_number(group, "RescaleIntercept") or 0.0)


def _apply_voi_transform(values: Pixels, header: DicomHeader) -> Pixels | None:
    """Map `values` to [0, 1] by the first VOI LUT, else the first window; else return None."""
    group = header.get_functional_group("FrameVOILUTSequence")
    if lut := find_first_lut(group, "VOILUTSequence"):
        entries, max_entry = _apply_lut(values, lut, header.byte_order)
        return entries / max_entry
    center = find_number(group, "WindowCenter")
    width = find_number(group, "WindowWidth")
    if center is None or width is None or width <= 0:
        return None
    function = get_voi_function(group)
    intensities: Pixels
    if function == "SIGMOID":  # 1 / (1 + exp(-4 x)), in a form that cannot overflow
        intensities = 0.5 + 0.5 * np.tanh(2 * (values - center) / width)
    elif function == "LINEAR_EXACT" or width < 1:
        intensities = (values - center) / width + 0.5
    elif width == 1:
        intensities = (values > center - 0.5).astype(float)
    else:
        intensities = (values - (center - 0.5)) / (width - 1) + 0.5
    return intensities.clip(0, 1)


def _normalize_range(
    values: Pixels, is_content: Pixels, codes: Pixels, layout: PixelLayout
) -> Pixels:
    """Map `values` to [0, 1] for an image without a VOI transform.

    Data of up to 8 bits is scaled by its bit depth. Higher bit depths seldom fill their range, so
    they are scaled by the range that `codes` uses.
    """
    if layout.bits_stored > 8:
        low, high = find_value_range(values, is_content, codes)
    else:
        low, high = values.min(), values.max()
    if low == high:
        return np.zeros(len(values))
    intensities: Pixels = (values - low) / (high - low)
    return intensities.clip(0, 1)


def _apply_lut(values: Pixels, lut: Dataset, byte_order: str) -> tuple[Pixels, int]:
    """Return the LUT entry for each value, and the entry value that represents white."""
    entry_count, first_value, bit_count = map(int, lut.LUTDescriptor)
    entry_count = entry_count % 2**16 or 2**16
    if first_value >= 2**15 and values.min() < 0:  # a signed value that was parsed as unsigned
        first_value -= 2**16
    if isinstance(lut.LUTData, bytes):
        entries = np.frombuffer(lut.LUTData, f"{byte_order}u2")
    else:
        entries = np.array(get_values(lut, "LUTData")) % 2**16
    if bit_count <= 8 and len(entries) < entry_count:  # two entries per 16-bit word
        entries = entries.astype("<u2").view(np.uint8)
    if len(entries) < entry_count or not 0 < bit_count <= 16:
        raise CorruptImageError("DICOM", "LUTData does not match LUTDescriptor")
    # Some writers declare 16 bits for entries of 10, 12 or 14, and some declare too few.
    used_bits = int(entries[:entry_count].max()).bit_length()
    max_entry = 2 ** max(used_bits, min(bit_count, max(used_bits + used_bits % 2, 8))) - 1
    indices = (values - first_value).clip(0, entry_count - 1).astype(int)
    return entries[indices].astype(float), max_entry


def _find_used_codes(codes: Pixels) -> Pixels:
    """Return a mask over every possible code, true for those that occur in `codes`."""
    is_used = np.zeros(1 << 8 * codes.itemsize, bool)
    for rows in split_rows(codes):
        is_used[codes[rows].astype(np.intp)] = True
    return is_used


def _has_contrast(intensities: Pixels) -> bool:
    """Return whether any two `intensities` would differ on an 8-bit display."""
    return bool(intensities.size and np.ptp(intensities) * 255 >= 0.5)
