#include "bcsdk/recode.h"

#include <algorithm>
#include <cmath>

#include "src/status.hpp"

using namespace bcsdk;

bcsdk_status bcsdk_recode_rows(const bcsdk_categories* categories, size_t category_count,
                               double missing_value, double* rows, size_t row_count,
                               size_t column_count) {
  return translate_exceptions([&] {
    require((categories || !category_count) && (rows || !row_count),
            "categories and rows must not be null");
    for (size_t i = 0; i < category_count; ++i) {
      const auto [column_index, values, codes, value_count] = categories[i];
      require(column_index < column_count, "column_index must be less than %zu; got %zu",
              column_count, column_index);
      for (size_t row = 0; row < row_count; ++row) {
        double& cell = rows[row * column_count + column_index];
        const size_t index = std::lower_bound(values, values + value_count, cell) - values;
        cell = index < value_count && values[index] == cell ? codes[index] : NAN;
      }
    }
    if (std::isnan(missing_value)) return;
    std::replace_if(
        rows, rows + row_count * column_count,
        [missing = float(missing_value)](double value) { return float(value) == missing; }, NAN);
  });
}
