#pragma once

#include "bcsdk/fusion.h"
#include "src/status.hpp"

namespace bcsdk {

// The SIMD kernels only detect that a value is out of range. This scalar pass finds the value for
// the error message.
template <class T>
void validate_probabilities(const char* name, const T* values, size_t value_count) {
  for (size_t i = 0; i < value_count; ++i) {
    if (values[i] < T(-BCSDK_PROBABILITY_SLACK) || values[i] > T(1 + BCSDK_PROBABILITY_SLACK)) {
      throw_invalid_argument("%s must be in [0, 1], or NaN where missing; got %.9g", name,
                             double{values[i]});
    }
  }
}

}  // namespace bcsdk
