#include "bcsdk/tiff.h"

#include <string_view>

#include "binding.hpp"

namespace bcsdk {
namespace {

const Binding binding([](py::module_& module) {
  module.def("tiff_lzw", [](const py::bytes& data, py::array output) {
    const std::string_view bytes = data;
    const auto* source = reinterpret_cast<const uint8_t*>(bytes.data());
    auto* destination = static_cast<uint8_t*>(get_writable_data(output));
    const size_t output_bytes = output.nbytes();
    run_without_gil(
        [&] { return bcsdk_tiff_lzw(source, bytes.size(), destination, output_bytes); });
  });
  module.def("tiff_unpredict", [](py::array samples) {
    void* data = get_writable_data(samples);
    const size_t row_count = samples.shape(0), width = samples.shape(1),
                 channel_count = samples.shape(2);
    const size_t sample_bytes = samples.itemsize();
    run_without_gil(
        [&] { return bcsdk_tiff_unpredict(data, row_count, width, channel_count, sample_bytes); });
  });
});

}  // namespace
}  // namespace bcsdk
