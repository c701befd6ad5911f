// Operations on 16-bit lanes that vector extensions cannot express. Each works within 16-byte
// segments, as x86 does.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd/columns.hpp"

namespace bcsdk {
namespace {

using Words = Vec<int16_t>;
using Sums = Vec<int32_t>;

// Returns pairs[2i] * weights[2i] + pairs[2i + 1] * weights[2i + 1] in lane i.
inline Sums multiply_pairs(Words pairs, Words weights) {
#if defined(__AVX512BW__)
  return (Sums)_mm512_madd_epi16((__m512i)pairs, (__m512i)weights);
#elif defined(__AVX2__)
  return (Sums)_mm256_madd_epi16((__m256i)pairs, (__m256i)weights);
#elif defined(__x86_64__)
  return (Sums)_mm_madd_epi16((__m128i)pairs, (__m128i)weights);
#elif defined(__aarch64__)
  return vpaddq_s32(vmull_s16(vget_low_s16(pairs), vget_low_s16(weights)),
                    vmull_high_s16(pairs, weights));
#else
  Sums sums;
  for (size_t i = 0; i < kLanes<int32_t>; ++i)
    sums[i] = pairs[2 * i] * weights[2 * i] + pairs[2 * i + 1] * weights[2 * i + 1];
  return sums;
#endif
}

// Each segment of the result has that segment of `low`, then that of `high`, with saturation.
inline Words pack_words(Sums low, Sums high) {
#if defined(__AVX512BW__)
  return (Words)_mm512_packs_epi32((__m512i)low, (__m512i)high);
#elif defined(__AVX2__)
  return (Words)_mm256_packs_epi32((__m256i)low, (__m256i)high);
#elif defined(__x86_64__)
  return (Words)_mm_packs_epi32((__m128i)low, (__m128i)high);
#elif defined(__aarch64__)
  return vqmovn_high_s32(vqmovn_s32(low), high);
#else
  Words words;
  for (size_t i = 0; i < 8; ++i) words[i] = min(max(i < 4 ? low[i] : high[i - 4], -32768), 32767);
  return words;
#endif
}

// As pack_words, from words to bytes of 0 to 255.
inline Vec<uint8_t> pack_bytes(Words low, Words high) {
#if defined(__AVX512BW__)
  return (Vec<uint8_t>)_mm512_packus_epi16((__m512i)low, (__m512i)high);
#elif defined(__AVX2__)
  return (Vec<uint8_t>)_mm256_packus_epi16((__m256i)low, (__m256i)high);
#elif defined(__x86_64__)
  return (Vec<uint8_t>)_mm_packus_epi16((__m128i)low, (__m128i)high);
#elif defined(__aarch64__)
  return vqmovun_high_s16(vqmovun_s16(low), high);
#else
  Vec<uint8_t> bytes;
  for (size_t i = 0; i < 16; ++i) bytes[i] = min(max(i < 8 ? +low[i] : +high[i - 8], 0), 255);
  return bytes;
#endif
}

// Interleaves the low (kHalf = 0) or high (kHalf = 1) half of each segment, in units of T.
template <class T, size_t kHalf>
inline Words interleave_as(Words a, Words b) {
  return (Words)interleave_lanes<kSegmentLanes<T>, kHalf>((Vec<T>)a, (Vec<T>)b,
                                                          std::make_index_sequence<kLanes<T>>{});
}

}  // namespace
}  // namespace bcsdk
