// The path of one case through a compiled model: its checks, its stages and its decision.
#include "bcsdk/model.h"

#include <cmath>

#include "src/errors.hpp"
#include "src/image_view.hpp"
#include "src/model_context.hpp"

namespace bcsdk {
namespace {

struct CaseInput {
  const bcsdk_image* image;
  const bcsdk_box* box;
  const double* row;
  bcsdk_drift_window* drift_window;  // null if the case is not part of a sequence
};

bcsdk_error report_invalid_cell(const bcsdk_context& context, const double* row) {
  const auto& statuses = context.cell_statuses;
  const auto find_cell = [&](int mask) -> size_t {
    return std::find_if(statuses.begin(), statuses.end(),
                        [=](int status) { return status & mask; }) -
           statuses.begin();
  };
  size_t index = find_cell(BCSDK_CELL_MISSING | BCSDK_CELL_TOO_LARGE);
  if (index == statuses.size()) index = find_cell(BCSDK_CELL_INVALID_CODE);
  const bcsdk_column_info& column = context.model.info.columns[index];
  if (statuses[index] == BCSDK_CELL_MISSING)
    return report_error(BCSDK_ERROR_INVALID_VALUE, "%s is missing", column.name);
  if (statuses[index] == BCSDK_CELL_TOO_LARGE)
    return report_error(BCSDK_ERROR_INVALID_VALUE, "%s is too large: %g", column.name, row[index]);
  return report_error(BCSDK_ERROR_INVALID_VALUE, "%s must be %s; got %g", column.name,
                      column.allowed_values, row[index]);
}

void add_reason(bcsdk_context& context, bcsdk_reason reason) {
  context.reasons.push_back(reason.text);
  context.reason_codes.push_back(reason.code);
}

void add_outlier_reason(bcsdk_context& context) {
  const bcsdk_model& model = context.model;
  std::string& text = context.outlier_reason.assign(model.outlier_reason.text);
  const char* separator = ": ";
  for (size_t i = 0; i < model.info.column_count; ++i) {
    if (context.cell_statuses[i] != BCSDK_CELL_OUTLIER) continue;
    text.append(separator).append(model.info.columns[i].name);
    separator = ", ";
  }
  add_reason(context, {text.c_str(), model.outlier_reason.code, 0});
}

bcsdk_error prepare_row(bcsdk_context& context, const double* row) {
  const bcsdk_table& table = context.model.table;
  bcsdk_value decoded;
  if (const auto error = bcsdk_allocate_row(table.column_count, &decoded)) return error;
  uint8_t status;
  require_success(
      bcsdk_check_rows(&table, row, 1, decoded.row, context.cell_statuses.data(), &status));
  if (status & BCSDK_CELL_ERRORS) return report_invalid_cell(context, row);
  if (status & BCSDK_CELL_OUTLIER) add_outlier_reason(context);
  if (!(status & BCSDK_ROW_EMPTY)) context.values[BCSDK_VALUE_TABLE] = decoded;
  return BCSDK_ERROR_NONE;
}

bcsdk_error prepare_image(bcsdk_context& context, const ImageView& image, const bcsdk_box* box) {
  if (image.pixel_count() > context.max_pixels) {
    return report_error(
        BCSDK_ERROR_LIMIT_EXCEEDED,
        "the image is %zux%zu, over the limit of max_pixels=%zu; split it into regions",
        image.width, image.height, context.max_pixels);
  }
  bcsdk_box region;
  if (const auto error = bcsdk_check_image(&image, box, &context.model.image_spec, {}, &region))
    return error;
  const ImageView crop = image.crop(region);
  const size_t channel_count = context.model.info.image_channel_count;
  bcsdk_value& value = context.values[BCSDK_VALUE_IMAGE];
  if (crop.sample_bytes == 1 && crop.channel_count == channel_count &&
      crop.stride == crop.row_bytes()) {
    value = {crop, 1, nullptr, 0};
    return BCSDK_ERROR_NONE;
  }
  if (const auto error = bcsdk_allocate_image(crop.width, crop.height, channel_count, 1, &value))
    return error;
  auto* pixels = static_cast<uint8_t*>(const_cast<void*>(value.image.pixels));
  require_success(bcsdk_convert_image(&crop, channel_count, pixels));
  return BCSDK_ERROR_NONE;
}

bcsdk_error prepare_inputs(bcsdk_context& context, CaseInput input) {
  std::fill(context.values.begin(), context.values.end(), bcsdk_value{});
  context.reasons.clear();
  context.reason_codes.clear();
  if (input.row) {
    if (const auto error = prepare_row(context, input.row)) return error;
  }
  if (input.image) return prepare_image(context, ImageView(input.image), input.box);
  if (context.values[BCSDK_VALUE_TABLE].row) return BCSDK_ERROR_NONE;
  const bcsdk_model_info& info = context.model.info;
  return report_error(BCSDK_ERROR_MISSING_INPUT, "the case needs %s%s%s",
                      info.image_channel_count ? "an image" : "",
                      info.image_channel_count && info.column_count ? " or " : "",
                      info.column_count ? "a value in one of the model's columns" : "");
}

void add_review_reasons(bcsdk_context& context, CaseInput input) {
  bool is_outlier = false;
  for (size_t i = 0; i < context.classification.flags.size(); ++i) {
    if (!context.classification.flags[i]) continue;
    add_reason(context, context.model.flag_reasons[i]);
    is_outlier |= context.model.flag_reasons[i].is_image_outlier;
  }
  if (input.image && input.drift_window &&
      bcsdk_update_drift_window(input.drift_window, is_outlier))
    add_reason(context, context.model.drift_reason);
}

bcsdk_error predict_case(bcsdk_context& context, CaseInput input, bool is_balanced,
                         bcsdk_result& result) {
  const bcsdk_model& model = context.model;
  const ScratchScope scope(context.arena);
  if (const auto error = prepare_inputs(context, input)) return error;
  const bool has_int16 = is_balanced && input.image;
  bcsdk_stage_state state{context.weights.data(), context.resources.data(), context.values.data(),
                          has_int16 ? 0 : SIZE_MAX};
  if (const auto error = model.run_stages(&state)) return error;
  if (has_int16) {
    if (const auto error = recheck_case(context, state)) return error;
  }
  Classification& classification = context.classification;
  classification.classify_values(model, state.values);
  if (!bcsdk_is_probability(classification.probability)) {
    return report_error(BCSDK_ERROR_INVALID_OUTPUT,
                        "model output is not a probability in [0, 1]; got %g",
                        std::isnan(classification.probability) ? NAN : classification.probability);
  }
  add_review_reasons(context, input);
  result = {model.info.classes[classification.class_index],
            size_t(classification.class_index),
            classification.probability,
            classification.probabilities.data(),
            classification.member_probabilities.data(),
            !context.reasons.empty(),
            context.reasons.size(),
            context.reasons.data(),
            context.reason_codes.data(),
            is_balanced ? "balanced" : "exact"};
  return BCSDK_ERROR_NONE;
}

bcsdk_error run_self_test_case(bcsdk_context& context, size_t index, bool is_balanced) {
  const bcsdk_model& model = context.model;
  const bcsdk_self_test_case& test = model.self_test_cases[index];
  bcsdk_image image = test.image;
  image.pixels = context.weights.data() + test.image_offset;
  bcsdk_result result;
  if (predict_case(context, {image.width ? &image : nullptr, nullptr, test.row, nullptr},
                   is_balanced, result)) {
    char cause[512];
    std::snprintf(cause, sizeof cause, "%s", bcsdk_last_error());
    return report_error(BCSDK_ERROR_SELF_TEST_FAILED, "self-test case %zu failed: %s", index + 1,
                        cause);
  }
  const double tolerance =
      test.tolerance + (is_balanced ? model.balanced->max_probability_error : 0);
  for (size_t i = 0; i < model.info.class_count; ++i) {
    const double difference = std::abs(result.probabilities[i] - test.expected_probabilities[i]);
    if (!(difference <= tolerance)) {
      return report_error(
          BCSDK_ERROR_SELF_TEST_FAILED,
          "self-test case %zu failed in the %s profile: a probability is off by %.2g", index + 1,
          result.profile, difference);
    }
  }
  return BCSDK_ERROR_NONE;
}

void validate_context(const bcsdk_model* model, const bcsdk_context* context) {
  require(context && &context->model == model, "context must be one that this model created");
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_error bcsdk_predict_case(const bcsdk_model* model, bcsdk_context* context,
                               const bcsdk_image* image, const bcsdk_box* box, const double* row,
                               size_t column_count, bcsdk_result* result) {
  return translate_errors([&] {
    require(result, "result must not be null");
    *result = {};
    result->probability = NAN;
    validate_context(model, context);
    require(!image || model->info.image_channel_count, "image must be null: the model takes none");
    require(image || !box, "box must be null if image is");
    require(!row || model->info.column_count, "row must be null: the model takes none");
    require(!row || column_count == model->info.column_count, "column_count must be %zu; got %zu",
            model->info.column_count, column_count);
    auto* drift_window = context->drift_window ? &*context->drift_window : nullptr;
    return predict_case(*context, {image, box, row, drift_window}, context->is_balanced, *result);
  });
}

bcsdk_error bcsdk_run_self_test(const bcsdk_model* model, bcsdk_context* context) {
  return translate_errors([&] {
    validate_context(model, context);
    if (context->weights.compute_crc32() != model->weights_crc32)
      return report_error(BCSDK_ERROR_INVALID_WEIGHTS, "the weights are corrupt; copy them again");
    if (model->self_test_case_count == 0)
      return report_error(BCSDK_ERROR_SELF_TEST_FAILED, "the bundle has no self-test cases");
    for (size_t i = 0; i < model->self_test_case_count; ++i) {
      if (const auto error = run_self_test_case(*context, i, false)) return error;
      if (!context->is_balanced) continue;
      if (const auto error = run_self_test_case(*context, i, true)) return error;
    }
    return BCSDK_ERROR_NONE;
  });
}
