#include "src/forest_walk.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace bcsdk::forest {
namespace {

constexpr size_t kKeyBytes = 256 * 1024;  // keys of a block of rows; fits in the L2 cache
constexpr int kStepsPerCheck = 4;         // steps between checks for finished traversals
constexpr uint32_t kIsCategory = 1u << 31;

}  // namespace

template <class Real>
TreeTraverser<Real>::TreeTraverser(const Model& model) : model_(model) {
  std::unordered_map<uint32_t, uint32_t> slot_cache;
  leaf_values_.resize(model.nodes.size() * model.leaf_width);
  for (const Node& node : model.nodes) {
    const uint32_t node_index = left_children_.size();
    if (node.kind == NodeKind::leaf) {  // a leaf points to itself, so extra steps are harmless
      add_node(~KeyType{0}, 0, node_index);
      std::copy_n(&model.leaves[node.data_offset], model.leaf_width,
                  &leaf_values_[size_t{node_index} * model.leaf_width]);
      continue;
    }
    const bool is_category = node.kind == NodeKind::category;
    const uint32_t slot_id = 3 * node.feature + (is_category ? 2 : node.missing_right);
    const auto [slot, is_new] = slot_cache.try_emplace(slot_id, slots_.size());
    if (is_new) slots_.push_back({node.feature, is_category, node.missing_right ? ~KeyType{0} : 0});
    if (is_category) {
      add_node(2 * node.data_offset + node.missing_right, slot->second | kIsCategory,
               node.left_child);
    } else {
      add_node(compute_key(get_threshold<Real>(node)), slot->second, node.left_child);
    }
  }
  if (slots_.empty()) slots_.push_back({});
}

template <class Real>
void TreeTraverser<Real>::add_node(KeyType threshold, uint32_t slot, uint32_t left_child) {
  thresholds_.push_back(threshold);
  slot_indices_.push_back(slot);
  left_children_.push_back(left_child);
}

template <class Real>
template <class T>
void TreeTraverser<Real>::sum_leaves(const T* rows, size_t row_count, double* sums) const {
  const size_t block_rows =
      std::clamp<size_t>(kKeyBytes / sizeof(KeyType) / slots_.size(), 1, kMaxTraversals);
  const auto keys = allocate_scratch<KeyType>(std::min(row_count, block_rows) * slots_.size());
  for (size_t first_row = 0; first_row < row_count; first_row += block_rows) {
    const size_t block_row_count = std::min(block_rows, row_count - first_row);
    make_keys(rows + first_row * model_.feature_count, block_row_count, keys.get());
    sum_block(keys.get(), block_row_count, sums + first_row * model_.score_count);
  }
}

template <class Real>
template <class T>
void TreeTraverser<Real>::make_keys(const T* row, size_t row_count, KeyType* keys) const {
  for (size_t i = 0; i < row_count; ++i, row += model_.feature_count) {
    for (const KeySlot& slot : slots_) {
      const auto value = static_cast<Real>(row[slot.feature]);
      if (slot.is_category) {
        *keys++ = compute_category(value, model_.rounding);
      } else {
        *keys++ = std::isnan(value) ? slot.missing_key : compute_key(value);
      }
    }
  }
}

template <class Real>
void TreeTraverser<Real>::sum_block(const KeyType* keys, size_t row_count, double* sums) const {
  const size_t score_count = model_.score_count,
               trees_per_batch = std::min(kMaxTraversals / row_count, model_.trees.size());
  for (size_t i = 0; i < row_count * score_count; ++i)
    sums[i] = model_.get_initial_sum(i % score_count);
  TraversalBatch batch;
  for (size_t tree = 0, traversal_index = 0; tree < trees_per_batch; ++tree) {
    for (size_t row = 0; row < row_count; ++row)
      batch.keys[traversal_index++] = keys + row * slots_.size();
  }
  for (size_t first_tree = 0; first_tree < model_.trees.size(); first_tree += trees_per_batch) {
    const Tree* trees = &model_.trees[first_tree];
    const size_t tree_count = std::min(trees_per_batch, model_.trees.size() - first_tree);
    for (size_t i = 0; i < tree_count; ++i)
      std::fill_n(batch.nodes + i * row_count, row_count, trees[i].root);
    traverse_batch(batch, tree_count * row_count);
    if (model_.float32_sums) {
      add_leaves<float>(batch.nodes, trees, tree_count, row_count, sums);
    } else {
      add_leaves<double>(batch.nodes, trees, tree_count, row_count, sums);
    }
  }
}

