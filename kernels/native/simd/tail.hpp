// Loops over float or double arrays whose length is not a multiple of the lane count.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "simd/vec.hpp"

namespace bcsdk {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
inline __m256i make_prefix_mask(size_t byte_count) {
  return __m256i(Vec<int32_t>{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int32_t>(byte_count));
}
#endif

// Loads the first `lane_count` lanes and zeroes the others.
template <class T>
inline Vec<T> load_partial(const T* source, size_t lane_count) {
  if (__builtin_constant_p(lane_count) && lane_count == kLanes<T>) return load(source);
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_ps(_bzhi_u32(~0u, lane_count * sizeof(T) / 4), source));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(source),
                                   make_prefix_mask(lane_count * sizeof(T))));
#else
  Vec<T> value{};
  for (size_t i = 0; i < kLanes<T>; ++i) value[i] = i < lane_count ? source[i] : 0;
  return value;
#endif
}

template <class T>
inline void store_partial(T* destination, size_t lane_count, Vec<T> value) {
  if (__builtin_constant_p(lane_count) && lane_count == kLanes<T>) return store(destination, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(destination, _bzhi_u32(~0u, lane_count * sizeof(T) / 4), __m512(value));
#else
  // The AVX2 masked store is slower than this loop on AMD.
  for (size_t i = 0; i < kLanes<T>; ++i) {
    if (i < lane_count) destination[i] = value[i];
  }
#endif
}

// Calls body(offset, lane_count) for each vector of [0, size). Only the last vector can be partial;
// for the others `lane_count` is a compile-time constant once the caller is flattened.
template <class T, class F>
inline void for_each_vector(size_t size, F body) {
  size_t offset = 0;
  for (; offset + kLanes<T> <= size; offset += kLanes<T>) body(offset, kLanes<T>);
  if (offset < size) body(offset, size - offset);
}

}  // namespace
}  // namespace bcsdk
