#include "bcsdk/rows.h"

#include <algorithm>
#include <cmath>

#include "src/status.hpp"

using namespace bcsdk;

namespace {

// Without an early exit: which code a cell holds is unpredictable, and a column has few codes.
bool is_code(const bcsdk_column& column, double value) {
  bool has_match = false;
  for (size_t i = 0; i < column.code_count; ++i) has_match |= column.codes[i] == value;
  return has_match;
}

bool is_too_large(double value) { return std::abs(value) > BCSDK_MAX_MAGNITUDE; }

// Returns the status of a cell, and replaces `value` with the stages' input.
uint8_t check_cell(const bcsdk_column& column, bool allow_missing, double& value) {
  const double cell = value;
  if (std::isnan(cell)) return allow_missing ? BCSDK_CELL_VALID : BCSDK_CELL_MISSING;
  const bool is_allowed = column.code_count == 0 || is_code(column, cell);
  if (!is_allowed) value = NAN;
  if (is_too_large(cell)) return BCSDK_CELL_TOO_LARGE;
  if (cell == column.unknown_code) return BCSDK_CELL_VALID;
  if (!is_allowed) return BCSDK_CELL_INVALID_CODE;
  return cell < column.low || cell > column.high ? BCSDK_CELL_OUTLIER : BCSDK_CELL_VALID;
}

// Returns the status of a row. Its outputs may be null.
uint8_t check_row(const bcsdk_table table, const double* row, double* decoded, uint8_t* statuses) {
  uint8_t row_status = BCSDK_CELL_VALID;
  bool is_empty = table.allow_missing;
  for (size_t i = 0; i < table.column_count; ++i) {
    double value = row[i];
    const uint8_t status = check_cell(table.columns[i], table.allow_missing, value);
    row_status |= status;
    is_empty &= std::isnan(value);
    if (decoded) decoded[i] = value;
    if (statuses) statuses[i] = status;
  }
  return row_status | (is_empty ? BCSDK_ROW_EMPTY : 0);
}

// Recognizes the usual row of a table without codes, in less than half the time of check_row.
bool is_row_in_range(const bcsdk_table& table, const double* row) {
  for (size_t i = 0; i < table.column_count; ++i) {
    const bcsdk_column& column = table.columns[i];
    if (!(row[i] >= column.low && row[i] <= column.high) || is_too_large(row[i])) return false;
  }
  return true;
}

}  // namespace

bcsdk_status bcsdk_check_rows(const bcsdk_table* table, const double* rows, size_t row_count,
                              double* decoded, uint8_t* cell_statuses, uint8_t* row_statuses) {
  return translate_exceptions([&] {
    require(table, "table must not be null");
    const size_t width = table->column_count;
    require(width == 0 || (table->columns && (rows || row_count == 0)),
            "columns and rows must not be null");
    const bool is_numeric =
        !table->allow_missing &&
        std::none_of(table->columns, table->columns + width,
                     [](const bcsdk_column& column) { return column.code_count > 0; });
    if (is_numeric) {
      if (decoded && decoded != rows) std::copy_n(rows, row_count * width, decoded);
      if (cell_statuses) std::fill_n(cell_statuses, row_count * width, BCSDK_CELL_VALID);
    }
    for (size_t index = 0; index < row_count; ++index) {
      const size_t offset = index * width;
      uint8_t status = BCSDK_CELL_VALID;
      if (!(is_numeric && is_row_in_range(*table, rows + offset))) {
        status = check_row(*table, rows + offset, decoded ? decoded + offset : nullptr,
                           cell_statuses ? cell_statuses + offset : nullptr);
      }
      if (row_statuses) row_statuses[index] = status;
    }
  });
}
