#include "bcsdk/jpeg.h"

#include <string_view>

#include "binding.hpp"

namespace bcsdk {
namespace {

template <class Sample, auto decode>
py::array_t<Sample> decode_jpeg(const py::bytes& data, size_t height, size_t width,
                                size_t channel_count) {
  const std::string_view bytes = data;
  const auto* source = reinterpret_cast<const uint8_t*>(bytes.data());
  py::array_t<Sample> result({height, width, channel_count});
  Sample* output = result.mutable_data();
  run_without_gil(
      [&] { return decode(source, bytes.size(), height, width, channel_count, output); });
  return result;
}

const Binding binding([](py::module_& module) {
  module.def("jpeg_decode", &decode_jpeg<uint16_t, bcsdk_jpeg_decode>);
  module.def("jpeg_decode_baseline", &decode_jpeg<uint8_t, bcsdk_jpeg_decode_baseline>);
});

}  // namespace
}  // namespace bcsdk
