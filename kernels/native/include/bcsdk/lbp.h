/* Local binary patterns, sampled in fixed point so that codes are identical on every CPU. */
#ifndef BCSDK_LBP_H
#define BCSDK_LBP_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { BCSDK_LBP_DEFAULT, BCSDK_LBP_ROR, BCSDK_LBP_UNIFORM, BCSDK_LBP_NRI_UNIFORM };

typedef struct {
  const void* pixels; /* row-major and contiguous */
  size_t height, width;
  size_t pixel_bytes; /* 1 or 2; unsigned */
} bcsdk_grey_image;

typedef struct {
  int points; /* 1 to 24 */
  double radius;
  int method;
} bcsdk_lbp_pattern;

/* Codes are in [0, *bins) and occupy *code_bytes (1, 2 or 4) bytes each. */
bcsdk_status bcsdk_lbp_codes(bcsdk_lbp_pattern pattern, size_t* bins, size_t* code_bytes);

/* Writes height x width unsigned codes. */
bcsdk_status bcsdk_lbp(bcsdk_grey_image image, bcsdk_lbp_pattern pattern, void* codes, int threads);

/* Adds to rows x columns x bins counts. Cell row i starts at pixel row i * height / rows. */
bcsdk_status bcsdk_lbp_histogram(bcsdk_grey_image image, bcsdk_lbp_pattern pattern, size_t rows,
                                 size_t columns, int64_t* counts, int threads);

/* Writes cells x cells x bins features: the square root of each code's frequency in its cell. */
bcsdk_status bcsdk_compute_lbp_features(bcsdk_grey_image image, bcsdk_lbp_pattern pattern,
                                        size_t cells, float* features);

#ifdef __cplusplus
}
#endif
#endif
