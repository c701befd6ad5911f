// 2x2 entropic transport in closed form, with one problem per lane.
#include "simd/columns.hpp"
#include "simd/math.hpp"
#include "simd/probability.hpp"
#include "simd/tail.hpp"
#include "src/sinkhorn.hpp"

namespace bcsdk {
namespace {

template <class V>
struct PairPlan {
  V cells[4];
};

// Returns the plan's cross ratio, T01 T10 / (T00 T11), which depends only on the cost.
template <class V>
inline V compute_cross_ratio(V gap) {
  // Beyond this the plan changes by less than rounding error, and the squared ratio would overflow.
  const V limit = broadcast<V>(sizeof(LaneType<V>) == sizeof(float) ? 40 : 300);
  return compute_bounded_exp(-min(max(gap, -limit), limit));
}

// The marginals leave one unknown: m, the mass transported in both directions. With d = |p - q|,
// and u and v the maximum values of the two diagonal cells, a cross ratio k gives
//   m (m + d) = k (u - m) (v - m).
// The root is written with positive terms only, which avoids cancellation.
template <class V>
inline PairPlan<V> solve_pair(V p, V q, V k) {
  const V d = abs(p - q), u = 1 - max(p, q), v = min(p, q);
  const V discriminant = d * d + k * (2 * (d * (u + v) + 2 * u * v) + k * (u - v) * (u - v));
  const V m = min(2 * k * u * v / (d + k * (u + v) + sqrt(discriminant)), min(u, v));
  return {{u - m, m + max(q - p, V{}), m + max(p - q, V{}), v - m}};
}

// Squared distances between (1 - p, p) and (1 - q, q) add 2 (1 - 2p) (1 - 2q) to the gap.
template <class V>
inline V compute_cost_gap(const bcsdk_pair_fusion& fusion, V p, V q) {
  const V image = 1 - 2 * p, risk = 1 - 2 * q;
  const V blend = fusion.confidence_blend
                      ? abs(image) / (abs(image) + abs(risk) + LaneType<V>(1e-8))
                      : broadcast<V>(fusion.blend);
  const V error_cost = broadcast<V>(fusion.false_negative + fusion.false_positive);
  return (2 * blend * image * risk + (1 - blend) * error_cost) *
         broadcast<V>(min(1 / fusion.reg, 1e30));
}

}  // namespace

template <Isa I>
__attribute__((flatten)) void solve_pairs(const double* p, const double* q, const double* gap,
                                          size_t problem_count, double* plans) {
  for_each_vector<double>(problem_count, [&](size_t i, size_t lane_count) {
    store_rows(plans + 4 * i, lane_count, 4,
               solve_pair(load_partial(p + i, lane_count), load_partial(q + i, lane_count),
                          compute_cross_ratio(load_partial(gap + i, lane_count)))
                   .cells);
  });
}

template <Isa I, class T>
__attribute__((flatten)) bool fuse_pairs(const bcsdk_pair_fusion& shared_fusion, const T* image,
                                         const T* risk, size_t case_count, T* fused, T* plans) {
  using V = Vec<T>;
  const bcsdk_pair_fusion fusion = shared_fusion;  // a local copy, which no store can alias
  ProbabilityValidator<V> validator;
  // In a single loop, the dependency chain of exp, sqrt and division is too long to pipeline.
  constexpr size_t kBlockCases = 16 * kLanes<T>;
  alignas(V) T block_p[kBlockCases], block_q[kBlockCases], block_ratios[kBlockCases];
  for (size_t first_case = 0; first_case < case_count; first_case += kBlockCases) {
    const size_t problem_count = min(kBlockCases, case_count - first_case);
    for_each_vector<T>(problem_count, [&](size_t i, size_t lane_count) {
      const V p = validator.clip(load_partial(image + first_case + i, lane_count));
      const V q = validator.clip(load_partial(risk + first_case + i, lane_count));
      store(block_p + i, p);
      store(block_q + i, q);
      store(block_ratios + i, compute_cost_gap(fusion, p, q));
    });
    for (size_t i = 0; i < problem_count; i += kLanes<T>)
      store(block_ratios + i, compute_cross_ratio(load(block_ratios + i)));
    for_each_vector<T>(fused ? problem_count : 0, [&](size_t i, size_t lane_count) {
      const V p = load(block_p + i), q = load(block_q + i);
      const PairPlan<V> plan = solve_pair(p, q, load(block_ratios + i));
      const V z = p + T(fusion.up) * plan.cells[1] - T(fusion.down) * plan.cells[2];
      store_partial(fused + first_case + i, lane_count,
                    p != p   ? q
                    : q != q ? p
                             : min(max(z, V{}), broadcast<V>(1)));
    });
    for_each_vector<T>(plans ? problem_count : 0, [&](size_t i, size_t lane_count) {
      const V p = load(block_p + i), q = load(block_q + i),
              sum = p + q;  // NaN if either is missing
      PairPlan<V> plan = solve_pair(p, q, load(block_ratios + i));
      for (V& cell : plan.cells) cell = sum == sum ? cell : sum;
      store_rows(plans + 4 * (first_case + i), lane_count, 4, plan.cells);
    });
  }
  return validator.is_valid();
}

template void solve_pairs<kIsa>(const double*, const double*, const double*, size_t, double*);
template bool fuse_pairs<kIsa>(const bcsdk_pair_fusion&, const float*, const float*, size_t, float*,
                               float*);
template bool fuse_pairs<kIsa>(const bcsdk_pair_fusion&, const double*, const double*, size_t,
                               double*, double*);

}  // namespace bcsdk
