#include "src/morphology.hpp"

#include "simd/math.hpp"

namespace bcsdk {
namespace {

template <class T>
constexpr bool kIsFloat = sizeof(T) == sizeof(float);

template <class T, bool kIsMax, int kTermCount, size_t kLaneCount>
inline void store_extremum(const T* const (&terms)[kTermCount], size_t x, T* result) {
  Vec<T, kLaneCount> extremum = load<T, kLaneCount>(terms[0] + x);
#pragma GCC unroll 8
  for (int i = 1; i < kTermCount; ++i) {
    const Vec<T, kLaneCount> other = load<T, kLaneCount>(terms[i] + x);
    extremum = kIsMax ? max(extremum, other) : min(extremum, other);
  }
  store(result + x, extremum);
}

// The first and last vectors overlap the adjacent ones. That is safe even when the result aliases a
// term, because min and max are idempotent.
template <class T, bool kIsMax, int kTermCount, size_t kLaneCount = kLanes<T>>
void run_pass(const RowPass<T>& pass, ptrdiff_t y, size_t row_count) {
  const size_t length = pass.length;
  if constexpr (kLaneCount > 1) {
    constexpr size_t kNarrowerLaneCount = kLaneCount * sizeof(T) > 16 ? 16 / sizeof(T) : 1;
    if (length < kLaneCount)
      return run_pass<T, kIsMax, kTermCount, kNarrowerLaneCount>(pass, y, row_count);
  }
  // Local copies, because each byte store could alias `pass` and force a reload.
  T* const* row_pointers[kTermCount + 1];
  ptrdiff_t shifts[kTermCount + 1];
#pragma GCC unroll 9
  for (int i = 0; i <= kTermCount; ++i) {
    const RowSource<T>& source = i < kTermCount ? pass.terms[i] : pass.result;
    row_pointers[i] = source.rows + (y & source.row_mask);
    shifts[i] = source.shift;
  }
  for (size_t row = 0; row < row_count; ++row) {
    const T* terms[kTermCount];
#pragma GCC unroll 8
    for (int i = 0; i < kTermCount; ++i) terms[i] = row_pointers[i][row] + shifts[i];
    T* result = row_pointers[kTermCount][row] + shifts[kTermCount];
    // A store that straddles two cache lines costs more than a load that does.
    size_t x = -reinterpret_cast<uintptr_t>(result) / sizeof(T) % kLaneCount;
    if (x) store_extremum<T, kIsMax, kTermCount, kLaneCount>(terms, 0, result);
    for (; x + 2 * kLaneCount <= length; x += 2 * kLaneCount) {
      store_extremum<T, kIsMax, kTermCount, kLaneCount>(terms, x, result);
      store_extremum<T, kIsMax, kTermCount, kLaneCount>(terms, x + kLaneCount, result);
    }
    if (x + kLaneCount < length)
      store_extremum<T, kIsMax, kTermCount, kLaneCount>(terms, x, result);
    if (x < length)
      store_extremum<T, kIsMax, kTermCount, kLaneCount>(terms, length - kLaneCount, result);
  }
}

template <class T, bool kIsMax>
void run_pass_list(const RowPass<T>* passes, size_t pass_count, ptrdiff_t y, size_t row_count) {
  static constexpr void (*kPassByTermCount[kMaxTerms])(const RowPass<T>&, ptrdiff_t, size_t) = {
      run_pass<T, kIsMax, 1>, run_pass<T, kIsMax, 2>, run_pass<T, kIsMax, 3>,
      run_pass<T, kIsMax, 4>, run_pass<T, kIsMax, 5>, run_pass<T, kIsMax, 6>,
      run_pass<T, kIsMax, 7>, run_pass<T, kIsMax, 8>};
  for (size_t i = 0; i < pass_count; ++i)
    kPassByTermCount[passes[i].term_count - 1](passes[i], y, row_count);
}

template <class T, class V>
inline V subtract_values(V minuend, V subtrahend) {
  return (kIsFloat<T> ? minuend : max(minuend, subtrahend)) - subtrahend;
}

}  // namespace

template <Isa I, class T>
void MorphologyKernels<I, T>::run_passes(const RowPass<T>* passes, size_t pass_count, bool is_max,
                                         ptrdiff_t y, size_t row_count) {
  (is_max ? run_pass_list<T, true> : run_pass_list<T, false>)(passes, pass_count, y, row_count);
}

template <Isa I, class T>
void MorphologyKernels<I, T>::subtract_rows(const T* minuend, const T* subtrahend, size_t length,
                                            T* result) {
  size_t x = 0;
  for (; x + kLanes<T> <= length; x += kLanes<T>)
    store(result + x, subtract_values<T>(load(minuend + x), load(subtrahend + x)));
  for (; x < length; ++x) result[x] = subtract_values<T>(minuend[x], subtrahend[x]);
}

template <Isa I, class T>
bool MorphologyKernels<I, T>::are_all_finite([[maybe_unused]] const T* values,
                                             [[maybe_unused]] size_t length) {
  if constexpr (kIsFloat<T>) {
    // x - x is zero, with no bit set, unless x is NaN or infinite.
    const auto get_nonfinite_bits = [&](size_t x) {
      return (Vec<int32_t>)(load(values + x) - load(values + x));
    };
    constexpr size_t kLaneCount = kLanes<T>;
    Vec<int32_t> nonfinite_bits{};
    size_t x = 0;
    for (; x + 4 * kLaneCount <= length; x += 4 * kLaneCount)
      nonfinite_bits |=
          (get_nonfinite_bits(x) | get_nonfinite_bits(x + kLaneCount)) |
          (get_nonfinite_bits(x + 2 * kLaneCount) | get_nonfinite_bits(x + 3 * kLaneCount));
    for (; x + kLaneCount <= length; x += kLaneCount) nonfinite_bits |= get_nonfinite_bits(x);
    for (; x < length; ++x) nonfinite_bits[0] |= !__builtin_isfinite(values[x]);
    return !has_any_lane(nonfinite_bits);
  }
  return true;
}

template struct MorphologyKernels<kIsa, uint8_t>;
template struct MorphologyKernels<kIsa, uint16_t>;
template struct MorphologyKernels<kIsa, float>;

}  // namespace bcsdk
