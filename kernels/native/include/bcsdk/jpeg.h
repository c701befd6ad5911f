/* JPEG decoding: baseline, and the processes that DICOM uses for more than 8 bits per sample. */
#ifndef BCSDK_JPEG_H
#define BCSDK_JPEG_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Decodes Huffman-coded JPEG: lossless without subsampling, or sequential grayscale. `out` is
 * height x width x channels, which must match the frame header. Truncated data is an error. */
bcsdk_status bcsdk_jpeg_decode(const uint8_t* data, size_t size, size_t height, size_t width,
                               size_t channels, uint16_t* out);

/* Decodes 8-bit sequential JPEG of one scan to the grayscale or RGB pixels that libjpeg gives by
 * default. Color is YCbCr or RGB, sampled 4:4:4, 4:2:2 or 4:2:0. `out` is height x width x
 * channels, which must match the frame header. Any other or irregular file is an error. */
bcsdk_status bcsdk_jpeg_decode_baseline(const uint8_t* data, size_t size, size_t height,
                                        size_t width, size_t channels, uint8_t* out);

#ifdef __cplusplus
}
#endif
#endif
