/* Fuses an image model's probabilities with a risk model's. */
#ifndef BCSDK_RISK_H
#define BCSDK_RISK_H

#include "bcsdk/sinkhorn.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Converts a posterior `probability` from the prevalence `source` to the prevalence `target`. */
double bcsdk_shift_prior(double probability, double source, double target);

typedef struct {
  bcsdk_pair_fusion transport;
  double image_prior, risk_prior;
} bcsdk_risk_fusion;

/* Shifts `risk` to the image model's prevalence, and runs bcsdk_sinkhorn_fusion_f64. Each array has
 * a (benign, malignant) pair per case. A NaN in `image` gives NaN. */
bcsdk_status bcsdk_fuse_risk(const bcsdk_risk_fusion* fusion, const double* image,
                             const double* risk, size_t case_count, double* fused, int threads);

#ifdef __cplusplus
}
#endif
#endif
