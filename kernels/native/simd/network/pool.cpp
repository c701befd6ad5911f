#include "simd/network/vector.hpp"

namespace bcsdk::network {
namespace {

// The part of output `index`'s window that is inside the image.
Range clip_window(const Window& window, size_t index, size_t size) {
  const size_t begin = index * window.stride;
  return {min(max<size_t>(begin, window.padding) - window.padding, size),
          min(max<size_t>(begin + window.size, window.padding) - window.padding, size)};
}

// Pools N vectors of channels of one output pixel.
template <bool IsMean, size_t N>
BCSDK_INLINE void pool_vectors(const Operand& input, const float* image, Range rows, Range columns,
                               const InputTransform& transform, size_t channel, float* output) {
  Floats results[N];
  Words nan_masks[N] = {};  // a maximum forgets an earlier NaN
  BCSDK_UNROLL for (Floats& result : results) result = splat(IsMean ? 0 : -__builtin_inff());
  for (size_t y = rows.begin; y < rows.end; ++y) {
    for (size_t x = columns.begin; x < columns.end; ++x) {
      const float* pixel = image + y * input.strides[2] + x * input.strides[3];
      BCSDK_UNROLL for (size_t i = 0; i < N; ++i) {
        const size_t offset = channel + i * kFloatLanes;
        const Floats value = transform_vector(transform, load(pixel + offset), offset);
        results[i] = IsMean ? results[i] + value : raise_to(value, results[i]);
        if constexpr (!IsMean) nan_masks[i] |= Words(value != value);
      }
    }
  }
  const float count = (rows.end - rows.begin) * (columns.end - columns.begin);
  BCSDK_UNROLL for (size_t i = 0; i < N; ++i) {
    const size_t offset = channel + i * kFloatLanes;
    store_prefix(output + offset, get_channel_count(input) - offset,
                 IsMean ? results[i] / count : Floats(Words(results[i]) | nan_masks[i]));
  }
}

template <bool IsMean>
void pool_rows(const Task& task) {
  const Layer& layer = *task.layer;
  const Operand input = layer.input, output = layer.output;
  const size_t channel_count = get_channel_count(input);
  for (size_t row = task.rows.begin; row < task.rows.end; ++row) {
    const size_t case_index = row / get_height(output);
    const InputTransform transform = get_input_transform(task, layer, case_index, 0);
    const float* image = get_source(task, input) + case_index * input.strides[0];
    const Range rows = clip_window(layer.vertical, row % get_height(output), get_height(input));
    for (size_t x = 0; x < get_width(output); ++x) {
      const Range columns = clip_window(layer.horizontal, x, get_width(input));
      float* pixel =
          get_destination(task, output) + row * output.strides[2] + x * output.strides[3];
      size_t channel = 0;
      for (; channel + 4 * kFloatLanes <= channel_count; channel += 4 * kFloatLanes) {
        pool_vectors<IsMean, 4>(input, image, rows, columns, transform, channel, pixel);
      }
      for (; channel < channel_count; channel += kFloatLanes) {
        pool_vectors<IsMean, 1>(input, image, rows, columns, transform, channel, pixel);
      }
    }
  }
}

}  // namespace

template <>
void run_pool<kIsa>(const Task& task) {
  return task.layer->operation == Operation::mean ? pool_rows<true>(task) : pool_rows<false>(task);
}

}  // namespace bcsdk::network
