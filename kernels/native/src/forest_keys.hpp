// Order-preserving unsigned integer keys for feature values. An integer comparison sets the carry
// flag, so a traversal step needs no branch.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "src/forest_model.hpp"

namespace bcsdk::forest {

// Real is the precision in which the source library compares.
template <class Real>
using Key = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// No value maps to the minimum or maximum key, so both are available for missing values.
template <class Real>
inline Key<Real> compute_key(Real value) {
  value += 0;  // -0 becomes +0
  std::make_signed_t<Key<Real>> bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits ^ (bits >> (8 * sizeof bits - 1) | std::numeric_limits<decltype(bits)>::min());
}

// Returns the largest Real that goes to the left child.
template <class Real>
inline Real get_threshold(const Node& node) {
  const Real nearest = static_cast<Real>(node.threshold);
  return nearest > node.threshold ? std::nextafter(nearest, Real{-INFINITY}) : nearest;
}

constexpr uint32_t kNoCategory = 1 << 24;  // not a member of any set
constexpr uint32_t kMissingCategory = kNoCategory + 1;

template <class Real>
inline uint32_t compute_category(Real value, CategoryRounding rounding) {
  if (std::isnan(value)) return kMissingCategory;
  const bool too_low = rounding == CategoryRounding::toward_zero ? value <= -1 : value < 0;
  if (too_low || value >= kNoCategory) return kNoCategory;
  const auto category = static_cast<int32_t>(value);
  return rounding == CategoryRounding::none && category != value ? kNoCategory : category;
}

}  // namespace bcsdk::forest
