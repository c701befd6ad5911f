// The fusion rules, with one case per lane.
//
// A rule reduces the members to one score per class, and the scores are then normalized. It has two
// accumulator rows, `score` and `auxiliary`, which both start at 0.
#include "src/fusion.hpp"

#include "simd/columns.hpp"
#include "simd/math.hpp"
#include "simd/probability.hpp"

namespace bcsdk {
namespace {

template <class V>
struct RuleState {
  const bcsdk_fusion& fusion;
  size_t class_count;
  V* score;
  V* auxiliary;
};

// One member's probabilities, which are 0 in the lanes where the member is missing.
template <class V>
struct MemberVectors {
  size_t index;
  const V* p;
  V present;  // 1 or 0, not a mask: SSE2 cannot test a stored 64-bit mask, and GCC 12 crashes on it
};

template <class V>
inline V find_row_max(const V* row, size_t class_count) {
  V max_value = row[0];
  for (size_t class_index = 1; class_index < class_count; ++class_index)
    max_value = max(max_value, row[class_index]);
  return max_value;
}

// Returns get_value(index of the most probable class). Ties go to the last class.
template <class V, class F>
inline V select_by_prediction(const V* p, size_t class_count, F get_value) {
  V max_value = p[0], selected = broadcast<V>(get_value(0));
  for (size_t class_index = 1; class_index < class_count; ++class_index) {
    selected = p[class_index] >= max_value ? broadcast<V>(get_value(class_index)) : selected;
    max_value = max(max_value, p[class_index]);
  }
  return selected;
}

template <class V>
struct SumRule : RuleState<V> {
  void add_member(MemberVectors<V> member) {
    for (size_t class_index = 0; class_index < this->class_count; ++class_index)
      this->score[class_index] += member.p[class_index];
  }
  void finalize_scores(V&) {}
};

template <class V>
struct MaxRule : RuleState<V> {
  void add_member(MemberVectors<V> member) {
    for (size_t class_index = 0; class_index < this->class_count; ++class_index)
      this->score[class_index] = max(this->score[class_index], member.p[class_index]);
  }
  void finalize_scores(V&) {}
};

template <class V>
struct WeightedRule : RuleState<V> {
  V total{};
  void add_member(MemberVectors<V> member) {
    const V weight = broadcast<V>(this->fusion.weights[member.index]);
    total += member.present * weight;
    for (size_t class_index = 0; class_index < this->class_count; ++class_index)
      this->score[class_index] += weight * member.p[class_index];
  }
  void finalize_scores(V& support) { support = total; }
};

// Accumulates the binary exponent separately from the mantissa. This has the range of the log
// domain without its cost or rounding error.
template <class V>
struct ProductRule : RuleState<V> {
  using Traits = FloatTraits<LaneType<V>>;
  using Bits = BitsVector<V>;
  void add_member(MemberVectors<V> member) {
    const V one = broadcast<V>(1), mantissa_scale = broadcast<V>(1 / Traits::kEpsilon);
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      const V product = (member.index ? this->score[class_index] : one) *
                        max(member.p[class_index], broadcast<V>(BCSDK_PRODUCT_FLOOR));
      const Bits exponent = Bits(product) >> Traits::kMantissaBits;
      const V mantissa = V(Bits(product) + Bits(one) - (exponent << Traits::kMantissaBits));
      this->score[class_index] = member.present > 0 ? mantissa
                                 : member.index     ? this->score[class_index]
                                                    : one;
      this->auxiliary[class_index] +=
          member.present * (V(exponent | Bits(mantissa_scale)) - (mantissa_scale + Traits::kBias));
    }
  }
  void finalize_scores(V&) {
    const V max_value = find_row_max(this->auxiliary, this->class_count);
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      const V exponent = max(this->auxiliary[class_index] - max_value + Traits::kBias, V{});
      this->score[class_index] *= V(Bits(exponent + 1 / Traits::kEpsilon) << Traits::kMantissaBits);
    }
  }
};

