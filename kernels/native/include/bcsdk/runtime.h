/* Error reporting and instruction set selection, shared by all kernels. */
#ifndef BCSDK_RUNTIME_H
#define BCSDK_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { BCSDK_OK = 0, BCSDK_INVALID_ARGUMENT = 1, BCSDK_OUT_OF_MEMORY = 2 } bcsdk_status;

/* Returns the error message of the last failed call on the calling thread. */
const char* bcsdk_last_error(void);

/* Enumerates the instruction sets that this CPU supports, slowest first; NULL past the last. */
const char* bcsdk_supported_isa(size_t index);

/* The active instruction set: the fastest supported one, unless bcsdk_set_isa selects another. */
const char* bcsdk_isa(void);
bcsdk_status bcsdk_set_isa(const char* name);

#ifdef __cplusplus
}
#endif
#endif
