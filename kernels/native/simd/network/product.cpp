#include "simd/network/product.hpp"

#include "simd/network/activation.hpp"
#include "simd/network/tiles.hpp"

namespace bcsdk::network {
namespace {

constexpr size_t kCacheLineBytes = 64;
// The sums of this many rows pass through the L1 cache to the epilogue. A last chunk may be longer.
constexpr size_t kChunkRows = 24, kMaxChunkRows = kChunkRows + 6;

// What becomes of one block's sums: output = activation(sums * scales + addend + residual).
struct Epilogue {
  const float *row_scales, *column_scales;  // INT16 only
  size_t row_stride;
  const float* addend;  // the bias, or the result of the earlier blocks
  size_t addend_stride;
  const float* residual;
  size_t residual_stride;
  float* output;
  size_t output_stride, last_lane_count;
  Activation activation;
};

// Applies the epilogue to `row_count` rows, and advances its pointers past them.
template <bool IsInt16, size_t V, Function F>
__attribute__((noinline)) void finish_rows(Epilogue& epilogue, const Words* sums,
                                           size_t row_count) {
  Epilogue row = epilogue;
  row.activation.function = F;
  for (; row_count; --row_count, sums += V) {
    Floats values[V];
    BCSDK_UNROLL for (size_t v = 0; v < V; ++v) {
      const Floats addend = load(row.addend + v * kFloatLanes);
      if constexpr (IsInt16) {
        const Floats sum = __builtin_convertvector(Vec<int32_t>(sums[v]), Floats);
        values[v] = sum * load(row.column_scales + v * kFloatLanes) * *row.row_scales + addend;
      } else {
        values[v] = Floats(sums[v]) + addend;
      }
    }
    if (row.residual) {
      BCSDK_UNROLL for (size_t v = 0; v < V; ++v) values[v] += load(row.residual + v * kFloatLanes);
      row.residual += row.residual_stride;
    }
    apply_activation<IsInt16, V>(row.activation, values);
    BCSDK_UNROLL for (size_t v = 0; v < V; ++v) {
      store_prefix(row.output + v * kFloatLanes, v + 1 < V ? kFloatLanes : row.last_lane_count,
                   values[v]);
    }
    if constexpr (IsInt16) row.row_scales += row.row_stride;
    row.addend += row.addend_stride;
    row.output += row.output_stride;
  }
  epilogue.row_scales = row.row_scales;
  epilogue.addend = row.addend;
  epilogue.residual = row.residual;
  epilogue.output = row.output;
}

template <bool IsInt16, size_t V = kMaxVectors>
void multiply_block(Block& block, Epilogue& epilogue, const float* rows, size_t row_count,
                    size_t vector_count) {
  if constexpr (V > 1) {
    if (vector_count < V) {
      return multiply_block<IsInt16, V - 1>(block, epilogue, rows, row_count, vector_count);
    }
  }
  constexpr decltype(&finish_rows<IsInt16, V, Function::identity>) kEpilogues[] = {
      finish_rows<IsInt16, V, Function::identity>, finish_rows<IsInt16, V, Function::clip>,
      finish_rows<IsInt16, V, Function::silu>, finish_rows<IsInt16, V, Function::hard_swish>};
  alignas(kCacheLineBytes) Words sums[kMaxChunkRows * V];
  for (size_t count; row_count; row_count -= count, rows += count * block.row_stride) {
    count = row_count <= kMaxChunkRows ? row_count : kChunkRows;
    if (epilogue.output_stride > kPanelColumns) {  // hardware prefetchers miss such strides
      for (size_t row = 0; row < count; ++row) {
        BCSDK_UNROLL for (size_t column = 0; column < V * kFloatLanes; column += 16) {
          prefetch_for_write(epilogue.output + row * epilogue.output_stride + column);
        }
      }
    }
    multiply_rows<IsInt16, V>(block, rows, count, sums);
    kEpilogues[size_t(epilogue.activation.function)](epilogue, sums, count);
  }
}

}  // namespace

template <>
void multiply_panel<kIsa>(const ProductShape& shape, const PanelProduct& product, Range rows) {
  constexpr size_t kTileColumns = kMaxVectors * kFloatLanes, kTileRows = get_tile_rows(kMaxVectors);
  constexpr uint32_t kTileBytes = kTileRows * kUnrolledSteps * kPanelColumns * sizeof(float);
  // All rows together prefetch the next block.
  const size_t prefetch_step =
      min<size_t>((kTileBytes - 1) / uint32_t(product.rows.count) + 1, 2 * kCacheLineBytes);
  const float* first_row = product.rows.data + rows.begin * product.rows.stride;
  const float* weights = product.weights;
  for (size_t index = 0; index < shape.block_count; ++index) {
    const size_t step_count = min(kBlockSteps, shape.step_count - index * kBlockSteps);
    const float* next_weights = weights + (step_count + shape.is_int16) * kPanelColumns;
    for (size_t column = 0; column < product.column_count; column += kTileColumns) {
      const size_t column_count = min(kTileColumns, product.column_count - column);
      const size_t vector_count = divide_up(column_count, kFloatLanes);
      Block block{weights + column,
                  step_count,
                  product.rows.stride,
                  reinterpret_cast<uintptr_t>(next_weights) +
                      rows.begin * step_count * prefetch_step / (kTileRows * kUnrolledSteps),
                  prefetch_step,
                  product.sparse_rows};
      if (block.sparse_rows.values) {
        const size_t pair_count = divide_up(product.rows.count, 2);
        const uint32_t* starts = block.sparse_rows.starts += index * pair_count;
        const uint32_t iteration_count = (starts[pair_count] - starts[0]) / (2 * kUnrolledSteps);
        block.prefetch_step = min<size_t>(
            uint32_t(step_count * kPanelColumns * sizeof(float)) / (iteration_count + 1) + 1,
            2 * kCacheLineBytes);
      }
      Epilogue epilogue;
      epilogue.row_scales = first_row + shape.scale_offset + index;
      epilogue.column_scales = block.weights + step_count * kPanelColumns;
      epilogue.row_stride = product.rows.stride;
      epilogue.output = product.output + column;
      epilogue.output_stride = product.output_stride;
      epilogue.last_lane_count = column_count - (vector_count - 1) * kFloatLanes;
      epilogue.addend = index ? epilogue.output : product.bias + column;
      epilogue.addend_stride = index ? product.output_stride : 0;
      // The output may overwrite the residual, so the first block adds it.
      epilogue.residual = product.residual && !index ? product.residual + column : nullptr;
      epilogue.residual_stride = product.residual_stride;
      epilogue.activation = index + 1 == shape.block_count ? product.activation : Activation{};
      (shape.is_int16 ? multiply_block<true>
                      : multiply_block<false>)(block, epilogue, first_row + index * kBlockSteps,
                                               rows.end - rows.begin, vector_count);
    }
    weights = next_weights;
  }
}

template <>
double run_peak_loop<kIsa>(bool is_int16, size_t iteration_count) {
  Words sums[kAccumulators] = {}, operand{};
  const auto repeat = [&](auto accumulate) {
    for (size_t iteration = 0; iteration < iteration_count; ++iteration) {
      BCSDK_UNROLL for (Words& sum : sums) {
        accumulate(sum);
        pin_to_register(sum);
      }
    }
  };
  pin_to_register(operand);
  if (is_int16) {
    repeat([&](Words& sum) { add_pair_products(sum, operand, operand); });
  } else {
    repeat([&](Words& sum) { add_float_products(sum, operand, operand); });
  }
  return double(iteration_count) * kAccumulators * kFloatLanes * (is_int16 ? 2 : 1) + sums[0][0];
}

}  // namespace bcsdk::network
