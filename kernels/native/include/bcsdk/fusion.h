/* Decision fusion: (cases, members, classes) probabilities -> (cases, classes). */
#ifndef BCSDK_FUSION_H
#define BCSDK_FUSION_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  BCSDK_RULE_SUM,
  BCSDK_RULE_PRODUCT,
  BCSDK_RULE_MAJORITY,
  BCSDK_RULE_MAX,
  BCSDK_RULE_WEIGHTED,
  BCSDK_RULE_LOGISTIC,
  BCSDK_RULE_ENTROPY_F1
} bcsdk_rule;

/* A probability up to this far outside [0, 1], as from a float32 sigmoid, is clipped. */
#define BCSDK_PROBABILITY_SLACK 1e-6
/* The product and logistic rules clamp probabilities to at least these values. */
#define BCSDK_PRODUCT_FLOOR 1e-30
#define BCSDK_LOGISTIC_FLOOR 1e-7

typedef struct {
  bcsdk_rule rule;
  size_t members, classes;
  /* (members), for the weighted and logistic rules. For the entropy_f1 rule, (2) or NULL: the
   * weights of confidence and of performance, by default 0.6 and 0.4. */
  const double* weights;
  const double* bias; /* (classes) or NULL, for the logistic rule */
  const double* f1;   /* (members, classes), for the entropy_f1 rule */
} bcsdk_fusion;

/* Arrays are contiguous. A member with a NaN is missing from its case, and a case with no member
 * gives NaN. If `cases` is 0, these functions only validate `fusion`. */
bcsdk_status bcsdk_fuse_f32(const bcsdk_fusion* fusion, const float* probabilities, size_t cases,
                            float* fused, int threads);
bcsdk_status bcsdk_fuse_f64(const bcsdk_fusion* fusion, const double* probabilities, size_t cases,
                            double* fused, int threads);

#ifdef __cplusplus
}
#endif
#endif
