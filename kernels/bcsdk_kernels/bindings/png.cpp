#include "bcsdk/png.h"

#include <string_view>

#include "binding.hpp"

namespace bcsdk {
namespace {

void unfilter_rows(const py::bytes& filtered, size_t bytes_per_pixel, py::array result,
                   size_t start_row) {
  const std::string_view bytes = filtered;
  const size_t height = result.shape(0), row_bytes = result.shape(1) * result.itemsize();
  const size_t row_count = bytes.size() / (row_bytes + 1);
  if (result.ndim() != 2 || bytes.size() % (row_bytes + 1) || start_row > height ||
      row_count > height - start_row) {
    throw py::value_error(
        "filtered must contain complete rows, each with a filter type byte, that fit in rows");
  }
  const auto* source = reinterpret_cast<const uint8_t*>(bytes.data());
  uint8_t* output = static_cast<uint8_t*>(get_writable_data(result)) + start_row * row_bytes;
  const uint8_t* previous_row = start_row ? output - row_bytes : nullptr;
  run_without_gil([&] {
    return bcsdk_png_unfilter(source, row_count, row_bytes, bytes_per_pixel, previous_row, output);
  });
}

const Binding binding([](py::module_& module) { module.def("png_unfilter", &unfilter_rows); });

}  // namespace
}  // namespace bcsdk
