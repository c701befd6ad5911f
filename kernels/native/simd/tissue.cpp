// Plain loops, which the compiler vectorizes if the instruction set has byte shuffles.
#include "src/tissue.hpp"

#include "simd/vec.hpp"

namespace bcsdk {
namespace {

// Counts in bytes, which keeps every lane in use, over chunks that cannot overflow one.
template <class F>
inline size_t count_matches(size_t count, F is_match) {
  constexpr size_t kChunkSize = 192;
  size_t total = 0, start = 0;
  for (; start + kChunkSize <= count; start += kChunkSize) {
    uint8_t match_count = 0;
    for (size_t i = 0; i < kChunkSize; ++i) match_count += is_match(start + i);
    total += match_count;
  }
  for (; start < count; ++start) total += is_match(start);
  return total;
}

}  // namespace

template <Isa I>
void TissueKernels<I>::extract_green(const uint8_t* rgb, size_t count, uint8_t* __restrict green) {
  for (size_t i = 0; i < count; ++i) green[i] = rgb[3 * i + 1];
}

template <Isa I>
void TissueKernels<I>::whiten_background(const uint8_t* rgb, const uint8_t* mask, size_t count,
                                         uint8_t* __restrict result) {
  for (size_t i = 0; i < count; ++i)
    for (size_t channel = 0; channel < 3; ++channel)
      result[3 * i + channel] = rgb[3 * i + channel] | ~mask[i];
}

template <Isa I>
size_t TissueKernels<I>::count_nonzero(const uint8_t* values, size_t count) {
  return count_matches(count, [=](size_t i) { return values[i] != 0; });
}

template <Isa I>
size_t TissueKernels<I>::count_dark_pixels(const uint8_t* rgb, size_t count, uint8_t max_level) {
  return count_matches(count, [=](size_t i) {
    return max(max(rgb[3 * i], rgb[3 * i + 1]), rgb[3 * i + 2]) <= max_level;
  });
}

template struct TissueKernels<kIsa>;

}  // namespace bcsdk
