#include "decision.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <unordered_map>

namespace bcsdk {

Classifier::Classifier(const py::bytes& is_malignant, double threshold, double review_low,
                       double review_high, size_t member_count, double max_spread, int biopsy_index,
                       size_t score_count, const py::tuple& reasons)
    : reasons_(reasons) {
  const std::string_view mask = is_malignant;
  is_malignant_.assign(mask.begin(), mask.end());
  decision_ = {mask.size(),  is_malignant_.data(), threshold,    review_low, review_high,
               member_count, max_spread,           biopsy_index, score_count};
  check_status(
      bcsdk_classify_cases(&decision_, nullptr, nullptr, nullptr, 0, nullptr, nullptr, nullptr));
  if (bcsdk_count_review_flags(&decision_) != reasons.size()) {
    throw py::value_error("reasons must have one item per review flag");
  }
}

py::list Classifier::list_reasons(const uint8_t* flags) const {
  py::list reasons;
  for (size_t i = 0; i < flag_count(); ++i) {
    if (flags[i]) reasons.append(reasons_[i]);
  }
  return reasons;
}

namespace {

// Applies `reduce` to each row of each (case_count, width) array, and returns one column per array.
// None gives a column of NaN.
template <class F>
DenseArray<double> reduce_rows(const py::sequence& arrays, size_t case_count, size_t width,
                               F&& reduce) {
  const size_t column_count = arrays.size();
  DenseArray<double> result({case_count, column_count});
  double* output = result.mutable_data();
  std::fill_n(output, result.size(), NAN);
  for (size_t column = 0; column < column_count; ++column) {
    const py::object item = arrays[column];
    if (item.is_none()) continue;
    const DenseArray<double> array(item);
    validate_matrix_shape(array, case_count, width);
    const double* input = array.data();
    for (size_t row = 0; row < case_count; ++row) {
      output[row * column_count + column] = reduce(input + row * width);
    }
  }
  return result;
}

DenseArray<double> sum_malignant_classes(const Classifier& classifier, const py::sequence& arrays,
                                         size_t case_count) {
  const bcsdk_decision& decision = classifier.get_decision();
  return reduce_rows(arrays, case_count, decision.class_count, [&](const double* probabilities) {
    return bcsdk_sum_malignant_classes(&decision, probabilities);
  });
}

py::tuple classify_cases(const Classifier& classifier, const DenseArray<double>& probabilities,
                         const py::sequence& member_arrays, const py::sequence& score_arrays) {
  const bcsdk_decision& decision = classifier.get_decision();
  const size_t case_count = py::len(probabilities);
  validate_matrix_shape(probabilities, case_count, decision.class_count);
  const auto members = sum_malignant_classes(classifier, member_arrays, case_count);
  validate_matrix_shape(members, case_count, decision.member_count);
  const auto scores =
      reduce_rows(score_arrays, case_count, 1, [](const double* score) { return *score; });
  validate_matrix_shape(scores, case_count, decision.score_count);

  DenseArray<int64_t> labels(case_count);
  DenseArray<double> malignant_probabilities(case_count);
  DenseArray<bool> flags({case_count, classifier.flag_count()});
  run_kernel_call(case_count, [&] {
    return bcsdk_classify_cases(&decision, probabilities.data(), members.data(), scores.data(),
                                case_count, labels.mutable_data(),
                                malignant_probabilities.mutable_data(),
                                reinterpret_cast<uint8_t*>(flags.mutable_data()));
  });
  return py::make_tuple(labels, malignant_probabilities, flags, members);
}

// Cases with equal flags share a list: every record of a risk table has a reason, and allocating
// a list for each would hold the GIL for longer than the model runs without it.
py::dict collect_reasons(const Classifier& classifier, const DenseArray<bool>& flags) {
  const size_t case_count = py::len(flags), flag_count = classifier.flag_count();
  validate_matrix_shape(flags, case_count, flag_count);
  std::unordered_map<std::string_view, py::object> lists;
  py::dict reasons;
  for (size_t index = 0; index < case_count; ++index) {
    const auto* begin = reinterpret_cast<const uint8_t*>(flags.data()) + index * flag_count;
    if (std::none_of(begin, begin + flag_count, [](uint8_t flag) { return flag; })) continue;
    py::object& list = lists[{reinterpret_cast<const char*>(begin), flag_count}];
    if (!list) list = classifier.list_reasons(begin);
    reasons[py::int_(index)] = list;
  }
  return reasons;
}

py::list find_invalid_probabilities(const DenseArray<double>& probabilities) {
  const double* values = probabilities.data();
  py::list indices;
  for (py::ssize_t i = 0, count = probabilities.size(); i < count; ++i) {
    if (!bcsdk_is_probability(values[i])) indices.append(i);
  }
  return indices;
}

const Binding binding([](py::module_& module) {
  py::class_<Classifier>(module, "Classifier")
      .def(py::init<const py::bytes&, double, double, double, size_t, double, int, size_t,
                    const py::tuple&>())
      .def("sum_malignant_classes", &sum_malignant_classes)
      .def("classify_cases", &classify_cases)
      .def("collect_reasons", &collect_reasons);
  module.def("find_invalid_probabilities", &find_invalid_probabilities);
});

}  // namespace
}  // namespace bcsdk
