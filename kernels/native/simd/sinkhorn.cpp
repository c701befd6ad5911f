// Entropic optimal transport of any shape.
//
// The plan is diag(a / K v) K diag(v), so its row sums always equal a. The solver finds the scaling
// v = exp(x) for which the column sums c equal b. That x maximizes the concave function
//   b . x - a . log(K v).
//
// Three techniques keep it fast and stable where the standard iteration stalls or underflows:
//  - x is absorbed into the potential g, inside K's exponent, before v can overflow or underflow;
//  - a small regularization is approached in stages, each initialized from the previous ones;
//  - when a Sinkhorn step fails to halve the error, a damped Newton step follows it.
#include "src/sinkhorn.hpp"

#include "simd/sinkhorn_matrix.hpp"

namespace bcsdk {
namespace {

// The regularization of the first stage is at least the cost spread divided by this.
constexpr double kFirstStageRatio = 100;
constexpr double kStageRatio = 4;
// Initially, a Newton step changes no scaling by a factor of more than exp of this.
constexpr double kInitialStepLimit = 5;
// A stage fails after this many steps of maximum length.
constexpr int kMaxLongSteps = 20;
constexpr double kMinDamping = 0.1;
// Conjugate gradients stop at this fraction of the error.
constexpr double kForcingTerm = 0.2;
// After a solve with more passes than this, later solves spend one pass on a preconditioner.
constexpr size_t kPreconditionPasses = 12;

// Arithmetic on subnormal numbers is up to 100 times slower on x86. Threads inherit the setting.
#if defined(__x86_64__)
struct FlushToZero {
  const unsigned saved_csr = _mm_getcsr();
  FlushToZero() { _mm_setcsr(saved_csr | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_csr); }
};
#else
struct FlushToZero {};
#endif

// One value per column, indexed by vector.
struct ColumnArray {
  double* values;
  DoubleVector& operator[](size_t index) const {
    return reinterpret_cast<DoubleVector*>(values)[index];
  }
};

inline DoubleVector clip_magnitude(DoubleVector x, double limit) {
  return min(max(x, splat(-limit)), splat(limit));
}

template <class T>
class SinkhornSolver {
 public:
  SinkhornSolver(const TransportJob<T>& job, double* workspace)
      : job_(job),
        settings_(*job.transport),
        vector_count_(job.padded_columns / kDoubleLanes),
        kernel_(job, workspace),
        b_{const_cast<double*>(job.b)} {
    ColumnArray* const arrays[kColumnArrayCount - 1] = {&g_,
                                                        &previous_g_,
                                                        &x_,
                                                        &v_,
                                                        &c_,
                                                        &step_,
                                                        &residual_,
                                                        &direction_,
                                                        &product_,
                                                        &diagonal_,
                                                        &inverse_preconditioner_};
    for (ColumnArray* array : arrays) {
      array->values = workspace;
      workspace += job.padded_columns;
    }
  }

  bool solve(bcsdk_convergence& report) {
    for_each_column([&](size_t j) { g_[j] = x_[j] = DoubleVector{}; });
    const double spread = rebuild_kernel(settings_.reg);
    if (!(spread < kInfinity) && job_.mass > 0) return false;
    if (job_.mass == 0) return solve_empty(report);
    double reg = settings_.reg;
    while (reg * kFirstStageRatio < spread) reg *= kStageRatio;
    if (reg > settings_.reg) rebuild_kernel(reg);
    reg = solve_stages(reg, spread);
    const double error = kernel_.finalize_plan(v_.values, c_.values);
    report = {error, iterations_, reg == settings_.reg && error <= settings_.tolerance};
    return true;
  }

 private:
  static constexpr bool kIsFloat32 = sizeof(T) == sizeof(float);
  static constexpr double kEpsilon = FloatTraits<T>::kEpsilon;
  // Added to masses so that empty bins cause no division by zero.
  static constexpr double kNegligibleMass = kIsFloat32 ? 1e-15 : 1e-100;
  // The maximum |x| and the maximum step length. Together they must keep v^2 within the range of T.
  static constexpr double kAbsorbThreshold = kIsFloat32 ? 15 : 100,
                          kMaxStepLength = kIsFloat32 ? 10 : 50;

  template <class F>
  void for_each_column(F body) const {
    for (size_t j = 0; j < vector_count_; ++j) body(j);
  }

  template <class F>
  double sum_columns(F term) const {
    DoubleVector total{};
    for_each_column([&](size_t j) { total += term(j); });
    return reduce_sum(total);
  }

  bool is_budget_exhausted(int64_t reserved_iterations = 0) const {
    return iterations_ + reserved_iterations >= settings_.max_iterations;
  }

