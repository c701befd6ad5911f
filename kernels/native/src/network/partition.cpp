#include "src/network/partition.hpp"

#include <algorithm>

namespace bcsdk::network {
namespace {

// Packed rows that stay in an L2 cache of 512 KiB while the weights stream through it.
constexpr size_t kPackedWords = 56 << 10;
// Weights that stay in that cache while the rows stream through it.
constexpr size_t kResidentWeightWords = 40 << 10;
constexpr size_t kStreamedRows = 48, kWinogradTiles = 28;
// A thread with fewer rows would wait for the weights, or recompute too many of its neighbor's.
constexpr size_t kMinOwnRows = 24, kMinRowsPerOverlap = 7;
constexpr size_t kTileRows = 12;  // a multiple of the row count of most register tiles
// Less work than this takes about as long as moving its operands to another core.
constexpr size_t kMinSharedValues = 4 << 10;

size_t get_max_rows(const Layer& layer) {
  if (layer.kind == Kind::winograd) return kWinogradTiles;
  if (layer.kind == Kind::depthwise) {
    const Layer* producer = get_producer(layer);
    if (!producer) return get_height(layer.output);
    const size_t row_words = get_product_shape(*producer).row_words * get_width(layer.input);
    return std::max<size_t>(kPackedWords / (row_words * layer.vertical.stride), 16);
  }
  const ProductShape shape = get_product_shape(layer);
  if (shape.panel_words * shape.panel_count <= kResidentWeightWords) return kStreamedRows;
  return round_up(std::max(kPackedWords / shape.row_words, kStreamedRows + 1), kTileRows);
}

// Threads that share rows each pack them, and threads that share panels each fetch the weights.
// `prefers_rows` says that the second costs less.
Partition partition_product(const Layer& layer, size_t row_count, size_t panel_count,
                            size_t group_count, size_t thread_count, bool prefers_rows) {
  const size_t max_rows = get_max_rows(layer);
  size_t row_parts = divide_up(row_count, max_rows), panel_parts = 1;
  const size_t part_count = row_parts * group_count;
  if (part_count % thread_count && part_count < 8 * thread_count) {
    const bool is_balanced = panel_count % thread_count == 0 || panel_count > 4 * thread_count;
    if ((prefers_rows || !is_balanced) && row_count >= 4 * thread_count) {
      row_parts = round_up(row_parts, thread_count);
    } else {
      panel_parts = thread_count;
    }
  }
  size_t rows_per_task = divide_up(row_count, row_parts);
  if (layer.kind == Kind::convolution) rows_per_task = round_up(rows_per_task, 3);
  return {row_count, rows_per_task, panel_count, divide_up(panel_count, panel_parts), group_count};
}

Partition partition_rows(const Layer& layer, size_t row_count, size_t case_count,
                         size_t thread_count) {
  const uint32_t* shape = layer.input.shape;
  const size_t value_count = case_count * shape[1] * shape[2] * shape[3] * shape[4];
  const bool is_shared = thread_count > 1 && value_count >= 4 * kMinSharedValues;
  return {row_count, is_shared ? divide_up(row_count, thread_count) : row_count, 1, 1, 1};
}

}  // namespace

size_t Partition::get_task_count() const {
  return divide_up(row_count, rows_per_task) * divide_up(panel_count, panels_per_task) *
         group_count;
}

void Partition::select_task(size_t index, Task& task) const {
  const size_t row_parts = divide_up(row_count, rows_per_task);
  const size_t panel_parts = divide_up(panel_count, panels_per_task);
  const size_t first_panel = index % panel_parts * panels_per_task;
  const size_t first_row = index / panel_parts % row_parts * rows_per_task;
  task.panels = {first_panel, std::min(first_panel + panels_per_task, panel_count)};
  task.rows = {first_row, std::min(first_row + rows_per_task, row_count)};
  task.group = index / panel_parts / row_parts;
}

Partition partition_layer(const Layer& layer, size_t case_count, size_t thread_count) {
  const Operand& output = layer.output;
  switch (layer.kind) {
    case Kind::convolution:
    case Kind::winograd: {
      if (!is_present(output)) return {0, 1, 1, 1, 1};
      const ProductShape shape = get_product_shape(layer);
      const bool is_direct = layer.kind == Kind::convolution;
      const size_t row_count =
          case_count * (is_direct ? get_pixel_count(output) : get_tile_count(layer));
      const bool is_small = row_count * shape.panel_words * shape.panel_count < kMinSharedValues;
      return partition_product(layer, row_count, shape.panel_count, layer.group_count,
                               is_small ? 1 : thread_count,
                               row_count >= kMinOwnRows * thread_count);
    }
    case Kind::depthwise:
      return partition_product(
          layer, get_height(output), divide_up(get_channel_count(output), kPanelColumns),
          case_count, thread_count,
          get_height(output) >= kMinRowsPerOverlap * thread_count * (layer.vertical.size - 1));
    case Kind::pool:
      return partition_rows(layer, case_count * get_height(output), case_count, thread_count);
    default:
      return partition_rows(layer, case_count * output.shape[1] * output.shape[2] * output.shape[3],
                            case_count, thread_count);
  }
}

size_t get_scratch_words(const Layer& layer, size_t max_case_count) {
  switch (layer.kind) {
    case Kind::convolution: {
      const ProductShape shape = get_product_shape(layer);
      const size_t row_count =
          std::min(get_max_rows(layer), max_case_count * get_pixel_count(layer.output));
      return get_packing_words(shape, row_count) + 2 * get_sparse_words(shape, row_count);
    }
    case Kind::winograd: {
      const ProductShape shape = get_product_shape(layer);
      const size_t tile_count = std::min(kWinogradTiles, max_case_count * get_tile_count(layer));
      return get_staging_stride(shape) +
             get_position_count(layer) *
                 (get_position_stride(tile_count * shape.row_words) +
                  get_position_stride(tile_count * kPanelColumns) + get_staging_stride(shape));
    }
    case Kind::depthwise: {
      const size_t ring_words = (get_extent(layer.vertical) + 1) * get_ring_stride(layer);
      const Layer* producer = get_producer(layer);
      if (!producer) return ring_words;
      const size_t input_rows =
          std::min(get_height(layer.input),
                   get_max_rows(layer) * layer.vertical.stride + get_extent(layer.vertical));
      return ring_words +
             get_packing_words(get_product_shape(*producer), input_rows * get_width(layer.input));
    }
    case Kind::top_k:
      return layer.input.shape[4];
    default:
      return 0;
  }
}

}  // namespace bcsdk::network
