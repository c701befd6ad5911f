#include "src/fusion.hpp"

#include <algorithm>
#include <cmath>

#include "src/parallel.hpp"
#include "src/probability.hpp"
#include "src/scratch.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

constexpr size_t kValuesPerThread = 1 << 19;
// Larger coefficients could overflow a float32 sum, and no fitted model has them.
constexpr double kMaxCoefficient = 1e15;

struct alignas(64) WidestVector {
  char bytes[64];
};

bool are_all_in_range(const double* values, size_t value_count, double low, double high) {
  return std::all_of(values, values + value_count, [&](double x) { return x >= low && x <= high; });
}

void validate_fusion(const bcsdk_fusion& fusion) {
  require(fusion.members >= 1, "fusion requires at least 1 member; got 0");
  require(fusion.classes >= 2,
          "fusion requires at least 2 classes; got %zu. Pass a single probability p as [1 - p, p]",
          fusion.classes);
  switch (fusion.rule) {
    case BCSDK_RULE_SUM:
    case BCSDK_RULE_PRODUCT:
    case BCSDK_RULE_MAJORITY:
    case BCSDK_RULE_MAX:
      return;
    case BCSDK_RULE_WEIGHTED:
      return require(fusion.weights &&
                         are_all_in_range(fusion.weights, fusion.members, 0, kMaxCoefficient) &&
                         !are_all_in_range(fusion.weights, fusion.members, 0, 1 / kMaxCoefficient),
                     "weights must be between 0 and 1e15, and not all 0");
    case BCSDK_RULE_LOGISTIC:
      require(fusion.weights && are_all_in_range(fusion.weights, fusion.members, -kMaxCoefficient,
                                                 kMaxCoefficient),
              "weights must be between -1e15 and 1e15");
      return require(!fusion.bias || are_all_in_range(fusion.bias, fusion.classes, -kMaxCoefficient,
                                                      kMaxCoefficient),
                     "bias must be between -1e15 and 1e15");
    case BCSDK_RULE_ENTROPY_F1:
      require(!fusion.weights || (are_all_in_range(fusion.weights, 2, 0, 1) &&
                                  !are_all_in_range(fusion.weights, 2, 0, 1 / kMaxCoefficient)),
              "weights must be between 0 and 1, and not both 0");
      return require(
          fusion.f1 && are_all_in_range(fusion.f1, fusion.members * fusion.classes, 0, 1),
          "f1 must be in [0, 1]");
  }
  throw_invalid_argument("rule must be one of the BCSDK_RULE constants; got %d",
                         static_cast<int>(fusion.rule));
}

template <class T>
bcsdk_status fuse_probabilities(const bcsdk_fusion* fusion, const T* probabilities,
                                size_t case_count, T* fused, int thread_count) {
  return translate_exceptions([&] {
    require(fusion && (case_count == 0 || (probabilities && fused)),
            "fusion, probabilities and fused must not be null");
    validate_fusion(*fusion);
    if (case_count == 0) return;
    const size_t values_per_case = fusion->members * fusion->classes;
    const size_t vector_count =
        values_per_case + kFusionPaddingColumns + kFusionAccumulatorRows * fusion->classes;
    parallel_for(
        case_count, kValuesPerThread / values_per_case, thread_count,
        [&](size_t begin, size_t end) {
          // An aligned allocation would cost more than fusing one case.
          WidestVector stack_scratch[64];
          const auto heap_scratch = vector_count > std::size(stack_scratch)
                                        ? allocate_scratch<WidestVector>(vector_count)
                                        : nullptr;
          const T* chunk = probabilities + begin * values_per_case;
          const bool is_valid = dispatch_isa([&](auto isa) {
            return fuse_cases<isa>(*fusion, chunk, end - begin, fused + begin * fusion->classes,
                                   heap_scratch ? heap_scratch.get() : stack_scratch);
          });
          if (!is_valid)
            validate_probabilities("probabilities", chunk, (end - begin) * values_per_case);
        });
  });
}

}  // namespace
}  // namespace bcsdk

bcsdk_status bcsdk_fuse_f32(const bcsdk_fusion* fusion, const float* probabilities, size_t cases,
                            float* fused, int threads) {
  return bcsdk::fuse_probabilities(fusion, probabilities, cases, fused, threads);
}

bcsdk_status bcsdk_fuse_f64(const bcsdk_fusion* fusion, const double* probabilities, size_t cases,
                            double* fused, int threads) {
  return bcsdk::fuse_probabilities(fusion, probabilities, cases, fused, threads);
}
