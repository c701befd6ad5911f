// The tables used by simd/forest.cpp, built from a Model.
#pragma once

#include <cstdint>
#include <vector>

#include "src/forest_bins.hpp"
#include "src/forest_model.hpp"
#include "src/forest_sweep.hpp"

namespace bcsdk::forest {

// Returns, for each node, whether the sweep evaluates it. Those splits form the top of each tree:
// all splits of a small tree, and those with the highest cover in a large one.
std::vector<bool> select_swept_splits(const Model& model);

class SweepTables {
 public:
  template <class Real>
  SweepTables(const Model& model, const std::vector<bool>& is_swept, FeatureBinner<Real>& binner);

  SweepPlan build_plan(const std::vector<SetColumn>& sets) const;
  bool has_truncated_trees() const { return has_truncated_trees_; }
  // Maps each leaf index of the swept part of a tree to its node.
  const uint32_t* get_exit_nodes(size_t tree) const { return exit_nodes_[tree].data(); }

 private:
  void add_exit_nodes(const Tree& tree, std::vector<uint32_t> exit_nodes,
                      std::vector<uint64_t>& codes);
  void build_planes(const std::vector<uint64_t>& codes);

  const Model& model_;
  std::vector<SweptTree> trees_;
  std::vector<SweptSplit> splits_;
  std::vector<uint8_t> tables_;
  std::vector<std::vector<uint32_t>> exit_nodes_;
  std::vector<double> initial_sums_;
  size_t plane_count_ = 0;
  double unit_ = 0;
  bool has_truncated_trees_ = false;
};

}  // namespace bcsdk::forest
