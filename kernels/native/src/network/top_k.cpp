#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/network/task.hpp"

namespace bcsdk::network {

void run_top_k(const Task& task) {
  const Layer& layer = *task.layer;
  const size_t length = layer.input.shape[4], count = layer.output.shape[4];
  const float sign = layer.operation == Operation::maximum ? -1 : 1;
  uint32_t* order = reinterpret_cast<uint32_t*>(task.scratch);
  RowCursor cursor(layer.output.shape, task.rows.begin);
  for (size_t row = task.rows.begin; row < task.rows.end; ++row, cursor.advance()) {
    const float* values = get_source(task, layer.input) + cursor.get_offset(layer.input);
    const auto get_value = [&](size_t index) { return values[index * layer.input.strides[4]]; };
    // NaN sorts last, and equal values keep their order.
    const auto get_key = [&](uint32_t index) {
      return std::pair(std::isnan(get_value(index)) ? INFINITY : sign * get_value(index), index);
    };
    std::iota(order, order + length, 0);
    std::partial_sort(order, order + count, order + length,
                      [&](uint32_t a, uint32_t b) { return get_key(a) < get_key(b); });
    float* selected = get_destination(task, layer.output) + cursor.get_offset(layer.output);
    float* indices = get_destination(task, layer.second) + cursor.get_offset(layer.second);
    for (size_t rank = 0; rank < count; ++rank) {
      selected[rank * layer.output.strides[4]] = get_value(order[rank]);
      indices[rank * layer.second.strides[4]] = order[rank];
    }
  }
}

}  // namespace bcsdk::network
