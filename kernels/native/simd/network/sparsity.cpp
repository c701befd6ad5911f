// Lists the nonzero words of rows, so that a product can skip the others.
#include "simd/network/product.hpp"

namespace bcsdk::network {
namespace {

// Short rows gain nothing, and few rows wait for their weights either way.
constexpr size_t kMinStepCount = 48, kMinRowCount = 24, kSampledRowStride = 8;
constexpr float kMaxInt16Density = 0.7, kMaxFloatDensity = 0.55;

using Offsets = Vec<uint16_t, kFloatLanes>;

// For each mask of 8 lanes, the indices of its set bits.
struct LaneTable {
  constexpr LaneTable() : indices() {
    for (unsigned mask = 0; mask < 256; ++mask) {
      for (unsigned lane = 0, count = 0; lane < 8; ++lane) {
        if (mask >> lane & 1) indices[mask][count++] = lane;
      }
    }
  }
  uint16_t indices[256][8];
};

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr LaneTable kLaneTable;

// Returns a bit for each of the first `count` words that is not zero.
BCSDK_INLINE unsigned find_nonzero_lanes(const float* words, size_t count) {
  return _bzhi_u32(~_mm256_movemask_ps(__m256(Words(load(words)) == 0)), min(count, kFloatLanes));
}

// Appends the nonzero words of one block of a row, and returns their number.
BCSDK_INLINE size_t compress_block(const float* words, size_t step_count, float* values,
                                   uint16_t* offsets) {
  size_t count = 0;
  for (size_t step = 0; step < step_count; step += kFloatLanes) {
    const unsigned mask = find_nonzero_lanes(words + step, step_count - step);
    const Offsets lanes = load<uint16_t, kFloatLanes>(kLaneTable.indices[mask]);
    store(values + count,
          _mm256_permutevar8x32_ps(load(words + step), _mm256_cvtepu16_epi32(__m128i(lanes))));
    store(offsets + count, (lanes + uint16_t(step)) * uint16_t(kPanelColumns * sizeof(float)));
    count += __builtin_popcount(mask);
  }
  return count;
}

bool is_sparse(const ProductShape& shape, Rows rows) {
  size_t nonzero_count = 0, sampled_count = 0;
  for (size_t row = rows.count / 2 % kSampledRowStride; row < rows.count;
       row += kSampledRowStride) {
    for (size_t step = 0; step < shape.step_count; step += kFloatLanes) {
      nonzero_count += __builtin_popcount(
          find_nonzero_lanes(rows.data + row * rows.stride + step, shape.step_count - step));
    }
    sampled_count += shape.step_count;
  }
  return nonzero_count < sampled_count * (shape.is_int16 ? kMaxInt16Density : kMaxFloatDensity);
}
#endif

}  // namespace

template <>
SparseRows compress_rows<kIsa>([[maybe_unused]] const ProductShape& shape,
                               [[maybe_unused]] Rows rows, [[maybe_unused]] float* scratch) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (shape.step_count < kMinStepCount || rows.count < kMinRowCount || !is_sparse(shape, rows))
    return {};
  const size_t capacity = get_sparse_words(shape, rows.count);
  float* values = scratch;
  uint16_t* offsets = reinterpret_cast<uint16_t*>(scratch + capacity);
  uint32_t* starts = reinterpret_cast<uint32_t*>(offsets + capacity);
  size_t pair_count = 0, start = 0;
  for (size_t first = 0; first < shape.step_count; first += kBlockSteps) {
    const size_t step_count = min(kBlockSteps, shape.step_count - first);
    for (size_t row = 0; row < rows.count; row += 2) {
      starts[pair_count++] = start;
      const float* words = rows.data + row * rows.stride + first;
      float second_values[kBlockSteps + kFloatLanes];
      uint16_t second_offsets[kBlockSteps + kFloatLanes];
      const size_t count = compress_block(words, step_count, values + start, offsets + start);
      const size_t second_count =
          compress_block(words + rows.stride, row + 1 < rows.count ? step_count : 0, second_values,
                         second_offsets);
      const size_t length = round_up(max(count, second_count), kUnrolledSteps);
      const auto pad = [&](size_t index, float* row_values, uint16_t* row_offsets) {
        for (; index < length; index += kFloatLanes) {
          Floats zero{};
          pin_to_register(zero);
          store(row_values + index, zero);
          store(row_offsets + index, Offsets{});
        }
      };
      pad(count, values + start, offsets + start);
      pad(second_count, second_values, second_offsets);
      start += length;
      for (size_t index = 0; index < length; index += kFloatLanes) {
        Floats value = load(second_values + index);
        pin_to_register(value);
        store(values + start + index, value);
        store(offsets + start + index, load<uint16_t, kFloatLanes>(second_offsets + index));
      }
      start += length;
    }
  }
  starts[pair_count] = start;
  return {values, offsets, starts};
#else
  return {};
#endif
}

}  // namespace bcsdk::network
