#include "bcsdk/tissue.h"

#include "src/image_plane.hpp"
#include "src/image_view.hpp"
#include "src/morphology_disk.hpp"
#include "src/tissue.hpp"

namespace bcsdk {
namespace {

size_t count_nonzero(const uint8_t* values, size_t count) {
  return dispatch_isa([&](auto isa) { return TissueKernels<isa>::count_nonzero(values, count); });
}

// Without background, Otsu's level would separate nuclei from stroma, and without tissue it would
// split the noise.
uint8_t find_tissue_level(const uint8_t* green, size_t pixel_count, int background_level) {
  const Histogram histogram(green, pixel_count);
  const int level = histogram.find_otsu_level();
  const bool has_both_classes =
      level >= background_level && histogram.compute_mean(level) <= background_level;
  return has_both_classes ? level : background_level;
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_error bcsdk_mask_tissue(const bcsdk_image* image, bcsdk_tissue_options options, uint8_t* mask,
                              uint8_t* whitened) {
  return translate_errors([&] {
    const ImageView view(image, 3);
    require(mask, "mask must not be null");
    require(options.background_level >= 0 && options.background_level <= 255 &&
                options.radius >= 0 && options.radius <= 255,
            "background_level and radius must be from 0 to 255; got %d and %d",
            options.background_level, options.radius);
    const uint8_t* rgb = view.get_row(0);
    const size_t count = view.pixel_count();
    uint8_t* const values = mask;  // a local pointer, which the stores cannot alias
    // Both stains absorb green most.
    dispatch_isa([&](auto isa) { TissueKernels<isa>::extract_green(rgb, count, values); });
    const uint8_t level = find_tissue_level(values, count, options.background_level);
    std::transform(values, values + count, values,
                   [level](uint8_t green) { return green <= level ? 255 : 0; });
    const Footprint disk(options.radius, true);
    const auto closed = allocate_scratch<uint8_t>(count);
    disk.apply(BCSDK_CLOSING, mask, view.width, view.height, closed.get());
    disk.apply(BCSDK_OPENING, closed.get(), view.width, view.height, mask);
    if (count_nonzero(mask, count) <= options.min_tissue_fraction * count)
      return report_error(BCSDK_ERROR_BLANK_IMAGE, "the image shows no tissue");
    if (whitened) {
      dispatch_isa(
          [&](auto isa) { TissueKernels<isa>::whiten_background(rgb, mask, count, whitened); });
    }
    return BCSDK_ERROR_NONE;
  });
}

size_t bcsdk_round_to_tiles(size_t side, size_t tile_side, size_t max_tile_count) {
  return tile_side ? tile_side * std::min(std::max<size_t>(side / tile_side, 1), max_tile_count)
                   : 0;
}

bcsdk_status bcsdk_select_tiles(const bcsdk_image* mask, size_t tile_width, size_t tile_height,
                                double min_tissue_fraction, bcsdk_box* tiles, size_t* tile_count) {
  return translate_exceptions([&] {
    const ImageView view(mask, 1);
    require(tile_width && tile_height && tiles && tile_count,
            "the tile size, tiles and tile_count must not be 0 or null");
    const size_t column_count = view.width / tile_width, row_count = view.height / tile_height;
    require(column_count * row_count <= BCSDK_MAX_TILES,
            "an image may be split into at most 4,096 tiles");
    *tile_count = 0;
    if (column_count * row_count < 2) return;
    for (size_t index = 0; index < column_count * row_count; ++index) {
      const size_t left = index % column_count * tile_width,
                   top = index / column_count * tile_height;
      size_t tissue_count = 0;
      for (size_t y = top; y < top + tile_height; ++y)
        tissue_count += count_nonzero(view.get_row(y) + left, tile_width);
      if (tissue_count >= min_tissue_fraction * tile_height * tile_width)
        tiles[(*tile_count)++] = {int64_t(left), int64_t(top), int64_t(tile_width),
                                  int64_t(tile_height)};
    }
  });
}
