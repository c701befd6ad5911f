#include "binding.hpp"

PYBIND11_MODULE(_native, module) {
  module.def("isa", &bcsdk_isa);
  module.def("set_isa", [](const char* name) { bcsdk::check_status(bcsdk_set_isa(name)); });
  module.def("supported_isas", [] {
    py::list names;
    for (size_t i = 0; bcsdk_supported_isa(i); ++i) names.append(bcsdk_supported_isa(i));
    return names;
  });
  for (const auto definition : bcsdk::Binding::get_definitions()) definition(module);
}
