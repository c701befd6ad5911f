// The inner loops of a matrix product: tiles of rows and columns whose sums stay in registers.
#pragma once

#include "simd/network/product.hpp"

namespace bcsdk::network {
namespace {

// A tile is at most this many vectors wide, and has at most this many sums.
constexpr size_t kMaxVectors = kIsa == Isa::avx512 ? 2 : 4;
constexpr size_t kAccumulators = kIsa == Isa::baseline ? 8 : kIsa == Isa::avx2 ? 12 : 24;

constexpr size_t get_tile_rows(size_t vector_count) {
  const size_t max_rows = kIsa == Isa::avx512 ? 12 : 6;
  return kAccumulators / vector_count < max_rows ? kAccumulators / vector_count : max_rows;
}

// One block of the depth. Each iteration of a tile prefetches one address.
struct Block {
  const float* weights;
  size_t step_count, row_stride;
  uintptr_t prefetch_address;
  size_t prefetch_step;
  SparseRows sparse_rows;  // `starts` is that of the next pair of rows
};

// With `IsFirst`, `sum` has no value yet.
template <bool IsInt16, bool IsFirst, class B>
BCSDK_INLINE void add_product(Words& sum, Words a, B b) {
  if constexpr (IsFirst && IsInt16) {
    sum = multiply_pairs(a, b);
  } else if constexpr (IsInt16) {
    add_pair_products(sum, a, b);
  } else {
    if constexpr (IsFirst) sum = Words{};
    add_float_products(sum, a, b);
  }
}

template <bool IsInt16, bool IsFirst, size_t R, size_t V>
BCSDK_INLINE void accumulate_step(const float* rows, size_t row_stride, const float* weights,
                                  Words (&sums)[R][V]) {
  if constexpr (!IsInt16 && R < V) {  // the shorter side of the tile stays in registers
    Words a[R];
    BCSDK_UNROLL for (size_t r = 0; r < R; ++r) a[r] = splat_word(rows + r * row_stride);
    BCSDK_UNROLL for (size_t v = 0; v < V; ++v) {
      Words b = Words(load(weights + v * kFloatLanes));
      pin_to_register(b);
      BCSDK_UNROLL for (size_t r = 0; r < R; ++r) add_product<false, IsFirst>(sums[r][v], a[r], b);
    }
  } else {
    // AVX2 has too few registers for all weights, and is limited by its instruction count, so it
    // multiplies the others straight from memory.
    constexpr size_t kLoaded = IsInt16 && kIsa == Isa::avx2 && V > 2 ? (R > 1) * 2 : V;
    Words b[V];
    BCSDK_UNROLL for (size_t v = 0; v != kLoaded; ++v) {
      b[v] = Words(load(weights + v * kFloatLanes));
      pin_to_register(b[v]);
    }
    BCSDK_UNROLL for (size_t r = 0; r < R; ++r) {
      Words a = splat_word(rows + r * row_stride);
      pin_to_register(a);
      BCSDK_UNROLL for (size_t v = 0; v < V; ++v) {
        if (v + 1 <= kLoaded) {
          add_product<IsInt16, IsFirst>(sums[r][v], a, b[v]);
        } else if constexpr (kLoaded < V) {
          add_product<true, IsFirst>(sums[r][v], a, weights + v * kFloatLanes);
        }
      }
    }
  }
}

// Writes the sums of `tile_count` tiles of R rows and V vectors to `results`, row by row.
template <bool IsInt16, size_t R, size_t V>
__attribute__((noinline)) void multiply_tiles(Block& block, const float* rows, size_t tile_count,
                                              Words* __restrict results) {
  const size_t row_stride = block.row_stride, prefetch_step = block.prefetch_step;
  const size_t step_count = block.step_count;
  uintptr_t prefetch_address = block.prefetch_address;
  for (; tile_count; --tile_count, rows += R * row_stride - step_count) {
    Words sums[R][V];
    const float *weights = block.weights, *const end = rows + step_count;
    asm("" : "+r"(weights));  // otherwise the first weights are loaded once, and spilled
    const auto iterate = [&](auto accumulate_first_step) __attribute__((always_inline)) {
      accumulate_first_step();
      BCSDK_UNROLL for (size_t step = 1; step < kUnrolledSteps; ++step) {
        accumulate_step<IsInt16, false>(rows + step, row_stride, weights + step * kPanelColumns,
                                        sums);
      }
      BCSDK_UNROLL for (size_t i = 0; i < (R == 1 ? 4 : 1);
                        ++i) {  // a lone row outruns its weights
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), 0, 2);
        prefetch_address += prefetch_step;
      }
      weights += kUnrolledSteps * kPanelColumns;
      rows += kUnrolledSteps;
    };
    iterate([&]() __attribute__((always_inline)) {
      accumulate_step<IsInt16, true>(rows, row_stride, weights, sums);
    });
    while (rows != end) {
      iterate([&]() __attribute__((always_inline)) {
        accumulate_step<IsInt16, false>(rows, row_stride, weights, sums);
      });
    }
    BCSDK_UNROLL for (size_t r = 0; r < R; ++r) {
      BCSDK_UNROLL for (size_t v = 0; v < V; ++v)* results++ = sums[r][v];
    }
  }
  block.prefetch_address = prefetch_address;
}

