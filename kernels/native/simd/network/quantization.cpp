// Converts rows to INT16, with a scale for each block. No calibration is needed.
#include "simd/network/product.hpp"

namespace bcsdk::network {
namespace {

// Each block of a row is scaled to this L2 norm, and each block of a column of weights to at most
// 65535. By the Cauchy-Schwarz inequality no sum then reaches 2^31, whatever the input.
constexpr float kRowNorm = 32700;
// Adding this rounds a float to an integer, which the low bits of the sum hold.
constexpr float kRoundingBias = 0x1.8p23f;
// The norms of a chunk of rows are all found before any is used, which hides their latency.
constexpr size_t kChunkRows = 16, kQuadRows = 4, kBlockValues = 2 * kBlockSteps;
using Quad = Vec<float, kQuadRows>;

template <class V>
BCSDK_INLINE Quad fold_to_quad(V x) {
  if constexpr (kVectorLanes<V> == 4) {
    return x;
  } else if constexpr (kVectorLanes<V> == 8) {
    return __builtin_shufflevector(x, x, 0, 1, 2, 3) + __builtin_shufflevector(x, x, 4, 5, 6, 7);
  } else {
    return fold_to_quad(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7) +
                        __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15));
  }
}

BCSDK_INLINE Quad add_adjacent_lanes(Quad a, Quad b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

// Returns the sums of squares of four rows, whose vectors are read(row, index).
template <class F>
BCSDK_INLINE Quad sum_squares(size_t length, F read) {
  Floats even[kQuadRows] = {}, odd[kQuadRows] = {};
  size_t index = 0;
  for (; index + 2 * kFloatLanes <= length; index += 2 * kFloatLanes) {
    BCSDK_UNROLL for (size_t r = 0; r < kQuadRows; ++r) {
      const Floats a = read(r, index), b = read(r, index + kFloatLanes);
      even[r] += a * a;
      odd[r] += b * b;
    }
  }
  for (; index < length; index += kFloatLanes) {
    BCSDK_UNROLL for (size_t r = 0; r < kQuadRows; ++r) {
      const Floats a = keep_prefix(read(r, index), length - index);
      even[r] += a * a;
    }
  }
  Quad sums[kQuadRows];
  BCSDK_UNROLL for (size_t r = 0; r < kQuadRows; ++r) sums[r] = fold_to_quad(even[r] + odd[r]);
  return add_adjacent_lanes(add_adjacent_lanes(sums[0], sums[1]),
                            add_adjacent_lanes(sums[2], sums[3]));
}

// Scales and rounds one block of a row. Values past the depth are arbitrary: their weights are 0.
BCSDK_INLINE void round_block(const float* values, float factor, size_t step_count, float* packed) {
  for (size_t step = 0; step < step_count; step += kFloatLanes) {
    const Floats low = load(values + step) * factor + kRoundingBias;
    const Floats high = load(values + step_count + step) * factor + kRoundingBias;
    store(packed + step, join_halves(Words(low), Words(high)));
  }
}

// `transform(vector, channel)` is applied to each value, unless `IsTransformed` is false.
template <bool IsTransformed, class F>
void quantize_chunks(const ProductShape shape, const Rows source, float* packed,
                     size_t packed_stride, F transform) {
  constexpr size_t kStagingStride = kBlockValues + 16;
  alignas(64) float staging[IsTransformed ? kChunkRows * kStagingStride : 1];
  alignas(64) float squares[kChunkRows] = {}, factors[kChunkRows], scales[kChunkRows];
  for (size_t first = 0; first < source.count; first += kChunkRows) {
    const size_t row_count = min(kChunkRows, source.count - first);
    for (size_t block = 0; block < shape.block_count; ++block) {
      const size_t channel = block * kBlockValues;
      const float* values = source.data + first * source.stride + channel;
      for (size_t quad = 0; quad < row_count; quad += kQuadRows) {
        const float* rows[kQuadRows];
        BCSDK_UNROLL for (size_t r = 0; r < kQuadRows; ++r) {
          rows[r] = values + min(quad + r, row_count - 1) * source.stride;
        }
        const auto read = [&](size_t r, size_t index) __attribute__((always_inline)) {
          const Floats value = transform(load(rows[r] + index), channel + index);
          if constexpr (IsTransformed) store(staging + (quad + r) * kStagingStride + index, value);
          return value;
        };
        store(squares + quad, sum_squares(min(kBlockValues, shape.depth - channel), read));
      }
      BCSDK_UNROLL for (size_t row = 0; row < kChunkRows; row += kFloatLanes) {
        const Floats norms = sqrt(load(squares + row) + 1e-30f);
        store(factors + row, kRowNorm / norms);
        store(scales + row, norms * (1 / kRowNorm));
      }
      const size_t step_count = min(kBlockSteps, shape.step_count - block * kBlockSteps);
      float* destination = packed + first * packed_stride;
      if constexpr (IsTransformed) values = staging;
      for (size_t row = 0; row < row_count; ++row, destination += packed_stride) {
        round_block(values, factors[row], step_count, destination + block * kBlockSteps);
        destination[shape.scale_offset + block] = scales[row];
        values += IsTransformed ? kStagingStride : source.stride;
      }
    }
  }
}

}  // namespace

template <>
void quantize_rows<kIsa>(const ProductShape& shape, Rows source, InputTransform transform,
                         float* packed, size_t packed_stride) {
  const auto quantize = [&](auto apply) {
    quantize_chunks<true>(shape, source, packed, packed_stride, apply);
  };
  if (transform.shift) {
    quantize([=](Floats x, size_t channel) { return normalize_vector(transform, x, channel); });
  } else if (transform.scale) {
    quantize([=](Floats x, size_t channel) { return x * load(transform.scale + channel); });
  } else {
    quantize_chunks<false>(shape, source, packed, packed_stride,
                           [](Floats x, size_t) { return x; });
  }
}

}  // namespace bcsdk::network
