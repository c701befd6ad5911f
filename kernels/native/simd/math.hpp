// Elementary functions and reductions on float or double vectors of any width.
//
// exp and log are accurate to 2 ulp. Instruction sets with fused multiply-add round differently
// from those without, so results are not bit-identical across instruction sets.
#pragma once

#include "simd/vec.hpp"

namespace bcsdk {
namespace {

template <class V>
using LaneType = decltype(+V{}[0]);

template <class V>
constexpr size_t kVectorLanes = sizeof(V) / sizeof(V{}[0]);

// The polynomials are Chebyshev fits, highest power first. kExpCoefficients approximates (exp(r) -
// 1 - r) / r^2 for |r| <= log(2) / 2. kLogCoefficients approximates (2 atanh(s) / s - 2) / s^2 in
// s^2 for |s| <= 3 - sqrt(8).
template <class T>
struct FloatTraits;

template <>
struct FloatTraits<float> {
  using Bits = uint32_t;
  static constexpr int kMantissaBits = 23, kBias = 127;
  static constexpr float kMinNormal = __FLT_MIN__, kEpsilon = __FLT_EPSILON__;
  static constexpr float kMinExpInput = -87.0f, kMaxExpInput = 88.0f;
  // kLog2High has trailing zero bits, so its product with an exponent is exact.
  static constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
  static constexpr float kExpCoefficients[] = {0.00139262508f, 0.00836323288f, 0.0416665542f,
                                               0.166665767f, 0.5f};
  static constexpr float kLogCoefficients[] = {0.295809859f, 0.399887577f, 0.666666851f};
};

template <>
struct FloatTraits<double> {
  using Bits = uint64_t;
  static constexpr int kMantissaBits = 52, kBias = 1023;
  static constexpr double kMinNormal = __DBL_MIN__, kEpsilon = __DBL_EPSILON__;
  static constexpr double kMinExpInput = -708.0, kMaxExpInput = 709.0;
  static constexpr double kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kExpCoefficients[] = {2.5100472505694996e-08, 2.7620201591031547e-07,
                                                2.7557268276905696e-06, 2.4801521057868204e-05,
                                                0.00019841269863171557, 0.0013888888917367081,
                                                0.008333333333330039,   0.041666666666623824,
                                                0.16666666666666669,    0.5000000000000001};
  static constexpr double kLogCoefficients[] = {
      0.14617807153417325, 0.15331611722055008, 0.1818289243253687, 0.22222211089379496,
      0.28571428626253836, 0.3999999999989889,  0.666666666666667};
};

template <class V>
using BitsVector = Vec<typename FloatTraits<LaneType<V>>::Bits, kVectorLanes<V>>;

template <class V>
inline V broadcast(double value) {
  return splat<LaneType<V>, kVectorLanes<V>>(static_cast<LaneType<V>>(value));
}

template <class V, class T, size_t N>
inline V evaluate_polynomial(V x, const T (&coefficients)[N]) {
  V value = broadcast<V>(coefficients[0]);
#pragma GCC unroll 16
  for (size_t i = 1; i < N; ++i) value = value * x + coefficients[i];
  return value;
}

// exp without special cases. Requires kMinExpInput <= x <= kMaxExpInput.
template <class V>
inline V compute_bounded_exp(V x) {
  using T = LaneType<V>;
  using Traits = FloatTraits<T>;
  // Adding this rounds to an integer and stores it, with the exponent bias, in the low mantissa
  // bits.
  constexpr T kRoundingBias = T(1.5) / Traits::kEpsilon + Traits::kBias;
  const V rounded = x * T(1.4426950408889634) + kRoundingBias;
  const V power = rounded - kRoundingBias;
  const V r = x - power * Traits::kLog2High - power * Traits::kLog2Low;
  return ((evaluate_polynomial(r, Traits::kExpCoefficients) * r + 1) * r + 1) *
         V(BitsVector<V>(rounded) << Traits::kMantissaBits);
}

// Returns 0 below kMinExpInput, which avoids slow subnormals, and infinity above kMaxExpInput.
template <class V>
inline V exp(V x) {
  using Traits = FloatTraits<LaneType<V>>;
  const V value = compute_bounded_exp(max(broadcast<V>(Traits::kMinExpInput), x));
  return x < Traits::kMinExpInput   ? V{}
         : x > Traits::kMaxExpInput ? broadcast<V>(__builtin_inf())
                                    : value;
}

// log without special cases. Requires x to be positive, finite and not subnormal.
template <class V>
inline V compute_positive_log(V x) {
  using T = LaneType<V>;
  using Traits = FloatTraits<T>;
  using Bits = BitsVector<V>;
  // x = 2^power * mantissa, with the mantissa in [sqrt(1/2), sqrt(2)).
  const Bits one = Bits(broadcast<V>(1));
  const Bits biased =
      (Bits(x) + (one - Bits(broadcast<V>(0.7071067811865476)))) >> Traits::kMantissaBits;
  const V f = V(Bits(x) + one - (biased << Traits::kMantissaBits)) - 1;
  // Only AVX-512 converts 64-bit integer lanes, so convert by writing the integer into a mantissa.
  const V mantissa_scale = broadcast<V>(1 / Traits::kEpsilon);
  const V power = V(biased | Bits(mantissa_scale)) - (mantissa_scale + Traits::kBias);
  const V s = f / (f + 2);
  const V square = s * s;
  return power * Traits::kLog2High +
         (f - (s * (f - square * evaluate_polynomial(square, Traits::kLogCoefficients)) -
               power * Traits::kLog2Low));
}

// With -fno-math-errno the loop becomes one instruction.
template <class V>
inline V sqrt(V x) {
  LaneType<V> lanes[kVectorLanes<V>];
  store(lanes, x);
#pragma GCC unroll 1
  for (auto& lane : lanes) {
    if constexpr (sizeof lane == sizeof(float)) {
      lane = __builtin_sqrtf(lane);
    } else {
      lane = __builtin_sqrt(lane);
    }
  }
  return load<LaneType<V>, kVectorLanes<V>>(lanes);
}

template <class V>
inline V abs(V x) {
  return V(BitsVector<V>(x) & ~BitsVector<V>(broadcast<V>(-0.0)));
}

// Reduces the lanes pairwise. `combine` is called on successively narrower vectors.
template <class V, class F>
inline LaneType<V> reduce_lanes(V x, F combine) {
  if constexpr (kVectorLanes<V> == 2) {
    return combine(x[0], x[1]);
  } else {
    Vec<LaneType<V>, kVectorLanes<V> / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return reduce_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
inline LaneType<V> reduce_sum(V x) {
  return reduce_lanes(x, [](auto a, auto b) { return a + b; });
}

template <class V>
inline LaneType<V> reduce_max(V x) {
  return reduce_lanes(x, [](auto a, auto b) { return max(a, b); });
}

// Returns whether a comparison of float or double vectors is true in any lane.
template <class M>
inline bool has_any_lane(M mask) {
  return reduce_lanes(mask, [](auto a, auto b) { return a | b; }) != 0;
}

}  // namespace
}  // namespace bcsdk
