/* Checks that an image suits a model, and converts it to the format that the stages take. */
#ifndef BCSDK_IMAGE_CHECKS_H
#define BCSDK_IMAGE_CHECKS_H

#include "bcsdk/errors.h"
#include "bcsdk/image.h"
#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BCSDK_MIN_IMAGE_SIDE 8

enum { BCSDK_FRAMING_ANY, BCSDK_FRAMING_CROP, BCSDK_FRAMING_WHOLE };

/* The images that a model accepts. */
typedef struct {
  int is_color, is_histology;
  int framing;          /* of mammograms */
  size_t max_crop_side; /* of the training images; 0 if it is unknown */
  double box_margin;    /* see bcsdk_pad_box */
} bcsdk_image_spec;

/* What a decoder found besides the pixels. All zeros if nothing is known. */
typedef struct {
  int is_crop, is_full_field;
  int downscale_levels; /* the pixels are at 1/2^downscale_levels of the full resolution */
} bcsdk_image_header;

/* Grows `box` on every side by `margin` times its longer side, and clips it to the image. */
bcsdk_box bcsdk_pad_box(bcsdk_box box, double margin, size_t image_width, size_t image_height);

/* Checks `image` and writes the `region` that the model takes: `box` with its margin, or the whole
 * image if `box` is NULL. bcsdk_last_error gives the cause of a rejection. */
bcsdk_error bcsdk_check_image(const bcsdk_image* image, const bcsdk_box* box,
                              const bcsdk_image_spec* spec, bcsdk_image_header header,
                              bcsdk_box* region);

/* Writes the evidence that `image` is a whole mammogram to `evidence`, or else an empty string.
 * Weaker evidence suffices for an image larger than `max_crop_side`, unless that is 0. */
bcsdk_status bcsdk_detect_whole_mammogram(const bcsdk_image* image, bcsdk_image_header header,
                                          size_t max_crop_side, char* evidence,
                                          size_t evidence_size);

/* Writes `image` as contiguous 8-bit samples. `channel_count` is the image's, or 1 for green. */
bcsdk_status bcsdk_convert_image(const bcsdk_image* image, size_t channel_count, uint8_t* result);

#ifdef __cplusplus
}
#endif
#endif
