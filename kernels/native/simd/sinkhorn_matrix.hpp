// The matrix passes of the transport solver.
//
// The Gibbs kernel K is stored in the plan's buffer and has its type. Vectors, and the potentials
// in K's exponent, are double, so float32 limits the plan's precision but not the regularization.
#pragma once

#include "simd/math.hpp"
#include "simd/tail.hpp"
#include "src/sinkhorn.hpp"

namespace bcsdk {
namespace {

using DoubleVector = Vec<double>;
constexpr size_t kDoubleLanes = kLanes<double>;
constexpr double kInfinity = __builtin_inf();

template <class T>
inline DoubleVector load_widened(const T* source, size_t lane_count) {
  if (__builtin_constant_p(lane_count) && lane_count == kDoubleLanes) {
    return __builtin_convertvector(load<T, kDoubleLanes>(source), DoubleVector);
  }
  T lanes[kLanes<T>];
  store(lanes, load_partial(source, lane_count));
  return __builtin_convertvector(load<T, kDoubleLanes>(lanes), DoubleVector);
}

template <class T>
inline void store_narrowed(T* destination, size_t lane_count, DoubleVector value) {
  const auto narrowed = __builtin_convertvector(value, Vec<T, kDoubleLanes>);
  if (__builtin_constant_p(lane_count) && lane_count == kDoubleLanes)
    return store(destination, narrowed);
  T lanes[kLanes<T>] = {};
  store(lanes, narrowed);
  store_partial(destination, lane_count, load(lanes));
}

template <class T>
class GibbsKernel {
 public:
  // Takes all row arrays, one column array and all band arrays from `workspace`, and advances it.
  GibbsKernel(const TransportJob<T>& job, double*& workspace)
      : job_(job),
        row_count_(job.transport->rows),
        column_count_(job.transport->columns),
        padded_columns_(job.padded_columns),
        row_sums_(workspace),
        weights_(row_sums_ + job.padded_rows),
        input_(reinterpret_cast<T*>(weights_ + job.padded_rows)),
        band_storage_(weights_ + job.padded_rows + padded_columns_) {
    workspace = band_storage_ + kBandArrayCount * job.band_count * padded_columns_;
    for (size_t i = row_count_; i < job.padded_rows; ++i) row_sums_[i] = 1;
  }

  // Sets K = exp((g - cost - f) / reg), where f makes each row's maximum 1, so that no row
  // underflows or overflows. g is -infinity for an empty bin. Returns the maximum spread of g -
  // cost in a row, which is not finite if a cost is not finite.
  double build(const double* g, double reg) {
    run_bands([&](Band band) { *band.scalar_result = build_band(band, g, 1 / reg); });
    double spread = 0;
    for (size_t i = 0; i < job_.band_count; ++i) {
      const double value = *get_band(i).scalar_result;
      spread = value < kInfinity ? max(spread, value) : kInfinity;
    }
    return spread;
  }

  // K' (a / s), where s = K v. The other passes reuse s.
  void compute_marginal(const double* v, double* output) {
    apply_kernel<false>(v, output, [this](size_t i, double sum) {
      row_sums_[i] = sum;
      return weights_[i] = job_.a[i] / sum;
    });
  }

  // K' (a / s^2 * K x)
  void compute_curvature(const double* x, double* output) {
    apply_kernel<false>(x, output,
                        [this](size_t i, double sum) { return weights_[i] / row_sums_[i] * sum; });
  }

  // (K * K)' (a / s^2)
  void compute_squares(const double* v, double* output) {
    apply_kernel<true>(
        v, output, [this](size_t i, double) { return __builtin_sqrt(job_.a[i]) / row_sums_[i]; });
  }

  // a . log(s)
  double compute_log_sum() const {
    DoubleVector total{};
    for (size_t i = 0; i < row_count_; i += kDoubleLanes)
      total += load(job_.a + i) * compute_positive_log(load(row_sums_ + i));
    return reduce_sum(total);
  }

