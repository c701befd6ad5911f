#include "rows.hpp"

#include <tuple>

namespace bcsdk {

RowChecker::RowChecker(const py::sequence& columns, bool allow_missing) : codes_(columns.size()) {
  for (size_t i = 0; i < codes_.size(); ++i) {
    const auto [low, high, codes, unknown_code] =
        columns[i].cast<std::tuple<double, double, py::sequence, double>>();
    for (const py::object code : codes) codes_[i].push_back(code.cast<double>());
    columns_.push_back({low, high, codes_[i].data(), codes_[i].size(), unknown_code});
  }
  table_ = {columns_.data(), columns_.size(), allow_missing};
}

namespace {

py::tuple check_rows(const RowChecker& checker, const DenseArray<double>& rows, bool decode) {
  const size_t row_count = py::len(rows), column_count = checker.get_table().column_count;
  validate_matrix_shape(rows, row_count, column_count);
  DenseArray<double> decoded = decode ? DenseArray<double>({row_count, column_count}) : rows;
  DenseArray<uint8_t> cell_statuses({row_count, column_count});
  DenseArray<uint8_t> row_statuses(row_count);
  run_kernel_call(rows.size(), [&] {
    return bcsdk_check_rows(&checker.get_table(), rows.data(), row_count,
                            decode ? decoded.mutable_data() : nullptr, cell_statuses.mutable_data(),
                            row_statuses.mutable_data());
  });
  return py::make_tuple(decoded, cell_statuses, row_statuses);
}

const Binding binding([](py::module_& module) {
  module.attr("MAX_MAGNITUDE") = BCSDK_MAX_MAGNITUDE;
  module.attr("CELL_OUTLIER") = int(BCSDK_CELL_OUTLIER);
  module.attr("CELL_MISSING") = int(BCSDK_CELL_MISSING);
  module.attr("CELL_TOO_LARGE") = int(BCSDK_CELL_TOO_LARGE);
  module.attr("CELL_INVALID_CODE") = int(BCSDK_CELL_INVALID_CODE);
  module.attr("CELL_ERRORS") = int(BCSDK_CELL_ERRORS);
  module.attr("ROW_EMPTY") = int(BCSDK_ROW_EMPTY);
  py::class_<RowChecker>(module, "RowChecker")
      .def(py::init<const py::sequence&, bool>())
      .def("check_rows", &check_rows);
});

}  // namespace
}  // namespace bcsdk
