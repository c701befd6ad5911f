// Transposes between rows in memory and column vectors, so that each lane processes one case.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <utility>  // only for index_sequence, which emits no code

#include "simd/vec.hpp"

namespace bcsdk {
namespace {

// Shuffles are cheapest within a 16-byte segment.
template <class T>
constexpr size_t kSegmentLanes = 16 / sizeof(T);

// Loads a vector whose segments are `stride` values apart in memory.
template <class T>
inline Vec<T> load_segments(const T* source, [[maybe_unused]] size_t stride) {
#if defined(__AVX2__)
  const auto load_segment = [&](size_t i) {
    return __m128(load<T, kSegmentLanes<T>>(source + i * stride));
  };
#if defined(__AVX512F__)
  __m512 combined = _mm512_castps128_ps512(load_segment(0));
  combined = _mm512_insertf32x4(combined, load_segment(1), 1);
  combined = _mm512_insertf32x4(combined, load_segment(2), 2);
  return Vec<T>(_mm512_insertf32x4(combined, load_segment(3), 3));
#else
  return Vec<T>(_mm256_set_m128(load_segment(1), load_segment(0)));
#endif
#else
  return load(source);
#endif
}

// Interleaves the low (kHalf = 0) or high (kHalf = 1) half of each group of lanes of a and b.
template <size_t kGroupLanes, size_t kHalf, class V, size_t... I>
inline V interleave_lanes(V a, V b, std::index_sequence<I...>) {
  return __builtin_shufflevector(a, b,
                                 (I / kGroupLanes * kGroupLanes + kHalf * kGroupLanes / 2 +
                                  I % kGroupLanes / 2 + I % 2 * sizeof...(I))...);
}

// Transposes kLanes<T> rows into `column_count` vectors. Reads and writes up to one segment past
// the end.
template <class T>
inline void load_columns(const T* rows, size_t column_count, Vec<T>* columns) {
  constexpr size_t kTileSize = kSegmentLanes<T>;
  constexpr auto lane_indices = std::make_index_sequence<kLanes<T>>{};
  for (size_t offset = 0; offset < column_count; offset += kTileSize) {
    Vec<T> tile[kTileSize];
    for (size_t i = 0; i < kTileSize; ++i)
      tile[i] = load_segments(rows + i * column_count + offset, kTileSize * column_count);
    for (size_t round = 1; round < kTileSize; round *= 2) {
      Vec<T> next_tile[kTileSize];
      for (size_t i = 0; i < kTileSize / 2; ++i) {
        next_tile[2 * i] =
            interleave_lanes<kTileSize, 0>(tile[i], tile[i + kTileSize / 2], lane_indices);
        next_tile[2 * i + 1] =
            interleave_lanes<kTileSize, 1>(tile[i], tile[i + kTileSize / 2], lane_indices);
      }
      for (size_t i = 0; i < kTileSize; ++i) tile[i] = next_tile[i];
    }
    for (size_t i = 0; i < kTileSize; ++i) columns[offset + i] = tile[i];
  }
}

// load_columns for the last rows of an array: stays in bounds and zeroes the unused lanes.
template <class T>
inline void load_tail_columns(const T* rows, size_t row_count, size_t column_count,
                              Vec<T>* columns) {
  for (size_t column = 0; column < column_count; ++column) columns[column] = Vec<T>{};
  for (size_t row = 0; row < row_count; ++row) {
    for (size_t column = 0; column < column_count; ++column)
      columns[column][row] = rows[row * column_count + column];
  }
}

template <class T>
inline void store_rows(T* rows, size_t row_count, size_t column_count, const Vec<T>* columns) {
  constexpr size_t kLaneCount = kLanes<T>;
  if (column_count == 2 && row_count == kLaneCount) {
    store(rows, interleave_lanes<kLaneCount, 0>(columns[0], columns[1],
                                                std::make_index_sequence<kLaneCount>{}));
    store(rows + kLaneCount, interleave_lanes<kLaneCount, 1>(
                                 columns[0], columns[1], std::make_index_sequence<kLaneCount>{}));
    return;
  }
  for (size_t column = 0; column < column_count; ++column) {
    for (size_t row = 0; row < row_count; ++row)
      rows[row * column_count + column] = columns[column][row];
  }
}

}  // namespace
}  // namespace bcsdk
