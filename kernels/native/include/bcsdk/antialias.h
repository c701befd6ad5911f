/* Resizing with antialiasing, equal to Pillow's and so to torchvision's. */
#ifndef BCSDK_ANTIALIAS_H
#define BCSDK_ANTIALIAS_H

#include "bcsdk/errors.h"
#include "bcsdk/image.h"
#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  size_t width, height; /* of the result */
  size_t shorter_side;  /* if not 0, the shorter side is scaled to it and the center is cropped */
  int is_bicubic;       /* otherwise bilinear */
} bcsdk_antialias_options;

/* The size to which an image is scaled, and the corner of the result in the scaled image. */
typedef struct {
  size_t scaled_width, scaled_height, left, top;
} bcsdk_crop_window;

/* `width` and `height` must not be 0. */
bcsdk_crop_window bcsdk_get_crop_window(size_t width, size_t height,
                                        bcsdk_antialias_options options);

/* Resizes an 8-bit image. `result` is contiguous. */
bcsdk_error bcsdk_resize_antialiased(const bcsdk_image* image, bcsdk_antialias_options options,
                                     uint8_t* result);

#ifdef __cplusplus
}
#endif
#endif
