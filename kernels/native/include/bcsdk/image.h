/* A decoded image, and a rectangle in it. */
#ifndef BCSDK_IMAGE_H
#define BCSDK_IMAGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  const void* pixels; /* from the top row, with interleaved channels */
  size_t width, height;
  size_t channel_count; /* 1 for grayscale or 3 for RGB */
  size_t sample_bytes;  /* 1 for uint8_t, or 2 for uint16_t with 65535 as white */
  size_t stride;        /* bytes from one row to the next; 0 if the rows are contiguous */
} bcsdk_image;

typedef struct {
  int64_t x, y, width, height;
} bcsdk_box;

#ifdef __cplusplus
}
#endif
#endif
