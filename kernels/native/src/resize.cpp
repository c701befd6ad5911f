#include "bcsdk/resize.h"

#include <algorithm>
#include <cmath>

#include "src/resize.hpp"
#include "src/scratch.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

struct Tap {
  size_t first_index;
  uint16_t weight;  // of pixel first_index + 1; 0 if that is outside the image
};

// Pixel centers are aligned. The arithmetic matches OpenCV's, so the weights round identically.
Tap compute_tap(size_t index, size_t size, size_t new_size) {
  const double scale = 1 / (double(new_size) / size);
  const volatile double center = scale * (index + 0.5);  // volatile prevents fused multiply-add
  const double coordinate = std::clamp(center - 0.5, 0.0, size - 1.0);
  return {size_t(coordinate),
          uint16_t(std::lrint((coordinate - size_t(coordinate)) * kResizeWeightSum))};
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_status bcsdk_resize(const uint8_t* image, size_t height, size_t width, size_t channels,
                          uint8_t* result, size_t new_height, size_t new_width) {
  return translate_exceptions([&] {
    require(image && height && width && result && new_height && new_width,
            "image and result must not be null or empty; got %zu x %zu and %zu x %zu", height,
            width, new_height, new_width);
    require(channels >= 1 && channels <= kMaxResizeChannels,
            "image must have 1 to 4 channels; got %zu", channels);
    const size_t row_length = width * channels, new_row_length = new_width * channels;
    ScratchVector<size_t> left_offsets(new_width);
    ScratchVector<uint16_t> weights(new_row_length), blended_row(row_length + kMaxResizeChannels),
        left_values(new_row_length + kMaxResizeChannels), right_values(left_values.size());
    for (size_t x = 0; x < new_width; ++x) {
      const Tap tap = compute_tap(x, width, new_width);
      left_offsets[x] = tap.first_index * channels;
      std::fill_n(&weights[x * channels], channels, tap.weight);
    }
    const ResizeColumns columns{row_length,          channels,           new_width,
                                left_offsets.data(), weights.data(),     blended_row.data(),
                                left_values.data(),  right_values.data()};
    dispatch_isa([&](auto isa) {
      for (size_t y = 0; y < new_height; ++y) {
        const Tap tap = compute_tap(y, height, new_height);
        const uint8_t* upper = image + tap.first_index * row_length;
        resize_row<isa>(columns, upper, tap.weight ? upper + row_length : upper, tap.weight,
                        result + y * new_row_length);
      }
    });
  });
}
