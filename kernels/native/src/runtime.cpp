#include "bcsdk/runtime.h"

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "src/errors.hpp"
#include "src/isa.hpp"

namespace bcsdk {
namespace {

thread_local char last_error[1024];

const char* get_isa_name(Isa isa) {
  static const char* const names[] = {"baseline", "avx2", "avx512", "neon"};
  return names[static_cast<int>(isa)];
}

std::vector<Isa> detect_supported_isas() {
#if defined(__aarch64__)
  return {Isa::neon};
#else
  std::vector<Isa> isas{Isa::baseline};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")))
    return isas;
  isas.push_back(Isa::avx2);
  // VBMI provides byte permutes, and excludes early CPUs that lower their clock under AVX-512.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni"))
    isas.push_back(Isa::avx512);
#endif
  return isas;
#endif
}

const std::vector<Isa>& get_supported_isas() {
  static const std::vector<Isa> isas = detect_supported_isas();
  return isas;
}

std::atomic<Isa>& get_isa_selection() {
  static std::atomic<Isa> isa{get_supported_isas().back()};
  return isa;
}

}  // namespace

Isa get_active_isa() { return get_isa_selection().load(std::memory_order_relaxed); }

bcsdk_status record_error(bcsdk_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

bcsdk_error report_error(bcsdk_error error, const char* format, ...) {
  std::va_list values;
  va_start(values, format);
  std::vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return error;
}

}  // namespace bcsdk

using namespace bcsdk;

const char* bcsdk_last_error(void) { return last_error; }

const char* bcsdk_supported_isa(size_t index) {
  return index < get_supported_isas().size() ? get_isa_name(get_supported_isas()[index]) : nullptr;
}

const char* bcsdk_isa(void) { return get_isa_name(get_active_isa()); }

bcsdk_status bcsdk_set_isa(const char* name) {
  return translate_exceptions([&] {
    require(name != nullptr, "name must not be null");
    std::string choices;
    for (const Isa isa : get_supported_isas()) {
      if (std::strcmp(name, get_isa_name(isa)) == 0) return get_isa_selection().store(isa);
      choices += (choices.empty() ? "" : ", ") + std::string(get_isa_name(isa));
    }
    throw std::invalid_argument("name must be an instruction set that this CPU supports: " +
                                choices + "; got '" + name + "'");
  });
}
