#include "bcsdk/network.h"

#include <algorithm>
#include <memory>
#include <string>

#include "binding.hpp"

namespace bcsdk {
namespace {

// A smaller call takes less time than releasing the GIL and waiting for it again.
constexpr size_t kMinReleasedBytes = 256 << 10;

py::dtype get_dtype(bcsdk_element_type type) {
  if (type == BCSDK_ELEMENT_UINT8) return py::dtype::of<uint8_t>();
  return type == BCSDK_ELEMENT_FLOAT32 ? py::dtype::of<float>() : py::dtype::of<double>();
}

class Network {
 public:
  Network(const py::buffer& plan, int thread_count)
      : plan_(plan.request()), thread_count_(thread_count) {
    if (!PyBuffer_IsContiguous(plan_.view(), 'C')) throw py::value_error("plan must be contiguous");
    bcsdk_network* loaded = nullptr;
    check_status(bcsdk_network_load(plan_.ptr, plan_.size * plan_.itemsize, &loaded));
    network_.reset(loaded);
    input_ = bcsdk_network_get_input(loaded);
    input_dtype_ = get_dtype(input_.element_type);
    idle_contexts_.push_back(acquire_context());
  }

  py::dtype get_input_dtype() const { return input_dtype_; }

  py::tuple get_input_shape() const {
    py::list shape;
    for (size_t axis = 0; axis < input_.rank; ++axis) shape.append(input_.shape[axis]);
    return shape;
  }

  py::list run(const py::array& batch) {
    const py::array cases = validate_batch(batch);
    const size_t case_count = cases.shape(0);
    std::vector<float*> pointers(bcsdk_network_get_output_count(network_.get()));
    py::list outputs(pointers.size());
    for (size_t index = 0; index < pointers.size(); ++index) {
      const bcsdk_network_tensor tensor = bcsdk_network_get_output(network_.get(), index);
      Py_intptr_t shape[5] = {Py_intptr_t(case_count)};
      std::copy_n(tensor.shape, tensor.rank, shape + 1);
      py::array_t<float> output(py::array::ShapeContainer(shape, shape + tensor.rank + 1));
      pointers[index] = output.mutable_data();
      outputs[index] = std::move(output);
    }
    Context context = acquire_context();
    const void* input = cases.data();
    const auto call = [&] {
      return bcsdk_network_run(context.get(), input, case_count, pointers.data());
    };
    if (input_.rank == 1 && case_count * plan_.size < kMinReleasedBytes) {
      check_status(call());
    } else {
      run_without_gil(call);
    }
    idle_contexts_.push_back(std::move(context));
    return outputs;
  }

  py::list profile(const py::array& batch) {
    const py::array cases = validate_batch(batch);
    if (cases.shape(0) != 1) throw py::value_error("batch must have one case");
    std::vector<bcsdk_layer_profile> profiles(bcsdk_network_get_layer_count(network_.get()));
    Context context = acquire_context();
    const void* input = cases.data();
    run_without_gil([&] { return bcsdk_network_profile(context.get(), input, profiles.data()); });
    idle_contexts_.push_back(std::move(context));
    py::list entries;
    for (const bcsdk_layer_profile& layer : profiles) {
      entries.append(py::make_tuple(layer.kind, layer.multiply_count, layer.seconds));
    }
    return entries;
  }

 private:
  using Context = std::unique_ptr<bcsdk_network_context, void (*)(bcsdk_network_context*)>;

  // Each concurrent call has its own context. The GIL guards the list.
  Context acquire_context() {
    if (idle_contexts_.empty()) {
      bcsdk_network_context* created = nullptr;
      check_status(bcsdk_network_create_context(network_.get(), thread_count_, &created));
      return {created, bcsdk_network_free_context};
    }
    Context context = std::move(idle_contexts_.back());
    idle_contexts_.pop_back();
    return context;
  }

  py::array validate_batch(const py::array& batch) const {
    if (size_t(batch.ndim()) != input_.rank + 1 ||
        !std::equal(input_.shape, input_.shape + input_.rank, batch.shape() + 1) ||
        !(batch.dtype().is(input_dtype_) || batch.dtype().equal(input_dtype_))) {
      throw py::value_error(std::string(
          py::str("batch must have cases of shape {} and dtype {}; got shape {} and dtype {}")
              .format(get_input_shape(), input_dtype_, batch.attr("shape"), batch.dtype())));
    }
    constexpr int kFlags = py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
    return (batch.flags() & kFlags) == kFlags ? batch : py::array(batch.attr("copy")());
  }

  const py::buffer_info plan_;  // keeps the weights alive
  const int thread_count_;
  std::unique_ptr<bcsdk_network, void (*)(bcsdk_network*)> network_{nullptr, bcsdk_network_free};
  bcsdk_network_tensor input_;
  py::dtype input_dtype_;
  std::vector<Context> idle_contexts_;
};

const Binding binding([](py::module_& module) {
  py::class_<Network>(module, "Network")
      .def(py::init<const py::buffer&, int>(), py::arg("plan"), py::arg("threads") = 1)
      .def_property_readonly("input_dtype", &Network::get_input_dtype)
      .def_property_readonly("input_shape", &Network::get_input_shape)
      .def("run", &Network::run)
      .def("profile", &Network::profile);
  module.def("has_fast_int16", [] { return bool(bcsdk_network_has_fast_int16()); });
  module.def("measure_peak", &bcsdk_network_measure_peak, py::arg("int16"));
});

}  // namespace
}  // namespace bcsdk
