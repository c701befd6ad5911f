#include "bcsdk/sinkhorn.h"

#include <memory>

#include "floats.hpp"

namespace bcsdk {
namespace {

using Shape = std::vector<py::ssize_t>;

// NumPy aligns to 16 bytes. With cache-line alignment, the solver's passes take a third less time.
template <class T>
DenseArray<T> allocate_aligned_array(const Shape& shape) {
  constexpr size_t kCacheLineBytes = 64;
  double size = 1;  // double, so that the product cannot wrap around
  for (const py::ssize_t dimension : shape) size *= static_cast<double>(dimension);
  if (size < 1024 || size > 1e15) return DenseArray<T>(shape);
  DenseArray<T> storage(static_cast<py::ssize_t>(size) + py::ssize_t{kCacheLineBytes});
  void* data = storage.mutable_data();
  size_t available_bytes = storage.nbytes();
  return DenseArray<T>(
      shape, static_cast<T*>(std::align(kCacheLineBytes, 0, data, available_bytes)), storage);
}

// The Python layer passes each array for either one problem or all problems of `batch`.
template <class T>
py::tuple solve_transport(const DenseArray<T>& a, const DenseArray<T>& b, const DenseArray<T>& cost,
                          const Shape& batch, double reg, double tolerance, int64_t max_iterations,
                          int thread_count) {
  const py::ssize_t row_count = a.shape(a.ndim() - 1), column_count = b.shape(b.ndim() - 1);
  Shape shape = batch;
  shape.insert(shape.end(), {row_count, column_count});
  DenseArray<T> plans = allocate_aligned_array<T>(shape);
  DenseArray<bool> converged(batch);
  DenseArray<double> errors(batch);
  DenseArray<int64_t> iterations(batch);
  const auto is_shared = [&](const py::array& array, py::ssize_t size) {
    if (array.size() != size && array.size() != size * errors.size())
      throw py::value_error("a, b and cost must each contain one problem or the full batch");
    return array.size() == size;
  };
  std::vector<bcsdk_convergence> reports(errors.size());
  const bcsdk_transport transport{reports.size(),
                                  size_t(row_count),
                                  size_t(column_count),
                                  is_shared(a, row_count),
                                  is_shared(b, column_count),
                                  is_shared(cost, row_count * column_count),
                                  reg,
                                  tolerance,
                                  max_iterations};
  T* output = plans.mutable_data();
  run_without_gil([&] {
    return select_by_type<T>(bcsdk_sinkhorn_f32, bcsdk_sinkhorn_f64)(
        &transport, a.data(), b.data(), cost.data(), output, reports.data(), thread_count);
  });
  bool* const all_converged = converged.mutable_data();
  double* const all_errors = errors.mutable_data();
  int64_t* const all_iterations = iterations.mutable_data();
  for (size_t i = 0; i < reports.size(); ++i) {
    all_converged[i] = reports[i].converged;
    all_errors[i] = reports[i].error;
    all_iterations[i] = reports[i].iterations;
  }
  return py::make_tuple(plans, converged, errors, iterations);
}

template <class T>
py::array fuse_pairs(const DenseArray<T>& p, const DenseArray<T>& q,
                     const bcsdk_pair_fusion& fusion, bool return_plans, int thread_count) {
  if (p.size() != q.size()) throw py::value_error("p and q must have the same size");
  Shape shape(p.shape(), p.shape() + p.ndim());
  if (return_plans) shape.insert(shape.end(), {2, 2});
  DenseArray<T> result(shape);
  T* output = result.mutable_data();
  const size_t case_count = p.size();
  run_kernel_call(case_count, [&] {
    return select_by_type<T>(bcsdk_sinkhorn_fusion_f32, bcsdk_sinkhorn_fusion_f64)(
        &fusion, p.data(), q.data(), case_count, return_plans ? nullptr : output,
        return_plans ? output : nullptr, thread_count);
  });
  return std::move(result);
}

const Binding binding([](py::module_& module) {
  module.def("sinkhorn", [](const py::array& a, const py::array& b, const py::array& cost,
                            const py::tuple& batch_shape, double reg, double tolerance,
                            int64_t max_iterations, int thread_count, bool is_float32_plan) {
    Shape batch;
    for (const py::handle size : batch_shape) batch.push_back(size.cast<py::ssize_t>());
    return is_float32_plan ? solve_transport<float>(a, b, cost, batch, reg, tolerance,
                                                    max_iterations, thread_count)
                           : solve_transport<double>(a, b, cost, batch, reg, tolerance,
                                                     max_iterations, thread_count);
  });
  module.def("sinkhorn_fusion",
             [](const py::array& p, const py::array& q, bool return_plans, double reg, double blend,
                bool confidence_blend, double false_negative, double false_positive, double up,
                double down, int thread_count) {
               const bcsdk_pair_fusion fusion{
                   reg, blend, confidence_blend, false_negative, false_positive, up, down};
               return is_float32(p) && is_float32(q)
                          ? fuse_pairs<float>(p, q, fusion, return_plans, thread_count)
                          : fuse_pairs<double>(p, q, fusion, return_plans, thread_count);
             });
});

}  // namespace
}  // namespace bcsdk
