#include "src/network/validation.hpp"

#include <algorithm>
#include <array>

#include "bcsdk/network.h"
#include "src/network/partition.hpp"
#include "src/status.hpp"

namespace bcsdk::network {
namespace {

constexpr double kMaxValueCount = 1u << 31;
constexpr size_t kMaxWindowValue = 255, kMaxImageSide = 1 << 15, kMaxDepth = 1 << 20;
constexpr size_t kMaxScratchWords = 1 << 25;

// Doubles cannot overflow here, and are exact for every operand that is valid.
double find_last_word(const Layer& layer, const Operand& operand) {
  double last_word = operand.offset;
  for (size_t axis = 0; axis < kRank; ++axis) {
    last_word += (operand.shape[axis] - 1.0) * operand.strides[axis];
  }
  const bool is_table =
      layer.kind == Kind::map && layer.operation == Operation::gather && &operand == &layer.input;
  return is_table ? last_word + (layer.table_size - 1.0) * layer.table_stride : last_word;
}

std::array<const Operand*, 7> list_operands(const Layer& layer) {
  return {&layer.input, &layer.output, &layer.second, &layer.weights,
          &layer.bias,  &layer.scale,  &layer.shift};
}

class LayerValidator {
 public:
  LayerValidator(const Plan& plan, size_t index)
      : plan_(plan), layer_(plan.layers[index]), index_(index) {}

  void validate() const {
    for (const Operand* operand : list_operands(layer_)) {
      if (is_present(*operand)) validate_bounds(*operand);
    }
    check(layer_.activation.function <= Function::hard_swish, "has an unknown activation");
    check(layer_.is_int16 <= 1, "has an unknown precision");
    check(layer_.output.section == Section::arena || is_streamed(), "writes outside the arena");
    check(is_present(layer_.input) || has_producer(), "has no input");
    switch (layer_.kind) {
      case Kind::convolution:
        return validate_convolution();
      case Kind::winograd:
        return validate_winograd();
      case Kind::depthwise:
        return validate_depthwise();
      case Kind::pool:
        return validate_pool();
      case Kind::map:
        return validate_map();
      case Kind::reduce:
        return validate_reduce();
      case Kind::top_k:
        return validate_top_k();
    }
    check(false, "has an unknown kind");
  }

 private:
  void check(bool condition, const char* problem) const {
    require(condition, "plan is invalid: layer %zu %s", index_, problem);
  }

  bool is_streamed() const {
    return layer_.kind == Kind::convolution && !is_present(layer_.output) &&
           index_ + 1 < plan_.layers.size() && plan_.layers[index_ + 1].kind == Kind::depthwise &&
           !is_present(plan_.layers[index_ + 1].input);
  }

  bool has_producer() const {
    return layer_.kind == Kind::depthwise && index_ > 0 &&
           LayerValidator(plan_, index_ - 1).is_streamed();
  }

  void validate_bounds(const Operand& operand) const {
    check(operand.section <= Section::constants, "has an unknown section");
    double value_count = 1;
    for (const uint32_t size : operand.shape) value_count *= size;
    const Header& header = plan_.header;
    check(operand.shape[0] == header.max_case_count, "has an operand of another case count");
    check(value_count >= 1 && (value_count <= kMaxValueCount || &operand == &layer_.weights),
          "has an empty or oversized operand");
    check(find_last_word(layer_, operand) + kSlackWords <
              (operand.section == Section::arena ? header.arena_words : header.constant_words),
          "has an operand outside its section");
  }

  // Requires `operand` to match `other` on the first `axis_count` axes.
  void validate_shape(const Operand& operand, const Operand& other, size_t axis_count) const {
    check(std::equal(operand.shape, operand.shape + axis_count, other.shape),
          "has operands of different shapes");
  }

  void validate_vector(const Operand& operand, double length) const {
    check(is_present(operand) && operand.shape[4] == length && operand.strides[4] == 1,
          "has a missing or misshapen parameter");
  }

