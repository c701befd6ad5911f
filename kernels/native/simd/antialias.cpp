#include "src/antialias.hpp"

#if defined(__AVX2__)
#include <smmintrin.h>
#endif

#include "simd/vec.hpp"

namespace bcsdk {
namespace {

constexpr int32_t kRoundingOffset = 1 << (kAntialiasWeightBits - 1);

inline uint8_t round_sum(int32_t sum) { return min(max(sum >> kAntialiasWeightBits, 0), 255); }

// GCC widens the four bytes one by one.
inline Vec<int32_t, 4> load_pixel(const uint8_t* pixel) {
#if defined(__AVX2__)
  return Vec<int32_t, 4>(_mm_cvtepu8_epi32(_mm_loadu_si32(pixel)));
#else
  return __builtin_convertvector((load<uint8_t, 4>(pixel)), Vec<int32_t, 4>);
#endif
}

}  // namespace

template <Isa I>
void AntialiasKernels<I>::filter_row(const uint8_t* row, size_t channel_count,
                                     const FilterTaps* taps, size_t new_width,
                                     uint8_t* __restrict result) {
  for (size_t x = 0; x < new_width; ++x) {
    const auto [first_index, count, weights] = taps[x];
    const uint8_t* pixels = row + first_index * channel_count;
    if (channel_count == 1) {
      int32_t sum = kRoundingOffset;
      for (size_t i = 0; i < count; ++i) sum += pixels[i] * weights[i];
      result[x] = round_sum(sum);
    } else {
      auto sums = splat<int32_t, 4>(kRoundingOffset);
      for (size_t i = 0; i < count; ++i) sums += load_pixel(pixels + 3 * i) * weights[i];
      for (int channel = 0; channel < 3; ++channel)
        result[3 * x + channel] = round_sum(sums[channel]);
    }
  }
}

template <Isa I>
void AntialiasKernels<I>::combine_rows(const uint8_t* first_row, size_t stride, size_t length,
                                       FilterTaps taps, int32_t* __restrict sums,
                                       uint8_t* __restrict result) {
  for (size_t i = 0; i < length; ++i) sums[i] = kRoundingOffset;
  for (size_t y = 0; y < taps.count; ++y)
    for (size_t i = 0; i < length; ++i) sums[i] += first_row[y * stride + i] * taps.weights[y];
  for (size_t i = 0; i < length; ++i) result[i] = round_sum(sums[i]);
}

template struct AntialiasKernels<kIsa>;

}  // namespace bcsdk
