"""Estimates an image's peak memory from its header, and reserves it under a memory budget."""

from bcsdk.system.memory import has_memory_budget, reserve_image_memory

# EXIF orientation -> the number of transposes and flips, each of which copies the image.
_ORIENTATION_COPY_COUNTS: dict[object, int] = {2: 1, 3: 1, 4: 1, 5: 1, 6: 2, 7: 2, 8: 2}


def reserve_decoding_memory(
    width: int,
    height: int,
    channel_count: int,
    bit_depth: int,
    *,
    copy_count: float = 0,
    buffer_bytes: int = 0,
    orientation: object = None,
    icc_profile: object = None,
) -> None:
    """Reserve the peak memory from decoding to the network's input, if there is a budget.

    Args:
        width: In pixels.
        height: In pixels.
        channel_count: Of the decoded samples, with any alpha channel.
        bit_depth: Of the decoded samples.
        copy_count: The decoder's temporary arrays, as a multiple of the samples' size.
        buffer_bytes: The decoder's other memory, such as the file's content.
        orientation: As for `create_picture`.
        icc_profile: As for `create_picture`.
    """
    if not has_memory_budget():
        return
    pixel_count = width * height
    sample_bytes = pixel_count * channel_count * (2 if bit_depth > 8 else 1)
    has_alpha = channel_count in (2, 4)
    display_copy_count = _ORIENTATION_COPY_COUNTS.get(orientation, 0) if orientation else 0
    if has_alpha:
        display_copy_count += 1
    if icc_profile and isinstance(icc_profile, bytes):
        from bcsdk.images.icc import is_far_from_srgb

        if is_far_from_srgb(icc_profile):
            display_copy_count += 1
    decoding_bytes = int(sample_bytes * (1 + max(copy_count, display_copy_count))) + buffer_bytes
    # Validation composites over a background, and converts to 8 bits.
    validated_bytes = sample_bytes * (2 if has_alpha else 1)
    if bit_depth > 8:
        validated_bytes += sample_bytes // 2
    reserve_image_memory(
        decoding_bytes,
        f"an image of {width}x{height}",
        pixel_count=pixel_count,
        validated_bytes=validated_bytes,
    )
