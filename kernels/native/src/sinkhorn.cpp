#include "src/sinkhorn.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "src/parallel.hpp"
#include "src/probability.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

constexpr size_t kCellsPerBand = 1 << 20, kMaxBands = 64;
constexpr size_t kCellsPerThread = 1 << 15, kPairsPerThread = 1 << 17;
// The sums of histograms normalized in float32 can differ by this much.
constexpr double kMassTolerance = 1e-5;
constexpr const char* kNonFiniteCostMessage =
    "cost must be finite; use a large finite cost to exclude a pair";

void validate_reg(double reg) {
  if (!(reg >= 1e-300 && reg <= 1e300))
    throw_invalid_argument("reg must be between 1e-300 and 1e300; got %g", reg);
}

template <class T>
struct ProblemBatch {
  const bcsdk_transport& transport;
  const T *all_a, *all_b, *all_costs;
  T* plans;
  bcsdk_convergence* reports;

  size_t cell_count() const { return transport.rows * transport.columns; }
  const T* get_cost(size_t i) const {
    return all_costs + (transport.shared_cost ? 0 : i * cell_count());
  }

  // Writes the marginals of problem i, normalized to a sum of 1, and returns its mass.
  double load_marginals(size_t i, double* a, double* b) const {
    const double mass = normalize_masses("a", all_a + (transport.shared_a ? 0 : i * transport.rows),
                                         transport.rows, a);
    const double b_mass = normalize_masses(
        "b", all_b + (transport.shared_b ? 0 : i * transport.columns), transport.columns, b);
    if (std::abs(mass - b_mass) > kMassTolerance * mass) {
      throw_invalid_argument(
          "a and b must have the same sum; got %.9g and %.9g in problem %zu. Normalize them", mass,
          b_mass, i);
    }
    return mass;
  }

  static double normalize_masses(const char* name, const T* masses, size_t bin_count,
                                 double* fractions) {
    double total = 0;
    for (size_t i = 0; i < bin_count; ++i) {
      if (!(masses[i] >= 0))
        throw_invalid_argument("%s must contain non-negative masses; got %g", name,
                               double{masses[i]});
      total += masses[i];
    }
    if (!std::isfinite(static_cast<T>(total)))
      throw_invalid_argument("%s must have a finite sum; got %g", name, total);
    for (size_t i = 0; i < bin_count; ++i) fractions[i] = total > 0 ? masses[i] / total : 0;
    return total;
  }
};

template <class T>
void solve_iteratively(const ProblemBatch<T>& batch, size_t begin, size_t end, int thread_count) {
  const bcsdk_transport& transport = batch.transport;
  const auto pad_length = [](size_t n) {
    return (n + kTransportPadding - 1) / kTransportPadding * kTransportPadding;
  };
  const size_t padded_rows = pad_length(transport.rows),
               padded_columns = pad_length(transport.columns);
  const size_t band_count = std::max<size_t>(
      1, std::min({batch.cell_count() / kCellsPerBand, transport.rows / 16, kMaxBands}));
  std::vector<double> storage(
      (1 + kRowArrayCount) * padded_rows +
      (1 + kColumnArrayCount + kBandArrayCount * band_count) * padded_columns + kTransportPadding);
  void* aligned = storage.data();
  size_t available_bytes = storage.size() * sizeof(double);
  double* const a = static_cast<double*>(std::align(64, 0, aligned, available_bytes));
  double* const b = a + padded_rows;
  for (size_t i = begin; i < end; ++i) {
    const double mass = batch.load_marginals(i, a, b);
    const TransportJob<T> job{&transport,
                              padded_rows,
                              padded_columns,
                              a,
                              b,
                              mass,
                              batch.get_cost(i),
                              batch.plans + i * batch.cell_count(),
                              b + padded_columns,
                              band_count,
                              thread_count};
    require(dispatch_isa([&](auto isa) { return solve_transport<isa>(job, batch.reports[i]); }),
            kNonFiniteCostMessage);
  }
}

template <class T>
void solve_in_closed_form(const ProblemBatch<T>& batch, size_t begin, size_t end) {
  constexpr size_t kBlockProblems = 128;
  double a[kBlockProblems][2], b[kBlockProblems][2], p[kBlockProblems], q[kBlockProblems],
      gap[kBlockProblems], mass[kBlockProblems], unit_plans[kBlockProblems * 4];
  for (size_t first_problem = begin; first_problem < end; first_problem += kBlockProblems) {
    const size_t problem_count = std::min(kBlockProblems, end - first_problem);
    for (size_t i = 0; i < problem_count; ++i) {
      mass[i] = batch.load_marginals(first_problem + i, a[i], b[i]);
      p[i] = a[i][1];
      q[i] = b[i][1];
      const T* cost = batch.get_cost(first_problem + i);
      const double difference = (double{cost[1]} - cost[0]) + (double{cost[2]} - cost[3]);
      require(std::isfinite(difference), kNonFiniteCostMessage);
      gap[i] = difference / batch.transport.reg;
    }
    dispatch_isa([&](auto isa) { solve_pairs<isa>(p, q, gap, problem_count, unit_plans); });
    for (size_t i = 0; i < problem_count; ++i) {
      T* plan = batch.plans + (first_problem + i) * 4;
      for (size_t cell = 0; cell < 4; ++cell)
        plan[cell] = static_cast<T>(unit_plans[i * 4 + cell] * mass[i]);
      double error = 0;
      for (size_t k = 0; k < 2; ++k) {
        error += std::abs(double{plan[2 * k]} + plan[2 * k + 1] - a[i][k] * mass[i]) +
                 std::abs(double{plan[k]} + plan[k + 2] - b[i][k] * mass[i]);
      }
      if (error > 0) error /= mass[i];
      batch.reports[first_problem + i] = {error, 0, error <= batch.transport.tolerance};
    }
  }
}

