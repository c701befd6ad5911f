/* Reverses PNG row filters. */
#ifndef BCSDK_PNG_H
#define BCSDK_PNG_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each row of `filtered` is a filter type byte and `row_bytes` bytes; each row of `out` is
 * `row_bytes` bytes. `pixel_bytes` is from 1 to 8. `above` is the previous decoded row, or NULL. */
bcsdk_status bcsdk_png_unfilter(const uint8_t* filtered, size_t rows, size_t row_bytes,
                                size_t pixel_bytes, const uint8_t* above, uint8_t* out);

#ifdef __cplusplus
}
#endif
#endif
