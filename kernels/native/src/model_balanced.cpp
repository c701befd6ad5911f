// The test of the balanced profile. `bcsdk compile` takes the margins and the sampled errors from
// bcsdk.runtime.early_exit.margins.
#include <cmath>

#include "src/errors.hpp"
#include "src/model_context.hpp"

namespace bcsdk {
namespace {

void clear_values(bcsdk_value_list list, bcsdk_value* values) {
  for (size_t i = 0; i < list.count; ++i) values[list.indices[i]] = {};
}

// Classifies the case with its perturbed values multiplied by `factors`. Returns false on an error.
bool classify_sample(bcsdk_context& context, bcsdk_stage_state state, const double* factors,
                     Classification& classification) {
  const bcsdk_balanced_profile& profile = *context.model.balanced;
  const size_t class_count = context.model.decision.class_count;
  const ScratchScope scope(context.arena);
  context.sample_values = context.values;
  state.values = context.sample_values.data();
  clear_values(profile.stale_values, state.values);
  double zero = 0;
  for (size_t i = 0; i < profile.ignored_scores.count; ++i)
    state.values[profile.ignored_scores.indices[i]] = {{}, 0, &zero, 1};
  for (size_t i = 0; i < profile.perturbed_values.count; ++i, factors += class_count) {
    const size_t index = profile.perturbed_values.indices[i];
    const bcsdk_value& estimate = context.values[index];
    bcsdk_value& sample = state.values[index];
    if (estimate.length != class_count || bcsdk_allocate_row(class_count, &sample)) return false;
    double total = 0;
    for (size_t k = 0; k < class_count; ++k) total += sample.row[k] = estimate.row[k] * factors[k];
    for (size_t k = 0; k < class_count; ++k) sample.row[k] /= total;
  }
  if (context.model.run_stages(&state)) return false;
  classification.classify_values(context.model, state.values);
  return true;
}

bool is_stable(bcsdk_context& context, const bcsdk_stage_state& state,
               const bcsdk_recheck& recheck) {
  for (size_t i = 0; i < recheck.score_count; ++i) {
    const bcsdk_value& score = state.values[recheck.scores[i].value_index];
    if (!score.length || !(std::abs(score.row[0]) > recheck.scores[i].margin)) return false;
  }
  const bcsdk_balanced_profile& profile = *context.model.balanced;
  const size_t factor_count = profile.perturbed_values.count * context.model.decision.class_count;
  const Classification& expected = context.classification;
  for (size_t i = 0; i < recheck.sample_count; ++i) {
    Classification& actual = i == 0 ? context.classification : context.sample_classification;
    if (!classify_sample(context, state, recheck.error_factors + i * factor_count, actual) ||
        actual.class_index != expected.class_index || actual.flags != expected.flags ||
        !(std::abs(actual.probability - expected.probability) <= profile.max_probability_error))
      return false;
  }
  return true;
}

}  // namespace

bcsdk_error recheck_case(bcsdk_context& context, bcsdk_stage_state& state) {
  const bcsdk_balanced_profile& profile = *context.model.balanced;
  while (state.recheck_count < profile.recheck_count) {
    const bcsdk_recheck& recheck = profile.rechecks[state.recheck_count];
    if (is_stable(context, state, recheck)) break;
    clear_values(recheck.stale_values, state.values);
    ++state.recheck_count;
    if (const auto error = context.model.run_stages(&state)) return error;
  }
  return BCSDK_ERROR_NONE;
}

}  // namespace bcsdk
