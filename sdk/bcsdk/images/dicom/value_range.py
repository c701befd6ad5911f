"""The range of values that an image without a window is stretched over."""

import numpy as np

from bcsdk.images.decoded import Pixels

_SAMPLE_SIDE = 128
_MIN_PIXEL_COUNT = 256  # a smaller image has too few pixels to identify outliers
# Outliers are a small fraction of the pixels, beyond a gap in the histogram. Gaps are relative to
# the range of the other pixels.
_MAX_DEFECT_FRACTION = 0.001  # hot and dead pixels
_MIN_DEFECT_GAP = 0.25
_MAX_LABEL_FRACTION = 0.02  # labels and defective lines, at the upper end only
_MIN_LABEL_GAP = 1.0


def find_value_range(values: Pixels, is_content: Pixels, codes: Pixels) -> tuple[float, float]:
    """Return the minimum and maximum value in an image, excluding padding and outliers.

    `values` and `is_content` are tables indexed by the image's `codes`.
    """
    first, last = int(codes.min()), int(codes.max())
    used_values = values[first : last + 1]
    # If values increase with the codes and a sample has no gap, the two extremes suffice.
    if is_content[first : last + 1].all() and (used_values[1:] >= used_values[:-1]).all():
        sample = codes[:: len(codes) // _SAMPLE_SIDE or 1, :: codes.shape[1] // _SAMPLE_SIDE or 1]
        levels = values[np.sort(np.append(sample, np.array([first, last], codes.dtype)))]
        if np.diff(levels).max() <= np.ptp(levels) * _MIN_DEFECT_GAP / 2:
            return levels[0], levels[-1]
    import cv2

    counts = cv2.calcHist([codes], [0], None, [len(values)], [0, len(values)]).ravel() * is_content
    used_codes = np.flatnonzero(counts)
    used_codes = used_codes[np.argsort(values[used_codes])]
    if not used_codes.size:
        return 0, 0
    return _trim_outliers(values[used_codes], counts[used_codes].astype(int))


def _trim_outliers(levels: Pixels, counts: Pixels) -> tuple[float, float]:
    """Return the range of the ascending `levels` without outliers. `counts` are in pixels."""
    total = counts.sum()
    if total < _MIN_PIXEL_COUNT:
        return levels[0], levels[-1]
    # Each array has one element per pair of consecutive levels.
    gaps = np.diff(levels)
    count_below = counts.cumsum()[:-1]
    count_above = total - count_below
    max_defect_count = max(total * _MAX_DEFECT_FRACTION, 1)
    lower_range = levels[:-1] - levels[np.count_nonzero(count_below <= max_defect_count)]
    is_upper_end = (lower_range > 0) & (
        ((count_above <= max_defect_count) & (gaps > _MIN_DEFECT_GAP * lower_range))
        | ((count_above <= total * _MAX_LABEL_FRACTION) & (gaps > _MIN_LABEL_GAP * lower_range))
    )
    high = levels[:-1][is_upper_end].min(initial=levels[-1])
    upper_range = high - levels[1:]
    is_lower_end = (
        (upper_range > 0)
        & (count_below <= max_defect_count)
        & (gaps > _MIN_DEFECT_GAP * upper_range)
    )
    return levels[1:][is_lower_end].max(initial=levels[0]), high
