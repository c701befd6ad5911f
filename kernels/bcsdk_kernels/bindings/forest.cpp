#include "bcsdk/forest.h"

#include <memory>
#include <string>
#include <string_view>

#include "floats.hpp"
#include "stage_kernel.hpp"

namespace bcsdk {
namespace {

struct Forest {
  explicit Forest(const py::bytes& packed) {
    const std::string_view bytes = packed;
    bcsdk_forest* loaded = nullptr;
    run_without_gil([&] { return bcsdk_forest_load(bytes.data(), bytes.size(), &loaded); });
    handle.reset(loaded);
  }

  size_t feature_count() const { return bcsdk_forest_features(handle.get()); }
  size_t output_count() const { return bcsdk_forest_outputs(handle.get()); }

  py::array predict(const py::object& rows, int thread_count) const {
    if (py::isinstance<py::array_t<float>>(rows)) {
      return predict_typed(bcsdk_forest_predict_f32, rows, thread_count);
    }
    return predict_typed(bcsdk_forest_predict_f64, rows, thread_count);
  }

  template <class T>
  py::array predict_typed(bcsdk_status (*kernel)(const bcsdk_forest*, const T*, size_t, int,
                                                 double*),
                          const py::object& input, int thread_count) const {
    const DenseArray<T> rows(input);
    if (rows.ndim() != 2 || static_cast<size_t>(rows.shape(1)) != feature_count()) {
      throw py::value_error("rows must have shape (n, " + std::to_string(feature_count()) +
                            "); got " + std::string(py::str(rows.attr("shape"))));
    }
    const size_t row_count = rows.shape(0);
    py::array_t<double> output({row_count, output_count()});
    const T* source = rows.data();
    double* destination = output.mutable_data();
    run_without_gil(
        [&] { return kernel(handle.get(), source, row_count, thread_count, destination); });
    return output;
  }

  StageKernel bind(int thread_count) const {
    return {[this, thread_count](const py::args& inputs) {
              if (inputs.size() != 1) throw py::type_error("a forest takes one array of rows");
              return predict(inputs[0], thread_count);
            },
            [this](double* row, size_t, double* output, size_t) {
              return bcsdk_forest_predict_f64(handle.get(), row, 1, 1, output);
            }};
  }

  std::unique_ptr<bcsdk_forest, void (*)(bcsdk_forest*)> handle{nullptr, bcsdk_forest_free};
};

const Binding binding([](py::module_& module) {
  py::class_<Forest>(module, "Forest")
      .def(py::init<const py::bytes&>())
      .def_property_readonly("features", &Forest::feature_count)
      .def_property_readonly("outputs", &Forest::output_count)
      .def("predict", &Forest::predict)
      .def("bind", &Forest::bind, py::keep_alive<0, 1>());
});

}  // namespace
}  // namespace bcsdk
