// A filtered byte depends on its left, upper and upper-left neighbors, so a row cannot be
// vectorized along its length. Instead each lane processes one row of a band, one pixel behind the
// previous lane, which has then just produced the upper byte.
#include "src/png.hpp"

#include "simd/columns.hpp"

namespace bcsdk {
namespace {

using Uint8Vector = Vec<uint8_t>;
constexpr size_t kBandRows = kLanes<uint8_t>, kTileSteps = kSegmentLanes<uint8_t>;
using Segment = Vec<uint8_t, kTileSteps>;

// Transposes rows and steps within each 16-byte segment of the vectors.
inline void transpose_tile(Uint8Vector (&tile)[kTileSteps]) {
  constexpr auto lanes = std::make_index_sequence<kBandRows>{};
#pragma GCC unroll 4
  for (size_t round = 1; round < kTileSteps; round *= 2) {
    Uint8Vector next_tile[kTileSteps];
#pragma GCC unroll 8
    for (size_t i = 0; i < kTileSteps / 2; ++i) {
      next_tile[2 * i] = interleave_lanes<kTileSteps, 0>(tile[i], tile[i + kTileSteps / 2], lanes);
      next_tile[2 * i + 1] =
          interleave_lanes<kTileSteps, 1>(tile[i], tile[i + kTileSteps / 2], lanes);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kTileSteps; ++i) tile[i] = next_tile[i];
  }
}

// Shifts each lane to the next one, and sets lane 0 to `first_lane`.
template <size_t... I>
inline Uint8Vector shift_lanes(Uint8Vector lanes, uint8_t first_lane, std::index_sequence<I...>) {
#if defined(__AVX512F__) || !defined(__x86_64__)
  return __builtin_shufflevector(splat(first_lane), lanes, (kBandRows - 1 + I)...);
#elif defined(__AVX2__)
  const __m256i carry = _mm256_permute2x128_si256((__m256i)splat(first_lane), (__m256i)lanes, 0x20);
  return (Uint8Vector)_mm256_alignr_epi8((__m256i)lanes, carry, 15);
#else  // without SSSE3, GCC would shuffle byte by byte
  return (Uint8Vector)_mm_slli_si128((__m128i)lanes, 1) |
         (Uint8Vector)_mm_cvtsi32_si128(first_lane);
#endif
}

inline Uint8Vector compute_distance(Uint8Vector a, Uint8Vector b) { return max(a, b) - min(a, b); }

// The Paeth costs of the PNG specification, in 8 bits. Where `left` and `up` are on the same side
// of `up_left`, its cost is the sum of theirs, so it is never selected.
inline Uint8Vector predict_paeth(Uint8Vector left, Uint8Vector up, Uint8Vector up_left) {
  const Uint8Vector left_cost = compute_distance(up, up_left),
                    up_cost = compute_distance(left, up_left);
  const Uint8Vector same_side = (Uint8Vector)((left >= up_left) == (up >= up_left));
  const Uint8Vector up_left_cost = compute_distance(left_cost, up_cost) | same_side;
  const Uint8Vector nearest = left_cost <= up_cost ? left : up;
  return min(left_cost, up_cost) <= up_left_cost ? nearest : up_left;
}

inline Uint8Vector predict_bytes(Uint8Vector filters, Uint8Vector left, Uint8Vector up,
                                 Uint8Vector up_left) {
  const auto select_filter = [&](uint8_t filter, Uint8Vector value) {
    return (Uint8Vector)(filters == filter) & value;
  };
  const Uint8Vector average = (left & up) + ((left ^ up) >> 1);
  return select_filter(kPngSub, left) | select_filter(kPngUp, up) |
         select_filter(kPngAverage, average) |
         select_filter(kPngPaeth, predict_paeth(left, up, up_left));
}

// A negative `offset` wraps around, so one comparison tests both ends of a row.
inline bool is_inside_row(size_t offset, size_t row_bytes) {
  return offset < row_bytes && offset + kTileSteps <= row_bytes;
}
inline bool is_outside_row(size_t offset, size_t row_bytes) {
  return offset + (kTileSteps - 1) >= row_bytes + (kTileSteps - 1);
}

inline Segment load_clipped(const uint8_t* row, size_t offset, size_t row_bytes) {
  if (is_inside_row(offset, row_bytes)) return load<uint8_t, kTileSteps>(row + offset);
  uint8_t bytes[kTileSteps] = {};
  for (size_t i = 0; i < kTileSteps && !is_outside_row(offset, row_bytes); ++i) {
    if (offset + i < row_bytes) bytes[i] = row[offset + i];
  }
  return load<uint8_t, kTileSteps>(bytes);
}

inline void store_clipped(uint8_t* row, size_t offset, size_t row_bytes, Segment bytes) {
  if (is_inside_row(offset, row_bytes)) return store(row + offset, bytes);
  for (size_t i = 0; i < kTileSteps && !is_outside_row(offset, row_bytes); ++i) {
    if (offset + i < row_bytes) row[offset + i] = bytes[i];
  }
}

void unfilter_band(const PngUnfilterJob& job, size_t first_row) {
  const size_t row_count = min(kBandRows, job.row_count - first_row), row_bytes = job.row_bytes,
               lag = job.bytes_per_pixel;
  const uint8_t* input = job.filtered + first_row * (row_bytes + 1) + 1;
  uint8_t* output = job.output + first_row * row_bytes;
  const uint8_t* previous_row = first_row ? output - row_bytes : job.previous_row;
  Uint8Vector filters = {};
  for (size_t row = 0; row < row_count; ++row) filters[row] = (input - 1)[row * (row_bytes + 1)];

  // Both arrays begin with the last kHistorySteps values of the previous tile.
  constexpr size_t kHistorySteps = kMaxPngPixelBytes;
  Uint8Vector decoded[kHistorySteps + kTileSteps] = {}, up_bytes[kHistorySteps + kTileSteps] = {};
  for (size_t offset = 0; offset < row_bytes + (row_count - 1) * lag; offset += kTileSteps) {
    const bool is_full_tile = row_count == kBandRows && offset >= (kBandRows - 1) * lag &&
                              offset + kTileSteps <= row_bytes;
    Uint8Vector tile[kTileSteps];
    const auto get_segment = [&](size_t row) {
      return reinterpret_cast<uint8_t*>(&tile[row % kTileSteps]) + row / kTileSteps * kTileSteps;
    };
    if (is_full_tile) {
      const size_t stride = row_bytes + 1 - lag;
      for (size_t i = 0; i < kTileSteps; ++i)
        tile[i] = load_segments(input + offset + i * stride, kTileSteps * stride);
    } else {
      for (Uint8Vector& segments : tile) segments = Uint8Vector{};
      for (size_t row = 0; row < row_count; ++row) {
        store(get_segment(row),
              load_clipped(input + row * (row_bytes + 1), offset - row * lag, row_bytes));
      }
    }
    transpose_tile(tile);
    const Segment above = previous_row ? load_clipped(previous_row, offset, row_bytes) : Segment{};
    for (size_t step = 0; step < kTileSteps; ++step) {
      const size_t index = kHistorySteps + step;
      const Uint8Vector left = decoded[index - lag];
      up_bytes[index] = shift_lanes(left, above[step], std::make_index_sequence<kBandRows>{});
      tile[step] = decoded[index] =
          tile[step] + predict_bytes(filters, left, up_bytes[index], up_bytes[index - lag]);
    }
    transpose_tile(tile);
    if (is_full_tile) {
#pragma GCC unroll 16
      for (size_t row = 0; row < kBandRows; ++row) {
        store(output + offset + row * (row_bytes - lag),
              load<uint8_t, kTileSteps>(get_segment(row)));
      }
    } else {
      for (size_t row = 0; row < row_count; ++row) {
        store_clipped(output + row * row_bytes, offset - row * lag, row_bytes,
                      load<uint8_t, kTileSteps>(get_segment(row)));
      }
    }
    for (size_t i = 0; i < kHistorySteps; ++i) {
      decoded[i] = decoded[kTileSteps + i];
      up_bytes[i] = up_bytes[kTileSteps + i];
    }
  }
}

}  // namespace

template <Isa I>
void unfilter_png_rows(const PngUnfilterJob& job) {
  for (size_t first_row = 0; first_row < job.row_count; first_row += kBandRows)
    unfilter_band(job, first_row);
}

template void unfilter_png_rows<kIsa>(const PngUnfilterJob&);

}  // namespace bcsdk
