// Vector types and thin wrappers for the network's kernels.
#pragma once

#include "simd/math.hpp"
#include "simd/tail.hpp"
#include "src/network/task.hpp"

#define BCSDK_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#if defined(__SANITIZE_ADDRESS__)  // instrumenting the unrolled loops would take minutes
#define BCSDK_UNROLL
#else
#define BCSDK_UNROLL _Pragma("GCC unroll 32")
#endif

namespace bcsdk::network {
namespace {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
constexpr size_t kFloatLanes = kLanes<float>;

// Stops the compiler from folding a load into each instruction that uses the value.
template <class V>
BCSDK_INLINE void pin_to_register(V& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

// Returns the sum of the products of the two int16 in each lane of `a` and `b`.
BCSDK_INLINE Words multiply_pairs(Words a, Words b) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  Words products;
  asm volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(a), "x"(b));
  return products;
#elif defined(__x86_64__)
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  using Signed = Vec<int32_t>;
  return Words((Signed(a << 16) >> 16) * (Signed(b << 16) >> 16)) +
         Words((Signed(a) >> 16) * (Signed(b) >> 16));
#endif
}

// The same with `b` in memory. The compiler would load it into a register if it is used twice.
BCSDK_INLINE Words multiply_pairs(Words a, const float* b) {
#if defined(__AVX2__)
  Words products;
  asm volatile("vpmaddwd %2, %1, %0"
               : "=x"(products)
               : "x"(a), "m"(*reinterpret_cast<const float (*)[kFloatLanes]>(b)));
  return products;
#else
  return multiply_pairs(a, Words(load(b)));
#endif
}

// As `sums += multiply_pairs(a, b)`. The compiler would reorder such additions, and spill.
template <class B>
BCSDK_INLINE void add_pair_products(Words& sums, Words a, B b) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(multiply_pairs(a, b)));
#else
  sums += multiply_pairs(a, b);
#endif
}

// The same for words that are floats.
BCSDK_INLINE void add_float_products(Words& sums, Words a, Words b) {
#if defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  sums = Words(Floats(a) * Floats(b) + Floats(sums));
#endif
}

BCSDK_INLINE void add_float_products(Words& sums, Words a, const float* b) {
#if defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0"
               : "+v"(sums)
               : "v"(a), "m"(*reinterpret_cast<const float (*)[kFloatLanes]>(b)));
#else
  add_float_products(sums, a, Words(load(b)));
#endif
}

// Takes the cache line from any other core that has it. Haswell ignores this instruction.
BCSDK_INLINE void prefetch_for_write(const float* address) {
#if defined(__AVX2__)
  asm volatile("prefetchw %a0" : : "p"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// Copies a word to all lanes without interpreting it as a float.
BCSDK_INLINE Words splat_word(const float* source) {
  uint32_t word;
  __builtin_memcpy(&word, source, sizeof word);
  return word + Words{};
}

// Returns the low 16 bits of each lane of `low`, below those of `high`.
BCSDK_INLINE Words join_halves(Words low, Words high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_blend_epi16(__m256i(low), __m256i(high << 16), 0xaa));
#else
  return (low & 0xffff) | high << 16;
#endif
}

// Returns 1 / x to 12 bits or more.
BCSDK_INLINE Floats estimate_reciprocal(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_rcp14_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_rcp_ps(x);
#else
  return 1 / x;
#endif
}

// Both return NaN if `x` is NaN.
BCSDK_INLINE Floats raise_to(Floats x, Floats minimum) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, minimum, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(minimum, x);
#else
  return max(minimum, x);
#endif
}

BCSDK_INLINE Floats lower_to(Floats x, Floats maximum) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, maximum, x);
#elif defined(__AVX2__)
  return _mm256_min_ps(maximum, x);
#else
  return min(maximum, x);
#endif
}

[[maybe_unused]] __attribute__((noinline)) void store_strided(float* destination, size_t stride,
                                                              size_t count, Floats value) {
  for (size_t lane = 0; lane < count; ++lane) destination[lane * stride] = value[lane];
}

// Stores the first `count` lanes, or all if there are fewer.
BCSDK_INLINE void store_prefix(float* destination, size_t count, Floats value) {
  if (__builtin_expect(count >= kFloatLanes, true)) return store(destination, value);
  if constexpr (kIsa == Isa::avx512) return store_partial(destination, count, value);
  // Unlike a call, this does not make the caller spill its registers.
  float lanes[kFloatLanes];
  store(lanes, value);
  for (size_t lane = 0; lane < count; ++lane) {
    *static_cast<volatile float*>(destination + lane) = lanes[lane];
  }
}

// Sets all lanes from index `count` on to `filler`.
BCSDK_INLINE Floats keep_prefix(Floats value, size_t count, float filler = 0) {
  constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices) < int32_t(count) ? value : splat(filler);
}

BCSDK_INLINE Floats normalize_vector(const InputTransform& transform, Floats x, size_t channel) {
  return raise_to(x * load(transform.scale + channel) + load(transform.shift + channel),
                  splat(transform.minimum));
}

BCSDK_INLINE Floats transform_vector(const InputTransform& transform, Floats x, size_t channel) {
  if (transform.shift) return normalize_vector(transform, x, channel);
  return transform.scale ? x * load(transform.scale + channel) : x;
}

}  // namespace
}  // namespace bcsdk::network
