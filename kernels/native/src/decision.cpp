#include "bcsdk/decision.h"

#include <algorithm>
#include <cmath>

#include "src/status.hpp"

using namespace bcsdk;

namespace {

constexpr double kMaxProbabilityOffset = 0.5 + 1e-4;  // from 0.5
constexpr size_t kBiopsyFlagCount = 3;

bool has_spread_limit(const bcsdk_decision& decision) { return decision.max_spread >= 0; }
bool has_biopsy(const bcsdk_decision& decision) { return decision.biopsy_index >= 0; }

void validate_decision(const bcsdk_decision* decision) {
  require(decision && decision->is_malignant, "decision and is_malignant must not be null");
  const uint8_t* end = decision->is_malignant + decision->class_count;
  const size_t benign_count = std::count(decision->is_malignant, end, 0);
  require(benign_count > 0 && benign_count < decision->class_count,
          "is_malignant must be set for some classes, and not for all");
  require(!has_spread_limit(*decision) || decision->member_count > 0,
          "max_spread needs a member_count of at least 1");
  require(!has_biopsy(*decision) || size_t(decision->biopsy_index) < decision->member_count,
          "biopsy_index must be less than member_count=%zu; got %d", decision->member_count,
          decision->biopsy_index);
}

// Returns the first most probable class among the malignant classes, or among the benign ones.
size_t find_best_class(const bcsdk_decision& decision, const double* probabilities,
                       bool is_malignant) {
  size_t best_index = decision.class_count;
  for (size_t i = 0; i < decision.class_count; ++i) {
    if (bool(decision.is_malignant[i]) != is_malignant) continue;
    if (best_index == decision.class_count || probabilities[i] > probabilities[best_index]) {
      best_index = i;
    }
  }
  return best_index;
}

double compute_variance(const double* values, size_t count) {
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += values[i];
  const double mean = total / count;
  double squares = 0;
  for (size_t i = 0; i < count; ++i) squares += (values[i] - mean) * (values[i] - mean);
  return squares / count;
}

// Writes one case's flags, and returns whether its label is malignant.
bool apply_rules(const bcsdk_decision& decision, double probability, const double* members,
                 const double* scores, uint8_t* flags) {
  const double threshold = decision.threshold;
  bool is_positive = probability >= threshold;
  *flags++ = decision.review_low < probability && probability < decision.review_high;
  if (has_spread_limit(decision)) {
    const double max_variance = decision.max_spread * decision.max_spread;
    *flags++ = compute_variance(members, decision.member_count) > max_variance;
  }
  if (has_biopsy(decision)) {
    const double biopsy = members[decision.biopsy_index];
    const bool is_lowered = biopsy >= threshold && probability < threshold;
    *flags++ = is_lowered;
    *flags++ = biopsy < threshold && is_positive;
    *flags++ = std::isnan(biopsy);
    is_positive |= is_lowered;
  }
  for (size_t i = 0; i < decision.score_count; ++i) *flags++ = scores[i] > 0;
  return is_positive;
}

}  // namespace

size_t bcsdk_count_review_flags(const bcsdk_decision* decision) {
  return 1 + (has_spread_limit(*decision) ? 1 : 0) +
         (has_biopsy(*decision) ? kBiopsyFlagCount : 0) + decision->score_count;
}

double bcsdk_sum_malignant_classes(const bcsdk_decision* decision, const double* probabilities) {
  double total = 0;
  size_t term_count = 0;
  for (size_t i = 0; i < decision->class_count; ++i) {
    if (!decision->is_malignant[i]) continue;
    total += probabilities[i];
    ++term_count;
  }
  // Rounding can take a sum above 1. An infinite sum is left for bcsdk_is_probability to reject.
  return term_count > 1 && total > 1 && std::isfinite(total) ? 1 : total;
}

int bcsdk_is_probability(double probability) {
  return std::abs(probability - 0.5) <= kMaxProbabilityOffset;
}

bcsdk_status bcsdk_classify_cases(const bcsdk_decision* decision, const double* probabilities,
                                  const double* member_probabilities, const double* scores,
                                  size_t case_count, int64_t* labels,
                                  double* malignant_probabilities, uint8_t* flags) {
  return translate_exceptions([&] {
    validate_decision(decision);
    if (case_count == 0) return;
    require(probabilities && labels && malignant_probabilities && flags &&
                (member_probabilities || decision->member_count == 0) &&
                (scores || decision->score_count == 0),
            "an array that has elements must not be null");
    const size_t flag_count = bcsdk_count_review_flags(decision);
    for (size_t i = 0; i < case_count; ++i) {
      const double* case_probabilities = probabilities + i * decision->class_count;
      malignant_probabilities[i] = bcsdk_sum_malignant_classes(decision, case_probabilities);
      const bool is_positive = apply_rules(
          *decision, malignant_probabilities[i], member_probabilities + i * decision->member_count,
          scores + i * decision->score_count, flags + i * flag_count);
      labels[i] = find_best_class(*decision, case_probabilities, is_positive);
    }
  });
}
