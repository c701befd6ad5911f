#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk {

constexpr int kAntialiasWeightBits = 22;

// The input pixels that one output pixel averages, along one axis.
struct FilterTaps {
  size_t first_index, count;
  const int32_t* weights;
};

template <Isa I>
struct AntialiasKernels {
  // Filters one row horizontally. It reads up to kAntialiasPadding bytes past `row`'s end.
  static void filter_row(const uint8_t* row, size_t channel_count, const FilterTaps* taps,
                         size_t new_width, uint8_t* result);
  // Combines `taps.count` rows that are `stride` bytes apart. `sums` is scratch.
  static void combine_rows(const uint8_t* first_row, size_t stride, size_t length, FilterTaps taps,
                           int32_t* sums, uint8_t* result);
};

constexpr size_t kAntialiasPadding = 1;

}  // namespace bcsdk
