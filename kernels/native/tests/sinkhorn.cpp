#include "bcsdk/sinkhorn.h"

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "check.hpp"

// Buffers have their exact sizes, so that the sanitizers detect any out-of-bounds access.
template <class T, class Solve>
void test_solver(Solve solve, size_t problem_count, size_t row_count, size_t column_count,
                 double reg) {
  std::mt19937 generator(row_count);
  std::vector<T> a(row_count, T(1) / row_count), b(column_count, T(1) / column_count);
  std::vector<T> cost(problem_count * row_count * column_count), plans(cost.size());
  for (T& value : cost) value = T(generator() % 1000) / 1000;
  if (column_count > 2) {
    b[0] += b[1];
    b[1] = 0;
  }
  std::vector<bcsdk_convergence> reports(problem_count);
  const bcsdk_transport transport{problem_count, row_count, column_count, true, true,
                                  false,         reg,       1e-5,         20000};
  const auto run_solver = [&] {
    return solve(&transport, a.data(), b.data(), cost.data(), plans.data(), reports.data(), 2);
  };
  CHECK(run_solver() == BCSDK_OK);
  for (const bcsdk_convergence& report : reports) CHECK(report.converged);
  CHECK(std::abs(std::accumulate(plans.begin(), plans.end(), 0.0) / problem_count - 1) < 1e-5);
  cost.back() = NAN;
  CHECK(run_solver() == BCSDK_INVALID_ARGUMENT);
}

template <class T, class Fuse>
void test_fusion(Fuse fuse_pairs, size_t case_count) {
  std::vector<T> p(case_count, T(0.2)), q(case_count, T(0.8)), fused(case_count),
      plans(4 * case_count);
  const bcsdk_pair_fusion fusion{0.15, 0.1, false, 1.8, 1.2, 0.5, 0.2};
  CHECK(fuse_pairs(&fusion, p.data(), q.data(), case_count, fused.data(), plans.data(), 2) ==
        BCSDK_OK);
  for (size_t i = 0; i < case_count; ++i) {
    CHECK(std::abs(fused[i] - 0.5) < 2e-5 && std::abs(plans[4 * i + 1] - 0.6) < 2e-5);
  }
  q.back() = -1;
  CHECK(fuse_pairs(&fusion, p.data(), q.data(), case_count, nullptr, nullptr, 2) ==
        BCSDK_INVALID_ARGUMENT);
}

int main() {
  for_each_isa([] {
    for (size_t column_count = 1; column_count <= 35; ++column_count) {
      for (const size_t row_count : {1, 2, 5, 17}) {
        test_solver<float>(bcsdk_sinkhorn_f32, 2, row_count, column_count, 1e-3);
        test_solver<double>(bcsdk_sinkhorn_f64, 2, row_count, column_count, 1e-3);
      }
    }
    test_solver<float>(bcsdk_sinkhorn_f32, 261, 2, 2, 0.1);
    test_solver<double>(bcsdk_sinkhorn_f64, 1, 131, 515, 0.1);
    for (size_t case_count = 1; case_count <= 275; ++case_count) {
      test_fusion<float>(bcsdk_sinkhorn_fusion_f32, case_count);
      test_fusion<double>(bcsdk_sinkhorn_fusion_f64, case_count);
    }
  });
  test_solver<float>(bcsdk_sinkhorn_f32, 1, 1501, 1403, 0.1);
  test_fusion<float>(bcsdk_sinkhorn_fusion_f32, 300'001);
}
