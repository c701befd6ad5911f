#include "bcsdk/decision.h"

#include <cmath>
#include <string>
#include <vector>

#include "check.hpp"

namespace {

const uint8_t kTwoClasses[] = {0, 1};
const uint8_t kFourClasses[] = {0, 1, 0, 1};

// Returns the label, a colon and the flags, such as "1:010".
std::string classify_case(const bcsdk_decision& decision, const std::vector<double>& probabilities,
                          const std::vector<double>& members = {},
                          const std::vector<double>& scores = {}) {
  int64_t label;
  double probability;
  std::vector<uint8_t> flags(bcsdk_count_review_flags(&decision));
  CHECK(bcsdk_classify_cases(&decision, probabilities.data(), members.data(), scores.data(), 1,
                             &label, &probability, flags.data()) == BCSDK_OK);
  std::string text = std::to_string(label) + ":";
  for (const uint8_t flag : flags) text += char('0' + flag);
  return text;
}

void test_threshold_is_inclusive_and_review_band_is_exclusive() {
  const bcsdk_decision decision{2, kTwoClasses, 0.5, 0.25, 0.75, 0, -1, -1, 0};
  CHECK(classify_case(decision, {0.75, 0.25}) == "0:0");
  CHECK(classify_case(decision, {0.51, 0.49}) == "0:1");
  CHECK(classify_case(decision, {0.5, 0.5}) == "1:1");
  CHECK(classify_case(decision, {0.25, 0.75}) == "1:0");
}

void test_label_is_best_class_on_its_side_of_threshold() {
  const bcsdk_decision decision{4, kFourClasses, 0.5, 0.5, 0.5, 0, -1, -1, 0};
  CHECK(classify_case(decision, {0.4, 0.25, 0, 0.35}) == "3:0");
  CHECK(classify_case(decision, {0.25, 0.4, 0.35, 0}) == "2:0");
  CHECK(classify_case(decision, {0, 0.5, 0, 0.5}) == "1:0");
  const double rounded[] = {0, 0.5000001, 0, 0.5}, infinite[] = {0, INFINITY, 0, 0};
  CHECK(bcsdk_sum_malignant_classes(&decision, rounded) == 1);
  CHECK(!bcsdk_is_probability(bcsdk_sum_malignant_classes(&decision, infinite)));
}

void test_flags_follow_members_and_scores() {
  const bcsdk_decision decision{2, kTwoClasses, 0.5, 0.5, 0.5, 2, 0.25, 0, 2};
  CHECK(classify_case(decision, {0.9, 0.1}, {0, 0.5}, {0, NAN}) == "0:0000000");
  CHECK(classify_case(decision, {0.9, 0.1}, {0, 0.51}, {-1, 1}) == "0:0100001");
  CHECK(classify_case(decision, {0.6, 0.4}, {0.5, 0.3}, {1, 0}) == "1:0010010");
  CHECK(classify_case(decision, {0.4, 0.6}, {0.4, 0.7}, {0, 0}) == "1:0001000");
  CHECK(classify_case(decision, {0.6, 0.4}, {NAN, 0.4}, {0, 0}) == "0:0000100");
}

void test_batch_has_one_row_per_case() {
  const bcsdk_decision decision{2, kTwoClasses, 0.5, 0.3, 0.7, 0, -1, -1, 1};
  const double probabilities[] = {0.9, 0.1, 0.4, 0.6}, scores[] = {1, 0};
  int64_t labels[2];
  double malignant[2];
  std::vector<uint8_t> flags(4);
  CHECK(bcsdk_classify_cases(&decision, probabilities, nullptr, scores, 2, labels, malignant,
                             flags.data()) == BCSDK_OK);
  CHECK(labels[0] == 0 && labels[1] == 1 && malignant[0] == 0.1 && malignant[1] == 0.6);
  CHECK((flags == std::vector<uint8_t>{0, 1, 1, 0}));
}

void test_invalid_arguments_are_rejected() {
  const auto is_rejected = [](const bcsdk_decision& decision, size_t case_count = 0) {
    return bcsdk_classify_cases(&decision, nullptr, nullptr, nullptr, case_count, nullptr, nullptr,
                                nullptr) == BCSDK_INVALID_ARGUMENT;
  };
  CHECK(!is_rejected({2, kTwoClasses, 0.5, 0, 1, 0, -1, -1, 0}));
  CHECK(is_rejected({2, kTwoClasses, 0.5, 0, 1, 0, -1, -1, 0}, 1));
  CHECK(is_rejected({2, nullptr, 0.5, 0, 1, 0, -1, -1, 0}));
  CHECK(is_rejected({1, kTwoClasses, 0.5, 0, 1, 0, -1, -1, 0}));
  CHECK(is_rejected({2, kTwoClasses, 0.5, 0, 1, 0, 0.1, -1, 0}));
  CHECK(is_rejected({2, kTwoClasses, 0.5, 0, 1, 1, -1, 1, 0}));
}

}  // namespace

int main() {
  test_threshold_is_inclusive_and_review_band_is_exclusive();
  test_label_is_best_class_on_its_side_of_threshold();
  test_flags_follow_members_and_scores();
  test_batch_has_one_row_per_case();
  test_invalid_arguments_are_rejected();
  CHECK(bcsdk_is_probability(-5e-5) && bcsdk_is_probability(1 + 5e-5));
  CHECK(!bcsdk_is_probability(-2e-4) && !bcsdk_is_probability(1.001) && !bcsdk_is_probability(NAN));
}
