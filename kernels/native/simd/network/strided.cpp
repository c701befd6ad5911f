// Elementwise operations and reductions on strided tensors, vectorized along the last axis.
#include "simd/network/activation.hpp"

namespace bcsdk::network {
namespace {

// Contiguous operands take this many vectors at a time.
constexpr size_t kRunVectors = 4, kRunValues = kRunVectors * kFloatLanes;

BCSDK_INLINE Floats load_lanes(const float* source, size_t stride, size_t count) {
  if (stride == 1) return load(source);
  if (stride == 0) return splat(*source);
  Floats value{};
  BCSDK_UNROLL for (size_t lane = 0; lane < kFloatLanes; ++lane) {
    value[lane] = source[min(lane, count - 1) * stride];
  }
  return value;
}

BCSDK_INLINE void store_lanes(float* destination, size_t stride, size_t count, Floats value) {
  if (stride == 1) return store_prefix(destination, count, value);
  store_strided(destination, stride, min(count, kFloatLanes), value);
}

// Unlike max and min, these return NaN if either operand is NaN.
constexpr auto select_greater = [](auto a, auto b) { return a != a ? a : max(a, b); };
constexpr auto select_less = [](auto a, auto b) { return a != a ? a : min(a, b); };

// Stores compute({input, second, shift}) for each vector of the task's rows.
template <size_t OperandCount, class F>
void map_rows(const Task& task, F compute) {
  const Layer& layer = *task.layer;
  const Operand& input = layer.input;
  const Operand& second = is_present(layer.second) ? layer.second : input;
  const Operand& shift = is_present(layer.shift) ? layer.shift : input;
  const size_t length = layer.output.shape[4], output_stride = layer.output.strides[4];
  const size_t strides[] = {input.strides[4], second.strides[4], shift.strides[4]};
  const float* const bases[] = {get_source(task, input), get_source(task, second),
                                get_source(task, shift)};
  const Activation activation = layer.activation;
  const bool is_contiguous = output_stride == 1 && (strides[0] | strides[1] | strides[2]) <= 1;
  RowCursor cursor(layer.output.shape, task.rows.begin);
  for (size_t row = task.rows.begin; row < task.rows.end; ++row, cursor.advance()) {
    const float* const sources[] = {bases[0] + cursor.get_offset(input),
                                    bases[1] + cursor.get_offset(second),
                                    bases[2] + cursor.get_offset(shift)};
    float* output = get_destination(task, layer.output) + cursor.get_offset(layer.output);
    size_t index = 0;
    for (; is_contiguous && index + kRunValues <= length; index += kRunValues) {
      Floats values[kRunVectors];
      BCSDK_UNROLL for (size_t v = 0; v < kRunVectors; ++v) {
        Floats operands[OperandCount];
        BCSDK_UNROLL for (size_t i = 0; i < OperandCount; ++i) {
          operands[i] =
              strides[i] ? load(sources[i] + index + v * kFloatLanes) : splat(*sources[i]);
        }
        values[v] = compute(operands);
      }
      apply_activation<false, kRunVectors>(activation, values);
      BCSDK_UNROLL for (size_t v = 0; v < kRunVectors; ++v)
          store(output + index + v * kFloatLanes, values[v]);
    }
    for (; index < length; index += kFloatLanes) {
      Floats operands[OperandCount];
      BCSDK_UNROLL for (size_t i = 0; i < OperandCount; ++i) {
        operands[i] = load_lanes(sources[i] + index * strides[i], strides[i], length - index);
      }
      Floats value = compute(operands);
      apply_activation<false, 1>(activation, &value);
      store_lanes(output + index * output_stride, output_stride, length - index, value);
    }
  }
}

void gather_rows(const Task& task) {
  const Layer& layer = *task.layer;
  const Operand& table = layer.input;
  const Operand& indices = is_present(layer.second) ? layer.second : table;
  RowCursor cursor(layer.output.shape, task.rows.begin);
  for (size_t row = task.rows.begin; row < task.rows.end; ++row, cursor.advance()) {
    const float* source = get_source(task, table) + cursor.get_offset(table);
    const float* index_row = get_source(task, indices) + cursor.get_offset(indices);
    float* output = get_destination(task, layer.output) + cursor.get_offset(layer.output);
    for (size_t i = 0; i < layer.output.shape[4]; ++i) {
      const float index = index_row[i * indices.strides[4]];
      const size_t entry = index >= 0 && index < layer.table_size ? size_t(index) : 0;
      output[i * layer.output.strides[4]] =
          source[i * table.strides[4] + entry * layer.table_stride];
    }
  }
}

template <class F>
void reduce_rows(const Task& task, float identity, F combine) {
  const Layer& layer = *task.layer;
  const size_t count = layer.input.shape[3], stride = layer.input.strides[3];
  const size_t length = layer.input.shape[4], lane_stride = layer.input.strides[4];
  const size_t output_stride = layer.output.strides[4];
  const float divisor = layer.operation == Operation::mean ? count : 1;
  const bool is_contiguous = lane_stride == 1 && output_stride == 1 && stride > 0;
  RowCursor cursor(layer.output.shape, task.rows.begin);
  for (size_t row = task.rows.begin; row < task.rows.end; ++row, cursor.advance()) {
    const float* source = get_source(task, layer.input) + cursor.get_offset(layer.input);
    float* output = get_destination(task, layer.output) + cursor.get_offset(layer.output);
    if (stride == 1) {  // the reduced axis is contiguous, so the lanes lie along it
      for (size_t index = 0; index < length; ++index, source += lane_stride) {
        Floats result = splat(identity);
        for (size_t i = 0; i < count; i += kFloatLanes) {
          result = combine(result, keep_prefix(load(source + i), count - i, identity));
        }
        output[index * output_stride] = reduce_lanes(result, combine) / divisor;
      }
      continue;
    }
    size_t index = 0;
    for (; is_contiguous && index + 2 * kFloatLanes <= length; index += 2 * kFloatLanes) {
      Floats low = splat(identity), high = low;
      for (const float* values = source + index; values != source + index + count * stride;
           values += stride) {
        low = combine(low, load(values));
        high = combine(high, load(values + kFloatLanes));
      }
      store(output + index, low / divisor);
      store(output + index + kFloatLanes, high / divisor);
    }
    for (; index < length; index += kFloatLanes) {
      Floats result = splat(identity);
      for (size_t i = 0; i < count; ++i) {
        result = combine(result, load_lanes(source + index * lane_stride + i * stride, lane_stride,
                                            length - index));
      }
      store_lanes(output + index * output_stride, output_stride, length - index, result / divisor);
    }
  }
}

}  // namespace

template <>
void run_map<kIsa>(const Task& task) {
  using Operands = const Floats*;
  switch (task.layer->operation) {
    case Operation::add:
      return map_rows<2>(task, [](Operands x) { return x[0] + x[1]; });
    case Operation::subtract:
      return map_rows<2>(task, [](Operands x) { return x[0] - x[1]; });
    case Operation::multiply:
      return map_rows<2>(task, [](Operands x) { return x[0] * x[1]; });
    case Operation::divide:
      return map_rows<2>(task, [](Operands x) { return x[0] / x[1]; });
    case Operation::maximum:
      return map_rows<2>(task, [](Operands x) { return select_greater(x[0], x[1]); });
    case Operation::minimum:
      return map_rows<2>(task, [](Operands x) { return select_less(x[0], x[1]); });
    case Operation::affine:
      return map_rows<3>(task, [](Operands x) { return x[0] * x[1] + x[2]; });
    case Operation::exp:
      return map_rows<1>(task, [](Operands x) { return exp(x[0]); });
    case Operation::sqrt:
      return map_rows<1>(task, [](Operands x) { return sqrt(x[0]); });
    case Operation::sigmoid:
      return map_rows<1>(task, [](Operands x) { return 1 / (1 + exp(-x[0])); });
    case Operation::gather:
      return gather_rows(task);
    default:
      return map_rows<1>(task, [](Operands x) { return x[0]; });
  }
}

template <>
void run_reduce<kIsa>(const Task& task) {
  constexpr float kInfinity = __builtin_inff();
  switch (task.layer->operation) {
    case Operation::maximum:
      return reduce_rows(task, -kInfinity, select_greater);
    case Operation::minimum:
      return reduce_rows(task, kInfinity, select_less);
    default:
      return reduce_rows(task, 0, [](auto a, auto b) { return a + b; });
  }
}

}  // namespace bcsdk::network
