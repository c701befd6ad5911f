// Operations, mostly on bytes, that vector extensions cannot express or that compile to slow code.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd/vec.hpp"

namespace bcsdk {
namespace {

using Uint8Vector = Vec<uint8_t>;
using Int8Vector = Vec<int8_t>;

// Returns `replacement` in lanes where value < limit and current == expected, else `current`.
inline Int8Vector replace_where_below(Int8Vector current, Int8Vector expected,
                                      Int8Vector replacement, Int8Vector value, Int8Vector limit) {
#if defined(__AVX512BW__)
  const __mmask64 below = _mm512_cmpgt_epi8_mask((__m512i)limit, (__m512i)value);
  const __mmask64 mask = _mm512_mask_cmpeq_epi8_mask(below, (__m512i)current, (__m512i)expected);
  return (Int8Vector)_mm512_mask_mov_epi8((__m512i)current, mask, (__m512i)replacement);
#elif defined(__AVX2__)
  const Int8Vector mask = (value < limit) & (current == expected);
  return (Int8Vector)_mm256_blendv_epi8((__m256i)current, (__m256i)replacement, (__m256i)mask);
#else
  return (value < limit) & (current == expected) ? replacement : current;
#endif
}

// Returns a mask with one bit per lane, set where the byte is negative.
inline uint64_t extract_sign_bits(Int8Vector bytes) {
#if defined(__AVX512BW__)
  return _mm512_movepi8_mask((__m512i)bytes);
#elif defined(__AVX2__)
  return static_cast<uint32_t>(_mm256_movemask_epi8((__m256i)bytes));
#else
  // The multiplication gathers the eight sign bits in the highest byte.
  const auto top_bits = (Vec<uint64_t>)bytes & 0x8080808080808080;
  return top_bits[0] * 0x0002040810204081 >> 56 | top_bits[1] * 0x0002040810204081 >> 56 << 8;
#endif
}

// Counts the floats or doubles in the 64 bytes at `line` that are less than `value`.
template <class Real>
inline size_t count_below(const Real* line, Real value) {
  const auto values = splat(value);
#if defined(__AVX512F__)
  if constexpr (sizeof(Real) == 4) {
    return __builtin_popcount(_mm512_cmp_ps_mask(values, load(line), _CMP_GT_OQ));
  } else {
    return __builtin_popcount(_mm512_cmp_pd_mask(values, load(line), _CMP_GT_OQ));
  }
#elif defined(__AVX2__)
  const auto low = (__m256)(load(line) < values),
             high = (__m256)(load(line + kLanes<Real>) < values);
  if constexpr (sizeof(Real) == 4) {
    return __builtin_popcount(_mm256_movemask_ps(low) << 8 | _mm256_movemask_ps(high));
  } else {
    return __builtin_popcount(_mm256_movemask_ps(_mm256_blend_ps(low, high, 0xaa)));
  }
#else
  auto below = load(line) < values;  // each lane is 0 or -1
  for (size_t i = 1; i < 4; ++i) below += load(line + i * kLanes<Real>) < values;
  int64_t total = 0;
  for (size_t i = 0; i < kLanes<Real>; ++i) total -= below[i];
  return total;
#endif
}

// Whether look_up_bytes is fast for 256-byte tables.
#if defined(__AVX512VBMI__) || defined(__aarch64__)
constexpr bool kHasFastByteLookup = true;
#else
constexpr bool kHasFastByteLookup = false;
#endif

// Sets results[table] = tables[table * stride + index] in each lane. Requires index < entry_count,
// and a `stride` of 64, 128 or 256 that is at least `entry_count`.
template <size_t kTableCount>
inline void look_up_bytes(const uint8_t* tables, size_t stride, [[maybe_unused]] size_t entry_count,
                          Uint8Vector index, Uint8Vector (&results)[kTableCount]) {
#if defined(__AVX512VBMI__)
  const auto indices = (__m512i)index;
  const auto load_segment = [&](size_t table, size_t i) {
    return (__m512i)load(tables + table * stride + 64 * i);
  };
  if (stride == 64) {
    // The unmasked intrinsic makes GCC 12 warn about an uninitialized value.
    for (size_t table = 0; table < kTableCount; ++table) {
      results[table] =
          (Uint8Vector)_mm512_maskz_permutexvar_epi8(~0ull, indices, load_segment(table, 0));
    }
    return;
  }
  for (size_t table = 0; table < kTableCount; ++table) {
    results[table] = (Uint8Vector)_mm512_permutex2var_epi8(load_segment(table, 0), indices,
                                                           load_segment(table, 1));
    if (stride == 128) continue;
    results[table] = index < 128 ? results[table]
                                 : (Uint8Vector)_mm512_permutex2var_epi8(
                                       load_segment(table, 2), indices, load_segment(table, 3));
  }
#elif defined(__AVX2__)
  for (size_t table = 0; table < kTableCount; ++table) results[table] = Uint8Vector{};
  for (size_t offset = 0; offset < entry_count; offset += 16, index -= 16) {
    // Indices outside these 16 entries get their top bit set, so the shuffle returns zero.
    const __m256i indices = _mm256_adds_epu8((__m256i)index, _mm256_set1_epi8(0x70));
    for (size_t table = 0; table < kTableCount; ++table) {
      const auto segment = (__m128i)load<uint8_t, 16>(tables + table * stride + offset);
      results[table] |=
          (Uint8Vector)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(segment), indices);
    }
  }
#elif defined(__aarch64__)
  for (size_t table = 0; table < kTableCount; ++table) results[table] = Uint8Vector{};
  for (size_t offset = 0; offset < entry_count; offset += 64, index -= 64) {
    for (size_t table = 0; table < kTableCount; ++table) {
      const uint8x16x4_t segment = vld1q_u8_x4(tables + table * stride + offset);
      results[table] =
          (Uint8Vector)vqtbx4q_u8((uint8x16_t)results[table], segment, (uint8x16_t)index);
    }
  }
#else
  for (size_t table = 0; table < kTableCount; ++table) {
    uint8_t lanes[kVectorBytes];
    for (size_t i = 0; i < kVectorBytes; ++i) lanes[i] = tables[table * stride + index[i]];
    results[table] = load(lanes);
  }
#endif
}

}  // namespace
}  // namespace bcsdk
