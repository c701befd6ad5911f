/* TIFF's LZW compression and its horizontal predictor. */
#ifndef BCSDK_TIFF_H
#define BCSDK_TIFF_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Decompresses the first `out_size` bytes of a strip or tile. Truncated data is an error. */
bcsdk_status bcsdk_tiff_lzw(const uint8_t* data, size_t size, uint8_t* out, size_t out_size);

/* Reverses horizontal differencing in place. `samples` is rows x width x channels unsigned
 * integers, and `sample_bytes` is 1 or 2. */
bcsdk_status bcsdk_tiff_unpredict(void* samples, size_t rows, size_t width, size_t channels,
                                  size_t sample_bytes);

#ifdef __cplusplus
}
#endif
#endif
