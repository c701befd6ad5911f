#pragma once

#include <vector>

#include "bcsdk/rows.h"
#include "floats.hpp"

namespace bcsdk {

// A bcsdk_table that owns its arrays.
class RowChecker {
 public:
  // Each item of `columns` is (low, high, codes, unknown_code).
  RowChecker(const py::sequence& columns, bool allow_missing);
  RowChecker(const RowChecker&) = delete;

  const bcsdk_table& get_table() const { return table_; }

 private:
  std::vector<std::vector<double>> codes_;
  std::vector<bcsdk_column> columns_;
  bcsdk_table table_;
};

}  // namespace bcsdk
