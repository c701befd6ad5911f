// The records of a plan, which bcsdk/engines/native/plan.py writes.
//
// A plan is a Header, the input's Port, the outputs' Ports, the Layers, padding to 64 bytes, and
// the constants. Offsets and strides count 4-byte words. simd/ includes this file, so its
// functions have internal linkage.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace bcsdk::network {

constexpr uint32_t kMagic = 0x4e534342, kVersion = 1;
constexpr size_t kRank = 5;
// Kernels read whole vectors, so this many words are readable after every operand.
constexpr size_t kSlackWords = 64;
constexpr size_t kPanelColumns = 32;
// A step is one word of a packed row: one float, or two int16. A block of a panel is 16 KiB, and
// stays in the L1 cache while all rows pass it.
constexpr size_t kBlockSteps = 128, kUnrolledSteps = 4;

enum class Section : uint32_t { none, arena, constants };
enum class Kind : uint32_t { convolution, winograd, depthwise, pool, map, reduce, top_k };
enum class Function : uint32_t { identity, clip, silu, hard_swish };
enum class Operation : uint32_t {
  copy,
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  affine,
  exp,
  sqrt,
  sigmoid,
  gather,
  mean
};

// The first axis is the case. Images are (case, 1, row, column, channel), with equidistant pixels.
struct Operand {
  Section section;
  uint32_t offset, shape[kRank], strides[kRank];
};

struct Window {
  uint32_t size, stride, dilation, padding;
};

struct Activation {
  Function function;
  float minimum, maximum;  // for Function::clip
};

// convolution  output = activation(weights * f(input) + bias + second), where f(x) is
//              max(x * scale + shift, input_minimum) if there is a scale. Without storage for
//              `output`, the depthwise layer that follows computes it a row at a time.
// winograd     The same for 3 x 3 windows with stride 1, without f.
// depthwise    output = activation(weights * input + bias); `second` gets the mean of each row.
// pool         The maximum or mean of f(input) over each window, padding excluded.
// map          output = activation(operation(input, second, shift)). For gather, `second` has
//              indices below table_size, which move the input's address by table_stride.
// reduce       Applies `operation` along the fourth axis.
// top_k        Sorts the last axis; `second` gets the indices of the values in `output`.
struct Layer {
  Kind kind;
  Operation operation;
  Activation activation;
  float input_minimum;
  uint32_t is_int16, group_count, tile_size, table_size, table_stride;
  Window vertical, horizontal;
  Operand input, output, second, weights, bias, scale, shift;
};

// The input or an output: contiguous cases in the arena.
struct Port {
  uint32_t element_type, offset, rank, shape[kRank - 1];
};

struct Header {
  uint32_t magic, version, max_case_count, arena_words, constant_words, output_count, layer_count;
};

// The sizes of one group's matrix product, and the layout of its operands.
//
// A packed row is step_count words and, at scale_offset in INT16, one scale for each block. A panel
// has kPanelColumns columns; each of its blocks is [step][column] and then, in INT16, the columns'
// scales. In an INT16 block of n steps, step i pairs elements i and n + i.
struct ProductShape {
  bool is_int16;
  size_t depth, column_count, step_count, block_count, scale_offset, row_words, panel_words,
      panel_count;
};

namespace {

inline size_t divide_up(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
inline size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

inline bool is_present(const Operand& operand) { return operand.section != Section::none; }
inline size_t get_height(const Operand& image) { return image.shape[2]; }
inline size_t get_width(const Operand& image) { return image.shape[3]; }
inline size_t get_channel_count(const Operand& image) { return image.shape[4]; }
inline size_t get_pixel_stride(const Operand& image) { return image.strides[3]; }
inline size_t get_pixel_count(const Operand& image) { return get_height(image) * get_width(image); }
inline size_t get_extent(const Window& window) {
  return size_t{window.size - 1} * window.dilation + 1;
}

inline ProductShape get_product_shape(const Layer& layer) {
  ProductShape shape;
  const size_t tap_count =
      layer.kind == Kind::winograd ? 1 : layer.vertical.size * layer.horizontal.size;
  shape.is_int16 = layer.is_int16;
  shape.depth = layer.input.shape[4] / layer.group_count * tap_count;
  shape.column_count = layer.output.shape[4] / layer.group_count;
  shape.step_count =
      round_up(shape.is_int16 ? divide_up(shape.depth, 2) : shape.depth, kUnrolledSteps);
  shape.block_count = divide_up(shape.step_count, kBlockSteps);
  const size_t scale_count = shape.is_int16 ? shape.block_count : 0;
  // The last block is written in whole vectors, which must not reach an earlier block's scale.
  shape.scale_offset = scale_count > 1 ? round_up(shape.step_count, 16) : shape.step_count;
  // FP32 rows are gathered in whole vectors, which must not reach the next row.
  shape.row_words = round_up(shape.scale_offset + (shape.is_int16 ? scale_count : 16), 16);
  shape.panel_words = (shape.step_count + scale_count) * kPanelColumns;
  shape.panel_count = divide_up(shape.column_count, kPanelColumns);
  return shape;
}

inline size_t get_position_count(const Layer& winograd) {
  return (winograd.tile_size + 2) * (winograd.tile_size + 2);
}

inline size_t get_tile_count(const Layer& winograd) {
  return divide_up(get_height(winograd.output), winograd.tile_size) *
         divide_up(get_width(winograd.output), winograd.tile_size);
}

}  // namespace
}  // namespace bcsdk::network
