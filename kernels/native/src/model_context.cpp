#include "src/model_context.hpp"

#include <cmath>
#include <cstring>

#include "src/errors.hpp"

namespace bcsdk {
namespace {

constexpr size_t kMaxPixels = size_t{1} << 32;
constexpr size_t kOtherReasonCount = 2;  // besides the flags: a row's outlier, and drift

const double* get_row(const bcsdk_value& value, size_t expected_length) {
  require(!value.image.pixels && (!value.row || value.length == expected_length),
          "a stage returned %zu values for the decision; expected %zu", value.length,
          expected_length);
  return value.row;
}

}  // namespace

Classification::Classification(const bcsdk_decision& decision)
    : probabilities(decision.class_count),
      member_probabilities(decision.member_count),
      scores(decision.score_count),
      flags(bcsdk_count_review_flags(&decision)) {}

void Classification::classify_values(const bcsdk_model& model, const bcsdk_value* values) {
  const bcsdk_decision& decision = model.decision;
  const double* row = get_row(values[model.probabilities_index], decision.class_count);
  for (size_t i = 0; i < decision.class_count; ++i) probabilities[i] = row ? row[i] : NAN;
  for (size_t i = 0; i < decision.member_count; ++i) {
    row = get_row(values[model.member_indices[i]], decision.class_count);
    member_probabilities[i] = row ? bcsdk_sum_malignant_classes(&decision, row) : NAN;
  }
  for (size_t i = 0; i < decision.score_count; ++i) {
    row = get_row(values[model.score_indices[i]], 1);
    scores[i] = row ? *row : NAN;
  }
  require_success(bcsdk_classify_cases(&decision, probabilities.data(), member_probabilities.data(),
                                       scores.data(), 1, &class_index, &probability, flags.data()));
}

}  // namespace bcsdk

using namespace bcsdk;

bcsdk_context::bcsdk_context(const bcsdk_model& model, size_t max_pixels)
    : model(model),
      max_pixels(max_pixels),
      is_balanced(model.balanced && (!model.balanced->is_enabled || model.balanced->is_enabled())),
      arena(model.scratch_bytes + model.scratch_bytes_per_pixel * max_pixels),
      resources(model.resource_count),
      values(model.value_count),
      sample_values(model.value_count),
      cell_statuses(model.table.column_count),
      classification(model.decision),
      sample_classification(model.decision) {
  size_t text_size = std::strlen(model.outlier_reason.text);
  for (size_t i = 0; i < model.info.column_count; ++i)
    text_size += std::strlen(", ") + std::strlen(model.info.columns[i].name);
  outlier_reason.reserve(text_size);
  reasons.reserve(classification.flags.size() + kOtherReasonCount);
  reason_codes.reserve(classification.flags.size() + kOtherReasonCount);
}

bcsdk_context::~bcsdk_context() {
  for (size_t i = 0; i < resources.size(); ++i)
    if (resources[i]) model.resources[i].free(resources[i]);
}

bcsdk_error bcsdk_create_context(const bcsdk_model* model, const bcsdk_options* options,
                                 bcsdk_context** context) {
  return translate_errors([&] {
    require(context, "context must not be null");
    *context = nullptr;
    require(model->layout_version == BCSDK_MODEL_LAYOUT_VERSION,
            "this program links models from different versions of bcsdk; compile them with one "
            "version, or as shared libraries");
    const auto [weights_path, thread_count, max_pixels, detects_drift] =
        options ? *options : bcsdk_options{};
    require(thread_count >= 0, "thread_count must not be negative; got %d", thread_count);
    require(max_pixels <= kMaxPixels, "max_pixels must be at most 2^32; got %zu", max_pixels);
    auto created = std::make_unique<bcsdk_context>(
        *model, max_pixels ? max_pixels : model->default_max_pixels);
    bcsdk_isa();  // its first call allocates
    if (detects_drift) created->drift_window.emplace();
    if (const auto error = created->weights.open(*model, weights_path)) return error;
    for (size_t i = 0; i < model->resource_count; ++i) {
      const bcsdk_resource& resource = model->resources[i];
      const uint8_t* data = created->weights.data() + resource.offset;
      if (const auto error =
              resource.load(data, resource.size, std::max(thread_count, 1), &created->resources[i]))
        return error;
    }
    *context = created.release();
    return BCSDK_ERROR_NONE;
  });
}

void bcsdk_destroy_context(bcsdk_context* context) { delete context; }

bcsdk_error bcsdk_allocate_bytes(size_t size, void** block) {
  return translate_errors([&] {
    *block = allocate_scratch_bytes(size, alignof(double));
    return BCSDK_ERROR_NONE;
  });
}

bcsdk_error bcsdk_allocate_row(size_t length, bcsdk_value* value) {
  void* block = nullptr;
  const bcsdk_error error = bcsdk_allocate_bytes(length * sizeof(double), &block);
  *value = {{}, 0, static_cast<double*>(block), length};
  return error;
}

bcsdk_error bcsdk_allocate_image(size_t width, size_t height, size_t channel_count,
                                 size_t tile_count, bcsdk_value* value) {
  void* block = nullptr;
  const bcsdk_error error =
      bcsdk_allocate_bytes(width * height * channel_count * tile_count, &block);
  *value = {{block, width, height, channel_count, 1, 0}, tile_count, nullptr, 0};
  return error;
}

bcsdk_error bcsdk_report_error(bcsdk_error error, const char* message) {
  return report_error(error, "%s", message);
}
