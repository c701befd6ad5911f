#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk {

constexpr size_t kMaxPngPixelBytes = 8;
enum PngFilter : uint8_t { kPngNone, kPngSub, kPngUp, kPngAverage, kPngPaeth };

struct PngUnfilterJob {
  const uint8_t* filtered;
  size_t row_count, row_bytes, bytes_per_pixel;
  const uint8_t* previous_row;
  uint8_t* output;
};

template <Isa I>
void unfilter_png_rows(const PngUnfilterJob& job);

}  // namespace bcsdk
