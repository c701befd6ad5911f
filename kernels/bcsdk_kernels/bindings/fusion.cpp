#include "bcsdk/fusion.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "floats.hpp"
#include "stage_kernel.hpp"

namespace bcsdk {
namespace {

// A fusion rule that owns a copy of its parameters. The Python layer has validated their ranks.
class Fusion {
 public:
  // `member_count` and `class_count` are fixed by the parameters, or 0 if unconstrained.
  Fusion(int rule, size_t member_count, size_t class_count, const DenseArray<double>& weights,
         const DenseArray<double>& bias, const DenseArray<double>& f1, int thread_count)
      : rule_(static_cast<bcsdk_rule>(rule)),
        member_count_(member_count),
        class_count_(class_count),
        weights_(copy_values(weights)),
        bias_(copy_values(bias)),
        f1_(copy_values(f1)),
        thread_count_(thread_count) {
    const bcsdk_fusion fusion =
        make_config(member_count ? member_count : 1, class_count ? class_count : 2);
    check_status(bcsdk_fuse_f64(&fusion, nullptr, 0, nullptr, 1));
  }

  py::array run(const py::array& input) const {
    if (input.ndim() != 3 || !is_size_compatible(member_count_, input.shape(1)) ||
        !is_size_compatible(class_count_, input.shape(2))) {
      const auto format_axis = [](size_t size, const char* name) {
        return size ? std::to_string(size) + " " + name : name;
      };
      throw py::value_error("probabilities must have shape (cases, " +
                            format_axis(member_count_, "members") + ", " +
                            format_axis(class_count_, "classes") + "); got " +
                            std::string(py::str(input.attr("shape"))));
    }
    return is_float32(input) ? fuse_array<float>(input) : fuse_array<double>(input);
  }

  // The kernel takes one (cases, classes) array or None per member. Values are clamped to at least
  // `min_probability`.
  StageKernel bind(double min_probability) const {
    return {[this, min_probability](const py::args& members) {
              return run_members(members, min_probability);
            },
            [this, min_probability](double* input, size_t size, double* fused, size_t class_count) {
              for (size_t i = 0; i < size; ++i) input[i] = std::max(input[i], min_probability);
              const bcsdk_fusion fusion = make_config(size / class_count, class_count);
              return bcsdk_fuse_f64(&fusion, input, 1, fused, 1);
            }};
  }

 private:
  py::array run_members(const py::tuple& members, double min_probability) const {
    std::vector<double> stacked;
    py::ssize_t case_count = -1, class_count = 0;
    for (size_t member = 0; member < members.size(); ++member) {
      const py::object member_input = members[member];
      if (member_input.is_none()) continue;
      const auto copy_member = [&](const auto& array) {
        if (case_count < 0 && array.ndim() == 2) {
          case_count = array.shape(0), class_count = array.shape(1);
          stacked.assign(array.size() * members.size(), NAN);
        }
        if (array.ndim() != 2 || array.shape(0) != case_count || array.shape(1) != class_count) {
          throw py::value_error("all members must have the same shape, (cases, classes)");
        }
        const auto* source = array.data();
        for (py::ssize_t row = 0; row < case_count; ++row) {
          double* destination = stacked.data() + (row * members.size() + member) * class_count;
          for (py::ssize_t i = 0; i < class_count; ++i, ++source)
            destination[i] = std::max<double>(*source, min_probability);
        }
      };
      py::isinstance<py::array_t<float>>(member_input)
          ? copy_member(DenseArray<float>(member_input))
          : copy_member(DenseArray<double>(member_input));
    }
    if (case_count < 0 || !is_size_compatible(member_count_, members.size()) ||
        !is_size_compatible(class_count_, class_count)) {
      throw py::value_error(
          "all members are missing, or their shape does not match the rule's parameters");
    }
    return fuse_array(stacked.data(), case_count, members.size(), class_count);
  }

  static std::vector<double> copy_values(const DenseArray<double>& array) {
    return {array.data(), array.data() + array.size()};
  }

  static bool is_size_compatible(size_t expected_size, size_t size) {
    return expected_size == 0 || expected_size == size;
  }

  bcsdk_fusion make_config(size_t member_count, size_t class_count) const {
    const auto data = [](const auto& values) { return values.empty() ? nullptr : values.data(); };
    return {rule_, member_count, class_count, data(weights_), data(bias_), data(f1_)};
  }

  template <class T>
  py::array fuse_array(const DenseArray<T>& input) const {
    return fuse_array(input.data(), input.shape(0), input.shape(1), input.shape(2));
  }

  template <class T>
  py::array fuse_array(const T* input, size_t case_count, size_t member_count,
                       size_t class_count) const {
    const bcsdk_fusion fusion = make_config(member_count, class_count);
    DenseArray<T> fused({case_count, class_count});
    T* output = fused.mutable_data();
    run_kernel_call(case_count * member_count * class_count, [&] {
      return select_by_type<T>(bcsdk_fuse_f32, bcsdk_fuse_f64)(&fusion, input, case_count, output,
                                                               thread_count_);
    });
    return std::move(fused);
  }

  bcsdk_rule rule_;
  size_t member_count_, class_count_;
  std::vector<double> weights_, bias_, f1_;
  int thread_count_;
};

const Binding binding([](py::module_& module) {
  module.attr("LOGISTIC_FLOOR") = BCSDK_LOGISTIC_FLOOR;
  py::class_<Fusion>(module, "Fusion")
      .def(py::init<int, size_t, size_t, const DenseArray<double>&, const DenseArray<double>&,
                    const DenseArray<double>&, int>())
      .def("run", &Fusion::run)
      .def("bind", &Fusion::bind, py::keep_alive<0, 1>());
});

}  // namespace
}  // namespace bcsdk
