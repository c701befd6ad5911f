#include "src/forest_bins.hpp"

#include <algorithm>

namespace bcsdk::forest {
namespace {

template <class Real>
std::vector<std::vector<ThresholdNode<Real>>> build_search_tree(
    const std::vector<Real>& thresholds) {
  constexpr size_t kFanout = sizeof(ThresholdNode<Real>) / sizeof(Real) + 1;
  std::vector<std::vector<ThresholdNode<Real>>> levels;
  for (size_t bins_per_child = 1; bins_per_child <= thresholds.size(); bins_per_child *= kFanout) {
    auto& nodes =
        *levels.emplace(levels.begin(), thresholds.size() / (bins_per_child * kFanout) + 1);
    for (size_t node = 0; node < nodes.size(); ++node) {
      for (size_t child = 1; child < kFanout; ++child) {
        const size_t rank = (node * kFanout + child) * bins_per_child - 1;
        nodes[node].values[child - 1] = rank < thresholds.size() ? thresholds[rank] : INFINITY;
      }
    }
  }
  return levels;
}

uint32_t get_category_span(const uint32_t* set) {
  uint32_t word_count = set[0];
  while (word_count && !set[word_count]) --word_count;
  return word_count ? 32 * word_count - __builtin_clz(set[word_count]) : 0;
}

}  // namespace

bool is_binnable(const Model& model, const Node& node) {
  if (node.kind != NodeKind::category) return node.kind == NodeKind::threshold;
  return get_category_span(&model.sets[node.data_offset]) + 2 <= 256;
}

template <class Real>
FeatureBinner<Real>::FeatureBinner(const Model& model, const std::vector<bool>& is_swept)
    : model_(model) {
  for (size_t i = 0; i < is_swept.size(); ++i) {
    if (!is_swept[i]) continue;
    const Node& node = model.nodes[i];
    if (node.kind == NodeKind::threshold) {
      numeric_[node.feature].thresholds.push_back(get_threshold<Real>(node));
    } else {
      uint32_t& category_count = categorical_[node.feature].category_count;
      category_count = std::max(category_count, get_category_span(&model.sets[node.data_offset]));
    }
  }
  for (auto& [feature, numeric] : numeric_) {
    auto& thresholds = numeric.thresholds;
    std::sort(thresholds.begin(), thresholds.end());
    thresholds.erase(std::unique(thresholds.begin(), thresholds.end()), thresholds.end());
    numeric.levels = build_search_tree(thresholds);
  }
  for (auto& [feature, categorical] : categorical_) categorical.column = column_count_++;
}

template <class Real>
bool FeatureBinner<Real>::is_representable() const {
  return std::all_of(numeric_.begin(), numeric_.end(),
                     [](const auto& entry) { return entry.second.thresholds.size() <= INT16_MAX; });
}

template <class Real>
auto FeatureBinner<Real>::add_split(const Node& node) -> ByteTest {
  return node.kind == NodeKind::threshold ? add_threshold_split(node) : add_category_split(node);
}

template <class Real>
auto FeatureBinner<Real>::add_threshold_split(const Node& node) -> ByteTest {
  auto& [thresholds, levels, windows] = numeric_.at(node.feature);
  const auto threshold = get_threshold<Real>(node);
  const int rank =
      std::lower_bound(thresholds.begin(), thresholds.end(), threshold) - thresholds.begin();
  const auto first_rank = static_cast<int16_t>(rank - rank % kWindowThresholds);
  auto window = std::find_if(windows.begin(), windows.end(), [&](const BinWindow& existing) {
    return existing.first_rank == first_rank && existing.missing_right == node.missing_right;
  });
  if (window == windows.end()) {
    window = windows.insert(window, {first_rank, node.missing_right, column_count_++});
  }
  return {window->column, static_cast<int8_t>(INT8_MAX - rank % kWindowThresholds)};
}

template <class Real>
auto FeatureBinner<Real>::add_category_split(const Node& node) -> ByteTest {
  const auto [category_count, source_column] = categorical_.at(node.feature);
  std::vector<uint8_t> table(category_count + 2);
  for (uint32_t i = 0; i < category_count; ++i)
    table[i] = !contains_category(&model_.sets[node.data_offset], i);
  table[category_count] = 1;
  table[category_count + 1] = !node.missing_right;
  const auto [existing, is_new] =
      set_column_cache_.try_emplace({source_column, table}, column_count_);
  if (is_new) {
    set_columns_.push_back({source_column,
                            column_count_++,
                            category_count + 2,
                            get_table_stride(category_count + 2),
                            {}});
    std::copy(table.begin(), table.end(), set_columns_.back().table);
  }
  return {existing->second, 1};
}

template <class Real>
void FeatureBinner<Real>::finalize() {
  for (const auto& [index, numeric] : numeric_) {
    const auto& [thresholds, levels, windows] = numeric;
    features_.push_back({index, levels.size(), windows.size(), {}, windows.data()});
    for (size_t i = 0; i < levels.size(); ++i) features_.back().levels[i] = levels[i].data();
  }
}

template <class Real>
template <class T>
void FeatureBinner<Real>::fill_columns(const T* rows, size_t row_count, ByteColumn* columns) const {
  const size_t stride = model_.feature_count;
  for (size_t first_row = 0; first_row < row_count; first_row += kTileRows) {
    const T* tile = rows + first_row * stride;
    const size_t tile_row_count = std::min(kTileRows, row_count - first_row);
    dispatch_isa([&](auto isa) {
      bin_tile<isa>(features_.data(), features_.size(), tile, stride, tile_row_count, columns,
                    first_row);
    });
    for (const auto& [feature, categorical] : categorical_) {
      const auto [category_count, column] = categorical;
      int8_t* bytes = columns[column].rows + first_row;
      std::fill_n(bytes, kTileRows, 0);
      for (size_t i = 0; i < tile_row_count; ++i) {
        const uint32_t category =
            compute_category<Real>(tile[i * stride + feature], model_.rounding);
        bytes[i] = std::min(category, category_count) + (category == kMissingCategory);
      }
    }
  }
}

template class FeatureBinner<float>;
template class FeatureBinner<double>;
template void FeatureBinner<float>::fill_columns(const float*, size_t, ByteColumn*) const;
template void FeatureBinner<float>::fill_columns(const double*, size_t, ByteColumn*) const;
template void FeatureBinner<double>::fill_columns(const float*, size_t, ByteColumn*) const;
template void FeatureBinner<double>::fill_columns(const double*, size_t, ByteColumn*) const;

}  // namespace bcsdk::forest
