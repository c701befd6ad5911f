#pragma once

#include "simd/network/vector.hpp"

namespace bcsdk::network {
namespace {

// With y = x / (1 + exp(|x|)), silu(x) = max(y, x - y). The divisor is fitted as a linear function
// that is repeatedly squared and shifted, which needs no range reduction. The error is below 2e-6,
// or 2e-4 if `IsCoarse`, and proportionally less where |x| < 1.
template <bool IsCoarse, size_t N>
BCSDK_INLINE void apply_silu(Floats* values) {
  constexpr float kFine[] = {0.0650922932f, 0.216379342f,  1.06014179f, 0.421084772f,
                             -1.54210579f,  -0.324284292f, 0.915178007f};
  constexpr float kCoarse[] = {0.135771455f, 0.290349713f, 0.420157503f,
                               2.40752346f,  -5.9083657f,  0.612691391f};
  constexpr size_t kTermCount = IsCoarse ? 6 : 7;
  const float* terms = IsCoarse ? kCoarse : kFine;
  // Each statement covers all N vectors, so that their dependency chains interleave.
  Floats divisors[N];
  BCSDK_UNROLL for (size_t i = 0; i < N; ++i) divisors[i] = abs(values[i]);
  BCSDK_UNROLL for (size_t term = 1; term < kTermCount; ++term) {
    BCSDK_UNROLL for (size_t i = 0; i < N; ++i) {
      divisors[i] = divisors[i] * (term == 1 ? splat(terms[0]) : divisors[i]) + terms[term];
      pin_to_register(divisors[i]);
    }
  }
  BCSDK_UNROLL for (size_t i = 0; i < N; ++i) {
    const Floats x = values[i];
    const Floats y = IsCoarse ? x * estimate_reciprocal(divisors[i]) : x / divisors[i];
    values[i] = raise_to(y, x - y);
  }
}

template <bool IsCoarse, size_t N>
BCSDK_INLINE void apply_activation(const Activation& activation, Floats* values) {
  if (activation.function == Function::silu) {
    apply_silu<IsCoarse, N>(values);
  } else if (activation.function == Function::clip) {
    BCSDK_UNROLL for (size_t i = 0; i < N; ++i) {
      values[i] =
          lower_to(raise_to(values[i], splat(activation.minimum)), splat(activation.maximum));
    }
  } else if (activation.function == Function::hard_swish) {
    BCSDK_UNROLL for (size_t i = 0; i < N; ++i) {
      values[i] *= lower_to(raise_to(values[i] * (1.f / 6) + 0.5f, Floats{}), splat(1.f));
    }
  }
}

}  // namespace
}  // namespace bcsdk::network
