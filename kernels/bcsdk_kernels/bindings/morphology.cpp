#include "bcsdk/morphology.h"

#include "binding.hpp"

namespace bcsdk {
namespace {

const Binding binding([](py::module_& module) {
  module.def("morphology", [](int operation, const py::array& image, const py::array& footprint,
                              py::array result, int thread_count) {
    const bcsdk_morphology_image image_struct{
        image.data(), size_t(image.shape(0)), size_t(image.shape(1)),
        image.ndim() == 3 ? size_t(image.shape(2)) : 1, size_t(image.itemsize())};
    const bcsdk_footprint footprint_struct{static_cast<const uint8_t*>(footprint.data()),
                                           size_t(footprint.shape(0)), size_t(footprint.shape(1))};
    void* destination = result.mutable_data();
    run_without_gil([&] {
      return bcsdk_morphology(operation, image_struct, footprint_struct, destination, thread_count);
    });
  });
});

}  // namespace
}  // namespace bcsdk
