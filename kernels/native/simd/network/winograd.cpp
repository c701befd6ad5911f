// 3 x 3 convolution by Winograd's algorithm, F(T x T, 3 x 3): a tile of T x T outputs takes one
// multiplication at each of (T + 2) x (T + 2) positions. Weights are [group][panel][position].
#include "simd/network/activation.hpp"
#include "simd/network/product.hpp"

namespace bcsdk::network {
namespace {

// F(4) interpolates at 0, +-kA, +-kB and infinity, which loses less precision than +-1 and +-2.
// F(2) interpolates at 0, +-1 and infinity.
constexpr float kA = 2.f / 3, kB = 1.5f;
constexpr float kZeros[kPanelColumns] = {};

template <size_t T>
BCSDK_INLINE void transform_input(const Floats* d, Floats* result) {
  if constexpr (T == 2) {
    result[0] = d[2] - d[0];
    result[1] = d[2] + d[1];
    result[2] = d[2] - d[1];
    result[3] = d[3] - d[1];
  } else {
    const Floats even_a = d[4] - kB * kB * d[2], odd_a = d[3] - kB * kB * d[1];
    const Floats even_b = d[4] - kA * kA * d[2], odd_b = d[3] - kA * kA * d[1];
    result[0] = d[0] + d[4] - (kA * kA + kB * kB) * d[2];
    result[1] = even_a + kA * odd_a;
    result[2] = even_a - kA * odd_a;
    result[3] = even_b + kB * odd_b;
    result[4] = even_b - kB * odd_b;
    result[5] = d[1] + d[5] - (kA * kA + kB * kB) * d[3];
  }
}

template <size_t T>
BCSDK_INLINE void transform_output(const Floats* m, Floats* result) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2];
  if constexpr (T == 2) {
    result[0] = m[0] + even_a;
    result[1] = odd_a + m[3];
  } else {
    const Floats even_b = m[3] + m[4], odd_b = m[3] - m[4];
    result[0] = m[0] + even_a + even_b;
    result[1] = kA * odd_a + kB * odd_b;
    result[2] = kA * kA * even_a + kB * kB * even_b;
    result[3] = m[5] + kA * kA * kA * odd_a + kB * kB * kB * odd_b;
  }
}

// The top left output pixel of a tile.
struct Tile {
  size_t case_index, top, left;
};

template <size_t T>
Tile locate_tile(const Operand& output, size_t index) {
  const size_t column_count = divide_up(get_width(output), T);
  const size_t row_count = divide_up(get_height(output), T), row = index / column_count;
  return {row / row_count, row % row_count * T, index % column_count * T};
}

// Writes the tile's positions as rows, `stride` apart. It fills each row to a whole vector with
// zeros. `zeros` has at least as many values as a row.
template <size_t T>
void transform_input_tile(const Task& task, Tile tile, size_t depth, const float* zeros,
                          float* rows, size_t stride) {
  constexpr size_t kSide = T + 2;
  const Layer& layer = *task.layer;
  const Operand& input = layer.input;
  const float* image =
      get_source(task, input) + tile.case_index * input.strides[0] + task.group * depth;
  const float* pixels[kSide][kSide];
  for (size_t row = 0; row < kSide; ++row) {
    BCSDK_UNROLL for (size_t column = 0; column < kSide; ++column) {
      const size_t y = tile.top + row - layer.vertical.padding;
      const size_t x = tile.left + column - layer.horizontal.padding;
      const bool is_inside = y < get_height(input) && x < get_width(input);
      pixels[row][column] = is_inside ? image + y * input.strides[2] + x * input.strides[3] : zeros;
    }
  }
  for (size_t channel = 0; channel < depth; channel += kFloatLanes) {
    Floats partial[kSide][kSide], line[kSide], result[kSide];
    BCSDK_UNROLL for (size_t x = 0; x < kSide; ++x) {
      BCSDK_UNROLL for (size_t y = 0; y < kSide; ++y) line[y] = load(pixels[y][x] + channel);
      transform_input<T>(line, result);
      BCSDK_UNROLL for (size_t y = 0; y < kSide; ++y) partial[y][x] = result[y];
    }
    float* destination = rows + channel;
    _Pragma("GCC unroll 1") for (size_t y = 0; y < kSide; ++y) {
      transform_input<T>(partial[y], result);
      BCSDK_UNROLL for (size_t x = 0; x < kSide; ++x, destination += stride) {
        store(destination, result[x]);
      }
    }
  }
  if (depth % kUnrolledSteps == 0) return;
  for (size_t position = 0; position < kSide * kSide; ++position) {
    for (size_t i = depth; i % kUnrolledSteps; ++i) rows[position * stride + i] = 0;
  }
}

