#include "src/forest_model.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "src/status.hpp"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed forests are little-endian");

namespace bcsdk::forest {
namespace {

constexpr char kMagic[8] = {'B', 'C', 'F', 'O', 'R', 'E', 'S', 'T'};
constexpr uint32_t kVersion = 1;
constexpr uint32_t kMaxFeatures = 1 << 24;
constexpr uint32_t kMaxScores = 1024;
constexpr size_t kMaxBytes = size_t{1} << 30;  // keeps every index within 32 bits
constexpr uint8_t kMissingRight = 4;
constexpr double kTolerance = 1e-8;

void validate_format(bool condition, const char* reason) {
  if (!condition) {
    throw std::invalid_argument(std::string("packed forest is corrupt: ") + reason +
                                "; export it again");
  }
}

class ByteReader {
 public:
  ByteReader(const void* bytes, size_t size)
      : cursor_(static_cast<const char*>(bytes)), remaining_bytes_(size) {}

  // Returns a reader over the next `count` values. Callers allocate for a count only after this has
  // verified that the bytes exist.
  template <class T>
  ByteReader read_section(uint64_t count) {
    validate_format(count <= remaining_bytes_ / sizeof(T), "data is truncated");
    const ByteReader section(cursor_, count * sizeof(T));
    cursor_ += section.remaining_bytes_;
    remaining_bytes_ -= section.remaining_bytes_;
    return section;
  }

  template <class T>
  T read_value() {
    T value;
    std::memcpy(&value, read_section<T>(1).cursor_, sizeof value);
    return value;
  }

  bool is_at_end() const { return remaining_bytes_ == 0; }

