// A parsed and validated packed forest. Every index in a Model is in range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace bcsdk::forest {

enum class Link : uint8_t { identity, exp, sigmoid, softmax, binary, binary_sigmoid };
enum class CategoryRounding : uint8_t {
  toward_zero,
  down,
  none
};  // how a value maps to a category
enum class NodeKind : uint8_t { leaf, threshold, category };

struct Node {
  NodeKind kind;
  bool missing_right;
  uint32_t feature;
  uint32_t left_child;   // the right child is left_child + 1
  uint32_t data_offset;  // into `leaves` for a leaf, or into `sets` for a category split
  float cover;           // total weight of the training cases that reached the node
  double threshold;
};

// Nodes are in level order, so children follow their parent.
struct Tree {
  uint32_t root, node_count;
  uint32_t first_score;  // the first of the `leaf_width` scores that the leaves add to
};

struct Model {
  uint32_t feature_count, score_count, leaf_width;
  Link link;
  CategoryRounding rounding;
  bool float32_rows, float32_sums;
  double scale;
  std::vector<double> base;
  std::vector<Tree> trees;
  std::vector<Node> nodes;
  std::vector<uint32_t> sets;  // each set is a word count followed by that many bitset words
  std::vector<double> leaves;  // multiples of `quantum`, unless float32_sums
  double quantum;

  size_t output_count() const { return link >= Link::binary ? 2 : score_count; }
  // Float32 addition is not associative, so those sums start from `base`, as in XGBoost.
  double get_initial_sum(size_t score) const { return float32_sums ? base[score] : 0; }
};

inline bool contains_category(const uint32_t* set, uint32_t category) {
  return category / 32 < set[0] && (set[1 + category / 32] >> category % 32 & 1);
}

Model read_model(const void* packed, size_t size);

}  // namespace bcsdk::forest
