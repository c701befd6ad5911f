// Vector types with the width of the target instruction set.
//
// Everything in simd/ except the kernel entry points must have internal linkage and must use no STL
// template. The linker keeps one copy of each inline function; if that is the AVX-512 copy, older
// CPUs crash with an illegal instruction.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk {
namespace {

constexpr Isa kIsa = Isa::BCSDK_TARGET;
constexpr size_t kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;

template <class T>
constexpr size_t kLanes = kVectorBytes / sizeof(T);

template <class T, size_t N>
struct VectorType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, size_t N = kLanes<T>>
using Vec = typename VectorType<T, N>::type;

// Loads and stores need no alignment.
template <class T, size_t N = kLanes<T>>
inline Vec<T, N> load(const T* source) {
  Vec<T, N> value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T, class V>
inline void store(T* destination, V value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

template <class T, size_t N = kLanes<T>>
inline Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};
}

// min and max accept scalars and vectors.
template <class V>
inline V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
inline V max(V a, V b) {
  return a > b ? a : b;
}

}  // namespace
}  // namespace bcsdk
