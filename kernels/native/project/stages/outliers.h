/* The stages that compute out-of-distribution scores, which are positive for an outlier. */
#ifndef BCSDK_STAGES_OUTLIERS_H
#define BCSDK_STAGES_OUTLIERS_H

#include "stages/values.h"

static inline bcsdk_error run_color_statistics(const bcsdk_value* input, bcsdk_value* result) {
  float statistics[BCSDK_COLOR_STATISTIC_COUNT];
  TRY(bcsdk_compute_color_statistics(&input->image, statistics));
  return convert_from_floats(statistics, BCSDK_COLOR_STATISTIC_COUNT, result);
}

static inline bcsdk_error run_stain_outlier(const bcsdk_value* input, double limit,
                                            bcsdk_value* result) {
  double deviation;
  TRY(bcsdk_compute_stain_deviation(&input->image, &deviation));
  return store_score(deviation - limit, result);
}

static inline bcsdk_error run_size_outlier(const bcsdk_value* input, double min_side,
                                           double max_side, bcsdk_value* result) {
  const bcsdk_image* image = &input->image;
  return store_score(bcsdk_score_image_size(image->width, image->height, min_side, max_side),
                     result);
}

static inline bcsdk_error run_feature_outlier(const bcsdk_value* input, bcsdk_matrices subspaces,
                                              bcsdk_value* result) {
  float *features, distance;
  TRY(convert_to_floats(input, &features));
  TRY(bcsdk_compute_squared_distance(subspaces, features, input->length, &distance));
  return store_score(distance - 1, result);
}

static inline bcsdk_error run_histology_outlier(const bcsdk_value* input,
                                                const bcsdk_value* statistics,
                                                bcsdk_histology_model model, bcsdk_value* result) {
  float *features, *colors, distances[BCSDK_HISTOLOGY_DISTANCE_COUNT], total = 0;
  TRY(convert_to_floats(input, &features));
  TRY(convert_to_floats(statistics, &colors));
  TRY(bcsdk_compute_histology_distances(&model, features, input->length, colors, statistics->length,
                                        distances));
  for (int i = 0; i < BCSDK_HISTOLOGY_DISTANCE_COUNT; ++i) total += distances[i];
  return store_score(total - 1, result);
}

#endif
