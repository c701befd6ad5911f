// Pixel operations that vector extensions cannot express. Results are bit-identical across
// instruction sets.
#pragma once

#include "simd/vec.hpp"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "even lanes must be the low halves");

namespace bcsdk {
namespace {

using Int16Vector = Vec<int16_t>;
using Uint16Vector = Vec<uint16_t>;
using Int32Vector = Vec<int32_t>;

// Returns `even` in the even lanes and `odd` in the odd lanes.
inline Int16Vector broadcast_pair(int16_t even, int16_t odd) {
  return (Int16Vector)splat<uint32_t>(uint32_t{uint16_t(odd)} << 16 | uint16_t(even));
}

// Lane i is a[2i] * b[2i] + a[2i + 1] * b[2i + 1].
inline Int32Vector multiply_add_pairs(Int16Vector a, Int16Vector b) {
#if defined(__AVX512BW__)
  return (Int32Vector)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Int32Vector)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (Int32Vector)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  Int32Vector sums;
  for (size_t i = 0; i < kLanes<int32_t>; ++i)
    sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
#endif
}

// Returns the high 16 bits of each product.
inline Uint16Vector multiply_high(Uint16Vector a, Uint16Vector b) {
#if defined(__AVX512BW__)
  return (Uint16Vector)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Uint16Vector)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (Uint16Vector)_mm_mulhi_epu16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  return vuzp2q_u16((Uint16Vector)vmull_u16(vget_low_u16(a), vget_low_u16(b)),
                    (Uint16Vector)vmull_high_u16(a, b));
#else
  for (size_t i = 0; i < kLanes<uint16_t>; ++i) a[i] = uint32_t{a[i]} * b[i] >> 16;
  return a;
#endif
}

// Interleaves the high 16 bits of each lane of `even` and `odd`.
inline Int16Vector interleave_high_halves(Int32Vector even, Int32Vector odd) {
  return (Int16Vector)((Vec<uint32_t>)even >> 16 | ((Vec<uint32_t>)odd & 0xffff0000));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each 8-lane mask, the indices of its selected lanes, one byte each.
struct CompressTable {
  uint64_t lane_indices[256] = {};
  constexpr CompressTable() {
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 7; lane >= 0; --lane)
        if (mask >> lane & 1) lane_indices[mask] = lane_indices[mask] << 8 | lane;
  }
};
constexpr CompressTable kCompressTable;
#endif

// Appends the values above `threshold` and returns the new end. May write a full vector at
// `destination`.
inline int32_t* append_above(int32_t* destination, Int32Vector values, Int32Vector threshold) {
#if defined(__AVX512F__)
  const __mmask16 mask = _mm512_cmpgt_epi32_mask((__m512i)values, (__m512i)threshold);
  // Merging into `values` avoids the zeroing form's false dependency on AMD cores.
  store(destination, _mm512_mask_compress_epi32((__m512i)values, mask, (__m512i)values));
  return destination + __builtin_popcount(mask);
#elif defined(__AVX2__)
  const int mask = _mm256_movemask_ps((__m256)(values > threshold));
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kCompressTable.lane_indices[mask]));
  store(destination, _mm256_permutevar8x32_epi32((__m256i)values, lanes));
  return destination + __builtin_popcount(mask);
#else
  const Int32Vector above = values > threshold;
  const auto halves = (Vec<uint64_t>)above;
  if (!(halves[0] | halves[1])) return destination;
  for (size_t i = 0; i < kLanes<int32_t>; ++i) {
    *destination = values[i];
    destination -= above[i];
  }
  return destination;
#endif
}

}  // namespace
}  // namespace bcsdk
