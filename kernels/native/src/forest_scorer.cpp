#include "src/forest_scorer.hpp"

#include <algorithm>
#include <optional>

#include "src/forest_bins.hpp"
#include "src/forest_sweep.hpp"
#include "src/forest_tables.hpp"
#include "src/forest_walk.hpp"

namespace bcsdk::forest {
namespace {

// Smaller batches use traversal, because a sweep costs the same for a nearly empty vector.
constexpr size_t kMinSweepRows = 16, kMinTruncatedSweepRows = 128;
// These two limit a block's columns, and its keys, to 8 MiB per thread.
constexpr size_t kMaxColumns = 16384;
constexpr size_t kMaxKeys = 2048;
constexpr size_t kCyclesPerThread = 800'000;

// Completes the traversal for rows that the sweep leaves at an internal node.
template <class Real>
class TraversalFinisher final : public SubtreeFinisher {
 public:
  TraversalFinisher(const TreeTraverser<Real>& traverser, const SweepTables& tables,
                    size_t row_count)
      : traverser_(traverser),
        tables_(tables),
        keys_(allocate_scratch<Key<Real>>(
            tables.has_truncated_trees() ? row_count * traverser.keys_per_row() : 0)) {}

  template <class T>
  void begin_block(const T* rows, size_t row_count) {
    if (tables_.has_truncated_trees()) traverser_.make_keys(rows, row_count, keys_.get());
  }

  void finish_rows(size_t tree_index, const ByteColumn& leaf_indices,
                   PendingRows& pending_rows) override {
    const uint32_t* exit_nodes = tables_.get_exit_nodes(tree_index);
    const size_t row_count = pending_rows.count, stride = traverser_.keys_per_row();
    for (size_t i = 0; i < row_count; ++i) {
      batch_.nodes[i] =
          exit_nodes[static_cast<uint8_t>(leaf_indices.rows[pending_rows.row_indices[i]])];
      batch_.keys[i] = &keys_[pending_rows.row_indices[i] * stride];
    }
    traverser_.traverse_batch(batch_, row_count);
    for (size_t i = 0; i < row_count; ++i)
      pending_rows.values[i] = traverser_.get_leaf_values(batch_.nodes[i]);
  }

 private:
  static_assert(kBlockRows <= TreeTraverser<Real>::kMaxTraversals);
  const TreeTraverser<Real>& traverser_;
  const SweepTables& tables_;
  const ScratchArray<Key<Real>> keys_;
  typename TreeTraverser<Real>::TraversalBatch batch_;
};

template <class Real>
class TypedScorer final : public Scorer {
 public:
  explicit TypedScorer(const Model& model) : model_(model), traverser_(model) {
    const auto is_swept = select_swept_splits(model);
    if (!binner_.emplace(model, is_swept).is_representable()) return;
    tables_.emplace(model, is_swept, *binner_);
    const bool too_many_keys =
        tables_->has_truncated_trees() && traverser_.keys_per_row() > kMaxKeys;
    if (too_many_keys || binner_->column_count() > kMaxColumns) tables_.reset();
    sweep_cycles_ =
        std::count(is_swept.begin(), is_swept.end(), true) / 24 + model.trees.size() / 4 + 100;
    if (tables_ && tables_->has_truncated_trees()) sweep_cycles_ += 10 * model.trees.size();
  }

  void sum_leaves(const float* rows, size_t row_count, double* sums) const override {
    score_rows(rows, row_count, sums);
  }
  void sum_leaves(const double* rows, size_t row_count, double* sums) const override {
    score_rows(rows, row_count, sums);
  }

  size_t get_grain_size() const override {
    if (can_sweep()) return kCyclesPerThread / sweep_cycles_ + 64;
    return kCyclesPerThread / (20 * model_.trees.size() + 50) + 1;
  }

 private:
  // Baseline x86-64 has no byte shuffle, and without one a sweep is no faster than traversal.
  bool can_sweep() const { return tables_ && get_active_isa() != Isa::baseline; }

  template <class T>
  void score_rows(const T* rows, size_t row_count, double* sums) const {
    if (!can_sweep() ||
        row_count < (tables_->has_truncated_trees() ? kMinTruncatedSweepRows : kMinSweepRows)) {
      return traverser_.sum_leaves(rows, row_count, sums);
    }
    const SweepPlan plan = tables_->build_plan(binner_->set_columns());
    const auto storage = allocate_scratch<ByteColumn>(binner_->column_count() +
                                                      2 * plan.score_count * plan.plane_count);
    ByteColumn *columns = storage.get(), *totals = columns + binner_->column_count();
    TraversalFinisher<Real> finisher(traverser_, *tables_, std::min(row_count, kBlockRows));
    dispatch_isa([&](auto isa) {
      for (size_t first_row = 0; first_row < row_count; first_row += kBlockRows) {
        const size_t block_row_count = std::min(kBlockRows, row_count - first_row);
        binner_->fill_columns(rows + first_row * model_.feature_count, block_row_count, columns);
        finisher.begin_block(rows + first_row * model_.feature_count, block_row_count);
        sweep_block<isa>(plan, finisher, columns, block_row_count, totals,
                         sums + first_row * plan.score_count);
      }
    });
  }

  const Model& model_;
  const TreeTraverser<Real> traverser_;
  std::optional<FeatureBinner<Real>> binner_;
  std::optional<SweepTables> tables_;
  size_t sweep_cycles_ = 0;  // estimate per row
};

}  // namespace

std::unique_ptr<Scorer> make_scorer(const Model& model) {
  if (model.float32_rows) return std::make_unique<TypedScorer<float>>(model);
  return std::make_unique<TypedScorer<double>>(model);
}

}  // namespace bcsdk::forest
