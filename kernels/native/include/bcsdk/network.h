/* Runs a neural network from a plan: the layers and packed weights that the compiler in
 * bcsdk.engines.native writes. A plan is the same for every instruction set. */
#ifndef BCSDK_NETWORK_H
#define BCSDK_NETWORK_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A validated plan. It is immutable, so threads may share it. */
typedef struct bcsdk_network bcsdk_network;

/* The activations and scratch memory of one run at a time. */
typedef struct bcsdk_network_context bcsdk_network_context;

typedef enum {
  BCSDK_ELEMENT_UINT8 = 0,
  BCSDK_ELEMENT_FLOAT32 = 1,
  BCSDK_ELEMENT_FLOAT64 = 2
} bcsdk_element_type;

/* One case of the input or of an output, in row-major order. */
typedef struct {
  bcsdk_element_type element_type; /* outputs are always float32 */
  size_t rank, shape[4], value_count;
} bcsdk_network_tensor;

/* The time of one layer, as measured by bcsdk_network_profile. */
typedef struct {
  const char* kind;
  int is_int16;
  double multiply_count; /* executed, so fewer for Winograd than for a direct convolution */
  double seconds;
} bcsdk_layer_profile;

/* The weights are not copied, so `plan` must outlive the network. It must be aligned to 4 bytes,
 * and is fastest when aligned to 64. */
bcsdk_status bcsdk_network_load(const void* plan, size_t size, bcsdk_network** network);
void bcsdk_network_free(bcsdk_network* network);

bcsdk_network_tensor bcsdk_network_get_input(const bcsdk_network* network);
size_t bcsdk_network_get_output_count(const bcsdk_network* network);
/* Has a value_count of 0 if `index` is out of range. */
bcsdk_network_tensor bcsdk_network_get_output(const bcsdk_network* network, size_t index);
size_t bcsdk_network_get_layer_count(const bcsdk_network* network);

/* Allocates all memory that a run on up to `thread_count` threads needs. `network` must outlive
 * the context. Threads last for one run, so a context survives a fork. */
bcsdk_status bcsdk_network_create_context(const bcsdk_network* network, int thread_count,
                                          bcsdk_network_context** context);
void bcsdk_network_free_context(bcsdk_network_context* context);

/* Runs `case_count` cases. `outputs` has one pointer for each output; a null one is skipped. A
 * case's result depends neither on the thread count nor on the other cases. */
bcsdk_status bcsdk_network_run(bcsdk_network_context* context, const void* input, size_t case_count,
                               float* const* outputs);

/* Runs one case on one thread, and writes one entry of `profiles` for each layer. */
bcsdk_status bcsdk_network_profile(bcsdk_network_context* context, const void* input,
                                   bcsdk_layer_profile* profiles);

/* Returns whether a plan in INT16 is faster than one in FP32 on the active instruction set. */
int bcsdk_network_has_fast_int16(void);

/* Measures the multiplications per second of one core, with all operands in registers. */
double bcsdk_network_measure_peak(int is_int16);

#ifdef __cplusplus
}
#endif
#endif
