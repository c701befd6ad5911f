#include "bcsdk/image_checks.h"

#include <cinttypes>
#include <cmath>
#include <utility>

#include "src/errors.hpp"
#include "src/image_framing.hpp"
#include "src/scratch.hpp"

namespace bcsdk {
namespace {

constexpr int kMaxGrayscaleSpread = 3;  // between channels, which lossy compression causes
constexpr int kMaxBlankSpread = 2;
constexpr int kDetectorRange = 1 << 14;
constexpr int kFlatRange = 1 << 12;     // 16 levels, once the image has 8 bits
constexpr int kSignedOffset = 1 << 15;  // which converters add to signed values
// A slide's background is bright, or uniform if it is dim or tinted.
constexpr int kMinSlideBackgroundLevel = 220;
constexpr double kMaxSlideBackgroundStd = 3;
constexpr double kMinTissueFraction = 0.01;

// Returns the distinct values of the sampled pixels of a 16-bit image, in ascending order.
ScratchVector<int> sample_levels(const ImageView& image) {
  uint64_t is_present[65536 / 64] = {};
  const SampleGrid grid(image, kCheckSampleSide);
  grid.for_each_pixel<uint16_t>([&](const uint16_t* pixel) {
    for (size_t i = 0; i < image.channel_count; ++i)
      is_present[pixel[i] / 64] |= uint64_t{1} << pixel[i] % 64;
  });
  ScratchVector<int> levels;
  levels.reserve(grid.pixel_count * image.channel_count);
  for (size_t word = 0; word < std::size(is_present); ++word)
    for (uint64_t bits = is_present[word]; bits; bits &= bits - 1)
      levels.push_back(int(word * 64) + __builtin_ctzll(bits));
  return levels;
}

// Returns the range of the ascending levels, without `tail_fraction` at each end.
template <class Iterator>
std::pair<int, int> get_central_range(Iterator begin, Iterator end, double tail_fraction) {
  const auto tail_count = ptrdiff_t((end - begin) * tail_fraction);
  return {begin[tail_count], end[-1 - tail_count]};
}

// The histogram of a dark but scaled image continues above the detector's range.
bool has_value_above_detector_range(const ImageView& image) {
  const size_t row_length = image.row_length();
  for (size_t y = 0; y < image.height; ++y) {
    const uint16_t* row = image.get_row<uint16_t>(y);
    uint16_t has_match = 0;
    for (size_t i = 0; i < row_length; ++i)
      has_match |= uint16_t(row[i] - kDetectorRange) < kDetectorRange / 2;
    if (has_match) return true;
  }
  return false;
}

// Rejects a detector's unscaled values in a 16-bit file, which would be a dark or flat image.
// Quantiles of the distinct values are used, so a uniform label or background has no weight.
bcsdk_error check_bit_depth(const ImageView& image) {
  if (image.sample_bytes == 1) return BCSDK_ERROR_NONE;
  const ScratchVector<int> levels = sample_levels(image);
  if (levels.size() < 2) return BCSDK_ERROR_NONE;
  const auto central = get_central_range(levels.begin(), levels.end(), 0.05);
  const auto begin = std::upper_bound(levels.begin(), levels.end(), central.first - kFlatRange);
  const auto end = std::lower_bound(begin, levels.end(), central.second + kFlatRange);
  const auto [low, high] = get_central_range(begin, end, 0.01);
  const bool is_unscaled =
      high < kFlatRange || (high < kDetectorRange && !has_value_above_detector_range(image));
  const bool has_offset =
      high - low < kFlatRange || (*begin == kSignedOffset && high < kSignedOffset + kDetectorRange);
  if (!is_unscaled && !has_offset) return BCSDK_ERROR_NONE;
  int depth = 0;
  while ((is_unscaled ? high : high - low) >> depth) ++depth;
  return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                      "the image has 16 bits, but nearly all its values are %d to %d, as if it "
                      "held %d-bit data; scale it so that black is 0 and white is 65535, or save "
                      "it with 8 bits",
                      low, high, depth);
}

// Statistics of the sampled pixels, in 8-bit levels. Once a predicate is false, no further pixel
// can make it true, so most images need only a few rows.
class SampleSummary {
 public:
  explicit SampleSummary(const ImageView& image) {
    const SampleGrid grid(image, kCheckSampleSide);
    const size_t step = image.channel_count / 3;  // a grayscale value counts for all channels
    pixel_count_ = grid.pixel_count;
    for (size_t y = 0; y < image.height; y += grid.row_step) {
      if (image.sample_bytes == 1) {
        grid.for_each_pixel_in_row(
            y, [&](const uint8_t* pixel) { add_pixel({pixel[0], pixel[step], pixel[2 * step]}); });
      } else {
        grid.for_each_pixel_in_row<uint16_t>(y, [&](const uint16_t* pixel) {
          add_pixel({scale_to_8_bits(pixel[0]), scale_to_8_bits(pixel[step]),
                     scale_to_8_bits(pixel[2 * step])});
        });
      }
      if (!is_blank() && !is_empty_slide() && (image.channel_count == 1 || !is_grayscale())) break;
    }
  }

  bool is_blank() const {
    return std::max({highs_[0] - lows_[0], highs_[1] - lows_[1], highs_[2] - lows_[2]}) <=
           kMaxBlankSpread;
  }

  // Up to 1% of a grayscale image may be colored annotations.
  bool is_grayscale() const { return 100 * color_count_ < pixel_count_; }