template <class V>
struct LogisticRule : RuleState<V> {
  void add_member(MemberVectors<V> member) {
    const V weight = member.present * broadcast<V>(this->fusion.weights[member.index]);
    const auto clip_probability = [&](size_t class_index) {
      return max(member.p[class_index], broadcast<V>(BCSDK_LOGISTIC_FLOOR));
    };
    // Softmax is shift-invariant, so log-odds against the first class save one logarithm.
    for (size_t class_index = 1; class_index < this->class_count; ++class_index)
      this->score[class_index] +=
          weight * compute_positive_log(clip_probability(class_index) / clip_probability(0));
  }
  void finalize_scores(V&) {
    if (const double* bias = this->fusion.bias) {
      for (size_t class_index = 1; class_index < this->class_count; ++class_index)
        this->score[class_index] += broadcast<V>(bias[class_index] - bias[0]);
    }
    const V max_value = find_row_max(this->score, this->class_count);
    for (size_t class_index = 0; class_index < this->class_count; ++class_index)
      this->score[class_index] = exp(this->score[class_index] - max_value);
  }
};

// Classes tied for the maximum vote count divide those votes in proportion to their summed
// probabilities.
template <class V>
struct MajorityRule : RuleState<V> {
  void add_member(MemberVectors<V> member) {
    const V predicted_class = select_by_prediction(
        member.p, this->class_count, [](size_t class_index) { return double(class_index); });
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      this->score[class_index] +=
          predicted_class == LaneType<V>(class_index) ? member.present : V{};
      this->auxiliary[class_index] += member.p[class_index];
    }
  }
  void finalize_scores(V&) {
    const V max_value = find_row_max(this->score, this->class_count);
    V votes{}, mass{};
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      this->auxiliary[class_index] +=
          FloatTraits<LaneType<V>>::kMinNormal;  // all-zero rows divide equally
      votes += this->score[class_index] == max_value ? max_value : V{};
      mass += this->score[class_index] == max_value ? this->auxiliary[class_index] : V{};
    }
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      this->score[class_index] = this->score[class_index] == max_value
                                     ? votes * (this->auxiliary[class_index] / mass)
                                     : this->score[class_index];
    }
  }
};

template <class V>
struct EntropyF1Rule : RuleState<V> {
  static constexpr double kDefaultWeights[] = {0.6, 0.4};
  V total_confidence{}, total_performance{};
  void add_member(MemberVectors<V> member) {
    V negentropy{};
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      negentropy += member.p[class_index] *
                    compute_positive_log(max(member.p[class_index],
                                             broadcast<V>(FloatTraits<LaneType<V>>::kMinNormal)));
    }
    // min_weight gives equal weights where every member's weight would be 0.
    const V min_weight = broadcast<V>(1e-20);
    const double* f1 = this->fusion.f1 + member.index * this->class_count;
    const V confidence = max(exp(negentropy), min_weight);
    const V performance =
        max(select_by_prediction(member.p, this->class_count,
                                 [&](size_t class_index) { return f1[class_index]; }),
            min_weight);
    total_confidence += member.present * confidence;
    total_performance += member.present * performance;
    for (size_t class_index = 0; class_index < this->class_count; ++class_index) {
      this->score[class_index] += confidence * member.p[class_index];
      this->auxiliary[class_index] += performance * member.p[class_index];
    }
  }
  void finalize_scores(V&) {
    const double* weights = this->fusion.weights ? this->fusion.weights : kDefaultWeights;
    const V confidence_scale = LaneType<V>(weights[0]) / total_confidence,
            performance_scale = LaneType<V>(weights[1]) / total_performance;
    for (size_t class_index = 0; class_index < this->class_count; ++class_index)
      this->score[class_index] = confidence_scale * this->score[class_index] +
                                 performance_scale * this->auxiliary[class_index];
  }
};

// All-zero scores become uniform. Where `support` is 0 the result is NaN.
template <class V>
inline void normalize_scores(V* score, size_t class_count, V support) {
  V total{};
  for (size_t class_index = 0; class_index < class_count; ++class_index)
    total += score[class_index];
  const V fallback =
      support > 0 ? broadcast<V>(1.0 / class_count) : broadcast<V>(__builtin_nan(""));
  total = support > 0 ? total : V{};
  for (size_t class_index = 0; class_index < class_count; ++class_index)
    score[class_index] = total > 0 ? score[class_index] / total : fallback;
}

