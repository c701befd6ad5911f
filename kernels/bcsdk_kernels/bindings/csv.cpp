// Parses the regular lines of a delimited table, several times faster than numpy.loadtxt and
// without the GIL. It reports nothing about an irregular line: the caller then parses cell by cell.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <string_view>
#include <vector>

#include "floats.hpp"

namespace bcsdk {
namespace {

constexpr size_t kMaxNumberLength = 64;

// Moves the first cell of `line` to `cell`, without its outer quotes, and leaves the separator.
// Returns false for a quote that is not closed, or that is followed by anything but the separator.
bool take_cell(std::string_view& line, char separator, std::string_view& cell) {
  if (line.empty() || line[0] != '"') {
    cell = line.substr(0, std::find(line.begin(), line.end(), separator) - line.begin());
    line.remove_prefix(cell.size());
    return true;
  }
  size_t end = line.find('"', 1);
  while (end != line.npos && line.substr(end, 2) == "\"\"") end = line.find('"', end + 2);
  if (end == line.npos) return false;
  cell = line.substr(1, end - 1);
  line.remove_prefix(end + 1);
  return line.empty() || line[0] == separator;
}

// Parses a decimal number without digit grouping. An empty cell is NaN.
bool parse_number(std::string_view cell, char decimal_mark, double& value) {
  while (!cell.empty() && cell.front() == ' ') cell.remove_prefix(1);
  while (!cell.empty() && cell.back() == ' ') cell.remove_suffix(1);
  value = NAN;
  if (cell.empty()) return true;
  char buffer[kMaxNumberLength];
  if (decimal_mark != '.') {
    if (cell.size() > sizeof buffer || cell.find('.') != cell.npos) return false;
    std::replace_copy(cell.begin(), cell.end(), buffer, decimal_mark, '.');
    cell = {buffer, cell.size()};
  }
  if (cell[0] == '+' && cell.substr(1, 1) != "-") cell.remove_prefix(1);
  const char* end = cell.data() + cell.size();
  const auto result = std::from_chars(cell.data(), end, value);
  // The last condition excludes the forms -nan and nan(TEXT).
  return result.ec == std::errc() && result.ptr == end && (!std::isnan(value) || cell.size() == 3);
}

struct LineFormat {
  char separator, decimal_mark;
  std::vector<py::ssize_t> number_columns;  // for each cell, its column of numbers, or -1
  std::vector<bool> is_text;                // for each cell, whether its text is returned
};

// Writes the numbers of `line`, and appends its texts. A line without a number is irregular.
bool parse_line(std::string_view line, const LineFormat& format, double* numbers,
                std::vector<std::string_view>& texts) {
  bool has_number = false;
  for (size_t index = 0; index < format.is_text.size(); ++index) {
    if (index > 0) {
      if (line.empty()) return false;
      line.remove_prefix(1);
    }
    std::string_view cell;
    if (!take_cell(line, format.separator, cell)) return false;
    if (format.is_text[index]) texts.push_back(cell);
    if (const py::ssize_t column = format.number_columns[index]; column >= 0) {
      if (!parse_number(cell, format.decimal_mark, numbers[column])) return false;
      has_number |= !std::isnan(numbers[column]);
    }
  }
  return has_number && line.find_first_not_of(format.separator) == line.npos;
}

py::object parse_lines(const py::tuple& lines, char separator, char decimal_mark, size_t cell_count,
                       const py::sequence& number_indices, const py::sequence& text_indices) {
  const size_t number_count = number_indices.size();
  LineFormat format{separator, decimal_mark, std::vector<py::ssize_t>(cell_count, -1),
                    std::vector<bool>(cell_count)};
  for (size_t i = 0; i < number_count; ++i) {
    format.number_columns.at(number_indices[i].cast<size_t>()) = i;
  }
  for (const py::object index : text_indices) format.is_text.at(index.cast<size_t>()) = true;
  std::vector<std::string_view> views;
  for (const py::handle line : lines) {
    py::ssize_t size;
    const char* data = PyUnicode_AsUTF8AndSize(line.ptr(), &size);
    if (!data) {  // an unpaired surrogate
      PyErr_Clear();
      return py::none();
    }
    views.emplace_back(data, size);
  }

  DenseArray<double> numbers({views.size(), number_count});
  double* rows = numbers.mutable_data();
  std::vector<std::string_view> texts;
  bool is_regular = true;
  run_kernel_call(numbers.size(), [&] {
    for (size_t row = 0; is_regular && row < views.size(); ++row) {
      is_regular = parse_line(views[row], format, rows + row * number_count, texts);
    }
    return BCSDK_OK;
  });
  if (!is_regular) return py::none();

  const size_t text_count = std::count(format.is_text.begin(), format.is_text.end(), true);
  py::dict columns;
  for (size_t index = 0, column = 0; index < cell_count; ++index) {
    if (!format.is_text[index]) continue;
    py::list cells(views.size());
    for (size_t row = 0; row < views.size(); ++row) {
      const std::string_view text = texts[row * text_count + column];
      cells[row] = py::str(text.data(), text.size());
    }
    columns[py::int_(index)] = cells;
    ++column;
  }
  return py::make_tuple(numbers, columns);
}

const Binding binding([](py::module_& module) { module.def("parse_lines", &parse_lines); });

}  // namespace
}  // namespace bcsdk
