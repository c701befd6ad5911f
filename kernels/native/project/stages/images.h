/* The stages that preprocess an image. */
#ifndef BCSDK_STAGES_IMAGES_H
#define BCSDK_STAGES_IMAGES_H

#include "stages/opencv.h"
#include "stages/values.h"

static inline bcsdk_error run_bilinear_resize(const bcsdk_value* input, size_t width, size_t height,
                                              bcsdk_value* result) {
  const bcsdk_image* image = &input->image;
  TRY(allocate_resized(input, width, height, result));
  return (bcsdk_error)bcsdk_resize(get_pixels(input), image->height, image->width,
                                   image->channel_count, get_pixels(result), height, width);
}

static inline bcsdk_error run_area_resize(const bcsdk_value* input, size_t width, size_t height,
                                          bcsdk_value* result) {
  if (input->image.width < width || input->image.height < height)
    return run_bilinear_resize(input, width, height, result);
  TRY(allocate_resized(input, width, height, result));
  return bcsdk_run_opencv(BCSDK_OPENCV_AREA_RESIZE, 0, 0, &input->image, &result->image);
}

static inline bcsdk_error run_pillow_resize(const bcsdk_value* input,
                                            bcsdk_antialias_options options, bcsdk_value* result) {
  TRY(allocate_resized(input, options.width, options.height, result));
  return bcsdk_resize_antialiased(&input->image, options, get_pixels(result));
}

static inline bcsdk_error run_opencv_filter(const bcsdk_value* input,
                                            bcsdk_opencv_operation operation, double strength,
                                            int size, bcsdk_value* result) {
  TRY(allocate_like(input, result));
  return bcsdk_run_opencv(operation, strength, size, &input->image, &result->image);
}

static inline bcsdk_error run_morphology(const bcsdk_value* input, int operation, size_t radius,
                                         int is_disk, bcsdk_value* result) {
  const size_t side = 2 * radius + 1;
  const bcsdk_image* image = &input->image;
  bcsdk_value members;
  TRY(allocate_like(input, result));
  TRY(bcsdk_allocate_image(side, side, 1, 1, &members));
  memset(get_pixels(&members), 1, side * side);
  if (is_disk) bcsdk_fill_disk(radius, get_pixels(&members));
  return (bcsdk_error)bcsdk_morphology(
      operation,
      (bcsdk_morphology_image){image->pixels, image->height, image->width, image->channel_count, 1},
      (bcsdk_footprint){get_pixels(&members), side, side}, get_pixels(result), 1);
}

static inline bcsdk_error run_tissue_mask(const bcsdk_value* input, bcsdk_tissue_options options,
                                          int whiten, bcsdk_value* result, bcsdk_value* mask) {
  *result = *input;
  if (whiten) TRY(allocate_like(input, result));
  TRY(bcsdk_allocate_image(input->image.width, input->image.height, 1, 1, mask));
  return bcsdk_mask_tissue(&input->image, options, get_pixels(mask),
                           whiten ? get_pixels(result) : NULL);
}

static inline bcsdk_error run_macenko(const bcsdk_value* input, const bcsdk_value* mask,
                                      bcsdk_stains reference, double min_stained_fraction,
                                      bcsdk_value* result) {
  TRY(allocate_like(input, result));
  return bcsdk_normalize_stains(&input->image, &mask->image, &reference, min_stained_fraction,
                                get_pixels(result));
}

static inline bcsdk_error run_tile_grid(const bcsdk_value* input, size_t tile_side,
                                        size_t max_tile_count, bcsdk_value* result) {
  return run_area_resize(input, bcsdk_round_to_tiles(input->image.width, tile_side, max_tile_count),
                         bcsdk_round_to_tiles(input->image.height, tile_side, max_tile_count),
                         result);
}

static inline bcsdk_error run_tiles(const bcsdk_value* overview, const bcsdk_value* grid,
                                    const bcsdk_value* mask, double min_tissue_fraction,
                                    bcsdk_value* result) {
  const size_t channel_count = overview->image.channel_count;
  const size_t tile_size = count_samples(&overview->image);
  TRY(require(grid->image.channel_count == channel_count &&
                  grid->image.width == mask->image.width &&
                  grid->image.height == mask->image.height,
              "a tile grid must have the channels of its overview and the size of its mask"));
  void* block;
  size_t tile_count;
  TRY(bcsdk_allocate_bytes(BCSDK_MAX_TILES * sizeof(bcsdk_box), &block));
  bcsdk_box* boxes = block;
  bcsdk_image tile = overview->image;
  TRY(bcsdk_select_tiles(&mask->image, tile.width, tile.height, min_tissue_fraction, boxes,
                         &tile_count));
  TRY(bcsdk_allocate_image(tile.width, tile.height, channel_count, 1 + tile_count, result));
  memcpy(get_pixels(result), tile.pixels, tile_size);
  tile.stride = grid->image.width * channel_count;
  for (size_t i = 0; i < tile_count; ++i) {
    tile.pixels = get_pixels(grid) + boxes[i].y * tile.stride + boxes[i].x * channel_count;
    TRY(bcsdk_convert_image(&tile, channel_count, get_pixels(result) + (1 + i) * tile_size));
  }
  return BCSDK_ERROR_NONE;
}

static inline bcsdk_error run_breast_crop(const bcsdk_value* input, double opening_fraction,
                                          bcsdk_value* result) {
  bcsdk_box box;
  TRY(allocate_like(input, result));
  TRY(bcsdk_crop_breast(&input->image, opening_fraction, get_pixels(result), &box));
  result->image.width = box.width;
  result->image.height = box.height;
  return BCSDK_ERROR_NONE;
}

/* Each radius gives `feature_count / radius_count` features. */
static inline bcsdk_error run_lbp_histogram(const bcsdk_value* input, int point_count, int method,
                                            const double* radii, size_t radius_count, size_t cells,
                                            size_t feature_count, bcsdk_value* result) {
  const bcsdk_grey_image image = {input->image.pixels, input->image.height, input->image.width, 1};
  float* features;
  TRY(require(input->image.channel_count == 1, "the input of lbp_histogram must be grayscale"));
  TRY(allocate_floats(feature_count, &features));
  for (size_t i = 0; i < radius_count; ++i) {
    const bcsdk_lbp_pattern pattern = {point_count, radii[i], method};
    TRY(bcsdk_compute_lbp_features(image, pattern, cells,
                                   features + i * feature_count / radius_count));
  }
  return convert_from_floats(features, feature_count, result);
}

#endif
