#pragma once

#include <stddef.h>

#include "src/isa.hpp"

namespace bcsdk {

// The number of row pointers that fit in registers.
constexpr int kMaxTerms = 8;

// Row i of a batch that starts at image row y is rows[(y & row_mask) + i] + shift.
template <class T>
struct RowSource {
  T* const* rows;
  ptrdiff_t row_mask;  // -1 for rows of an image; 0 for scratch rows that every batch reuses
  ptrdiff_t shift;
};

// One pass: `result` is the elementwise minimum or maximum of `terms`.
template <class T>
struct RowPass {
  RowSource<T> result;
  RowSource<T> terms[kMaxTerms];
  int term_count;
  size_t length;
};

template <Isa, class T>
struct MorphologyKernels {
  static void run_passes(const RowPass<T>* passes, size_t pass_count, bool is_max, ptrdiff_t y,
                         size_t row_count);
  // Integer subtraction saturates at zero. `result` may alias either operand.
  static void subtract_rows(const T* minuend, const T* subtrahend, size_t length, T* result);
  static bool are_all_finite(const T* values, size_t length);
};

}  // namespace bcsdk
