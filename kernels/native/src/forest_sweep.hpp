// Inputs of the SIMD sweep: trees of up to 256 leaves, and a block of rows binned to bytes.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk::forest {

constexpr size_t kBlockRows = 512;
constexpr size_t kTileRows = 64;  // rows binned at a time; they fit in the L1 cache
constexpr int kWindowThresholds = 255;
constexpr size_t kMaxLeaves = 256;
constexpr size_t kMaxPlanes = 7;

// One byte for each row of a block.
struct alignas(64) ByteColumn {
  int8_t rows[kBlockRows];
};

// A value's bin is the number of its feature's thresholds below it. A window is the column for
// kWindowThresholds consecutive thresholds and one direction of missing values.
struct BinWindow {
  int16_t first_rank;
  bool missing_right;
  uint32_t column;
};

// A search tree node. With n thresholds per node, node i of a level has the children i(n + 1) to
// i(n + 1) + n in the next level. Below the last level those indices are bins.
template <class Real>
struct alignas(64) ThresholdNode {
  Real values[64 / sizeof(Real)];
};

template <class Real>
struct BinnedFeature {
  size_t index, depth, window_count;
  const ThresholdNode<Real>* levels[5];  // enough for 2^15 bins
  const BinWindow* windows;
};

// Fills kTileRows rows of every window from `row_count` input rows that are `stride` values apart.
template <Isa I, class Real, class T>
void bin_tile(const BinnedFeature<Real>* features, size_t feature_count, const T* rows,
              size_t stride, size_t row_count, ByteColumn* columns, size_t first_row);

// Leaves are numbered from the left, and a row's state is the index of the leftmost leaf that it
// can still reach. Going left keeps that index. Going right, when the row's byte in `column` is
// less than `limit`, changes it from `from_leaf` to `to_leaf`. Each of these bytes is repeated four
// times, because a load can broadcast 32 bits at no cost.
struct SweptSplit {
  uint32_t column, limit, from_leaf, to_leaf;
};

// A table holds one byte (a plane) of one value of every leaf, and is `stride` bytes long.
struct SweptTree {
  uint32_t leaf_count, stride, first_score;
  bool is_truncated;  // some leaves represent subtrees, which a SubtreeFinisher traverses
};

// `target_column` is `table` indexed by the categories in `source_column`.
struct SetColumn {
  uint32_t source_column, target_column, entry_count, stride;
  uint8_t table[256];
};

struct SweepPlan {
  const SetColumn* sets;
  size_t set_count;
  const SweptTree* trees;
  size_t tree_count;
  const SweptSplit* splits;  // by tree, parents first
  // For each tree: the planes of each leaf value and, if it is truncated, a table with the top bit
  // set for each subtree.
  const uint8_t* tables;
  size_t score_count, leaf_width, plane_count;
  bool float32_sums;  // if set, planes are the bytes of a float32; otherwise of a count of `unit`
  double unit;
  const double* initial_sums;
};

struct PendingRows {
  size_t count;
  uint16_t row_indices[kBlockRows];
  const double* values[kBlockRows];
};

class SubtreeFinisher {
 public:
  // Traverses from `leaf_indices` to the leaves for each pending row, and sets its `values`.
  virtual void finish_rows(size_t tree_index, const ByteColumn& leaf_indices,
                           PendingRows& pending_rows) = 0;

 protected:
  ~SubtreeFinisher() = default;
};

// `totals` must hold 2 x score_count x plane_count columns, and `sums` row_count x score_count
// values.
template <Isa I>
void sweep_block(const SweepPlan& plan, SubtreeFinisher& finisher, ByteColumn* columns,
                 size_t row_count, ByteColumn* totals, double* sums);

}  // namespace bcsdk::forest