  // Scales K into the plan, and returns the marginal error of the values as stored in T.
  double finalize_plan(const double* v, double* marginal) {
    run_bands([&](Band band) { *band.scalar_result = finish_band(band, v); });
    sum_bands(marginal);
    double error = 0;
    for (size_t i = 0; i < job_.band_count; ++i) error += *get_band(i).scalar_result;
    for (size_t j = 0; j < column_count_; ++j)
      error += __builtin_fabs(marginal[j] / job_.mass - job_.b[j]);
    return error;
  }

 private:
  // Two groups of four rows longer than this would not fit in the L1 cache.
  static constexpr size_t kLongRowBytes = 4096;
  // A float32 sum over more rows than this would lose the precision that the tolerance requires.
  static constexpr size_t kRowsPerFlush = 128;

  struct Band {
    size_t begin, end;
    double* totals;
    T* partial_totals;
    double* scalar_result;
  };

  Band get_band(size_t i) const {
    double* storage = band_storage_ + kBandArrayCount * i * padded_columns_;
    return {row_count_ * i / job_.band_count, row_count_ * (i + 1) / job_.band_count, storage,
            reinterpret_cast<T*>(storage + padded_columns_), storage + 2 * padded_columns_};
  }

  template <class F>
  void run_bands(F body) const {
    if (job_.band_count == 1) return body(get_band(0));
    const auto run_band = [&](size_t i) { body(get_band(i)); };
    const auto trampoline = [](const void* context, size_t i) {
      (*static_cast<decltype(&run_band)>(context))(i);
    };
    for_each_band(job_.band_count, job_.thread_count, trampoline, &run_band);
  }

  void sum_bands(double* output) const {
    for (size_t j = 0; j < padded_columns_; j += kDoubleLanes) {
      DoubleVector total{};
      for (size_t i = 0; i < job_.band_count; ++i)
        total += load(band_storage_ + kBandArrayCount * i * padded_columns_ + j);
      store(output + j, total);
    }
  }

  __attribute__((flatten)) double build_band(Band band, const double* g, double inverse_reg) const {
    const size_t column_count = column_count_;
    DoubleVector spread{}, nonfinite_flag{};
    T* pending = job_.plan + band.begin * column_count;
    for (size_t i = band.begin; i < band.end; ++i) {
      const T* cost = job_.cost + i * column_count;
      T* row = job_.plan + i * column_count;
      DoubleVector max_values = splat(-kInfinity), min_values = splat(kInfinity), sum{};
      for_each_vector<double>(column_count, [&](size_t j, size_t lane_count) {
        const DoubleVector c = load_widened(cost + j, lane_count), value = load(g + j) - c;
        sum += c;
        max_values = max(max_values, value);
        min_values = value > -kInfinity ? min(min_values, value) : min_values;
      });
      const double row_max = reduce_max(max_values);
      nonfinite_flag += sum * 0;
      spread = max(spread, row_max - min_values);
      for_each_vector<double>(column_count, [&](size_t j, size_t lane_count) {
        store_narrowed(row + j, lane_count,
                       (load(g + j) - load_widened(cost + j, lane_count) - row_max) * inverse_reg);
      });
      // Batching short rows fills whole vectors while the rows are still in cache.
      if (row + column_count - pending < 1024 && i + 1 < band.end) continue;
      for_each_vector<T>(row + column_count - pending, [&](size_t j, size_t lane_count) {
        store_partial(pending + j, lane_count, exp(load_partial(pending + j, lane_count)));
      });
      pending = row + column_count;
    }
    return reduce_max(spread) + reduce_sum(nonfinite_flag);
  }

