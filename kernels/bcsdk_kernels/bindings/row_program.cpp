// Takes one row from a Python object to its decision in a single call. Between the stages of a row
// model, creating arrays and crossing into Python would cost more than the arithmetic.
#include <algorithm>
#include <cmath>
#include <vector>

#include "decision.hpp"
#include "rows.hpp"
#include "stage_kernel.hpp"

namespace bcsdk {
namespace {

// The indices in the value buffer of the numbers of one stage value.
using Slots = std::vector<size_t>;

struct Argument {
  Slots slots;  // empty for a missing input
  bool is_float32;
};

struct Step {
  py::object function;
  const StageKernel* kernel;  // of `function`; null if it is called through Python
  std::vector<Argument> arguments;
  size_t output_slot;  // the outputs are consecutive from here
  std::vector<size_t> output_widths;
};

size_t gather_values(const double* values, const Slots& slots, double* destination) {
  for (const size_t slot : slots) *destination++ = values[slot];
  return slots.size();
}

template <class T>
py::object create_row_array(const double* values, const Slots& slots) {
  DenseArray<T> array({size_t(1), slots.size()});
  T* destination = array.mutable_data();
  for (const size_t slot : slots) *destination++ = T(values[slot]);
  return std::move(array);
}

template <class T>
bool copy_typed_row(py::handle object, py::ssize_t rank, size_t width, double* destination) {
  if (!py::isinstance<py::array_t<T>>(object)) return false;
  const auto array = py::reinterpret_borrow<py::array>(object);
  if (array.ndim() != rank || size_t(array.size()) != width) return false;
  if (size_t(array.shape(rank - 1)) != width) return false;
  const auto* source = static_cast<const char*>(array.data());
  const py::ssize_t stride = array.strides(rank - 1);
  for (size_t i = 0; i < width; ++i, source += stride) {
    T value;
    std::copy_n(source, sizeof value, reinterpret_cast<char*>(&value));  // it may be misaligned
    destination[i] = value;
  }
  return true;
}

// Copies a float array of `rank` dimensions with one row of `width`. False for anything else.
bool copy_row(py::handle object, py::ssize_t rank, size_t width, double* destination) {
  return copy_typed_row<double>(object, rank, width, destination) ||
         copy_typed_row<float>(object, rank, width, destination);
}

py::list create_float_list(const double* values, size_t count) {
  py::list list(count);
  for (size_t i = 0; i < count; ++i) {
    PyList_SET_ITEM(list.ptr(), i, py::float_(values[i]).release().ptr());
  }
  return list;
}

// The row is in the first slots of a buffer of values, and each step appends its outputs. Only
// `run` may be called concurrently. It keeps the GIL, which takes longer to reacquire than a row.
class RowProgram {
 public:
  RowProgram(const RowChecker& checker, const Classifier& classifier)
      : table_(checker.get_table()),
        classifier_(classifier),
        numpy_bool_type_(py::dtype::of<bool>().attr("type")),
        slot_count_(table_.column_count) {}

  // Each item of `arguments` is (slots, is_float32). Returns the slot of the first output value.
  size_t add_step(const py::object& function, const py::sequence& arguments,
                  const py::sequence& output_widths) {
    Step step{function, nullptr, {}, slot_count_, {}};
    bool has_all_inputs = true;
    size_t input_size = 0;
    for (const py::tuple argument : arguments) {
      step.arguments.push_back({to_slots(argument[0]), argument[1].cast<bool>()});
      has_all_inputs &= !step.arguments.back().slots.empty();
      input_size += step.arguments.back().slots.size();
    }
    for (const py::object width : output_widths) {
      slot_count_ += step.output_widths.emplace_back(width.cast<size_t>());
    }
    if (has_all_inputs && py::isinstance<StageKernel>(function)) {
      step.kernel = function.cast<const StageKernel*>();
      scratch_size_ = std::max(scratch_size_, input_size);
    }
    return steps_.emplace_back(std::move(step)).output_slot;
  }

  // Sets the slots that the decision reads. Those of a missing member or score are empty.
  void set_outputs(const py::sequence& probabilities, const py::sequence& members,
                   const py::sequence& scores) {
    const bcsdk_decision& decision = classifier_.get_decision();
    const auto to_slot_lists = [&](const py::sequence& items, size_t count, size_t width) {
      std::vector<Slots> lists;
      for (const py::sequence item : items) lists.push_back(to_slots(item));
      const auto is_valid = [&](const Slots& slots) {
        return slots.empty() || slots.size() == width;
      };
      if (lists.size() != count || !std::all_of(lists.begin(), lists.end(), is_valid)) {
        throw py::value_error("the outputs do not have the sizes that the decision reads");
      }
      return lists;
    };
    members_ = to_slot_lists(members, decision.member_count, decision.class_count);
    scores_ = to_slot_lists(scores, decision.score_count, 1);
    probabilities_ = to_slot_lists(py::make_tuple(probabilities), 1, decision.class_count)[0];
    scratch_size_ =
        std::max(scratch_size_, decision.class_count + members_.size() + scores_.size());
  }

  // Returns the decoded row as a (1, columns) array, or None unless it is valid and in range.
  py::object decode_row(py::handle row) const {
    DenseArray<double> decoded({size_t(1), table_.column_count});
    return read_valid_row(row, decoded.mutable_data()) ? py::object(decoded) : py::none();
  }