template <class Real>
template <bool kHasCategories>
inline uint32_t TreeTraverser<Real>::advance_node(size_t node, const KeyType* keys) const {
  const uint32_t slot = slot_indices_[node];
  if (kHasCategories && slot & kIsCategory) {
    const KeyType category = keys[slot & ~kIsCategory], split = thresholds_[node];
    if (category == kMissingCategory) return left_children_[node] + split % 2;
    return left_children_[node] + contains_category(&model_.sets[split / 2], category);
  }
  return left_children_[node] + (thresholds_[node] < keys[slot]);
}

template <class Real>
template <bool kHasCategories>
void TreeTraverser<Real>::run_traversals(TraversalBatch& batch, size_t traversal_count) const {
  // A sentinel traversal, already at a leaf, pads the last group.
  batch.nodes[kMaxTraversals] = left_children_.size() - 1;
  batch.keys[kMaxTraversals] = traversal_count ? batch.keys[0] : nullptr;
  std::iota(batch.active_indices, batch.active_indices + traversal_count, 0);
  while (traversal_count) {
    std::fill_n(batch.active_indices + traversal_count, kInterleaveCount, kMaxTraversals);
    size_t active_count = 0;
    for (size_t offset = 0; offset < traversal_count; offset += kInterleaveCount) {
      uint32_t nodes[kInterleaveCount];
      const KeyType* keys[kInterleaveCount];
      for (size_t i = 0; i < kInterleaveCount; ++i) {
        nodes[i] = batch.nodes[batch.active_indices[offset + i]];
        keys[i] = batch.keys[batch.active_indices[offset + i]];
      }
#pragma GCC unroll 8
      for (int step_index = 0; step_index < kStepsPerCheck; ++step_index) {
#pragma GCC unroll 8
        for (size_t i = 0; i < kInterleaveCount; ++i)
          nodes[i] = advance_node<kHasCategories>(nodes[i], keys[i]);
      }
      for (size_t i = 0; i < kInterleaveCount; ++i) {
        const uint16_t traversal_index = batch.active_indices[offset + i];
        batch.nodes[traversal_index] = nodes[i];
        batch.active_indices[active_count] = traversal_index;
        active_count += nodes[i] < left_children_[nodes[i]];
      }
    }
    traversal_count = active_count;
  }
}

template <class Real>
void TreeTraverser<Real>::traverse_batch(TraversalBatch& batch, size_t traversal_count) const {
  model_.sets.empty() ? run_traversals<false>(batch, traversal_count)
                      : run_traversals<true>(batch, traversal_count);
}

template <class Real>
template <class Sum>
void TreeTraverser<Real>::add_leaves(const uint32_t* leaf_nodes, const Tree* trees,
                                     size_t tree_count, size_t row_count, double* sums) const {
  const size_t leaf_width = model_.leaf_width, score_count = model_.score_count;
  if (row_count * score_count == 1) {  // keeps a single sum in a register
    auto sum = static_cast<Sum>(*sums);
    for (size_t tree = 0; tree < tree_count; ++tree)
      sum += static_cast<Sum>(leaf_values_[leaf_nodes[tree]]);
    *sums = sum;
    return;
  }
  for (size_t tree = 0; tree < tree_count; ++tree, leaf_nodes += row_count) {
    for (size_t i = 0; i < leaf_width; ++i) {
      double* sum = sums + trees[tree].first_score + i;
      for (size_t row = 0; row < row_count; ++row, sum += score_count) {
        *sum = static_cast<Sum>(*sum + leaf_values_[leaf_nodes[row] * leaf_width + i]);
      }
    }
  }
}

template class TreeTraverser<float>;
template class TreeTraverser<double>;
template void TreeTraverser<float>::sum_leaves(const float*, size_t, double*) const;
template void TreeTraverser<float>::make_keys(const float*, size_t, KeyType*) const;
template void TreeTraverser<float>::sum_leaves(const double*, size_t, double*) const;
template void TreeTraverser<float>::make_keys(const double*, size_t, KeyType*) const;
template void TreeTraverser<double>::sum_leaves(const float*, size_t, double*) const;
template void TreeTraverser<double>::make_keys(const float*, size_t, KeyType*) const;
template void TreeTraverser<double>::sum_leaves(const double*, size_t, double*) const;
template void TreeTraverser<double>::make_keys(const double*, size_t, KeyType*) const;

}  // namespace bcsdk::forest
