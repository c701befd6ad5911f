// A rejected case is reported by return value, because throwing an exception allocates.
#pragma once

#include "bcsdk/errors.h"
#include "src/status.hpp"

namespace bcsdk {

// Stores a printf-style message for bcsdk_last_error, and returns `error`.
[[gnu::format(printf, 2, 3)]] bcsdk_error report_error(bcsdk_error error, const char* format, ...);

// Runs the body of a C entry point that returns a bcsdk_error.
template <class F>
bcsdk_error translate_errors(F&& body) {
  static_assert(int{BCSDK_INVALID_ARGUMENT} == int{BCSDK_ERROR_INVALID_ARGUMENT} &&
                int{BCSDK_OUT_OF_MEMORY} == int{BCSDK_ERROR_OUT_OF_MEMORY});
  bcsdk_error error = BCSDK_ERROR_NONE;
  const bcsdk_status status = translate_exceptions([&] { error = body(); });
  return status == BCSDK_OK ? error : static_cast<bcsdk_error>(status);
}

// Converts the status of another C entry point back to an exception.
inline void require_success(bcsdk_status status) {
  if (status == BCSDK_OUT_OF_MEMORY) throw std::bad_alloc();
  require(status == BCSDK_OK, bcsdk_last_error());
}

}  // namespace bcsdk
