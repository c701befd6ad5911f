// Bins rows into byte columns, so that every split is one byte comparison.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "src/forest_keys.hpp"
#include "src/forest_sweep.hpp"

namespace bcsdk::forest {

// Returns the table stride that look_up_bytes requires.
inline uint32_t get_table_stride(size_t entry_count) {
  return entry_count <= 64 ? 64 : entry_count <= 128 ? 128 : 256;
}

// Returns whether `node` is a split that a byte column can represent: any threshold split, or a
// category split whose categories fit in a byte.
bool is_binnable(const Model& model, const Node& node);

template <class Real>
class FeatureBinner {
 public:
  // A row goes right if its byte in `column` is less than `limit`.
  struct ByteTest {
    uint32_t column;
    int8_t limit;
  };

  // Bins the splits marked in `is_swept`, all of which must be binnable.
  FeatureBinner(const Model& model, const std::vector<bool>& is_swept);

  // Returns false if a feature has more thresholds than an int16 bin index can distinguish.
  bool is_representable() const;
  // Returns the test for a split, and adds its column if it does not exist yet.
  ByteTest add_split(const Node& node);

  // Call once, after the last add_split.
  void finalize();

  size_t column_count() const { return column_count_; }
  const std::vector<SetColumn>& set_columns() const { return set_columns_; }

  // Fills all columns except the set columns, up to the next multiple of kTileRows rows.
  template <class T>
  void fill_columns(const T* rows, size_t row_count, ByteColumn* columns) const;

 private:
  struct NumericFeature {
    std::vector<Real> thresholds;
    std::vector<std::vector<ThresholdNode<Real>>> levels;
    std::vector<BinWindow> windows;
  };

  // `column` holds the category, `category_count` for a category in no set, or `category_count + 1`
  // for a missing value.
  struct CategoricalFeature {
    uint32_t category_count, column;
  };

  ByteTest add_threshold_split(const Node& node);
  ByteTest add_category_split(const Node& node);

  const Model& model_;
  std::map<uint32_t, NumericFeature> numeric_;
  std::map<uint32_t, CategoricalFeature> categorical_;
  std::map<std::pair<uint32_t, std::vector<uint8_t>>, uint32_t> set_column_cache_;
  std::vector<BinnedFeature<Real>> features_;
  std::vector<SetColumn> set_columns_;
  uint32_t column_count_ = 0;
};

}  // namespace bcsdk::forest