  void validate_image(const Operand& image) const {
    const uint64_t row_stride = uint64_t{image.strides[3]} * image.shape[3];
    check(image.shape[1] == 1 && image.strides[4] == 1 && image.strides[2] == row_stride &&
              image.strides[0] == row_stride * image.shape[2] &&
              image.strides[3] >= image.shape[4] && image.shape[4] - 1 < kMaxDepth &&
              get_height(image) - 1 < kMaxImageSide && get_width(image) - 1 < kMaxImageSide,
          "has an image whose pixels are not equidistant, or are too many");
  }

  void validate_windows() const {
    validate_image(layer_.input);
    validate_image(layer_.output);
    for (const Window& window : {layer_.vertical, layer_.horizontal}) {
      check(std::min({window.size, window.stride, window.dilation}) >= 1 &&
                std::max({window.size, window.stride, window.dilation, window.padding}) <=
                    kMaxWindowValue &&
                get_extent(window) <= kMaxWindowValue,
            "has an invalid window");
    }
  }

  void validate_input_transform() const {
    if (!is_present(layer_.scale)) return;
    validate_vector(layer_.scale, get_channel_count(layer_.input));
    if (is_present(layer_.shift)) validate_vector(layer_.shift, get_channel_count(layer_.input));
  }

  void validate_product(size_t position_count) const {
    validate_windows();
    check(layer_.group_count >= 1 && get_channel_count(layer_.input) % layer_.group_count == 0 &&
              get_channel_count(layer_.output) % layer_.group_count == 0,
          "has an invalid group count");
    const ProductShape shape = get_product_shape(layer_);
    check(shape.depth <= kMaxDepth, "has too many weights for each output");
    validate_vector(layer_.weights, double(shape.panel_words) * shape.panel_count *
                                        layer_.group_count * position_count);
    validate_vector(layer_.bias, get_channel_count(layer_.output));
    if (!is_present(layer_.second)) return;
    validate_image(layer_.second);
    validate_shape(layer_.second, layer_.output, kRank);
  }

  void validate_convolution() const {
    validate_product(1);
    validate_input_transform();
  }

  void validate_winograd() const {
    check(layer_.tile_size == 2 || layer_.tile_size == 4, "has an invalid tile size");
    validate_product(get_position_count(layer_));
  }

  void validate_depthwise() const {
    validate_windows();
    const size_t channel_count = get_channel_count(layer_.output);
    check(get_channel_count(layer_.input) == channel_count, "changes the channel count");
    validate_vector(layer_.weights, double(round_up(channel_count, kPanelColumns)) *
                                        layer_.vertical.size * layer_.horizontal.size);
    validate_vector(layer_.bias, channel_count);
    if (is_present(layer_.second)) {
      validate_image(layer_.second);
      validate_shape(layer_.second, layer_.output, 3);
      validate_vector(layer_.second, channel_count);
      check(layer_.second.section == Section::arena, "writes outside the arena");
    }
    if (is_present(layer_.input)) return;
    const Layer& producer = plan_.layers[index_ - 1];
    validate_shape(producer.output, layer_.input, kRank);
    check(producer.group_count == 1 && !is_present(producer.second), "has an invalid producer");
  }

  void validate_pool() const {
    validate_windows();
    validate_input_transform();
    check(layer_.operation == Operation::maximum || layer_.operation == Operation::mean,
          "has an invalid operation");
    check(get_channel_count(layer_.input) == get_channel_count(layer_.output),
          "changes the channel count");
  }

  void validate_map() const {
    check(layer_.operation <= Operation::gather, "has an invalid operation");
    for (const Operand* operand : {&layer_.input, &layer_.second, &layer_.shift}) {
      if (is_present(*operand)) validate_shape(*operand, layer_.output, kRank);
    }
    if (layer_.operation != Operation::gather) return;
    check(layer_.table_size >= 1 && layer_.table_size <= 1 << 24, "has an invalid table size");
  }

