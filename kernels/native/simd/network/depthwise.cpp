// Depthwise convolution, one panel of channels at a time. Weights are [panel][tap][channel].
//
// Input rows pass through a ring buffer, padded with zeros. The convolution before it, if any,
// writes straight into that buffer, so the widest tensor of a block never leaves the cache.
#include "simd/network/activation.hpp"
#include "simd/network/product.hpp"

namespace bcsdk::network {
namespace {

constexpr size_t kMaxWindowRows = 255, kWeightPrefetchRows = 4;

BCSDK_INLINE void prefetch_words(const float* words, size_t count) {
  for (size_t index = 0; index < count; index += 16) __builtin_prefetch(words + index, 0, 2);
}

// One output row of one panel.
struct RowTask {
  Window window;
  size_t width, channel_count;
  const float* sources[kMaxWindowRows];  // the window's rows that are inside the image
  size_t source_count;
  const float *weights, *bias;  // the weights of sources[0]
  float* sums;                  // [x][channel], before the activation
  Activation activation;
  float *output, *mean;
  size_t output_stride;
};

using RowKernel = void (*)(const RowTask&);

// Adds one row of the window to W outputs. A Size of 0 reads the window from the layer. The
// first and the last `Margin` columns are known to be padding.
template <size_t Size, size_t Stride, size_t W, size_t Margin>
BCSDK_INLINE void accumulate_row(const Window& window, const float* source, const float* weights,
                                 Words* sums) {
  if constexpr (Size == 0) {
    for (size_t tap = 0; tap < window.size; ++tap) {
      const Words weight = Words(load(weights + tap * kPanelColumns));
      BCSDK_UNROLL for (size_t i = 0; i < W; ++i) {
        const size_t column = i * window.stride + tap * window.dilation;
        add_float_products(sums[i], weight, Words(load(source + column * kPanelColumns)));
      }
    }
  } else {
    Words taps[Size];
    BCSDK_UNROLL for (size_t tap = 0; tap < Size; ++tap) {
      taps[tap] = Words(load(weights + tap * kPanelColumns));
    }
    BCSDK_UNROLL for (size_t column = Margin; column < (W - 1) * Stride + Size - Margin; ++column) {
      const Words value = Words(load(source + column * kPanelColumns));
      BCSDK_UNROLL for (size_t i = 0; i < W; ++i) {
        const size_t tap = column - i * Stride;
        if (tap < Size) add_float_products(sums[i], value, taps[tap]);
      }
    }
  }
}

// Writes row.sums, rounded up to a multiple of W pixels.
template <size_t Size, size_t Stride, size_t W, size_t Margin = 0>
void convolve_row(const RowTask& row) {
  const Window window = row.window;
  const size_t stride = Size ? Stride : window.stride, size = Size ? Size : window.size;
  const size_t width = row.width, channel_count = row.channel_count;
  const float* const* const end = row.sources + row.source_count;
  for (size_t x = 0; x < width; x += W) {
    float* results = row.sums + x * kPanelColumns;
    const size_t row_words = stride * x * kPanelColumns;
    for (size_t lane = 0; lane < channel_count; lane += kFloatLanes) {
      if (lane % 16 == 0) {  // the activation is about to write these cache lines
        BCSDK_UNROLL for (size_t i = 0; i < W; ++i) {
          prefetch_for_write(row.output + (x + i) * row.output_stride + lane);
        }
      }
      Words sums[W];
      BCSDK_UNROLL for (Words& sum : sums) sum = Words(load(row.bias + lane));
      const float* weights = row.weights + lane;
      for (const float* const* source = row.sources; source != end; ++source) {
        accumulate_row<Size, Stride, W, Margin>(window, *source + row_words + lane, weights, sums);
        weights += size * kPanelColumns;
      }
      BCSDK_UNROLL for (size_t i = 0; i < W; ++i)
          store(results + i * kPanelColumns + lane, sums[i]);
    }
  }
}

// Writes the activations of V vectors of channels from `lane` on, and their mean.
template <bool IsCoarse, Function F, size_t V>
BCSDK_INLINE void finish_vectors(const RowTask& row, size_t lane) {
  const Activation activation{F, row.activation.minimum, row.activation.maximum};
  const size_t width = row.width, output_stride = row.output_stride;
  const size_t lane_count = V > 1 ? kFloatLanes : row.channel_count - lane;
  const float* sums = row.sums + lane;
  float* output = row.output + lane;
  Floats totals[V] = {};
  for (size_t x = 0; x < width; ++x, sums += kPanelColumns, output += output_stride) {
    Floats values[V];
    BCSDK_UNROLL for (size_t v = 0; v < V; ++v) values[v] = load(sums + v * kFloatLanes);
    apply_activation<IsCoarse, V>(activation, values);
    BCSDK_UNROLL for (size_t v = 0; v < V; ++v) {
      store_prefix(output + v * kFloatLanes, lane_count, values[v]);
      totals[v] += values[v];
    }
  }
  if (!row.mean) return;
  BCSDK_UNROLL for (size_t v = 0; v < V; ++v) {
    store_prefix(row.mean + lane + v * kFloatLanes, lane_count, totals[v] * (1.f / width));
  }
}

template <bool IsCoarse, Function F>
void finish_row(const RowTask& row) {
  constexpr size_t kVectors = kIsa == Isa::avx512 ? 2 : 4;
  size_t lane = 0;
  for (; lane + kVectors * kFloatLanes <= row.channel_count; lane += kVectors * kFloatLanes) {
    finish_vectors<IsCoarse, F, kVectors>(row, lane);
  }
  for (; lane < row.channel_count; lane += kFloatLanes) finish_vectors<IsCoarse, F, 1>(row, lane);
}

RowKernel select_finish(const Layer& layer) {
  switch (layer.activation.function) {
    case Function::clip:
      return finish_row<false, Function::clip>;
    case Function::hard_swish:
      return finish_row<false, Function::hard_swish>;
    case Function::silu:
      return layer.is_int16 ? finish_row<true, Function::silu> : finish_row<false, Function::silu>;
    default:
      return finish_row<false, Function::identity>;
  }
}

template <size_t Size, size_t Stride>
RowKernel select_width(const Layer& layer) {
  const size_t width = get_width(layer.output);
  constexpr size_t kMargin = Size / 2;
  if (Stride == 1 && layer.horizontal.padding == kMargin && get_width(layer.input) == width) {
    // The last maps of networks for 96 to 256 pixels, where much of a window is padding.
    if (width == 4) return convolve_row<Size, 1, 4, kMargin>;
    if (width == 6) return convolve_row<Size, 1, 6, kMargin>;
    if (width == 7) return convolve_row<Size, 1, 7, kMargin>;
    if (width == 8) return convolve_row<Size, 1, 8, kMargin>;
  }
  if (width <= 4) return convolve_row<Size, Stride, 4>;
  if (round_up(width, 7) < round_up(width, 8)) return convolve_row<Size, Stride, 7>;
  return convolve_row<Size, Stride, kMaxDepthwiseWidth>;
}

RowKernel select_kernel(const Layer& layer) {
  const Window& window = layer.horizontal;
  if (window.dilation == 1 && window.stride <= 2) {
    const bool is_dense = window.stride == 1;
    if (window.size == 3) return is_dense ? select_width<3, 1>(layer) : select_width<3, 2>(layer);
    if (window.size == 5) return is_dense ? select_width<5, 1>(layer) : select_width<5, 2>(layer);
  }
  return convolve_row<0, 0, kMaxDepthwiseWidth>;
}

// The ring buffer of one task, and the source of its rows.
class InputRing {
 public:
  InputRing(const Task& task, float* scratch)
      : task_(task),
        scratch_(scratch),
        layer_(*task.layer),
        producer_(get_producer(layer_)),
        width_(get_width(layer_.input)),
        row_count_(get_extent(layer_.vertical)),
        stride_(get_ring_stride(layer_)) {
    __builtin_memset(scratch, 0, row_count_ * stride_ * sizeof(float));
    const Window& window = layer_.vertical;
    const auto clamp_row = [&](size_t padded_row) {
      return min(max<size_t>(padded_row, window.padding) - window.padding,
                 get_height(layer_.input));
    };
    first_row_ = clamp_row(task.rows.begin * window.stride);
    if (!producer_) return;
    const size_t end_row = clamp_row((task.rows.end - 1) * window.stride + row_count_);
    const size_t first_pixel = task.group * get_pixel_count(layer_.input);
    shape_ = get_product_shape(*producer_);
    product_.rows =
        pack_pixels<kIsa>(task, *producer_, shape_,
                          {first_pixel + first_row_ * width_, first_pixel + end_row * width_}, 0,
                          scratch + row_count_ * stride_);
    product_.output_stride = kPanelColumns;
    product_.activation = producer_->activation;
  }

