#include "bcsdk/resize.h"

#include "binding.hpp"

namespace bcsdk {
namespace {

const Binding binding([](py::module_& module) {
  module.def("resize", [](const py::array& image, py::array result) {
    const auto* source = static_cast<const uint8_t*>(image.data());
    auto* destination = static_cast<uint8_t*>(get_writable_data(result));
    const size_t height = image.shape(0), width = image.shape(1);
    const size_t channel_count = image.ndim() == 3 ? image.shape(2) : 1;
    const size_t new_height = result.shape(0), new_width = result.shape(1);
    run_without_gil([&] {
      return bcsdk_resize(source, height, width, channel_count, destination, new_height, new_width);
    });
  });
});

}  // namespace
}  // namespace bcsdk
