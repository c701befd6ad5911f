// Bins rows to bytes. Each search step compares one value with a cache line of thresholds.
#include "simd/bytes.hpp"
#include "simd/vec.hpp"
#include "src/forest_sweep.hpp"

namespace bcsdk::forest {
namespace {

constexpr size_t kInterleaveCount = 8;
constexpr int16_t kMissingBin = -1;

template <class Real>
void search_bins(const BinnedFeature<Real>& feature, const Real* values, size_t value_count,
                 int16_t* bins) {
  constexpr size_t kFanout = sizeof(ThresholdNode<Real>) / sizeof(Real) + 1;
  for (size_t start = 0; start < value_count; start += kInterleaveCount) {
    size_t node_indices[kInterleaveCount] = {};
    for (size_t level = 0; level < feature.depth; ++level) {
      const ThresholdNode<Real>* nodes = feature.levels[level];
#pragma GCC unroll 8
      for (size_t i = 0; i < kInterleaveCount; ++i) {
        node_indices[i] = node_indices[i] * kFanout +
                          count_below(nodes[node_indices[i]].values, values[start + i]);
        asm(""
            : "+r"(node_indices[i]));  // stops GCC from packing these into a vector at each level
      }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < kInterleaveCount; ++i) bins[start + i] = node_indices[i];
  }
  for (size_t i = 0; i < kTileRows; ++i) bins[i] = values[i] == values[i] ? bins[i] : kMissingBin;
}

// Bytes decrease as bins increase, which lets the sweep compare with a memory operand.
inline void narrow_bins(const int16_t* bins, BinWindow window, int8_t* bytes) {
  const auto max_offset = splat<int16_t>(kWindowThresholds), min_offset = splat<int16_t>(0);
  const auto missing_offset = window.missing_right ? max_offset : min_offset;
  for (size_t i = 0; i < kTileRows; i += kLanes<int16_t>) {
    const auto bin = load(bins + i),
               offset = min(max(bin - window.first_rank, min_offset), max_offset);
    const auto byte = INT8_MAX - (bin == kMissingBin ? missing_offset : offset);
    store(bytes + i, __builtin_convertvector(byte, Vec<int8_t, kLanes<int16_t>>));
  }
}

}  // namespace

template <Isa I, class Real, class T>
void bin_tile(const BinnedFeature<Real>* features, size_t feature_count, const T* rows,
              size_t stride, size_t row_count, ByteColumn* columns, size_t first_row) {
  alignas(64) Real values[kTileRows] = {};
  alignas(64) int16_t bins[kTileRows] = {};
  for (const auto* feature = features; feature != features + feature_count; ++feature) {
    const T* value = rows + feature->index;
#pragma GCC unroll 4
    for (size_t i = 0; i < row_count; ++i) values[i] = value[i * stride];
    search_bins(*feature, values, row_count, bins);
    for (size_t i = 0; i < feature->window_count; ++i) {
      const BinWindow window = feature->windows[i];
      narrow_bins(bins, window, columns[window.column].rows + first_row);
    }
  }
}

template void bin_tile<kIsa>(const BinnedFeature<float>*, size_t, const float*, size_t, size_t,
                             ByteColumn*, size_t);
template void bin_tile<kIsa>(const BinnedFeature<float>*, size_t, const double*, size_t, size_t,
                             ByteColumn*, size_t);
template void bin_tile<kIsa>(const BinnedFeature<double>*, size_t, const float*, size_t, size_t,
                             ByteColumn*, size_t);
template void bin_tile<kIsa>(const BinnedFeature<double>*, size_t, const double*, size_t, size_t,
                             ByteColumn*, size_t);

}  // namespace bcsdk::forest
