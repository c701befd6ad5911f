// Kernels report invalid input by exception. No exception crosses the C API.
#pragma once

#include <cstdio>
#include <new>
#include <stdexcept>

#include "bcsdk/runtime.h"

namespace bcsdk {

// Stores `message` for bcsdk_last_error and returns `status`.
bcsdk_status record_error(bcsdk_status status, const char* message);

// `format` and `values` are printf arguments.
template <class... Values>
[[noreturn]] void throw_invalid_argument(const char* format, Values... values) {
  char message[200];
  std::snprintf(message, sizeof message, format, values...);
  throw std::invalid_argument(message);
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class... Values>
void require(bool condition, const char* format, Values... values) {
  if (!condition) throw_invalid_argument(format, values...);
}

// Runs the body of a C entry point and converts its exceptions to a status code.
template <class F>
bcsdk_status translate_exceptions(F&& body) {
  try {
    body();
    return BCSDK_OK;
  } catch (const std::invalid_argument& error) {
    return record_error(BCSDK_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return record_error(BCSDK_OUT_OF_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return record_error(BCSDK_OUT_OF_MEMORY, "out of memory");
  }
}

}  // namespace bcsdk