  void validate_reduce() const {
    check(layer_.operation == Operation::add || layer_.operation == Operation::mean ||
              layer_.operation == Operation::maximum || layer_.operation == Operation::minimum,
          "has an invalid operation");
    validate_shape(layer_.input, layer_.output, 3);
    check(layer_.output.shape[3] == 1 && layer_.output.shape[4] == layer_.input.shape[4],
          "has operands of different shapes");
  }

  void validate_top_k() const {
    validate_shape(layer_.input, layer_.output, 4);
    validate_shape(layer_.second, layer_.output, kRank);
    check(layer_.second.section == Section::arena, "writes outside the arena");
    check(layer_.output.shape[4] <= layer_.input.shape[4], "selects more values than it has");
  }

  const Plan& plan_;
  const Layer& layer_;
  size_t index_;
};

void validate_port(const Header& header, const Port& port) {
  require(port.rank < kRank && port.element_type <= BCSDK_ELEMENT_FLOAT64,
          "plan is invalid: a port has rank %u and element type %u", port.rank, port.element_type);
  double word_count = header.max_case_count;
  for (size_t axis = 0; axis < port.rank; ++axis) word_count *= port.shape[axis];
  require(word_count >= 1 && port.offset + word_count <= header.arena_words,
          "plan is invalid: a port is empty or outside the arena");
}

// The size that a valid plan uses. A corrupted header may state gigabytes more.
size_t count_arena_words(const Plan& plan) {
  const auto find_end = [&](const Port& port) {
    return port.offset + plan.header.max_case_count * get_value_count(port);
  };
  size_t word_count = find_end(plan.input);
  for (const Port& port : plan.outputs) word_count = std::max(word_count, find_end(port));
  for (const Layer& layer : plan.layers) {
    for (const Operand* operand : list_operands(layer)) {
      if (operand->section != Section::arena) continue;
      word_count = std::max<size_t>(word_count, find_last_word(layer, *operand) + 1 + kSlackWords);
    }
  }
  return word_count;
}

template <class T>
std::vector<T> read_records(const char*& cursor, size_t count) {
  std::vector<T> records(count);
  std::copy_n(cursor, count * sizeof(T), reinterpret_cast<char*>(records.data()));
  cursor += count * sizeof(T);
  return records;
}

}  // namespace

size_t get_value_count(const Port& port) {
  size_t count = 1;
  for (size_t axis = 0; axis < port.rank; ++axis) count *= port.shape[axis];
  return count;
}

Plan read_plan(const void* data, size_t size) {
  require(data && size >= sizeof(Header), "plan must not be null or truncated; got %zu bytes",
          size);
  require(reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0,
          "plan must be aligned to 4 bytes");
  const char* cursor = static_cast<const char*>(data);
  Plan plan;
  const Header& header = plan.header = read_records<Header>(cursor, 1)[0];
  require(header.magic == kMagic && header.version == kVersion,
          "plan must have version %u; compile it again with this release", kVersion);
  const size_t constants_offset =
      round_up(sizeof(Header) + (header.output_count + size_t{1}) * sizeof(Port) +
                   header.layer_count * sizeof(Layer),
               64);
  const size_t expected_size = constants_offset + header.constant_words * sizeof(float);
  require(size == expected_size, "plan must have %zu bytes; got %zu", expected_size, size);
  plan.input = read_records<Port>(cursor, 1)[0];
  plan.outputs = read_records<Port>(cursor, header.output_count);
  plan.layers = read_records<Layer>(cursor, header.layer_count);
  plan.constants = static_cast<const float*>(data) + constants_offset / sizeof(float);
  validate_port(header, plan.input);
  for (const Port& port : plan.outputs) validate_port(header, port);
  for (size_t index = 0; index < plan.layers.size(); ++index) {
    LayerValidator(plan, index).validate();
    const size_t scratch_words = get_scratch_words(plan.layers[index], header.max_case_count);
    require(scratch_words <= kMaxScratchWords, "plan is invalid: layer %zu is too large", index);
    plan.scratch_words = std::max(plan.scratch_words, round_up(scratch_words + kSlackWords, 16));
  }
  plan.header.arena_words = count_arena_words(plan);
  return plan;
}

}  // namespace bcsdk::network
