#include "bcsdk/lbp.h"

#include "binding.hpp"

namespace bcsdk {
namespace {

bcsdk_grey_image to_image_struct(const py::array& image) {
  return {image.data(), size_t(image.shape(0)), size_t(image.shape(1)), size_t(image.itemsize())};
}

const Binding binding([](py::module_& module) {
  module.def("lbp_codes", [](int points, double radius, int method) {
    size_t bin_count, code_bytes;
    check_status(bcsdk_lbp_codes({points, radius, method}, &bin_count, &code_bytes));
    return py::make_tuple(bin_count, code_bytes);
  });
  module.def("lbp", [](const py::array& image, int points, double radius, int method,
                       py::array codes, int thread_count) {
    const bcsdk_grey_image pixels = to_image_struct(image);
    void* destination = codes.mutable_data();
    run_without_gil(
        [&] { return bcsdk_lbp(pixels, {points, radius, method}, destination, thread_count); });
  });
  module.def("lbp_histogram", [](const py::array& image, int points, double radius, int method,
                                 py::array counts, int thread_count) {
    const bcsdk_grey_image pixels = to_image_struct(image);
    const size_t row_count = counts.shape(0), column_count = counts.shape(1);
    auto* destination = static_cast<int64_t*>(counts.mutable_data());
    run_without_gil([&] {
      return bcsdk_lbp_histogram(pixels, {points, radius, method}, row_count, column_count,
                                 destination, thread_count);
    });
  });
});

}  // namespace
}  // namespace bcsdk