  void start_panel(size_t panel, size_t channel_count) {
    channel_ = panel * kPanelColumns;
    next_row_ = first_row_;
    next_slot_ = 0;
    product_.column_count = round_up(channel_count, kFloatLanes);
    if (!producer_) return;
    product_.weights = get_source(task_, producer_->weights) + panel * shape_.panel_words;
    product_.bias = get_source(task_, producer_->bias) + channel_;
  }

  // Returns the padded input row `y`, which must be less than a window above the last one read.
  const float* read_row(size_t y) {
    for (; next_row_ <= y; ++next_row_) {
      fill_row(scratch_ + next_slot_ * stride_ + layer_.horizontal.padding * kPanelColumns);
      if (++next_slot_ == row_count_) next_slot_ = 0;
    }
    const size_t age = next_row_ - y;
    return scratch_ + (next_slot_ + (age > next_slot_ ? row_count_ : 0) - age) * stride_;
  }

 private:
  void fill_row(float* destination) {
    if (producer_) {
      const size_t first = (next_row_ - first_row_) * width_;
      product_.output = destination;
      return multiply_panel<kIsa>(shape_, product_, {first, first + width_});
    }
    const Operand& input = layer_.input;
    const float* source = get_source(task_, input) + task_.group * input.strides[0] +
                          next_row_ * input.strides[2] + channel_;
    for (size_t x = 0; x < width_; ++x) {
      __builtin_memcpy(destination + x * kPanelColumns, source + x * get_pixel_stride(input),
                       kPanelColumns * sizeof(float));
    }
  }