  // Returns (label, malignant probability, probabilities, members, reasons), or None if
  // `decode_row` would, or if a kernel fails or an output is invalid.
  py::object run(py::handle row) const {
    if (probabilities_.empty()) return py::none();
    std::vector<double> buffer(slot_count_ + scratch_size_);
    double* values = buffer.data();
    double* scratch = values + slot_count_;
    if (!read_valid_row(row, values)) return py::none();
    for (const Step& step : steps_) {
      if (!(step.kernel ? run_kernel(step, values, scratch) : call_function(step, values))) {
        return py::none();
      }
    }
    return classify_row(values, scratch);
  }

 private:
  Slots to_slots(const py::sequence& indices) const {
    Slots slots;
    for (const py::object index : indices) {
      if (slots.emplace_back(index.cast<size_t>()) >= slot_count_) {
        throw py::value_error("a slot must belong to the row or to an earlier step");
      }
    }
    return slots;
  }

  bool read_valid_row(py::handle row, double* values) const {
    const bool is_sequence = PyList_CheckExact(row.ptr()) || PyTuple_CheckExact(row.ptr());
    if (!(is_sequence ? read_cells(row, values) : copy_row(row, 1, table_.column_count, values))) {
      return false;
    }
    uint8_t status;
    check_status(bcsdk_check_rows(&table_, values, 1, values, nullptr, &status));
    return status == BCSDK_CELL_VALID;
  }

  // False for a cell that is not a number. A boolean can be a label, whose code need not be 0 or 1.
  bool read_cells(py::handle row, double* values) const {
    const auto cells = py::tuple(py::reinterpret_borrow<py::object>(row));  // __float__ can resize
    if (cells.size() != table_.column_count) return false;
    for (const py::handle cell : cells) {
      if (PyBool_Check(cell.ptr()) || py::type::handle_of(cell).is(numpy_bool_type_)) return false;
      const double value = *values++ = PyFloat_AsDouble(cell.ptr());
      if (value == -1 && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
        PyErr_Clear();
        return false;
      }
    }
    return true;
  }

  static bool run_kernel(const Step& step, double* values, double* input) {
    size_t input_size = 0;
    for (const Argument& argument : step.arguments) {
      input_size += gather_values(values, argument.slots, input + input_size);
    }
    return step.kernel->run_row(input, input_size, values + step.output_slot,
                                step.output_widths[0]) == BCSDK_OK;
  }

  static bool call_function(const Step& step, double* values) {
    py::tuple arguments(step.arguments.size());
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const auto& [slots, is_float32] = step.arguments[i];
      const auto create_array = is_float32 ? create_row_array<float> : create_row_array<double>;
      arguments[i] = slots.empty() ? py::none() : create_array(values, slots);
    }
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_CallObject(step.function.ptr(), arguments.ptr()));
    if (!result) throw py::error_already_set();
    const size_t output_count = step.output_widths.size();
    double* destination = values + step.output_slot;
    for (size_t i = 0; i < output_count; destination += step.output_widths[i++]) {
      const py::object output = output_count == 1 ? result : result[py::int_(i)];
      if (!copy_row(output, 2, step.output_widths[i], destination)) return false;
    }
    return true;
  }

  py::object classify_row(const double* values, double* probabilities) const {
    const bcsdk_decision& decision = classifier_.get_decision();
    double* members = probabilities + decision.class_count;
    double* scores = members + members_.size();
    for (size_t i = 0; i < members_.size(); ++i) {
      const bool is_present = gather_values(values, members_[i], probabilities) > 0;
      members[i] = is_present ? bcsdk_sum_malignant_classes(&decision, probabilities) : NAN;
    }
    for (size_t i = 0; i < scores_.size(); ++i) {
      scores[i] = scores_[i].empty() ? NAN : values[scores_[i][0]];
    }
    gather_values(values, probabilities_, probabilities);
    int64_t label;
    double probability;
    std::vector<uint8_t> flags(classifier_.flag_count());
    check_status(bcsdk_classify_cases(&decision, probabilities, members, scores, 1, &label,
                                      &probability, flags.data()));
    if (!bcsdk_is_probability(probability)) return py::none();
    return py::make_tuple(
        label, probability, create_float_list(probabilities, decision.class_count),
        create_float_list(members, members_.size()), classifier_.list_reasons(flags.data()));
  }

  const bcsdk_table& table_;
  const Classifier& classifier_;
  py::object numpy_bool_type_;
  size_t slot_count_, scratch_size_ = 0;
  std::vector<Step> steps_;
  Slots probabilities_;
  std::vector<Slots> members_, scores_;
};

const Binding binding([](py::module_& module) {
  py::class_<StageKernel>(module, "StageKernel")
      .def("__call__", [](const StageKernel& kernel, const py::args& inputs) {
        return kernel.run_batch(inputs);
      });
  py::class_<RowProgram>(module, "RowProgram")
      .def(py::init<const RowChecker&, const Classifier&>(), py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>())
      .def("add_step", &RowProgram::add_step)
      .def("set_outputs", &RowProgram::set_outputs)
      .def("decode_row", &RowProgram::decode_row)
      .def("run", &RowProgram::run);
});

}  // namespace
}  // namespace bcsdk