  bool solve_empty(bcsdk_convergence& report) const {
    report = {0, 0, true};
    for (size_t i = 0; i < settings_.rows * settings_.columns; ++i) {
      if (!__builtin_isfinite(job_.cost[i])) return false;
      job_.plan[i] = 0;
    }
    return true;
  }

  // Solves the stages in order. Returns the last regularization, which K and v correspond to.
  double solve_stages(double reg, double spread) {
    // Reserve part of the tolerance for rounding in the final scaling.
    const double tolerance = max(0.8 * settings_.tolerance, 4 * kEpsilon);
    // The error that a stage leaves costs more steps the smaller the final regularization is.
    double stage_tolerance = max(tolerance, 1e-2 * settings_.reg / reg);
    for (bool is_first_stage = true;; rebuild_kernel(reg)) {
      const bool is_last_stage = reg == settings_.reg;
      const bool is_solved = solve_stage(reg, is_last_stage ? tolerance : stage_tolerance);
      if (is_budget_exhausted() ||
          (is_solved && (is_last_stage || !prepare_next_stage(reg, is_first_stage))))
        return reg;
      is_first_stage = !is_solved;
      if (is_solved) {
        reg /= kStageRatio;
      } else {
        // Some low-mass bins are far from converged. They are closer at an earlier stage.
        absorb_scaling(reg);
        stage_tolerance = tolerance;
        if (reg < spread) reg *= kStageRatio;
      }
    }
  }

  double rebuild_kernel(double reg) {
    for_each_column([&](size_t j) { product_[j] = b_[j] > 0 ? g_[j] : splat(-kInfinity); });
    return kernel_.build(product_.values, reg);
  }

  // Absorbs x into g and subtracts the mean: a shift of g changes no plan, but loses precision.
  void absorb_scaling(double reg) {
    const double mean = sum_columns([&](size_t j) { return b_[j] * (g_[j] += reg * x_[j]); });
    for_each_column([&](size_t j) {
      g_[j] -= mean;
      x_[j] = DoubleVector{};
    });
  }

  // The potential is nearly linear in a small regularization, so two stages extrapolate the third.
  // Returns false if double cannot resolve the potential at the next regularization.
  bool prepare_next_stage(double reg, bool is_first_stage) {
    const double potential_magnitude = sum_columns([&](size_t j) { return b_[j] * abs(g_[j]); });
    if (reg < 1e-14 * potential_magnitude) return false;
    absorb_scaling(reg);
    for_each_column([&](size_t j) {
      const DoubleVector solved_g = g_[j];
      if (!is_first_stage) g_[j] += (solved_g - previous_g_[j]) / kStageRatio;
      previous_g_[j] = solved_g;
    });
    return true;
  }

  // Recomputes v, c and the error from x.
  void update_marginal() {
    ++iterations_;
    for_each_column([&](size_t j) { v_[j] = exp(x_[j]); });
    kernel_.compute_marginal(v_.values, c_.values);
    error_ = sum_columns([&](size_t j) { return abs(b_[j] - (c_[j] *= v_[j])); });
  }

  bool solve_stage(double reg, double tolerance) {
    update_marginal();
    damping_ = kMinDamping;
    step_limit_ = kInitialStepLimit;
    long_step_count_ = 0;
    // Take at least one step, or bins with less mass than the tolerance would never converge.
    for (bool is_stalled = false; !is_budget_exhausted() && long_step_count_ < kMaxLongSteps;) {
      DoubleVector max_scaling{};
      for_each_column([&](size_t j) { max_scaling = max(max_scaling, abs(x_[j])); });
      if (reduce_max(max_scaling) > kAbsorbThreshold) {
        absorb_scaling(reg);
        rebuild_kernel(reg);
        update_marginal();
        continue;
      }
      const double previous_error = error_;
      if (is_stalled && !is_budget_exhausted(3)) {
        take_newton_step(tolerance);
        is_stalled = false;
      } else {
        for_each_column([&](size_t j) {
          x_[j] += clip_magnitude(
              compute_positive_log((b_[j] + kNegligibleMass) / (c_[j] + kNegligibleMass)),
              kMaxStepLength);
        });
        update_marginal();
        is_stalled = error_ > 0.5 * previous_error;
      }
      if (error_ <= tolerance) return true;
    }
    return false;
  }

