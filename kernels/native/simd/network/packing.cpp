// Turns images into the rows of a matrix product.
#include "simd/network/product.hpp"

namespace bcsdk::network {
namespace {

// Both may write up to a vector past the end.
__attribute__((noinline)) void copy_spans(const float* source, size_t source_stride, size_t count,
                                          size_t span, float* destination, size_t stride) {
  const auto copy_vector = [&](size_t index, size_t offset) {
    Floats value = load(source + index * source_stride + offset);
    pin_to_register(value);  // otherwise the loop becomes a call of memcpy
    store(destination + index * stride + offset, value);
  };
  if (span < count * kFloatLanes && span <= 32) {  // the longer loop goes inside
    for (size_t offset = 0; offset < span; offset += kFloatLanes) {
      _Pragma("GCC unroll 4") for (size_t index = 0; index < count; ++index)
          copy_vector(index, offset);
    }
  } else {
    for (size_t index = 0; index < count; ++index) {
      for (size_t offset = 0; offset < span; offset += kFloatLanes) copy_vector(index, offset);
    }
  }
}

BCSDK_INLINE void clear_values(size_t count, float* destination) {
  Floats zero{};
  pin_to_register(zero);
  for (size_t i = 0; i < count; i += kFloatLanes) store(destination + i, zero);
}

bool is_pointwise(const Layer& layer) {
  const auto is_identity = [](const Window& window) {
    return window.size == 1 && window.stride == 1 && window.padding == 0;
  };
  return is_identity(layer.vertical) && is_identity(layer.horizontal) &&
         get_height(layer.input) == get_height(layer.output) &&
         get_width(layer.input) == get_width(layer.output);
}

// Copies the receptive fields of `count` adjacent output pixels, from (y, x) of `image` on.
void copy_patches(const Layer& layer, const float* image, const InputTransform& transform, size_t y,
                  size_t x, size_t count, float* patches, size_t stride) {
  const Window vertical = layer.vertical, horizontal = layer.horizontal;
  const size_t height = get_height(layer.input), width = get_width(layer.input);
  const size_t pixel_stride = get_pixel_stride(layer.input);
  const size_t channel_count = layer.input.shape[4] / layer.group_count;
  const size_t span = horizontal.size * channel_count;
  const bool is_contiguous =
      pixel_stride == channel_count && horizontal.dilation == 1 && !transform.scale;
  // Coordinates in the padding wrap around, and so fail the same tests as those past the end.
  const size_t span_limit = is_contiguous ? width + 1 - min<size_t>(horizontal.size, width + 1) : 0;
  size_t input_y = y * vertical.stride - vertical.padding;
  for (size_t tap_row = 0; tap_row < vertical.size; ++tap_row, input_y += vertical.dilation) {
    float* patch = patches + tap_row * span;
    if (input_y >= height) {
      for (size_t index = 0; index < count; ++index) clear_values(span, patch + index * stride);
      continue;
    }
    const float* row = image + input_y * width * pixel_stride;
    size_t left = x * horizontal.stride - horizontal.padding;
    for (size_t index = 0; index < count; ++index, left += horizontal.stride, patch += stride) {
      if (left < span_limit) {  // this window is inside the row, and so are the next `extra_count`
        const size_t extra_count =
            min(count - 1 - index, (span_limit - 1 - left) / horizontal.stride);
        copy_spans(row + left * pixel_stride, horizontal.stride * pixel_stride, extra_count + 1,
                   span, patch, stride);
        index += extra_count;
        left += extra_count * horizontal.stride;
        patch += extra_count * stride;
        continue;
      }
      for (size_t tap = 0; tap < horizontal.size; ++tap) {
        const size_t input_x = left + tap * horizontal.dilation;
        float* destination = patch + tap * channel_count;
        if (input_x >= width) {
          clear_values(channel_count, destination);
          continue;
        }
        for (size_t i = 0; i < channel_count; i += kFloatLanes) {
          store(destination + i,
                transform_vector(transform, load(row + input_x * pixel_stride + i), i));
        }
      }
    }
  }
  if (layer.is_int16) return;
  for (size_t index = 0; index < count; ++index) {
    store(patches + index * stride + vertical.size * span, Vec<float, kUnrolledSteps>{});
  }
}

}  // namespace

template <>
Rows pack_pixels<kIsa>(const Task& task, const Layer& layer, const ProductShape& shape,
                       Range pixels, size_t group, float* scratch) {
  const Operand& input = layer.input;
  const size_t channel = group * (input.shape[4] / layer.group_count);
  const size_t pixel_stride = get_pixel_stride(input), row_count = pixels.end - pixels.begin;
  const size_t width = get_width(layer.output), pixel_count = get_pixel_count(layer.output);
  const float* source = get_source(task, input) + channel;
  const bool has_input_rows = is_pointwise(layer);
  if (has_input_rows && !shape.is_int16 && !is_present(layer.scale) &&
      shape.step_count == shape.depth) {
    return {source + pixels.begin * pixel_stride, pixel_stride, row_count};
  }
  float* staging = scratch + row_count * shape.row_words;
  const size_t staging_stride = get_staging_stride(shape), max_staged = get_staged_rows(shape);
  // A run of pixels stays within one case and, if it is gathered, within one row.
  for (size_t pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
    const size_t case_index = pixel / pixel_count, index = pixel % pixel_count;
    const InputTransform transform = get_input_transform(task, layer, case_index, channel);
    float* packed = scratch + (pixel - pixels.begin) * shape.row_words;
    if (has_input_rows && shape.is_int16) {
      count = min(pixels.end - pixel, pixel_count - index);
      const Rows rows{source + pixel * pixel_stride, pixel_stride, count};
      quantize_rows<kIsa>(shape, rows, transform, packed, shape.row_words);
      continue;
    }
    const float* image = source + case_index * input.strides[0];
    const size_t y = index / width, x = index % width;
    count = min(min(pixels.end - pixel, width - x), max_staged);
    if (shape.is_int16) {
      copy_patches(layer, image, transform, y, x, count, staging, staging_stride);
      quantize_rows<kIsa>(shape, {staging, staging_stride, count}, {}, packed, shape.row_words);
    } else {
      copy_patches(layer, image, transform, y, x, count, packed, shape.row_words);
    }
  }
  return {scratch, shape.row_words, row_count};
}

}  // namespace bcsdk::network
