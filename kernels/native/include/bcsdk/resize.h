/* Bilinear resizing in fixed point, equal to OpenCV's INTER_LINEAR_EXACT. */
#ifndef BCSDK_RESIZE_H
#define BCSDK_RESIZE_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Both images are row-major and contiguous, with 1 to 4 interleaved channels. */
bcsdk_status bcsdk_resize(const uint8_t* image, size_t height, size_t width, size_t channels,
                          uint8_t* result, size_t new_height, size_t new_width);

#ifdef __cplusplus
}
#endif
#endif