// The same for pairs of sparse rows. Each value has its own weights, so they come from memory.
template <bool IsInt16>
__attribute__((noinline)) void multiply_sparse_rows(Block& block, size_t row_count,
                                                    Words* __restrict results) {
  const char* weights = reinterpret_cast<const char*>(block.weights);
  const uint32_t* starts = block.sparse_rows.starts;
  const size_t prefetch_step = block.prefetch_step;
  uintptr_t prefetch_address = block.prefetch_address;
  for (size_t row = 0; row < row_count; row += 2, ++starts) {
    const size_t length = (starts[1] - starts[0]) / 2;
    const float* values = block.sparse_rows.values + starts[0];
    const uint16_t* offsets = block.sparse_rows.offsets + starts[0];
    Words sums[2][kMaxVectors] = {};
    for (const float* end = values + length; values != end;
         values += kUnrolledSteps, offsets += kUnrolledSteps) {
      BCSDK_UNROLL for (size_t step = 0; step < kUnrolledSteps; ++step) {
        BCSDK_UNROLL for (size_t r = 0; r < 2; ++r) {
          const Words a = splat_word(values + r * length + step);
          const float* b = reinterpret_cast<const float*>(weights + offsets[r * length + step]);
          BCSDK_UNROLL for (size_t v = 0; v < kMaxVectors; ++v) {
            add_product<IsInt16, false>(sums[r][v], a, b + v * kFloatLanes);
          }
        }
      }
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), 0, 2);
      prefetch_address += prefetch_step;
    }
    BCSDK_UNROLL for (size_t r = 0; r < 2; ++r) {
      BCSDK_UNROLL for (size_t v = 0; v < kMaxVectors; ++v)* results++ = sums[r][v];
    }
  }
  block.sparse_rows.starts = starts;
  block.prefetch_address = prefetch_address;
}

// The same for any number of rows.
template <bool IsInt16, size_t V>
BCSDK_INLINE void multiply_rows(Block& block, const float* rows, size_t row_count, Words* results) {
  constexpr size_t kRows = get_tile_rows(V), kFewRows = kRows > 6 ? 4 : 2;
  if constexpr (kSkipsZeros && V == kMaxVectors) {
    if (block.sparse_rows.values) return multiply_sparse_rows<IsInt16>(block, row_count, results);
  }
  const auto advance = [&](size_t count) {
    rows += count * block.row_stride;
    results += count * V;
    row_count -= count;
  };
  // A single row is slow, so 3n + 1 rows end with two tiles of 2.
  const size_t tile_count = row_count / kRows - (kRows == 3 && row_count > 1 && row_count % 3 == 1);
  multiply_tiles<IsInt16, kRows, V>(block, rows, tile_count, results);
  advance(tile_count * kRows);
  if (row_count >= kFewRows) {
    multiply_tiles<IsInt16, kFewRows, V>(block, rows, row_count / kFewRows, results);
    advance(row_count - row_count % kFewRows);
  }
  if (row_count) multiply_tiles<IsInt16, 1, V>(block, rows, row_count, results);
}

}  // namespace
}  // namespace bcsdk::network