  const Task& task_;
  float* const scratch_;
  const Layer& layer_;
  const Layer* const producer_;
  const size_t width_, row_count_, stride_;
  size_t first_row_, channel_ = 0, next_row_ = 0, next_slot_ = 0;
  ProductShape shape_{};
  PanelProduct product_{};
};

}  // namespace

template <>
void run_depthwise<kIsa>(const Task& task) {
  const Layer& layer = *task.layer;
  const Window& vertical = layer.vertical;
  const size_t row_words = layer.horizontal.size * kPanelColumns;
  const RowKernel convolve = select_kernel(layer);
  const RowKernel finish = select_finish(layer);
  // Each row prefetches a part of the next panel's weights, and of the upcoming constants.
  const size_t height = get_height(layer.output);
  const size_t weight_step = vertical.size * row_words / kWeightPrefetchRows;
  const size_t upcoming_step =
      divide_up(task.upcoming_words.end - task.upcoming_words.begin,
                height * divide_up(get_channel_count(layer.output), kPanelColumns));
  InputRing ring(task, task.scratch + get_ring_stride(layer));
  RowTask row;
  row.window = layer.horizontal;
  row.width = get_width(layer.output);
  row.sums = task.scratch;
  row.activation = layer.activation;
  row.output_stride = get_pixel_stride(layer.output);
  for (size_t panel = task.panels.begin; panel < task.panels.end; ++panel) {
    const size_t channel = panel * kPanelColumns;
    const auto get_row = [&](const Operand& image, size_t y) {
      return get_destination(task, image) + task.group * image.strides[0] + y * image.strides[2] +
             channel;
    };
    row.channel_count = min(kPanelColumns, get_channel_count(layer.output) - channel);
    row.bias = get_source(task, layer.bias) + channel;
    const float* weights = get_source(task, layer.weights) + panel * vertical.size * row_words;
    const size_t first_upcoming = task.upcoming_words.begin + panel * height * upcoming_step;
    ring.start_panel(panel, row.channel_count);
    for (size_t y = task.rows.begin; y < task.rows.end; ++y) {
      row.source_count = 0;
      row.weights = weights;
      prefetch_words(weights + vertical.size * row_words + (y - task.rows.begin) * weight_step,
                     weight_step * (y - task.rows.begin < kWeightPrefetchRows));
      prefetch_words(task.constants + first_upcoming + y * upcoming_step, upcoming_step);
      for (size_t tap = 0; tap < vertical.size; ++tap) {
        const size_t padded_row = y * vertical.stride + tap * vertical.dilation;
        if (padded_row < vertical.padding) {
          row.weights += row_words;
        } else if (padded_row - vertical.padding < get_height(layer.input)) {
          row.sources[row.source_count++] = ring.read_row(padded_row - vertical.padding);
        }
      }
      row.output = get_row(layer.output, y);
      row.mean = is_present(layer.second) ? get_row(layer.second, y) : nullptr;
      convolve(row);
      finish(row);
    }
  }
}

}  // namespace bcsdk::network
