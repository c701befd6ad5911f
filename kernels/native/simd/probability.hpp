#pragma once

#include "bcsdk/fusion.h"
#include "simd/math.hpp"

namespace bcsdk {
namespace {

// Tracks the range of the probabilities that it clips, without a branch or a second memory pass.
template <class V>
class ProbabilityValidator {
 public:
  // NaN is returned unchanged and counts as valid.
  V clip(V p) {
    min_value_ = min(p, min_value_);
    max_value_ = max(p, max_value_);
    return min(broadcast<V>(1), max(V{}, p));
  }

  bool is_valid() const {
    return reduce_max(-min_value_) <= LaneType<V>(BCSDK_PROBABILITY_SLACK) &&
           reduce_max(max_value_) <= LaneType<V>(1 + BCSDK_PROBABILITY_SLACK);
  }

 private:
  V min_value_{}, max_value_{};
};

}  // namespace
}  // namespace bcsdk
