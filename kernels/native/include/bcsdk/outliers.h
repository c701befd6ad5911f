/* The statistics and distances that out-of-distribution scores are made of. */
#ifndef BCSDK_OUTLIERS_H
#define BCSDK_OUTLIERS_H

#include "bcsdk/image.h"
#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BCSDK_COLOR_STATISTIC_COUNT 12
#define BCSDK_HISTOLOGY_DISTANCE_COUNT 4

/* Describes an 8-bit RGB image's illumination and stains by the optical density of sampled pixels.
 * The values are the background's density in each channel, then the logarithm of the total
 * density and two hue coordinates for each of: tissue, nuclei, and nuclei minus background. */
bcsdk_status bcsdk_compute_color_statistics(const bcsdk_image* image, float* statistics);

/* Computes the RMS optical density along a non-H&E hue, over the RMS of the total density.
 * Density is relative to the image's own incident light, so the lamp's tint has no effect. */
bcsdk_status bcsdk_compute_stain_deviation(const bcsdk_image* image, double* deviation);

/* Returns the distance in pixels by which the longer side is outside [min_side, max_side]. */
double bcsdk_score_image_size(size_t width, size_t height, double min_side, double max_side);

/* A stack of `matrix_count` row-major matrices. */
typedef struct {
  const float* values;
  size_t matrix_count, row_count, column_count;
} bcsdk_matrices;

/* Computes the squared Mahalanobis distance of one case, and takes the largest over `subspaces`.
 * The rows of each are a mean, a scale, and directions along which distance is discounted. */
bcsdk_status bcsdk_compute_squared_distance(bcsdk_matrices subspaces, const float* features,
                                            size_t feature_count, float* distance);

/* Each matrix but `subspace` has a mean, and then the rows of a projection. One with fewer columns
 * than there are features reads the first ones. */
typedef struct {
  bcsdk_matrices early, subspace, color, magnification;
} bcsdk_histology_model;

/* Computes one squared distance for each field of `model`. */
bcsdk_status bcsdk_compute_histology_distances(const bcsdk_histology_model* model,
                                               const float* features, size_t feature_count,
                                               const float* colors, size_t color_count,
                                               float* distances);

#ifdef __cplusplus
}
#endif
#endif
