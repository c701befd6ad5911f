#include "bcsdk/fusion.h"

#include <cmath>
#include <random>
#include <vector>

#include "check.hpp"

// Buffers have their exact sizes, so that the sanitizers detect any out-of-bounds access.
template <class T, class Fuse>
void test_rules(Fuse fuse_cases, size_t case_count, size_t member_count, size_t class_count,
                int thread_count) {
  std::mt19937 generator(case_count);
  std::vector<T> probabilities(case_count * member_count * class_count),
      fused(case_count * class_count);
  for (T& value : probabilities) value = T(generator() % 5) / 4;
  for (size_t member = 0; member < member_count; ++member)
    probabilities[member * class_count] = NAN;
  const std::vector<double> bias(class_count, 0.1), f1(member_count * class_count, 0.9);
  for (int rule = BCSDK_RULE_SUM; rule <= BCSDK_RULE_ENTROPY_F1; ++rule) {
    const std::vector<double> weights(rule == BCSDK_RULE_ENTROPY_F1 ? 2 : member_count, 0.7);
    const bcsdk_fusion fusion{bcsdk_rule(rule), member_count, class_count,
                              weights.data(),   bias.data(),  f1.data()};
    CHECK(fuse_cases(&fusion, probabilities.data(), case_count, fused.data(), thread_count) ==
          BCSDK_OK);
    for (size_t i = 0; i < case_count; ++i) {
      double total = 0;
      for (size_t class_index = 0; class_index < class_count; ++class_index)
        total += fused[i * class_count + class_index];
      CHECK(i == 0 ? std::isnan(total) : std::abs(total - 1) < 1e-5);
    }
  }
  probabilities.back() = 2;
  const bcsdk_fusion sum{BCSDK_RULE_SUM, member_count, class_count, nullptr, nullptr, nullptr};
  CHECK(fuse_cases(&sum, probabilities.data(), case_count, fused.data(), thread_count) ==
        BCSDK_INVALID_ARGUMENT);
}

int main() {
  for_each_isa([] {
    for (size_t case_count = 1; case_count <= 35; ++case_count) {
      for (const size_t member_count : {1, 3, 28, 29}) {
        for (const size_t class_count : {2, 3, 21}) {
          test_rules<float>(bcsdk_fuse_f32, case_count, member_count, class_count, 1);
          test_rules<double>(bcsdk_fuse_f64, case_count, member_count, class_count, 1);
        }
      }
    }
  });
  test_rules<float>(bcsdk_fuse_f32, 180'001, 3, 2, 2);
  const bcsdk_fusion unweighted{BCSDK_RULE_WEIGHTED, 3, 2, nullptr, nullptr, nullptr};
  CHECK(bcsdk_fuse_f32(&unweighted, nullptr, 0, nullptr, 1) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_fuse_f32(nullptr, nullptr, 0, nullptr, 1) == BCSDK_INVALID_ARGUMENT);
}
