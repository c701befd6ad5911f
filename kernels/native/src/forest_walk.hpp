// Branch-free traversal of many (row, tree) pairs at a time. One traversal stalls on a load at
// every step; interleaving several hides that latency.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "src/forest_keys.hpp"
#include "src/forest_model.hpp"
#include "src/scratch.hpp"

namespace bcsdk::forest {

template <class Real>
class TreeTraverser {
 public:
  using KeyType = Key<Real>;
  static constexpr size_t kMaxTraversals = 1024;
  static constexpr size_t kInterleaveCount = 8;

  // The caller sets each traversal's start node and the keys of its row.
  struct TraversalBatch {
    uint32_t nodes[kMaxTraversals + 1];
    const KeyType* keys[kMaxTraversals + 1];
    uint16_t active_indices[kMaxTraversals + kInterleaveCount];
  };

  explicit TreeTraverser(const Model& model);

  // Writes row_count x score_count leaf sums.
  template <class T>
  void sum_leaves(const T* rows, size_t row_count, double* sums) const;

  size_t keys_per_row() const { return slots_.size(); }
  template <class T>
  void make_keys(const T* rows, size_t row_count, KeyType* keys) const;

  // Advances the first `traversal_count` traversals to their leaves.
  void traverse_batch(TraversalBatch& batch, size_t traversal_count) const;
  const double* get_leaf_values(size_t leaf) const {
    return &leaf_values_[leaf * model_.leaf_width];
  }

 private:
  // A feature and a direction for missing values, which get a key that compares in that direction.
  struct KeySlot {
    uint32_t feature;
    bool is_category;
    KeyType missing_key;
  };

  void add_node(KeyType threshold, uint32_t slot, uint32_t left_child);
  void sum_block(const KeyType* keys, size_t row_count, double* sums) const;
  template <bool kHasCategories>
  uint32_t advance_node(size_t node, const KeyType* keys) const;
  template <bool kHasCategories>
  void run_traversals(TraversalBatch& batch, size_t traversal_count) const;
  template <class Sum>
  void add_leaves(const uint32_t* leaf_nodes, const Tree* trees, size_t tree_count,
                  size_t row_count, double* sums) const;

  const Model& model_;
  std::vector<KeySlot> slots_;
  // Indexed by node. A category split's threshold is 2 * (offset of its set) + missing_right.
  std::vector<KeyType> thresholds_;
  std::vector<uint32_t> slot_indices_, left_children_;
  std::vector<double> leaf_values_;
};

}  // namespace bcsdk::forest
