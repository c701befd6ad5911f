#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <new>
#include <vector>

#include "bcsdk/runtime.h"

namespace py = pybind11;

namespace bcsdk {

// Each kernel family registers its functions by defining one Binding.
struct Binding {
  using Definition = void (*)(py::module_&);
  explicit Binding(Definition definition) { get_definitions().push_back(definition); }
  static std::vector<Definition>& get_definitions() {
    static std::vector<Definition> definitions;
    return definitions;
  }
};

inline void check_status(bcsdk_status status) {
  if (status == BCSDK_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != BCSDK_OK) throw py::value_error(bcsdk_last_error());
}

// Returns the buffer of an output array.
inline void* get_writable_data(py::array& array) {
  if (!(array.flags() & py::array::c_style))
    throw py::value_error("output array must be C-contiguous");
  return array.mutable_data();
}

// Calls the C API with the GIL released, and raises the Python exception for its status.
template <class F>
void run_without_gil(F&& call) {
  bcsdk_status status;
  {
    py::gil_scoped_release released;
    status = call();
  }
  check_status(status);
}

}  // namespace bcsdk