  bool is_empty_slide() const {
    const double count = pixel_count_, sum = darkest_sum_;
    const double variance = (darkest_squares_ - sum * sum / added_count_) / count;
    return tissue_count_ / count < kMinTissueFraction ||
           variance < kMaxSlideBackgroundStd * kMaxSlideBackgroundStd;
  }

 private:
  void add_pixel(const int (&levels)[3]) {
    for (int i = 0; i < 3; ++i) {
      lows_[i] = std::min(lows_[i], levels[i]);
      highs_[i] = std::max(highs_[i], levels[i]);
    }
    const int darkest = std::min(std::min(levels[0], levels[1]), levels[2]);
    const int brightest = std::max(std::max(levels[0], levels[1]), levels[2]);
    color_count_ += brightest - darkest > kMaxGrayscaleSpread;
    tissue_count_ += darkest < kMinSlideBackgroundLevel;
    ++added_count_;
    darkest_sum_ += darkest;
    darkest_squares_ += darkest * darkest;
  }

  int lows_[3] = {255, 255, 255}, highs_[3] = {};
  int64_t pixel_count_ = 0, added_count_ = 0, color_count_ = 0, tissue_count_ = 0;
  int64_t darkest_sum_ = 0, darkest_squares_ = 0;  // of each pixel's darkest channel
};

bcsdk_error check_box(const ImageView& image, const bcsdk_box& box) {
  const auto is_inside = [](int64_t start, int64_t length, int64_t size) {
    return start >= 0 && length > 0 && length <= size - start;
  };
  if (is_inside(box.x, box.width, image.width) && is_inside(box.y, box.height, image.height))
    return BCSDK_ERROR_NONE;
  return report_error(BCSDK_ERROR_INVALID_BOX,
                      "the box %" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64
                      " (x,y,width,height) does not lie inside the %zux%zu image",
                      box.x, box.y, box.width, box.height, image.width, image.height);
}

bcsdk_error check_content(const ImageView& image, bool has_box, const bcsdk_image_spec& spec) {
  if (std::min(image.width, image.height) < BCSDK_MIN_IMAGE_SIDE) {
    return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                        "the image is %zux%zu; the minimum size is %dx%d", image.width,
                        image.height, BCSDK_MIN_IMAGE_SIDE, BCSDK_MIN_IMAGE_SIDE);
  }
  const SampleSummary sample(image);
  if (sample.is_blank())
    return report_error(BCSDK_ERROR_BLANK_IMAGE, "the image is blank%s",
                        has_box ? " in the box" : "");
  if (spec.is_histology && sample.is_empty_slide())
    return report_error(BCSDK_ERROR_BLANK_IMAGE, "the image shows no tissue");
  if (spec.is_color && sample.is_grayscale()) {
    return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                        "the image is grayscale, but this model requires color");
  }
  if (!spec.is_color && !sample.is_grayscale()) {
    return report_error(BCSDK_ERROR_UNSUITABLE_IMAGE,
                        "the image is in color, but this model requires grayscale");
  }
  return BCSDK_ERROR_NONE;
}

// Converts every `kStep`th sample of a row.
template <size_t kStep>
void convert_row(const ImageView& image, size_t y, uint8_t* __restrict result) {
  const size_t length = image.row_length() / kStep;
  if (image.sample_bytes == 1) {
    const uint8_t* row = image.get_row(y) + kStep / 2;
    for (size_t i = 0; i < length; ++i) result[i] = row[i * kStep];
  } else {
    const uint16_t* row = image.get_row<uint16_t>(y) + kStep / 2;
    for (size_t i = 0; i < length; ++i) result[i] = scale_to_8_bits(row[i * kStep]);
  }
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_box bcsdk_pad_box(bcsdk_box box, double margin, size_t image_width, size_t image_height) {
  const int64_t padding = std::llrint(margin * std::max(box.width, box.height));
  const int64_t left = std::max<int64_t>(box.x - padding, 0);
  const int64_t top = std::max<int64_t>(box.y - padding, 0);
  const int64_t right = std::min<int64_t>(box.x + box.width + padding, image_width);
  const int64_t bottom = std::min<int64_t>(box.y + box.height + padding, image_height);
  return {left, top, right - left, bottom - top};
}

bcsdk_error bcsdk_check_image(const bcsdk_image* image, const bcsdk_box* box,
                              const bcsdk_image_spec* spec, bcsdk_image_header header,
                              bcsdk_box* region) {
  return translate_errors([&] {
    const ImageView view(image);
    require(spec && region, "spec and region must not be null");
    require(spec->box_margin >= 0 && spec->box_margin <= 1000,
            "box_margin must be from 0 to 1000; got %g", spec->box_margin);
    if (const auto error = check_bit_depth(view)) return error;
    *region = {0, 0, int64_t(view.width), int64_t(view.height)};
    if (box) {
      if (const auto error = check_box(view, *box)) return error;
      *region = bcsdk_pad_box(*box, spec->box_margin, view.width, view.height);
    }
    if (const auto error = check_content(view.crop(*region), box, *spec)) return error;
    return check_framing(view, box, *spec, header);
  });
}

bcsdk_status bcsdk_convert_image(const bcsdk_image* image, size_t channel_count, uint8_t* result) {
  return translate_exceptions([&] {
    const ImageView view(image);
    require(result, "result must not be null");
    require(channel_count == 1 || channel_count == view.channel_count,
            "channel_count must be 1 or the image's; got %zu", channel_count);
    const auto convert = channel_count == view.channel_count ? convert_row<1> : convert_row<3>;
    for (size_t y = 0; y < view.height; ++y)
      convert(view, y, result + y * view.width * channel_count);
  });
}
