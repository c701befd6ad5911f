/* The status codes of the functions that can reject a case. */
#ifndef BCSDK_ERRORS_H
#define BCSDK_ERRORS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  BCSDK_ERROR_NONE = 0,
  BCSDK_ERROR_INVALID_ARGUMENT = 1,
  BCSDK_ERROR_OUT_OF_MEMORY = 2,
  BCSDK_ERROR_INVALID_WEIGHTS = 3,
  BCSDK_ERROR_SELF_TEST_FAILED = 4,
  /* The case has no prediction. Each is the `error_code` of the same name in Python. */
  BCSDK_ERROR_INVALID_INPUT = 5,
  BCSDK_ERROR_LIMIT_EXCEEDED = 6,
  BCSDK_ERROR_INVALID_VALUE = 7,
  BCSDK_ERROR_INVALID_BOX = 8,
  BCSDK_ERROR_MISSING_INPUT = 9,
  BCSDK_ERROR_UNSUITABLE_IMAGE = 10,
  BCSDK_ERROR_BLANK_IMAGE = 11,
  BCSDK_ERROR_INVALID_OUTPUT = 12
} bcsdk_error;

/* Returns the name of `error` in lower case, such as "blank_image". */
static inline const char* bcsdk_get_error_name(bcsdk_error error) {
  static const char* const names[] = {"none",
                                      "invalid_argument",
                                      "out_of_memory",
                                      "invalid_weights",
                                      "self_test_failed",
                                      "invalid_input",
                                      "limit_exceeded",
                                      "invalid_value",
                                      "invalid_box",
                                      "missing_input",
                                      "unsuitable_image",
                                      "blank_image",
                                      "invalid_output"};
  return (size_t)error < sizeof names / sizeof *names ? names[error] : "unknown";
}

#ifdef __cplusplus
}
#endif
#endif
