// The native tests run each kernel under the sanitizers, without Python.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "bcsdk/runtime.h"

#define CHECK(condition)                                                                    \
  do {                                                                                      \
    if (!(condition)) {                                                                     \
      std::printf("%s:%d: %s failed on %s\n", __FILE__, __LINE__, #condition, bcsdk_isa()); \
      std::exit(1);                                                                         \
    }                                                                                       \
  } while (0)

template <class F>
void for_each_isa(F&& test) {
  for (size_t i = 0; bcsdk_supported_isa(i); ++i) {
    CHECK(bcsdk_set_isa(bcsdk_supported_isa(i)) == BCSDK_OK);
    test();
  }
}
