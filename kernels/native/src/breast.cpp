#include "bcsdk/breast.h"

#include <cmath>
#include <functional>
#include <optional>

#include "src/breast_regions.hpp"
#include "src/image_view.hpp"
#include "src/morphology_disk.hpp"

namespace bcsdk {
namespace {

// The threshold, as a fraction from the background level to Otsu's threshold, which excludes fat.
constexpr double kSkinThresholdFraction = 0.25;
constexpr double kMinBreastFraction = 0.01;
constexpr uint8_t kMinWhiteLevel = 245;
// The fraction of a white region's outline that touches the background. Saturated tissue has none.
constexpr double kMinFrameOutlineFraction = 0.2;
constexpr double kMaxFrameFraction = 0.02;  // of the segmented region
// An image with more white needs a dark background, and a breast that is not white.
constexpr double kMaxWhiteFraction = 0.3;
constexpr double kMinBackgroundFraction = 0.05;

Plane apply_morphology(int operation, const Footprint& footprint, const Plane& plane) {
  Plane result(plane.width, plane.height);
  footprint.apply(operation, plane[0], plane.width, plane.height, result[0]);
  return result;
}

// Applies `function` to the corresponding values of two planes.
template <class F>
Plane combine_planes(const Plane& first, const Plane& second, F function) {
  Plane result(first.width, first.height);
  std::transform(first[0], first[first.height], second[0], result[0], function);
  return result;
}

Plane select_above(const Plane& plane, uint8_t level) {
  Plane mask(plane.width, plane.height);
  std::transform(plane[0], plane[plane.height], mask[0],
                 [=](uint8_t value) { return value > level; });
  return mask;
}

// Counts the pixels that are nonzero in both masks.
double count_common(const Plane& first, const Plane& second) {
  const uint8_t *a = first[0], *b = second[0];
  uint32_t count = 0;
  for (size_t i = 0; i < first.size(); ++i) count += (a[i] != 0) & (b[i] != 0);
  return count;
}

double count_nonzero(const Plane& mask) { return count_common(mask, mask); }

uint8_t get_median(uint8_t a, uint8_t b, uint8_t c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

// Takes every `step`th pixel, and applies a 3x3 median filter with a replicated border.
Plane subsample_image(const ImageView& image, size_t step) {
  const size_t width = (image.width - 1) / step + 1, height = (image.height - 1) / step + 1;
  Plane padded(width + 2, height), sorted(width + 2, 3), result(width, height);
  for (size_t y = 0; y < height; ++y) {
    const uint8_t* source = image.get_row(y * step);
    uint8_t* row = padded[y];
    for (size_t x = 0; x < width; ++x) row[x + 1] = source[x * step];
    row[0] = row[1];
    row[width + 1] = row[width];
  }
  uint8_t *lows = sorted[0], *middles = sorted[1], *highs = sorted[2];
  for (size_t y = 0; y < height; ++y) {
    const uint8_t *above = padded[y ? y - 1 : 0], *center = padded[y],
                  *below = padded[std::min(y + 1, height - 1)];
#pragma GCC ivdep
    for (size_t x = 0; x < width + 2; ++x) {
      const uint8_t a = above[x], b = center[x], c = below[x];
      lows[x] = std::min(std::min(a, b), c);
      middles[x] = get_median(a, b, c);
      highs[x] = std::max(std::max(a, b), c);
    }
    uint8_t* row = result[y];
#pragma GCC ivdep
    for (size_t x = 0; x < width; ++x) {
      row[x] = get_median(std::max(std::max(lows[x], lows[x + 1]), lows[x + 2]),
                          get_median(middles[x], middles[x + 1], middles[x + 2]),
                          std::min(std::min(highs[x], highs[x + 1]), highs[x + 2]));
    }
  }
  return result;
}

struct Segmentation {
  Plane mask;
  uint8_t max_background_level;
};

std::optional<Segmentation> segment_largest_region(const Plane& image, const Footprint& disk) {
  const Histogram histogram(image[0], image.size());
  const int otsu_level = histogram.find_otsu_level();
  const double background = histogram.compute_median(otsu_level);
  const auto level = uint8_t(background + kSkinThresholdFraction * (otsu_level - background));
  Plane mask = apply_morphology(BCSDK_OPENING, disk, select_above(image, level));
  if (keep_largest_region(mask) < kMinBreastFraction * image.size()) return {};
  // Dilation includes the faint skin line.
  return Segmentation{apply_morphology(BCSDK_DILATE, disk, mask), level};
}

// Returns a mask of the uniform lines, and of the white regions that border on background.
Plane find_frame(const Plane& image, const Plane& white, uint8_t max_background_level) {
  const BrightLines lines(image, max_background_level);
  Plane frame(image.width, image.height);
  for (size_t y = 0; y < frame.height; ++y) {
    std::transform(lines.columns.begin(), lines.columns.end(), frame[y],
                   [is_line = lines.rows[y]](uint8_t is_column) { return is_line | is_column; });
  }
  if (count_nonzero(white) == 0) return frame;
  const auto runs = find_runs(white, true);
  const Plane interior = apply_morphology(BCSDK_ERODE, Footprint(1, false), white);
  const Plane darkest_neighbor = apply_morphology(BCSDK_ERODE, Footprint(2, false), image);
  ScratchVector<int> outline_counts(runs.size()), contact_counts(runs.size());
  for (const PixelRun& run : runs) {
    for (int x = run.begin; x < run.end; ++x) {
      if (interior[run.y][x]) continue;
      ++outline_counts[run.region];
      if (darkest_neighbor[run.y][x] <= max_background_level) ++contact_counts[run.region];
    }
  }
  for (const PixelRun& run : runs) {
    if (contact_counts[run.region] > kMinFrameOutlineFraction * outline_counts[run.region])
      std::fill(frame[run.y] + run.begin, frame[run.y] + run.end, 1);
  }
  return frame;
}

bcsdk_error report_no_breast() {
  return report_error(BCSDK_ERROR_BLANK_IMAGE, "the image shows no breast");
}

bcsdk_error segment_breast(const Plane& image, double opening_fraction, Plane& mask) {
  const Footprint disk(std::lrint(opening_fraction * std::max(image.width, image.height)), true);
  auto segmentation = segment_largest_region(image, disk);
  if (!segmentation) return report_no_breast();
  const uint8_t max_background_level = segmentation->max_background_level;
  mask = std::move(segmentation->mask);
  const Plane white = select_above(image, kMinWhiteLevel - 1);
  Plane frame = find_frame(image, white, max_background_level);
  if (count_common(frame, mask) / count_nonzero(mask) > kMaxFrameFraction) {
    frame = apply_morphology(BCSDK_DILATE, Footprint(1, false), frame);  // its blurred edge
    const auto erase_frame = [&](const Plane& plane, uint8_t fill) {
      return combine_planes(
          plane, frame, [=](uint8_t value, uint8_t is_frame) { return is_frame ? fill : value; });
    };
    const uint8_t min_level = *std::min_element(image.values.begin(), image.values.end());
    segmentation = segment_largest_region(erase_frame(image, min_level), disk);
    if (!segmentation) return report_no_breast();
    mask = erase_frame(segmentation->mask, 0);
    if (count_nonzero(mask) == 0) return report_no_breast();
  }
  if (count_nonzero(white) / image.size() <= kMaxWhiteFraction) return BCSDK_ERROR_NONE;
  size_t background_count = 0;
  for (size_t i = 0; i < image.size(); ++i)
    background_count +=
        !mask.values[i] && !frame.values[i] && image.values[i] <= max_background_level;
  if (count_common(white, mask) / count_nonzero(mask) > kMaxWhiteFraction ||
      background_count < kMinBackgroundFraction * image.size()) {
    return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                        "the breast cannot be separated from a white background; pass the "
                        "mammogram with a black background");
  }
  return BCSDK_ERROR_NONE;
}

// Returns the bounding box of a mask that is not empty, in pixels of the image.
bcsdk_box find_bounding_box(const Plane& mask, const ImageView& image, int64_t step) {
  const auto runs = find_runs(mask, true);
  int left = runs[0].begin, right = runs[0].end;
  for (const PixelRun& run : runs) {
    left = std::min(left, run.begin);
    right = std::max(right, run.end);
  }
  const int64_t x = left * step, y = runs.front().y * step;
  return {x, y, std::min<int64_t>(right * step, image.width) - x,
          std::min<int64_t>((runs.back().y + 1) * step, image.height) - y};
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_error bcsdk_crop_breast(const bcsdk_image* image, double opening_fraction, uint8_t* result,
                              bcsdk_box* box) {
  return translate_errors([&] {
    const ImageView view(image, 1);
    require(result && box, "result and box must not be null");
    require(opening_fraction >= 0 && opening_fraction <= 1,
            "opening_fraction must be from 0 to 1; got %g", opening_fraction);
    const size_t step =
        std::max<size_t>(std::max(view.width, view.height) / BCSDK_BREAST_MASK_SIDE, 1);
    Plane mask(0, 0);
    if (const auto error = segment_breast(subsample_image(view, step), opening_fraction, mask))
      return error;
    *box = find_bounding_box(mask, view, step);
    const ImageView crop = view.crop(*box);
    ScratchVector<uint8_t> mask_row(crop.width + step);
    for (size_t y = 0; y < crop.height; ++y) {
      if (y % step == 0) {
        const uint8_t* next = mask[(box->y + y) / step] + box->x / step;
        for (size_t x = 0; x < crop.width; x += step) std::fill_n(&mask_row[x], step, *next++);
      }
      std::transform(crop.get_row(y), crop.get_row(y) + crop.width, mask_row.data(),
                     result + y * crop.width, std::bit_and<uint8_t>());
    }
    return BCSDK_ERROR_NONE;
  });
}
