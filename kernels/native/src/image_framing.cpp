// Tells a whole mammogram from a crop of a lesion.
#include "src/image_framing.hpp"

#include "src/errors.hpp"
#include "src/image_plane.hpp"

namespace bcsdk {
namespace {

constexpr size_t kMinWholeSide = 128;    // a smaller image is never a whole mammogram
constexpr size_t kLargeSide = 1500;      // at least 7 cm on any detector
constexpr int kMaxBackgroundLevel = 32;  // in 8-bit levels
constexpr int kMaxBackgroundNoise = 8;
constexpr int kMinFrameLevel = 64;
// The fraction of the border that is background. A whole breast leaves three sides nearly empty,
// or less if it fills the detector. A crop of a lesion near the skin leaves one or two.
constexpr double kCertainWholeFraction = 0.61;
constexpr double kLikelyWholeFraction = 0.35;
constexpr double kPossibleWholeFraction = 0.2;

size_t get_long_side(const ImageView& image, bcsdk_image_header header) {
  return std::max(image.width, image.height) << header.downscale_levels;
}

// Samples the first channel just inside the image, because scanned film has bright edges.
Plane sample_interior(const ImageView& image) {
  const auto get_index = [](size_t sample_index, size_t size) {
    return size_t((sample_index + 1) * (double(size - 1) / (kCheckSampleSide + 1)));
  };
  Plane grid(kCheckSampleSide, kCheckSampleSide);
  for (size_t row = 0; row < grid.height; ++row) {
    const size_t y = get_index(row, image.height);
    for (size_t column = 0; column < grid.width; ++column) {
      const size_t offset = get_index(column, image.width) * image.channel_count;
      grid[row][column] = image.sample_bytes == 1 ? image.get_row(y)[offset]
                                                  : image.get_row<uint16_t>(y)[offset] >> 8;
    }
  }
  return grid;
}

// Removes the rows and columns of a frame, unless they are half of the grid or more.
Plane remove_frame(Plane grid) {
  const BrightLines frame(grid, kMinFrameLevel);
  Plane inside(std::count(frame.columns.begin(), frame.columns.end(), 0),
               std::count(frame.rows.begin(), frame.rows.end(), 0));
  if (2 * inside.size() <= grid.size()) return grid;
  uint8_t* next = inside[0];
  for (size_t y = 0; y < grid.height; ++y)
    for (size_t x = 0; x < grid.width; ++x)
      if (!frame.rows[y] && !frame.columns[x]) *next++ = grid[y][x];
  return inside;
}

bool has_background_border(const ImageView& image, bcsdk_image_header header, double min_fraction) {
  if (get_long_side(image, header) < kMinWholeSide) return false;
  const Plane grid = remove_frame(sample_interior(image));
  // The 2nd percentile.
  const int dark_level = Histogram(grid[0], grid.size()).find_level(kCheckSampleSide);
  const int max_level = std::min(dark_level, kMaxBackgroundLevel) + kMaxBackgroundNoise;
  double row_count = 0, column_count = 0;
  for (const size_t y : {size_t{0}, grid.height - 1})
    for (size_t x = 0; x < grid.width; ++x) row_count += grid[y][x] <= max_level;
  for (const size_t x : {size_t{0}, grid.width - 1})
    for (size_t y = 0; y < grid.height; ++y) column_count += grid[y][x] <= max_level;
  return (row_count / (2 * grid.width) + column_count / (2 * grid.height)) / 2 >= min_fraction;
}

// Returns the evidence that `image` is not a whole mammogram, or null.
const char* detect_crop(const ImageView& image, bcsdk_image_header header) {
  if (header.is_crop) return "the DICOM's header says that it is a crop";
  const bool is_possibly_whole = header.is_full_field ||
                                 get_long_side(image, header) >= kLargeSide ||
                                 has_background_border(image, header, kPossibleWholeFraction);
  return is_possibly_whole ? nullptr : "the image shows no breast against a background";
}

void detect_whole_mammogram(const ImageView& image, bcsdk_image_header header, size_t max_crop_side,
                            char* evidence, size_t evidence_size) {
  const size_t side = get_long_side(image, header);
  const double size_ratio = max_crop_side ? double(side) / max_crop_side : 0;
  const double min_fraction = size_ratio > 1 ? kLikelyWholeFraction : kCertainWholeFraction;
  evidence[0] = '\0';
  if (header.is_crop) return;
  if (header.is_full_field) {
    std::snprintf(evidence, evidence_size, "the DICOM is a full-field mammogram");
  } else if (side >= kLargeSide && size_ratio > 2) {
    std::snprintf(evidence, evidence_size,
                  "the image is %zu pixels long, where training had %zu at most", side,
                  max_crop_side);
  } else if (has_background_border(image, header, min_fraction)) {
    std::snprintf(evidence, evidence_size, "the image shows a whole breast against its background");
  }
}

}  // namespace

bcsdk_error check_framing(const ImageView& image, bool has_box, const bcsdk_image_spec& spec,
                          bcsdk_image_header header) {
  if (spec.framing == BCSDK_FRAMING_WHOLE) {
    if (const char* cause = has_box ? "a box was given" : detect_crop(image, header)) {
      return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                          "%s, but this model requires whole mammograms; pass the whole image, "
                          "without a box",
                          cause);
    }
  }
  if (spec.framing == BCSDK_FRAMING_CROP && !has_box) {
    char evidence[128];
    detect_whole_mammogram(image, header, spec.max_crop_side, evidence, sizeof evidence);
    if (evidence[0]) {
      return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                          "%s, but this model requires lesion crops; pass the lesion's box with "
                          "--roi x,y,width,height, a roi key, or the columns x, y, width and "
                          "height (if it is a crop already, 0,0,%zu,%zu)",
                          evidence, image.width, image.height);
    }
  }
  return BCSDK_ERROR_NONE;
}

}  // namespace bcsdk

using namespace bcsdk;

bcsdk_status bcsdk_detect_whole_mammogram(const bcsdk_image* image, bcsdk_image_header header,
                                          size_t max_crop_side, char* evidence,
                                          size_t evidence_size) {
  return translate_exceptions([&] {
    require(evidence && evidence_size, "evidence must not be null or empty");
    detect_whole_mammogram(ImageView(image), header, max_crop_side, evidence, evidence_size);
  });
}
