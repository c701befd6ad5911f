#include "bcsdk/rows.h"

#include <cmath>
#include <vector>

#include "check.hpp"

namespace {

using Statuses = std::vector<uint8_t>;

const double kCodes[] = {1, 2, 4};
const bcsdk_column kColumns[] = {{0, 10, nullptr, 0, -999}, {-INFINITY, INFINITY, kCodes, 3, 9}};

// Decodes a row of two cells in place, and returns their statuses followed by the row's.
Statuses check_row(std::vector<double>& row, bool allow_missing) {
  const bcsdk_table table{kColumns, 2, allow_missing};
  Statuses statuses(3);
  CHECK(bcsdk_check_rows(&table, row.data(), 1, row.data(), &statuses[0], &statuses[2]) ==
        BCSDK_OK);
  return statuses;
}

Statuses get_statuses(std::vector<double> row, bool allow_missing = false) {
  return check_row(row, allow_missing);
}

void test_each_status() {
  const uint8_t outlier = BCSDK_CELL_OUTLIER, missing = BCSDK_CELL_MISSING;
  const uint8_t too_large = BCSDK_CELL_TOO_LARGE, invalid = BCSDK_CELL_INVALID_CODE;
  CHECK((get_statuses({0, 1}) == Statuses{0, 0, 0}));
  CHECK((get_statuses({10, 4}) == Statuses{0, 0, 0}));
  CHECK((get_statuses({-0.1, 3}) == Statuses{outlier, invalid, outlier | invalid}));
  CHECK((get_statuses({1e30, NAN}) == Statuses{outlier, missing, outlier | missing}));
  CHECK((get_statuses({-2e30, INFINITY}) == Statuses{too_large, too_large, too_large}));
  CHECK((get_statuses({5, NAN}, true) == Statuses{0, 0, 0}));
  CHECK((get_statuses({NAN, 9}, true) == Statuses{0, 0, BCSDK_ROW_EMPTY}));
}

void test_unknown_code_is_decoded_only_among_codes() {
  std::vector<double> row{-999, 9};
  CHECK((check_row(row, false) == Statuses{0, 0, 0}));
  CHECK(row[0] == -999 && std::isnan(row[1]));
}

void test_table_without_codes() {
  const bcsdk_column columns[] = {{0, 10, nullptr, 0, NAN}, {-INFINITY, INFINITY, nullptr, 0, NAN}};
  const bcsdk_table table{columns, 2, 0};
  const std::vector<double> rows{5, -7, 11, 0, 0, 2e30};
  std::vector<double> decoded(6);
  Statuses cells(6, 255), statuses(3, 255);
  CHECK(bcsdk_check_rows(&table, rows.data(), 3, decoded.data(), cells.data(), statuses.data()) ==
        BCSDK_OK);
  CHECK(decoded == rows);
  CHECK((cells == Statuses{0, 0, BCSDK_CELL_OUTLIER, 0, 0, BCSDK_CELL_TOO_LARGE}));
  CHECK((statuses == Statuses{0, BCSDK_CELL_OUTLIER, BCSDK_CELL_TOO_LARGE}));
}

void test_outputs_are_optional() {
  const bcsdk_table table{kColumns, 2, 0};
  const double rows[] = {5, 1, 11, 2};
  Statuses statuses(2);
  CHECK(bcsdk_check_rows(&table, rows, 2, nullptr, nullptr, statuses.data()) == BCSDK_OK);
  CHECK((statuses == Statuses{0, BCSDK_CELL_OUTLIER}));
  CHECK(bcsdk_check_rows(&table, nullptr, 0, nullptr, nullptr, nullptr) == BCSDK_OK);
  CHECK(bcsdk_check_rows(&table, nullptr, 1, nullptr, nullptr, nullptr) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_check_rows(nullptr, rows, 1, nullptr, nullptr, nullptr) == BCSDK_INVALID_ARGUMENT);
}

}  // namespace

int main() {
  test_each_status();
  test_unknown_code_is_decoded_only_among_codes();
  test_table_without_codes();
  test_outputs_are_optional();
}
