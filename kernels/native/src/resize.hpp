#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk {

constexpr uint32_t kResizeWeightSum = 256;  // the sum of two interpolation weights
constexpr size_t kMaxResizeChannels = 4;

// Column data shared by all output rows. `row_length` is the number of values in an input row. The
// last three arrays are scratch, padded by kMaxResizeChannels values.
struct ResizeColumns {
  size_t row_length, channel_count, new_width;
  const size_t* left_offsets;  // per output pixel: the offset of its left input pixel
  const uint16_t* weights;     // per output value: the weight of its right input pixel
  uint16_t *blended_row, *left_values, *right_values;
};

template <Isa I>
void resize_row(const ResizeColumns& columns, const uint8_t* upper, const uint8_t* lower,
                uint16_t lower_weight, uint8_t* result);

}  // namespace bcsdk
