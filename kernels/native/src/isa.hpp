// Dispatch from portable code to the kernel build for the active instruction set.
//
// A kernel is a function template over Isa. It is declared in a header, defined in simd/ and
// instantiated there for kIsa only. A caller dispatches once per request:
//
//   dispatch_isa([&](auto isa) { resize_row<isa>(...); });
#pragma once

#include <type_traits>

namespace bcsdk {

enum class Isa { baseline, avx2, avx512, neon };

template <Isa I>
using IsaTag = std::integral_constant<Isa, I>;

Isa get_active_isa();

template <class F>
auto dispatch_isa(F&& callback) {
#if defined(__aarch64__)
  return callback(IsaTag<Isa::neon>{});
#else
#if defined(__x86_64__)
  const Isa isa = get_active_isa();
  if (isa == Isa::avx512) return callback(IsaTag<Isa::avx512>{});
  if (isa == Isa::avx2) return callback(IsaTag<Isa::avx2>{});
#endif
  return callback(IsaTag<Isa::baseline>{});
#endif
}

}  // namespace bcsdk
