/* Grayscale morphology with any flat footprint. Matches OpenCV's default anchor and border. */
#ifndef BCSDK_MORPHOLOGY_H
#define BCSDK_MORPHOLOGY_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { BCSDK_ERODE, BCSDK_DILATE, BCSDK_OPENING, BCSDK_CLOSING, BCSDK_GRADIENT, BCSDK_TOP_HAT };

typedef struct {
  const void* pixels; /* row-major and contiguous, with interleaved channels */
  size_t height, width, channels;
  size_t value_bytes; /* 1 for uint8_t, 2 for uint16_t, 4 for finite floats */
} bcsdk_morphology_image;

typedef struct {
  const uint8_t* members; /* row-major; nonzero for an element of the footprint */
  size_t height, width;   /* up to 4096; the anchor is at (height / 2, width / 2) */
} bcsdk_footprint;

/* Writes a disk to a square with a side of 2 * `radius` + 1: 1 inside it, and 0 outside. */
void bcsdk_fill_disk(size_t radius, uint8_t* members);

/* `result` has the image's shape and type, and must not overlap it. */
bcsdk_status bcsdk_morphology(int operation, bcsdk_morphology_image image,
                              bcsdk_footprint footprint, void* result, int threads);

#ifdef __cplusplus
}
#endif
#endif