template <class T>
bcsdk_status solve_problems(const bcsdk_transport* transport, const T* a, const T* b, const T* cost,
                            T* plans, bcsdk_convergence* reports, int thread_count) {
  return translate_exceptions([&] {
    require(transport && (transport->problems == 0 || (a && b && cost && plans && reports)),
            "transport, a, b, cost, plans and reports must not be null");
    require(transport->rows >= 1 && transport->columns >= 1,
            "a and b must each have at least 1 bin; got %zu and %zu", transport->rows,
            transport->columns);
    validate_reg(transport->reg);
    if (!(transport->tolerance > 0))
      throw_invalid_argument("tolerance must be above 0; got %g", transport->tolerance);
    require(transport->max_iterations >= 1, "max_iterations must be at least 1; got %lld",
            static_cast<long long>(transport->max_iterations));
    if (transport->problems == 0) return;
    const ProblemBatch<T> batch{*transport, a, b, cost, plans, reports};
    const int threads_per_problem =
        static_cast<int>(std::max(thread_count, 1) / transport->problems);
    parallel_for(transport->problems, kCellsPerThread / batch.cell_count(), thread_count,
                 [&](size_t begin, size_t end) {
                   if (transport->rows == 2 && transport->columns == 2)
                     return solve_in_closed_form(batch, begin, end);
                   solve_iteratively(batch, begin, end, threads_per_problem);
                 });
  });
}

template <class T>
bcsdk_status fuse_by_transport(const bcsdk_pair_fusion* fusion, const T* p, const T* q,
                               size_t case_count, T* fused, T* plans, int thread_count) {
  return translate_exceptions([&] {
    require(fusion && (case_count == 0 || (p && q)), "fusion, p and q must not be null");
    validate_reg(fusion->reg);
    if (!(1 >= fusion->up && fusion->up >= fusion->down && fusion->down >= 0)) {
      throw_invalid_argument("up and down must satisfy 1 >= up >= down >= 0; got up=%g and down=%g",
                             fusion->up, fusion->down);
    }
    if (!(fusion->blend >= 0 && fusion->blend <= 1))
      throw_invalid_argument("blend must be in [0, 1]; got %g", fusion->blend);
    for (const double cost : {fusion->false_negative, fusion->false_positive}) {
      if (!(cost >= 0 && cost <= 1e30))
        throw_invalid_argument(
            "false_negative and false_positive must be between 0 and 1e30; got %g", cost);
    }
    parallel_for(case_count, kPairsPerThread, thread_count, [&](size_t begin, size_t end) {
      const bool is_valid = dispatch_isa([&](auto isa) {
        return fuse_pairs<isa>(*fusion, p + begin, q + begin, end - begin,
                               fused ? fused + begin : nullptr,
                               plans ? plans + 4 * begin : nullptr);
      });
      if (is_valid) return;
      validate_probabilities("p", p + begin, end - begin);
      validate_probabilities("q", q + begin, end - begin);
    });
  });
}

}  // namespace

void for_each_band(size_t band_count, int thread_count, void (*callback)(const void*, size_t),
                   const void* context) {
  parallel_for(band_count, 1, thread_count, [&](size_t begin, size_t end) {
    for (size_t band = begin; band < end; ++band) callback(context, band);
  });
}

}  // namespace bcsdk

bcsdk_status bcsdk_sinkhorn_f32(const bcsdk_transport* transport, const float* a, const float* b,
                                const float* cost, float* plans, bcsdk_convergence* reports,
                                int threads) {
  return bcsdk::solve_problems(transport, a, b, cost, plans, reports, threads);
}

bcsdk_status bcsdk_sinkhorn_f64(const bcsdk_transport* transport, const double* a, const double* b,
                                const double* cost, double* plans, bcsdk_convergence* reports,
                                int threads) {
  return bcsdk::solve_problems(transport, a, b, cost, plans, reports, threads);
}

bcsdk_status bcsdk_sinkhorn_fusion_f32(const bcsdk_pair_fusion* fusion, const float* p,
                                       const float* q, size_t cases, float* fused, float* plans,
                                       int threads) {
  return bcsdk::fuse_by_transport(fusion, p, q, cases, fused, plans, threads);
}

bcsdk_status bcsdk_sinkhorn_fusion_f64(const bcsdk_pair_fusion* fusion, const double* p,
                                       const double* q, size_t cases, double* fused, double* plans,
                                       int threads) {
  return bcsdk::fuse_by_transport(fusion, p, q, cases, fused, plans, threads);
}
