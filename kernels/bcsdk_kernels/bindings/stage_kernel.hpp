#pragma once

#include <functional>

#include "binding.hpp"

namespace bcsdk {

// A kernel with its parameters bound. Python calls it on arrays, and a RowProgram on one row.
struct StageKernel {
  std::function<py::array(const py::args&)> run_batch;
  // `input` holds the stage's inputs in order, and may be overwritten. The caller has verified
  // both sizes by a call of `run_batch`.
  std::function<bcsdk_status(double* input, size_t input_size, double* output, size_t output_size)>
      run_row;
};

}  // namespace bcsdk
