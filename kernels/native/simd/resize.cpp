// Rounding happens only at the end, so the vertical pass, which is contiguous, can run first.
#include "src/resize.hpp"

#include "simd/vec.hpp"

namespace bcsdk {

template <Isa I>
void resize_row(const ResizeColumns& shared_columns, const uint8_t* upper, const uint8_t* lower,
                uint16_t lower_weight, uint8_t* __restrict result) {
  const ResizeColumns columns = shared_columns;  // a local copy, which no store can alias
  const uint16_t upper_weight = kResizeWeightSum - lower_weight;
  for (size_t i = 0; i < columns.row_length; ++i) {
    columns.blended_row[i] = upper[i] * upper_weight + lower[i] * lower_weight;
  }
  // Each pixel is copied with kMaxResizeChannels values. The next pixel overwrites the excess.
#pragma GCC unroll 4
  for (size_t x = 0; x < columns.new_width; ++x) {
    const uint16_t* left = columns.blended_row + columns.left_offsets[x];
    store(columns.left_values + x * columns.channel_count,
          load<uint16_t, kMaxResizeChannels>(left));
    store(columns.right_values + x * columns.channel_count,
          load<uint16_t, kMaxResizeChannels>(left + columns.channel_count));
  }
  for (size_t i = 0; i < columns.new_width * columns.channel_count; ++i) {
    const uint16_t right_weight = columns.weights[i], left_weight = kResizeWeightSum - right_weight;
    const uint32_t sum = uint32_t{columns.left_values[i]} * left_weight +
                         uint32_t{columns.right_values[i]} * right_weight;
    result[i] =
        (sum + kResizeWeightSum * kResizeWeightSum / 2) / (kResizeWeightSum * kResizeWeightSum);
  }
}

template void resize_row<kIsa>(const ResizeColumns&, const uint8_t*, const uint8_t*, uint16_t,
                               uint8_t*);

}  // namespace bcsdk
