"""Apply what a viewer applies to decoded samples: orientation, transparency and color profile."""

import numpy as np

from bcsdk.images.decoded import Picture, Pixels, normalize_channels


def create_picture(
    samples: Pixels,
    orientation: object = None,
    icc_profile: object = None,
    *,
    is_premultiplied: bool = False,
) -> Picture:
    """Return the image that full-range `samples` display. Channel 2 of 2, or 4 of 4, is alpha.

    `orientation` and `icc_profile` are unvalidated header values, and are ignored if invalid.
    """
    # Both modules import Pillow, which most PNG and JPEG files do not need.
    if orientation:
        from bcsdk.images.exif import apply_orientation

        samples = apply_orientation(samples, orientation)
    alpha = None
    if samples.shape[2:] in ((2,), (4,)):
        if samples[..., -1].min() < np.iinfo(samples.dtype).max:
            alpha = samples[..., -1].copy()
        if is_premultiplied:
            samples = np.minimum(samples[..., :-1], samples[..., -1:]) + ~samples[..., -1:]
    pixels = normalize_channels(samples)
    if not (icc_profile and isinstance(icc_profile, bytes)):
        return Picture(pixels, alpha=alpha)
    from bcsdk.images.icc import convert_to_srgb

    if (converted := convert_to_srgb(pixels, icc_profile)) is None:
        return Picture(pixels, alpha=alpha, has_unapplied_profile=True)
    return Picture(converted, alpha=alpha)