  void take_newton_step(double tolerance) {
    find_direction(max(kForcingTerm * error_, 0.5 * tolerance));
    const auto compute_objective = [&] {
      return sum_columns([&](size_t j) { return b_[j] * x_[j]; }) - kernel_.compute_log_sum();
    };
    const auto compute_slope = [&] {
      return sum_columns([&](size_t j) { return (b_[j] - c_[j]) * step_[j]; });
    };
    const double start_objective = compute_objective(), start_slope = compute_slope(),
                 noise = 50 * kEpsilon;
    double applied_length = 0, length = 1;
    for (int trial = 0; trial < 8 && !is_budget_exhausted(); ++trial, length *= 0.3) {
      for_each_column([&](size_t j) { x_[j] += (length - applied_length) * step_[j]; });
      applied_length = length;
      update_marginal();
      // Near the optimum the gain is below rounding error, and only the slopes show an overshoot.
      const double gain = compute_objective() - start_objective;
      if (gain > noise || (gain > -noise && compute_slope() > -start_slope)) break;
    }
    damping_ = applied_length < 1 ? min(4 * damping_, 1e6) : max(damping_ / 2, kMinDamping);
    // If the slope stays steep, the optimum is far away, so raise the step limit.
    step_limit_ = applied_length == 1 && compute_slope() > 0.5 * start_slope
                      ? min(2 * step_limit_, kMaxStepLength)
                      : kInitialStepLimit;
    long_step_count_ += step_limit_ == kMaxStepLength;
  }

  // Solves (Hessian + damping) step = b - c by conjugate gradients, one pass over K per product.
  void find_direction(double tolerance) {
    const double damping = damping_ * error_ + 8 * kEpsilon;
    const auto get_mass = [&](size_t j) { return max(b_[j], c_[j]) + kNegligibleMass; };
    // No step changes the sum of c, so remove its rounding error from the right-hand side.
    const double excess =
        sum_columns([&](size_t j) { return b_[j] - c_[j]; }) / sum_columns(get_mass);
    if (needs_preconditioner_) {
      ++iterations_;
      kernel_.compute_squares(v_.values, product_.values);
    }
    double residual_dot = sum_columns([&](size_t j) {
      diagonal_[j] = c_[j] + damping * get_mass(j);
      inverse_preconditioner_[j] =
          1 / (needs_preconditioner_
                   ? max(diagonal_[j] - v_[j] * v_[j] * product_[j], DoubleVector{}) +
                         1e-3 * get_mass(j)
                   : get_mass(j));
      step_[j] = DoubleVector{};
      residual_[j] = b_[j] - c_[j] - excess * get_mass(j);
      direction_[j] = residual_[j] * inverse_preconditioner_[j];
      return residual_[j] * direction_[j];
    });
    for (size_t pass = 0; pass < 4 * settings_.columns && !is_budget_exhausted(1); ++pass) {
      ++iterations_;
      needs_preconditioner_ |= pass >= kPreconditionPasses;
      for_each_column([&](size_t j) { product_[j] = v_[j] * direction_[j]; });
      kernel_.compute_curvature(product_.values, product_.values);
      const double curvature = sum_columns([&](size_t j) {
        product_[j] = diagonal_[j] * direction_[j] - v_[j] * product_[j];
        return direction_[j] * product_[j];
      });
      if (!(curvature > 0 && curvature < kInfinity)) break;
      const double length = residual_dot / curvature;
      const double residual_norm = sum_columns([&](size_t j) {
        step_[j] += length * direction_[j];
        return abs(residual_[j] -= length * product_[j]);
      });
      if (residual_norm < tolerance) break;
      const double next_residual_dot = sum_columns(
          [&](size_t j) { return residual_[j] * residual_[j] * inverse_preconditioner_[j]; });
      const double beta = next_residual_dot / residual_dot;
      for_each_column([&](size_t j) {
        direction_[j] = residual_[j] * inverse_preconditioner_[j] + beta * direction_[j];
      });
      residual_dot = next_residual_dot;
    }
    for_each_column([&](size_t j) {
      step_[j] = b_[j] > 0 ? clip_magnitude(step_[j], step_limit_) : DoubleVector{};
    });
  }

  const TransportJob<T>& job_;
  const bcsdk_transport& settings_;
  const size_t vector_count_;
  GibbsKernel<T> kernel_;
  const ColumnArray b_;
  ColumnArray g_, previous_g_, x_, v_, c_;
  ColumnArray step_, residual_, direction_, product_, diagonal_, inverse_preconditioner_;
  double error_ = 0, damping_ = kMinDamping, step_limit_ = kInitialStepLimit;
  int64_t iterations_ = 0;
  int long_step_count_ = 0;
  bool needs_preconditioner_ = false;
};

}  // namespace

template <Isa I, class T>
bool solve_transport(const TransportJob<T>& job, bcsdk_convergence& report) {
  [[maybe_unused]] const FlushToZero flush{};
  return SinkhornSolver<T>(job, job.workspace).solve(report);
}

template bool solve_transport<kIsa>(const TransportJob<float>&, bcsdk_convergence&);
template bool solve_transport<kIsa>(const TransportJob<double>&, bcsdk_convergence&);

}  // namespace bcsdk