// Writes `count` channels of the tile's outputs. `products` has the positions `stride` apart.
template <size_t T>
void transform_output_tile(const Task& task, Tile tile, const float* products, size_t stride,
                           size_t channel, size_t count) {
  constexpr size_t kSide = T + 2;
  const Layer& layer = *task.layer;
  const size_t width = get_width(layer.output), column_count = min(T, width - tile.left);
  const size_t row_count = min(T, get_height(layer.output) - tile.top);
  const size_t first_pixel =
      (tile.case_index * get_height(layer.output) + tile.top) * width + tile.left;
  const size_t output_stride = get_pixel_stride(layer.output);
  const size_t residual_stride = get_pixel_stride(layer.second);
  const float* residual = get_source(task, layer.second);
  float* output = get_destination(task, layer.output);
  const Activation activation = layer.activation;
  for (size_t lane = 0; lane < count; lane += kFloatLanes) {
    Floats partial[T][kSide], line[kSide], result[T];
    BCSDK_UNROLL for (size_t x = 0; x < kSide; ++x) {
      BCSDK_UNROLL for (size_t y = 0; y < kSide; ++y) {
        line[y] = load(products + (y * kSide + x) * stride + lane);
      }
      transform_output<T>(line, result);
      BCSDK_UNROLL for (size_t y = 0; y < T; ++y) partial[y][x] = result[y];
    }
    const Floats bias = load(get_source(task, layer.bias) + channel + lane);
    for (size_t y = 0, pixel = first_pixel; y < row_count; ++y, pixel += width) {
      transform_output<T>(partial[y], result);
      BCSDK_UNROLL for (size_t x = 0; x < T; ++x) {
        result[x] += bias;
        if (residual && x < column_count) {
          result[x] += load(residual + (pixel + x) * residual_stride + channel + lane);
        }
      }
      apply_activation<false, T>(activation, result);
      BCSDK_UNROLL for (size_t x = 0; x < T; ++x) {
        if (x >= column_count) break;
        store_prefix(output + (pixel + x) * output_stride + channel + lane, count - lane,
                     result[x]);
      }
    }
  }
}

template <size_t T>
void run_tiles(const Task& task) {
  constexpr size_t kPositions = (T + 2) * (T + 2);
  const Layer& layer = *task.layer;
  const ProductShape shape = get_product_shape(layer);
  const size_t tile_count = task.rows.end - task.rows.begin;
  const size_t packed_stride = get_position_stride(tile_count * shape.row_words);
  const size_t product_stride = get_position_stride(tile_count * kPanelColumns);
  const size_t staging_stride = get_staging_stride(shape);
  float* packed = task.scratch;                           // [position][tile]
  float* products = packed + kPositions * packed_stride;  // [position][tile]
  float* zeros = products + kPositions * product_stride;
  float* staging = zeros + staging_stride;  // [position]
  __builtin_memset(zeros, 0, staging_stride * sizeof(float));

  for (size_t index = 0; index < tile_count; ++index) {
    const Tile tile = locate_tile<T>(layer.output, task.rows.begin + index);
    float* rows = packed + index * shape.row_words;
    transform_input_tile<T>(task, tile, shape.depth, zeros, shape.is_int16 ? staging : rows,
                            shape.is_int16 ? staging_stride : packed_stride);
    if (shape.is_int16) {
      quantize_rows<kIsa>(shape, {staging, staging_stride, kPositions}, {}, rows, packed_stride);
    }
  }
  PanelProduct product{};
  product.bias = kZeros;
  product.output_stride = kPanelColumns;
  for (size_t panel = task.panels.begin; panel < task.panels.end; ++panel) {
    const size_t count = min(kPanelColumns, shape.column_count - panel * kPanelColumns);
    product.column_count = round_up(count, kFloatLanes);
    product.weights = get_source(task, layer.weights) +
                      (task.group * shape.panel_count + panel) * kPositions * shape.panel_words;
    for (size_t position = 0; position < kPositions; ++position) {
      product.rows = {packed + position * packed_stride, shape.row_words, tile_count};
      product.output = products + position * product_stride;
      multiply_panel<kIsa>(shape, product, {0, tile_count});
      product.weights += shape.panel_words;
    }
    for (size_t index = 0; index < tile_count; ++index) {
      transform_output_tile<T>(task, locate_tile<T>(layer.output, task.rows.begin + index),
                               products + index * kPanelColumns, product_stride,
                               task.group * shape.column_count + panel * kPanelColumns, count);
    }
  }
}

}  // namespace

template <>
void run_winograd<kIsa>(const Task& task) {
  return task.layer->tile_size == 4 ? run_tiles<4>(task) : run_tiles<2>(task);
}

}  // namespace bcsdk::network
