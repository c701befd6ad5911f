#include "src/forest_tables.hpp"

#include <algorithm>
#include <cstring>
#include <queue>
#include <utility>

namespace bcsdk::forest {
namespace {

// A swept split costs every row a little. A traversed split costs each row that reaches it about
// this many times as much.
constexpr float kTraversalCostRatio = 256;

uint32_t repeat_byte(uint8_t byte) { return byte * 0x01010101u; }

// Returns the index of the leftmost exit under each node. An exit is a leaf of the swept part.
std::vector<uint32_t> find_leftmost_exits(const Model& model, const std::vector<bool>& is_swept,
                                          const Tree& tree) {
  std::vector<uint32_t> exit_counts(tree.node_count, 1), leftmost(tree.node_count, 0);
  for (size_t i = tree.node_count; i-- > 0;) {
    const size_t left = model.nodes[tree.root + i].left_child - tree.root;
    if (is_swept[tree.root + i]) exit_counts[i] = exit_counts[left] + exit_counts[left + 1];
  }
  for (size_t i = 0; i < tree.node_count; ++i) {
    if (!is_swept[tree.root + i]) continue;
    const size_t left = model.nodes[tree.root + i].left_child - tree.root;
    leftmost[left] = leftmost[i];
    leftmost[left + 1] = leftmost[i] + exit_counts[left];
  }
  return leftmost;
}

uint32_t to_float_bits(float number) {
  uint32_t bits;
  std::memcpy(&bits, &number, sizeof bits);
  return bits;
}

}  // namespace

std::vector<bool> select_swept_splits(const Model& model) {
  std::vector<bool> is_swept(model.nodes.size());
  for (const Tree& tree : model.trees) {
    const bool is_small = tree.node_count < 2 * kMaxLeaves;
    const float min_cover = is_small ? 0 : model.nodes[tree.root].cover / kTraversalCostRatio;
    // Ordered by descending cover; ties go to the node nearest to the root.
    std::priority_queue<std::pair<float, uint32_t>> frontier;
    const auto push_candidate = [&](uint32_t index) {
      const Node& node = model.nodes[index];
      if (node.cover >= min_cover && is_binnable(model, node)) frontier.push({node.cover, ~index});
    };
    push_candidate(tree.root);
    for (size_t exit_count = 1; exit_count < kMaxLeaves && !frontier.empty(); ++exit_count) {
      const uint32_t index = ~frontier.top().second;
      frontier.pop();
      is_swept[index] = true;
      push_candidate(model.nodes[index].left_child);
      push_candidate(model.nodes[index].left_child + 1);
    }
  }
  return is_swept;
}

template <class Real>
SweepTables::SweepTables(const Model& model, const std::vector<bool>& is_swept,
                         FeatureBinner<Real>& binner)
    : model_(model) {
  for (size_t i = 0; i < model.score_count; ++i) initial_sums_.push_back(model.get_initial_sum(i));
  std::vector<uint64_t> codes;  // by tree, value and exit
  for (const Tree& tree : model.trees) {
    const auto leftmost = find_leftmost_exits(model, is_swept, tree);
    const auto swept_flags = is_swept.begin() + tree.root;
    // Parents precede children, so the last node written to each index is the exit.
    std::vector<uint32_t> exit_nodes(
        std::count(swept_flags, swept_flags + tree.node_count, true) + 1, tree.root);
    for (size_t i = 0; i < tree.node_count; ++i) {
      if (!swept_flags[i]) continue;
      const Node& node = model.nodes[tree.root + i];
      const auto [column, limit] = binner.add_split(node);
      const uint32_t from_leaf = leftmost[i], to_leaf = leftmost[node.left_child - tree.root + 1];
      splits_.push_back({column, repeat_byte(limit), repeat_byte(from_leaf), repeat_byte(to_leaf)});
      exit_nodes[from_leaf] = node.left_child;
      exit_nodes[to_leaf] = node.left_child + 1;
    }
    add_exit_nodes(tree, std::move(exit_nodes), codes);
  }
  binner.finalize();
  build_planes(codes);
}

template SweepTables::SweepTables(const Model&, const std::vector<bool>&, FeatureBinner<float>&);
template SweepTables::SweepTables(const Model&, const std::vector<bool>&, FeatureBinner<double>&);

// An exit's code is the float32 bits of its value, or else its offset from the minimum value in
// quanta. The value of a subtree is zero; traversal adds its leaf later.
void SweepTables::add_exit_nodes(const Tree& tree, std::vector<uint32_t> exit_nodes,
                                 std::vector<uint64_t>& codes) {
  for (size_t i = 0; i < model_.leaf_width; ++i) {
    std::vector<double> values;
    for (const uint32_t exit_node : exit_nodes) {
      const Node& node = model_.nodes[exit_node];
      values.push_back(node.kind == NodeKind::leaf ? model_.leaves[node.data_offset + i] : 0);
    }
    if (model_.float32_sums) {
      for (const double value : values) codes.push_back(to_float_bits(value));
      continue;
    }
    const double min_value = *std::min_element(values.begin(), values.end());
    for (const double value : values) codes.push_back((value - min_value) / model_.quantum);
    initial_sums_[tree.first_score + i] += min_value;
  }
  const uint32_t exit_count = exit_nodes.size();
  const bool is_truncated = exit_count < tree.node_count / 2 + 1;
  trees_.push_back({exit_count, get_table_stride(exit_count), tree.first_score, is_truncated});
  exit_nodes_.push_back(std::move(exit_nodes));
  has_truncated_trees_ |= is_truncated;
}

// Only bits that vary get a plane: a forest of pure leaves needs one plane.
void SweepTables::build_planes(const std::vector<uint64_t>& codes) {
  uint64_t used_bits = 0;
  for (const uint64_t code : codes) used_bits |= code;
  const int shift = used_bits && !model_.float32_sums ? __builtin_ctzll(used_bits) : 0;
  const int bit_count = 64 - __builtin_clzll(used_bits >> shift | 1);
  plane_count_ = model_.float32_sums ? 4 : (bit_count + 7) / 8;
  unit_ = std::ldexp(model_.quantum, shift);
  const uint64_t* code = codes.data();
  for (size_t index = 0; index < trees_.size(); ++index) {
    const SweptTree& tree = trees_[index];
    for (size_t value = 0; value < model_.leaf_width; ++value, code += tree.leaf_count) {
      for (size_t plane = 0; plane < plane_count_; ++plane) {
        for (size_t i = 0; i < tree.stride; ++i) {
          tables_.push_back(i < tree.leaf_count ? code[i] >> shift >> 8 * plane : 0);
        }
      }
    }
    for (size_t i = 0; tree.is_truncated && i < tree.stride; ++i) {
      const bool is_subtree =
          i < tree.leaf_count && model_.nodes[exit_nodes_[index][i]].kind != NodeKind::leaf;
      tables_.push_back(is_subtree ? 0x80 : 0);
    }
  }
}

SweepPlan SweepTables::build_plan(const std::vector<SetColumn>& sets) const {
  return {
      sets.data(),    sets.size(),         trees_.data(),     trees_.size(), splits_.data(),
      tables_.data(), model_.score_count,  model_.leaf_width, plane_count_,  model_.float32_sums,
      unit_,          initial_sums_.data()};
}

}  // namespace bcsdk::forest