 private:
  const char* cursor_;
  size_t remaining_bytes_;
};

// The bound prevents overflow in sums and in the conversion to float32.
double read_bounded_double(ByteReader& reader) {
  const double value = reader.read_value<double>();
  validate_format(std::abs(value) <= FLT_MAX,
                  "a scale, base or leaf value is outside the float32 range");
  return value;
}

void read_header(ByteReader& reader, Model& model) {
  for (const char magic_byte : kMagic)
    validate_format(reader.read_value<char>() == magic_byte, "magic number is not BCFOREST");
  if (const auto version = reader.read_value<uint32_t>(); version != kVersion) {
    throw std::invalid_argument("this bcsdk reads packed forests of version " +
                                std::to_string(kVersion) + "; got version " +
                                std::to_string(version) + ". Upgrade bcsdk, or export it again");
  }
  model.feature_count = reader.read_value<uint32_t>();
  model.score_count = reader.read_value<uint32_t>();
  model.leaf_width = reader.read_value<uint32_t>();
  model.link = reader.read_value<Link>();
  model.rounding = reader.read_value<CategoryRounding>();
  const auto row_bits = reader.read_value<uint8_t>(), sum_bits = reader.read_value<uint8_t>();
  model.float32_rows = row_bits == 32;
  model.float32_sums = sum_bits == 32;
  model.scale = read_bounded_double(reader);
  validate_format(model.feature_count >= 1 && model.feature_count <= kMaxFeatures,
                  "feature count must be from 1 to 2^24");
  validate_format(model.score_count >= 1 && model.score_count <= kMaxScores,
                  "score count must be from 1 to 1024");
  validate_format(model.leaf_width >= 1 && model.leaf_width <= model.score_count,
                  "leaf width must be from 1 to the score count");
  validate_format(model.link <= Link::binary_sigmoid, "unknown link function");
  validate_format(model.link < Link::binary || model.score_count == 1,
                  "a binary link requires a score count of 1");
  validate_format(model.rounding <= CategoryRounding::none, "unknown category rounding mode");
  validate_format((row_bits == 32 || row_bits == 64) && (sum_bits == 32 || sum_bits == 64),
                  "row bits and sum bits must be 32 or 64");
  for (uint32_t i = 0; i < model.score_count; ++i)
    model.base.push_back(read_bounded_double(reader));
}

// The children of a tree's k-th split are its nodes 2k + 1 and 2k + 2, so no input can encode a
// cycle.
void read_tree_structure(ByteReader& reader, Model& model) {
  const auto tree_count = reader.read_value<uint32_t>();
  validate_format(tree_count >= 1, "tree count is 0");
  ByteReader node_counts = reader.read_section<uint32_t>(tree_count),
             first_scores = reader.read_section<uint32_t>(tree_count);
  while (!node_counts.is_at_end()) {
    const Tree tree{static_cast<uint32_t>(model.nodes.size()), node_counts.read_value<uint32_t>(),
                    first_scores.read_value<uint32_t>()};
    validate_format(tree.first_score <= model.score_count - model.leaf_width,
                    "a tree's score index is out of range");
    ByteReader kinds = reader.read_section<uint8_t>(tree.node_count);
    uint32_t discovered_count = 1;
    for (uint32_t i = 0; i < tree.node_count; ++i) {
      const auto kind_byte = kinds.read_value<uint8_t>();
      const auto kind = static_cast<NodeKind>(kind_byte & ~kMissingRight);
      validate_format(kind <= NodeKind::category, "unknown node kind");
      validate_format(i < discovered_count, "a node has no parent");
      model.nodes.push_back(
          {kind, (kind_byte & kMissingRight) != 0, 0, tree.root + discovered_count, 0, 0, 0});
      if (kind != NodeKind::leaf) discovered_count += 2;
    }
    validate_format(discovered_count == tree.node_count, "a split has no children");
    model.trees.push_back(tree);
  }
}

void read_nodes(ByteReader& reader, Model& model) {
  for (Node& node : model.nodes) {
    node.cover = reader.read_value<float>();
    validate_format(!std::isnan(node.cover), "a cover is NaN");
  }
  for (Node& node : model.nodes) {
    if (node.kind == NodeKind::leaf) continue;
    node.feature = reader.read_value<uint32_t>();
    validate_format(node.feature < model.feature_count, "a split's feature index is out of range");
  }
  for (Node& node : model.nodes) {
    if (node.kind != NodeKind::threshold) continue;
    node.threshold = reader.read_value<double>();
    validate_format(!std::isnan(node.threshold), "a threshold is NaN");
  }
  for (Node& node : model.nodes) {
    if (node.kind != NodeKind::category) continue;
    node.data_offset = model.sets.size();
    model.sets.push_back(reader.read_value<uint32_t>());
    ByteReader words = reader.read_section<uint32_t>(model.sets.back());
    validate_format(model.sets.back() <= (1 << 24) / 32, "a category is 2^24 or greater");
    while (!words.is_at_end()) model.sets.push_back(words.read_value<uint32_t>());
  }
  for (Node& node : model.nodes) {
    if (node.kind != NodeKind::leaf) continue;
    node.data_offset = model.leaves.size();
    for (uint32_t i = 0; i < model.leaf_width; ++i)
      model.leaves.push_back(read_bounded_double(reader));
  }
}

// Rounds the leaves to multiples of one power of two, which changes no score by more than
// kTolerance. Sums are then exact in any order, as integers or as doubles, so a row's prediction
// does not depend on the algorithm or the batch.
void round_leaves(Model& model) {
  if (model.float32_sums) {
    for (double& value : model.leaves) value = static_cast<float>(value);
    for (double& value : model.base) value = static_cast<float>(value);
    return;
  }
  double max_leaf_magnitude = 0;
  for (const double value : model.leaves)
    max_leaf_magnitude = std::max(max_leaf_magnitude, std::abs(value));
  const double tree_count = model.trees.size();
  const double tolerance_quantum =
      kTolerance * std::min(max_leaf_magnitude, 1 / (std::abs(model.scale) * tree_count));
  const double exact_sum_quantum = std::ldexp(max_leaf_magnitude * tree_count, -50);
  model.quantum =
      std::ldexp(2, std::ilogb(std::max({tolerance_quantum, exact_sum_quantum, DBL_MIN})));
  for (double& value : model.leaves) value = std::rint(value / model.quantum) * model.quantum;
}

}  // namespace

Model read_model(const void* packed, size_t size) {
  require(size <= kMaxBytes, "packed forest must be at most 1 GiB; got %zu bytes", size);
  ByteReader reader(packed, size);
  Model model{};
  read_header(reader, model);
  read_tree_structure(reader, model);
  read_nodes(reader, model);
  validate_format(reader.is_at_end(), "trailing bytes after the last leaf");
  round_leaves(model);
  return model;
}

}  // namespace bcsdk::forest
