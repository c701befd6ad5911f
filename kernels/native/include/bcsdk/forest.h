/* Tree ensembles in the packed format that bcsdk_export.forests.compile_forest writes. */
#ifndef BCSDK_FOREST_H
#define BCSDK_FOREST_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Immutable after loading, so any number of threads may predict concurrently. */
typedef struct bcsdk_forest bcsdk_forest;

/* Validates every count and index in `packed`, and retains no pointer into it. */
bcsdk_status bcsdk_forest_load(const void* packed, size_t size, bcsdk_forest** forest);
void bcsdk_forest_free(bcsdk_forest* forest);

size_t bcsdk_forest_features(const bcsdk_forest* forest);
size_t bcsdk_forest_outputs(const bcsdk_forest* forest);

/* `rows` is count x features and `out` is count x outputs, both row-major. NaN is a missing
 * value. A classifier's outputs are its class probabilities. */
bcsdk_status bcsdk_forest_predict_f32(const bcsdk_forest* forest, const float* rows, size_t count,
                                      int threads, double* out);
bcsdk_status bcsdk_forest_predict_f64(const bcsdk_forest* forest, const double* rows, size_t count,
                                      int threads, double* out);

#ifdef __cplusplus
}
#endif
#endif
