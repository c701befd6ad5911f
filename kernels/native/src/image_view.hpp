#pragma once

#include <algorithm>

#include "bcsdk/image.h"
#include "src/status.hpp"

namespace bcsdk {

// Rounds value / 257, in arithmetic that fits 16-bit lanes.
inline uint8_t scale_to_8_bits(uint16_t value) {
  const uint16_t shifted = std::min<uint16_t>(value, 65535 - 128) + 128;
  return uint16_t(shifted - (shifted >> 8)) >> 8;
}

// A validated bcsdk_image, whose stride is never 0.
struct ImageView : bcsdk_image {
  explicit ImageView(const bcsdk_image* image) {
    require(image && image->pixels && image->width && image->height,
            "image must not be null or empty");
    bcsdk_image::operator=(*image);
    require(channel_count == 1 || channel_count == 3, "channel_count must be 1 or 3; got %zu",
            channel_count);
    require(sample_bytes == 1 || sample_bytes == 2, "sample_bytes must be 1 or 2; got %zu",
            sample_bytes);
    require(std::max(width, height) < size_t{1} << 28, "each side must be under 2^28; got %zux%zu",
            width, height);
    if (stride == 0) stride = row_bytes();
    require(stride >= row_bytes(), "stride must be 0 or at least %zu; got %zu", row_bytes(),
            stride);
    require((uintptr_t(pixels) | stride) % sample_bytes == 0,
            "pixels and stride must be multiples of sample_bytes");
  }

  // Also requires contiguous 8-bit samples, in `expected_channel_count` channels unless that is 0.
  ImageView(const bcsdk_image* image, size_t expected_channel_count) : ImageView(image) {
    require(sample_bytes == 1 && stride == row_bytes(), "image must be contiguous, with 8 bits");
    require(expected_channel_count == 0 || channel_count == expected_channel_count,
            "channel_count must be %zu; got %zu", expected_channel_count, channel_count);
  }

  size_t pixel_count() const { return width * height; }
  size_t row_length() const { return width * channel_count; }
  size_t row_bytes() const { return row_length() * sample_bytes; }

  template <class T = uint8_t>
  const T* get_row(size_t y) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(pixels) + y * stride);
  }

  // `box` must lie inside the image.
  ImageView crop(const bcsdk_box& box) const {
    ImageView cropped = *this;
    cropped.pixels = get_row(box.y) + box.x * channel_count * sample_bytes;
    cropped.width = box.width;
    cropped.height = box.height;
    return cropped;
  }
};

// The pixels of an image on a sparse grid, which has at most 2 * `side` - 1 of them per side.
struct SampleGrid {
  SampleGrid(const ImageView& image, size_t side)
      : image(image),
        row_step(std::max<size_t>(image.height / side, 1)),
        column_step(std::max<size_t>(image.width / side, 1)),
        pixel_count(((image.height - 1) / row_step + 1) * ((image.width - 1) / column_step + 1)) {}

  // Calls body(const T* pixel) for the grid's pixels in row `y` of the image.
  template <class T = uint8_t, class F>
  void for_each_pixel_in_row(size_t y, F&& body) const {
    const size_t row_length = image.row_length(), step = column_step * image.channel_count;
    const T* row = image.get_row<T>(y);
    for (size_t offset = 0; offset < row_length; offset += step) body(row + offset);
  }

  template <class T = uint8_t, class F>
  void for_each_pixel(F&& body) const {
    for (size_t y = 0; y < image.height; y += row_step) for_each_pixel_in_row<T>(y, body);
  }

  const ImageView image;
  const size_t row_step, column_step, pixel_count;
};

}  // namespace bcsdk
