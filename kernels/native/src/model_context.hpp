#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bcsdk/drift.h"
#include "bcsdk/model.h"
#include "src/model_weights.hpp"
#include "src/scratch.hpp"

namespace bcsdk {

// The decision for one set of stage values.
struct Classification {
  explicit Classification(const bcsdk_decision& decision);
  void classify_values(const bcsdk_model& model, const bcsdk_value* values);

  std::vector<double> probabilities, member_probabilities, scores;
  std::vector<uint8_t> flags;
  int64_t class_index = 0;
  double probability = 0;
};

// Runs networks of the balanced profile again in FP32, until their errors cannot change the case.
bcsdk_error recheck_case(bcsdk_context& context, bcsdk_stage_state& state);

}  // namespace bcsdk

// Every container has its full capacity from the start.
struct bcsdk_context {
  bcsdk_context(const bcsdk_model& model, size_t max_pixels);
  ~bcsdk_context();

  const bcsdk_model& model;
  const size_t max_pixels;
  const bool is_balanced;
  bcsdk::Weights weights;
  bcsdk::ScratchArena arena;
  std::vector<void*> resources;
  std::vector<bcsdk_value> values, sample_values;
  std::vector<uint8_t> cell_statuses;
  bcsdk::Classification classification, sample_classification;
  std::optional<bcsdk_drift_window> drift_window;
  std::string outlier_reason;
  std::vector<const char*> reasons, reason_codes;
};
