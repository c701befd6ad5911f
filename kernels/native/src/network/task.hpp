// A task is the part of a layer that one thread computes without synchronization.
#pragma once

#include "src/isa.hpp"
#include "src/network/plan.hpp"

namespace bcsdk::network {

struct Range {
  size_t begin, end;
};

// kind          rows                           group
// convolution   pixels of all cases            the group of channels
// winograd      tiles of all cases             the group of channels
// depthwise     output rows of one case        the case
// pool          output rows of all cases
// the others    indices of the first four axes
struct Task {
  const Layer* layer;
  float* arena;
  const float* constants;
  float* scratch;
  Range rows, panels;
  size_t group;
  // Constants that the next layers would wait for, so a depthwise layer prefetches them.
  Range upcoming_words;
};

// What a layer applies to its input: nothing, x * scale, or max(x * scale + shift, minimum).
struct InputTransform {
  const float *scale, *shift;
  float minimum;
};

template <Isa I>
void run_convolution(const Task& task);
template <Isa I>
void run_winograd(const Task& task);
template <Isa I>
void run_depthwise(const Task& task);
template <Isa I>
void run_pool(const Task& task);
template <Isa I>
void run_map(const Task& task);
template <Isa I>
void run_reduce(const Task& task);
void run_top_k(const Task& task);

// Returns the number of multiplications that it executed.
template <Isa I>
double run_peak_loop(bool is_int16, size_t iteration_count);

constexpr size_t kMaxDepthwiseWidth = 8;  // output pixels that are computed together

namespace {

inline const float* get_source(const Task& task, const Operand& operand) {
  if (!is_present(operand)) return nullptr;
  return (operand.section == Section::arena ? task.arena : task.constants) + operand.offset;
}

inline float* get_destination(const Task& task, const Operand& operand) {
  return task.arena + operand.offset;
}

inline InputTransform get_input_transform(const Task& task, const Layer& layer, size_t case_index,
                                          size_t channel) {
  if (!is_present(layer.scale)) return {};
  return {get_source(task, layer.scale) + case_index * layer.scale.strides[0] + channel,
          is_present(layer.shift) ? get_source(task, layer.shift) + channel : nullptr,
          layer.input_minimum};
}

// The layer that computes a depthwise layer's input a row at a time, or null.
inline const Layer* get_producer(const Layer& depthwise) {
  return is_present(depthwise.input) ? nullptr : &depthwise - 1;
}

// Counts through the first four axes of `shape` in row-major order.
struct RowCursor {
  RowCursor(const uint32_t* shape, size_t row) : shape(shape) {
    for (size_t axis = 3; axis > 0 && row; row /= shape[axis--]) indices[axis] = row % shape[axis];
    indices[0] = row;
  }
  void advance() {
    size_t axis = 3;
    for (; axis > 0 && indices[axis] + 1 == shape[axis]; --axis) indices[axis] = 0;
    ++indices[axis];
  }
  size_t get_offset(const Operand& operand) const {
    return indices[0] * operand.strides[0] + indices[1] * operand.strides[1] +
           indices[2] * operand.strides[2] + indices[3] * operand.strides[3];
  }
  const uint32_t* shape;
  size_t indices[4] = {};
};

// The sizes of the regions of a task's scratch memory, in words.

inline size_t get_staging_stride(const ProductShape& shape) {
  return round_up(shape.depth, 16) + 16;
}

// Rows are gathered in FP32 this many at a time, and quantized while they are in the L1 cache.
inline size_t get_staged_rows(const ProductShape& shape) {
  return shape.depth <= 64 ? 64 : shape.depth <= 256 ? 16 : 4;
}

inline size_t get_packing_words(const ProductShape& shape, size_t row_count) {
  return row_count * shape.row_words + get_staged_rows(shape) * get_staging_stride(shape) +
         kSlackWords;
}

// The most nonzero words of rows that are listed in pairs. Their offsets and counts need no more.
inline size_t get_sparse_words(const ProductShape& shape, size_t row_count) {
  return round_up((row_count + 1) * (shape.step_count + shape.block_count) + kSlackWords, 16);
}

// An odd number of cache lines, so that the positions of a tile fall into different cache sets.
inline size_t get_position_stride(size_t words) { return round_up(words, 16) | 16; }

inline size_t get_ring_stride(const Layer& depthwise) {
  const Window& window = depthwise.horizontal;
  const size_t read_width =
      (get_width(depthwise.output) + kMaxDepthwiseWidth) * window.stride + get_extent(window);
  const size_t written_width = window.padding + get_width(depthwise.input);
  return (read_width > written_width ? read_width : written_width) * kPanelColumns;
}

}  // namespace
}  // namespace bcsdk::network
