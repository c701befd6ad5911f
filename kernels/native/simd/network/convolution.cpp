#include "simd/network/product.hpp"

namespace bcsdk::network {

// Listing the nonzero words costs about as much as it saves in one panel.
constexpr size_t kMinSparsePanels = 2;

template <>
void run_convolution<kIsa>(const Task& task) {
  const Layer& layer = *task.layer;
  const ProductShape shape = get_product_shape(layer);
  PanelProduct product{};
  product.rows = pack_pixels<kIsa>(task, layer, shape, task.rows, task.group, task.scratch);
  if (task.panels.end - task.panels.begin >= kMinSparsePanels) {
    float* scratch = task.scratch + get_packing_words(shape, product.rows.count);
    product.sparse_rows = compress_rows<kIsa>(shape, product.rows, scratch);
  }
  product.residual_stride = get_pixel_stride(layer.second);
  product.output_stride = get_pixel_stride(layer.output);
  product.activation = layer.activation;
  for (size_t panel = task.panels.begin; panel < task.panels.end; ++panel) {
    const size_t channel = task.group * shape.column_count + panel * kPanelColumns;
    product.weights = get_source(task, layer.weights) +
                      (task.group * shape.panel_count + panel) * shape.panel_words;
    product.column_count = min(kPanelColumns, shape.column_count - panel * kPanelColumns);
    product.bias = get_source(task, layer.bias) + channel;
    if (is_present(layer.second)) {
      product.residual =
          get_source(task, layer.second) + task.rows.begin * product.residual_stride + channel;
    }
    product.output =
        get_destination(task, layer.output) + task.rows.begin * product.output_stride + channel;
    multiply_panel<kIsa>(shape, product, {0, product.rows.count});
  }
}

}  // namespace bcsdk::network
