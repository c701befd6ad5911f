/* What the stage functions share.
 *
 * A stage function checks the shapes of its inputs, allocates its outputs and calls the kernel that
 * Python calls. They are inline so that a model links only the kernels of the stages that it has.
 */
#ifndef BCSDK_STAGES_VALUES_H
#define BCSDK_STAGES_VALUES_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bcsdk/model.h"
#include "bcsdk_kernels.h"

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                  \
  do {                                             \
    const bcsdk_error error = (bcsdk_error)(call); \
    if (error) return error;                       \
  } while (0)

static inline bcsdk_error require(int condition, const char* message) {
  return condition ? BCSDK_ERROR_NONE : bcsdk_report_error(BCSDK_ERROR_INVALID_ARGUMENT, message);
}

static inline int is_present(const bcsdk_value* value) { return value->row || value->image.pixels; }

static inline uint8_t* get_pixels(const bcsdk_value* value) {
  return (uint8_t*)value->image.pixels;
}

static inline size_t count_samples(const bcsdk_image* image) {
  return image->width * image->height * image->channel_count;
}

/* Allocates an image with the channels of `source`. */
static inline bcsdk_error allocate_resized(const bcsdk_value* source, size_t width, size_t height,
                                           bcsdk_value* result) {
  TRY(require(source->tile_count == 1, "the input of an image stage must be one image"));
  return bcsdk_allocate_image(width, height, source->image.channel_count, 1, result);
}

static inline bcsdk_error allocate_like(const bcsdk_value* source, bcsdk_value* result) {
  return allocate_resized(source, source->image.width, source->image.height, result);
}

static inline bcsdk_error allocate_floats(size_t count, float** floats) {
  void* block;
  TRY(bcsdk_allocate_bytes(count * sizeof(float), &block));
  *floats = (float*)block;
  return BCSDK_ERROR_NONE;
}

static inline bcsdk_error convert_to_floats(const bcsdk_value* value, float** floats) {
  TRY(allocate_floats(value->length, floats));
  for (size_t i = 0; i < value->length; ++i) (*floats)[i] = (float)value->row[i];
  return BCSDK_ERROR_NONE;
}

static inline bcsdk_error convert_from_floats(const float* floats, size_t count,
                                              bcsdk_value* result) {
  TRY(bcsdk_allocate_row(count, result));
  for (size_t i = 0; i < count; ++i) result->row[i] = floats[i];
  return BCSDK_ERROR_NONE;
}

static inline bcsdk_error store_score(double score, bcsdk_value* result) {
  TRY(bcsdk_allocate_row(1, result));
  result->row[0] = score;
  return BCSDK_ERROR_NONE;
}

#endif
