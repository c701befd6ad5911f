// Two passes in fixed point, each rounded to 8 bits. The order and the rounding are Pillow's.
#include "bcsdk/antialias.h"

#include <cmath>

#include "src/antialias.hpp"
#include "src/errors.hpp"
#include "src/image_view.hpp"
#include "src/scratch.hpp"

namespace bcsdk {
namespace {

constexpr size_t kMaxScaledSide = 1 << 15;  // before the center crop

// `volatile` keeps a product from fusing with the next sum, which would round differently.
double multiply(double a, double b) {
  const volatile double product = a * b;
  return product;
}

// A triangle, or Keys' cubic with a = -0.5.
double evaluate_filter(double distance, bool is_bicubic) {
  const double x = std::abs(distance);
  if (!is_bicubic) return x < 1 ? 1 - x : 0;
  if (x < 1) return multiply((multiply(1.5, x) - 2.5) * x, x) + 1;
  return x < 2 ? (multiply(multiply(x - 5, x) + 8, x) - 4) * -0.5 : 0;
}

// The taps of `count` output pixels from `first_index`, for an axis scaled to `new_size`.
struct AxisFilter {
  AxisFilter(size_t size, size_t new_size, size_t first_index, size_t count, bool is_bicubic) {
    const double scale = double(size) / new_size, filter_scale = std::max(scale, 1.0);
    const double support = is_bicubic ? 2 * filter_scale : filter_scale;
    const size_t max_tap_count = 2 * size_t(std::ceil(support)) + 1;
    weights.resize(count * max_tap_count);
    taps.reserve(count);
    ScratchVector<double> values(max_tap_count);
    for (size_t index = 0; index < count; ++index) {
      const double center = multiply(first_index + index + 0.5, scale);
      const auto begin = size_t(std::max(center - support + 0.5, 0.0));
      const size_t tap_count = std::min(size_t(center + support + 0.5), size) - begin;
      double total = 0;
      for (size_t i = 0; i < tap_count; ++i) {
        const double distance = multiply(begin + i - center + 0.5, 1 / filter_scale);
        total += values[i] = evaluate_filter(distance, is_bicubic);
      }
      int32_t* rounded = &weights[index * max_tap_count];
      for (size_t i = 0; i < tap_count; ++i)
        rounded[i] = int32_t(std::lround(values[i] / total * (1 << kAntialiasWeightBits)));
      taps.push_back({begin, tap_count, rounded});
    }
  }

  ScratchVector<int32_t> weights;
  ScratchVector<FilterTaps> taps;
};

template <Isa I>
void resize_image(const ImageView& image, const AxisFilter& columns, const AxisFilter& rows,
                  bool is_vertical_first, uint8_t* result) {
  using Kernels = AntialiasKernels<I>;
  const size_t length = image.row_length(), new_length = columns.taps.size() * image.channel_count;
  const auto sums = allocate_scratch<int32_t>(std::max(length, new_length));
  ScratchVector<uint8_t> padded_row(length + kAntialiasPadding);
  const auto filter_row = [&](const uint8_t* row, uint8_t* filtered) {
    Kernels::filter_row(row, image.channel_count, columns.taps.data(), columns.taps.size(),
                        filtered);
  };
  if (is_vertical_first) {
    for (const FilterTaps& taps : rows.taps) {
      Kernels::combine_rows(image.get_row(taps.first_index), image.stride, length, taps, sums.get(),
                            padded_row.data());
      filter_row(padded_row.data(), result);
      result += new_length;
    }
    return;
  }
  const size_t top = rows.taps.front().first_index;
  const size_t bottom = rows.taps.back().first_index + rows.taps.back().count;
  const auto filtered = allocate_scratch<uint8_t>((bottom - top) * new_length);
  for (size_t y = top; y < bottom; ++y) {
    const bool is_last_row = y + 1 == image.height;
    if (is_last_row) std::copy_n(image.get_row(y), length, padded_row.data());
    filter_row(is_last_row ? padded_row.data() : image.get_row(y),
               &filtered[(y - top) * new_length]);
  }
  for (const FilterTaps& taps : rows.taps) {
    Kernels::combine_rows(&filtered[(taps.first_index - top) * new_length], new_length, new_length,
                          taps, sums.get(), result);
    result += new_length;
  }
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_crop_window bcsdk_get_crop_window(size_t width, size_t height,
                                        bcsdk_antialias_options options) {
  if (!options.shorter_side) return {options.width, options.height, 0, 0};
  const size_t scaled_width = options.shorter_side * width / std::min(width, height);
  const size_t scaled_height = options.shorter_side * height / std::min(width, height);
  // torchvision rounds half to even.
  return {scaled_width, scaled_height, size_t(std::llrint((scaled_width - options.width) / 2.0)),
          size_t(std::llrint((scaled_height - options.height) / 2.0))};
}

bcsdk_error bcsdk_resize_antialiased(const bcsdk_image* image, bcsdk_antialias_options options,
                                     uint8_t* result) {
  return translate_errors([&] {
    const ImageView view(image, 0);
    require(result && options.width && options.height, "result must not be null or empty");
    require(
        !options.shorter_side || (options.shorter_side >= std::max(options.width, options.height) &&
                                  options.shorter_side <= kMaxScaledSide),
        "shorter_side must be 0, or from the width and the height to %zu; got %zu", kMaxScaledSide,
        options.shorter_side);
    const auto [width, height, left, top] = bcsdk_get_crop_window(view.width, view.height, options);
    if (std::max(width, height) > kMaxScaledSide) {
      return report_error(BCSDK_ERROR_INVALID_INPUT,
                          "the image is too long and narrow for a center crop: scaled, it would be "
                          "%zux%zu, and the limit is %zu pixels per side",
                          width, height, kMaxScaledSide);
    }
    const AxisFilter columns(view.width, width, left, options.width, options.is_bicubic);
    const AxisFilter rows(view.height, height, top, options.height, options.is_bicubic);
    // Pillow starts with the vertical pass if that removes more than twice as many lines.
    const ptrdiff_t removed_rows = view.height - height, removed_columns = view.width - width;
    const bool is_vertical_first = removed_rows > 0 && removed_rows > 2 * removed_columns;
    dispatch_isa(
        [&](auto isa) { resize_image<isa>(view, columns, rows, is_vertical_first, result); });
    return BCSDK_ERROR_NONE;
  });
}
