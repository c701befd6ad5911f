#pragma once

#include <string>
#include <utility>

#include "binding.hpp"

namespace bcsdk {

// Conversion to this type copies only an array that is strided, misaligned or of another dtype.
template <class T>
using DenseArray = py::array_t<T, py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_>;

inline bool is_float32(const py::array& array) { return array.itemsize() == sizeof(float); }

inline void validate_matrix_shape(const py::array& array, size_t row_count, size_t column_count) {
  if (array.ndim() != 2 || size_t(array.shape(0)) != row_count ||
      size_t(array.shape(1)) != column_count) {
    throw py::value_error("an array must have shape (" + std::to_string(row_count) + ", " +
                          std::to_string(column_count) + "); got " +
                          std::string(py::str(array.attr("shape"))));
  }
}

// Selects the _f32 or _f64 variant of a C function for T.
template <class T, class F32, class F64>
auto select_by_type(F32 f32, F64 f64) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return f32;
  } else {
    return f64;
  }
}

// Keeps the GIL for a few microseconds of work: reacquiring it from a busy thread takes 5 ms.
template <class F>
void run_kernel_call(py::ssize_t value_count, F&& call) {
  if (value_count < 4096) return check_status(call());
  run_without_gil(std::forward<F>(call));
}

}  // namespace bcsdk