// If kClassCount is not 0, the class count is a constant and the totals stay in registers.
template <template <class> class Rule, size_t kClassCount, class T>
__attribute__((flatten)) bool fuse_with_rule(const bcsdk_fusion& shared_fusion, const T* input,
                                             size_t case_count, T* fused, Vec<T>* columns) {
  using V = Vec<T>;
  constexpr size_t kLaneCount = kLanes<T>;
  const bcsdk_fusion fusion = shared_fusion;  // a local copy, which no store can alias
  const size_t class_count = kClassCount ? kClassCount : fusion.classes,
               values_per_case = fusion.members * class_count;
  V local_totals[kClassCount ? (kFusionAccumulatorRows + 1) * kClassCount : 1];
  V* const totals = kClassCount ? local_totals : columns + values_per_case + kFusionPaddingColumns;
  ProbabilityValidator<V> validator;
  for (size_t first_case = 0; first_case < case_count; first_case += kLaneCount) {
    const size_t lane_count = min(kLaneCount, case_count - first_case);
    if ((case_count - first_case) * values_per_case >=
        kLaneCount * values_per_case + kSegmentLanes<T>) {
      load_columns(input + first_case * values_per_case, values_per_case, columns);
    } else {
      load_tail_columns(input + first_case * values_per_case, lane_count, values_per_case, columns);
    }
    for (size_t i = 0; i < kFusionAccumulatorRows * class_count; ++i) totals[i] = V{};
    Rule<V> rule{{fusion, class_count, totals, totals + class_count}};
    V support{};
    for (size_t member = 0; member < fusion.members; ++member) {
      const V* raw = columns + member * class_count;
      V* const p = kClassCount ? local_totals + kFusionAccumulatorRows * kClassCount
                               : columns + member * class_count;
      V sum = raw[0];
      for (size_t class_index = 1; class_index < class_count; ++class_index)
        sum += raw[class_index];
      const V present = sum == sum ? broadcast<V>(1) : V{};
      for (size_t class_index = 0; class_index < class_count; ++class_index) {
        const V clipped = validator.clip(raw[class_index]);
        p[class_index] = sum == sum ? clipped : V{};
      }
      support += present;
      rule.add_member({member, p, present});
    }
    rule.finalize_scores(support);
    normalize_scores(totals, class_count, support);
    store_rows(fused + first_case * class_count, lane_count, class_count, totals);
  }
  return validator.is_valid();
}

template <template <class> class Rule, class T>
auto select_kernel(size_t class_count) {
  return class_count == 2 ? fuse_with_rule<Rule, 2, T> : fuse_with_rule<Rule, 0, T>;
}

}  // namespace

template <Isa I, class T>
bool fuse_cases(const bcsdk_fusion& fusion, const T* probabilities, size_t case_count, T* fused,
                void* scratch) {
  const auto run_kernel = [&](auto kernel) {
    return kernel(fusion, probabilities, case_count, fused, static_cast<Vec<T>*>(scratch));
  };
  switch (fusion.rule) {
    case BCSDK_RULE_PRODUCT:
      return run_kernel(select_kernel<ProductRule, T>(fusion.classes));
    case BCSDK_RULE_MAJORITY:
      return run_kernel(select_kernel<MajorityRule, T>(fusion.classes));
    case BCSDK_RULE_MAX:
      return run_kernel(select_kernel<MaxRule, T>(fusion.classes));
    case BCSDK_RULE_WEIGHTED:
      return run_kernel(select_kernel<WeightedRule, T>(fusion.classes));
    case BCSDK_RULE_LOGISTIC:
      return run_kernel(select_kernel<LogisticRule, T>(fusion.classes));
    case BCSDK_RULE_ENTROPY_F1:
      return run_kernel(select_kernel<EntropyF1Rule, T>(fusion.classes));
    default:
      return run_kernel(select_kernel<SumRule, T>(fusion.classes));
  }
}

template bool fuse_cases<kIsa>(const bcsdk_fusion&, const float*, size_t, float*, void*);
template bool fuse_cases<kIsa>(const bcsdk_fusion&, const double*, size_t, double*, void*);

}  // namespace bcsdk