  // output = K' w, or the sum of its squared terms, where w[i] = compute_weight(i, (K x)[i]).
  template <bool kSquareTerms, class F>
  void apply_kernel(const double* x, double* output, F compute_weight) {
    for (size_t j = 0; j < padded_columns_; j += kDoubleLanes)
      store_narrowed(input_ + j, kDoubleLanes, load(x + j));
    run_bands([&](Band band) {
      for (size_t j = 0; j < padded_columns_; j += kDoubleLanes)
        store(band.totals + j, DoubleVector{});
      for (size_t i = band.begin; i < band.end; i += kRowsPerFlush) {
        for (size_t j = 0; j < padded_columns_; j += kLanes<T>)
          store(band.partial_totals + j, Vec<T>{});
        const size_t end = min(i + kRowsPerFlush, band.end);
        if (column_count_ * sizeof(T) > kLongRowBytes) {
          apply_kernel_rows<kSquareTerms, 2>(i, end, band.partial_totals, compute_weight);
        } else {
          apply_kernel_rows<kSquareTerms, 4>(i, end, band.partial_totals, compute_weight);
        }
        for (size_t j = 0; j < padded_columns_; j += kDoubleLanes) {
          store(band.totals + j,
                load(band.totals + j) + load_widened(band.partial_totals + j, kDoubleLanes));
        }
      }
    });
    sum_bands(output);
  }

  // Computes both products in one read of K: one group of rows is accumulated from cache while the
  // next group is loaded from memory for its dot products.
  template <bool kSquareTerms, size_t kGroupRows, class F>
  __attribute__((flatten)) void apply_kernel_rows(size_t begin, size_t end, T* totals,
                                                  F compute_weight) const {
    const size_t column_count = column_count_;
    const T* const input = input_;
    const T *next_rows[kGroupRows], *previous_rows[kGroupRows];
    T weights[kGroupRows];
    Vec<T> dots[kGroupRows];
    const auto accumulate_dots = [&](size_t j, size_t lane_count) {
      for (size_t r = 0; r < kGroupRows; ++r)
        dots[r] += load_partial(next_rows[r] + j, lane_count) * load(input + j);
    };
    const auto accumulate_totals = [&](size_t j, size_t lane_count) {
      Vec<T> total = load(totals + j);
      for (size_t r = 0; r < kGroupRows; ++r) {
        const Vec<T> term = weights[r] * load_partial(previous_rows[r] + j, lane_count);
        total += kSquareTerms ? term * term : term;
      }
      store(totals + j, total);
    };
    for (size_t i = begin; i < end; i += kGroupRows) {
      for (size_t r = 0; r < kGroupRows; ++r) {
        next_rows[r] = job_.plan + min(i + r, end - 1) * column_count;
        dots[r] = Vec<T>{};
      }
      if (i == begin) {
        for_each_vector<T>(column_count, accumulate_dots);
      } else {
        for_each_vector<T>(column_count, [&](size_t j, size_t lane_count) {
          accumulate_dots(j, lane_count);
          accumulate_totals(j, lane_count);
        });
      }
#pragma GCC unroll 4
      for (size_t r = 0; r < kGroupRows; ++r) {
        previous_rows[r] = next_rows[r];
        weights[r] = i + r < end ? static_cast<T>(compute_weight(i + r, reduce_sum(dots[r]))) : 0;
      }
    }
    for_each_vector<T>(column_count, accumulate_totals);
  }

  __attribute__((flatten)) double finish_band(Band band, const double* v) const {
    for (size_t j = 0; j < padded_columns_; j += kDoubleLanes)
      store(band.totals + j, DoubleVector{});
    double error = 0;
    for (size_t i = band.begin; i < band.end; ++i) {
      T* row = job_.plan + i * column_count_;
      const double weight = weights_[i], mass = job_.mass;
      DoubleVector sum{};
      for_each_vector<double>(column_count_, [&](size_t j, size_t lane_count) {
        const DoubleVector exact = load_widened(row + j, lane_count) * load(v + j) * weight * mass;
        const DoubleVector stored = __builtin_convertvector(
            __builtin_convertvector(exact, Vec<T, kDoubleLanes>), DoubleVector);
        store_narrowed(row + j, lane_count, exact);
        store(band.totals + j, load(band.totals + j) + stored);
        sum += stored;
      });
      error += __builtin_fabs(reduce_sum(sum) / mass - job_.a[i]);
    }
    return error;
  }

  const TransportJob<T>& job_;
  const size_t row_count_, column_count_, padded_columns_;
  double* const row_sums_;
  double* const weights_;
  T* const input_;
  double* const band_storage_;
};

}  // namespace
}  // namespace bcsdk
