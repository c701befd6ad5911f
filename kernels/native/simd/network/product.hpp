// The matrix product that all convolutions but depthwise ones reduce to.
#pragma once

#include "simd/network/vector.hpp"

namespace bcsdk::network {

namespace {
// Skipping zeros takes a load for each multiplication, which wider vectors cannot afford.
constexpr bool kSkipsZeros = kIsa == Isa::avx2;
}  // namespace

// Rows in the layout that ProductShape describes.
struct Rows {
  const float* data;
  size_t stride, count;
};

// The nonzero words of rows, by block and then by pair of rows. Both rows of a pair are padded with
// zeros to one length, a multiple of kUnrolledSteps.
struct SparseRows {
  const float* values;
  const uint16_t* offsets;  // of each value's weights within their block, in bytes
  const uint32_t* starts;   // the index of each pair's first value, and finally the end
};

// output[row] = activation(rows[row] * weights + bias + residual[row]), for one panel's columns.
struct PanelProduct {
  Rows rows;
  SparseRows sparse_rows;  // the same rows, or null pointers
  const float* weights;
  size_t column_count;
  const float* bias;
  const float* residual;  // or null
  size_t residual_stride;
  float* output;
  size_t output_stride;
  Activation activation;
};

// Computes `rows`, the first of them at product.output. Over all of product.rows, it prefetches the
// weights that follow the panel.
template <Isa I>
void multiply_panel(const ProductShape& shape, const PanelProduct& product, Range rows);

// Returns null pointers unless skipping the zeros of `rows` is faster, as it is after most ReLUs.
// Skipping them changes no result.
template <Isa I>
SparseRows compress_rows(const ProductShape& shape, Rows rows, float* scratch);

// Converts FP32 rows of shape.depth values to INT16.
template <Isa I>
void quantize_rows(const ProductShape& shape, Rows source, InputTransform transform, float* packed,
                   size_t packed_stride);

// Returns one row for each output pixel in `pixels`: its receptive field in one group's channels.
template <Isa I>
Rows pack_pixels(const Task& task, const Layer& layer, const ProductShape& shape, Range pixels,
                 size_t group, float* scratch);

}  // namespace bcsdk::network
