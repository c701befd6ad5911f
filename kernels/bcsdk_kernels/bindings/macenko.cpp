#include "bcsdk/macenko.h"

#include <pybind11/stl.h>

#include <array>
#include <cstring>

#include "binding.hpp"

namespace bcsdk {
namespace {

// The fields of a bcsdk_stains as a flat array.
using StainValues = std::array<double, 8>;
static_assert(sizeof(StainValues) == sizeof(bcsdk_stains));

struct NoTissueError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Runs call(rgb, pixel_count, no_tissue), and throws NoTissueError if it sets the flag.
template <class F>
void run_stain_call(const py::array& image, F&& call) {
  const auto* rgb = static_cast<const uint8_t*>(image.data());
  const size_t pixel_count = image.size() / 3;
  run_without_gil([&] {
    int no_tissue = 0;
    const bcsdk_status status = call(rgb, pixel_count, &no_tissue);
    if (no_tissue) throw NoTissueError(bcsdk_last_error());
    return status;
  });
}

const Binding binding([](py::module_& module) {
  py::register_local_exception<NoTissueError>(module, "NoTissueError", PyExc_ValueError);
  module.def("macenko_fit", [](const py::array& image, int tissue, int thread_count) {
    bcsdk_stains stains;
    run_stain_call(image, [&](const uint8_t* rgb, size_t pixel_count, int* no_tissue) {
      return bcsdk_macenko_fit(rgb, pixel_count, tissue, &stains, no_tissue, thread_count);
    });
    StainValues values;
    std::memcpy(values.data(), &stains, sizeof stains);
    return values;
  });
  module.def("macenko", [](const py::array& image, int tissue, StainValues values, py::array result,
                           int thread_count) {
    bcsdk_stains reference;
    std::memcpy(&reference, values.data(), sizeof reference);
    auto* destination = static_cast<uint8_t*>(result.mutable_data());
    run_stain_call(image, [&](const uint8_t* rgb, size_t pixel_count, int* no_tissue) {
      return bcsdk_macenko(rgb, pixel_count, tissue, &reference, destination, no_tissue,
                           thread_count);
    });
  });
});

}  // namespace
}  // namespace bcsdk
