#include <cmath>

#include "bcsdk/risk.h"
#include "src/errors.hpp"
#include "src/scratch.hpp"

using namespace bcsdk;

double bcsdk_shift_prior(double probability, double source, double target) {
  const double scaled = probability * (target / (1 - target) * (1 - source) / source);
  return scaled / (scaled + (1 - probability));
}

bcsdk_status bcsdk_fuse_risk(const bcsdk_risk_fusion* fusion, const double* image,
                             const double* risk, size_t case_count, double* fused, int threads) {
  return translate_exceptions([&] {
    require(fusion && (case_count == 0 || (image && risk && fused)),
            "fusion, image, risk and fused must not be null");
    const auto storage = allocate_scratch<double>(3 * case_count);
    double *p = storage.get(), *q = p + case_count, *malignant = q + case_count;
    for (size_t i = 0; i < case_count; ++i) {
      p[i] = image[2 * i + 1];
      q[i] = bcsdk_shift_prior(risk[2 * i + 1], fusion->risk_prior, fusion->image_prior);
    }
    require_success(bcsdk_sinkhorn_fusion_f64(&fusion->transport, p, q, case_count, malignant,
                                              nullptr, threads));
    for (size_t i = 0; i < case_count; ++i) {
      // The transport treats NaN as a missing image, but here it means that a network failed.
      fused[2 * i + 1] = std::isnan(p[i]) ? NAN : malignant[i];
      fused[2 * i] = 1 - fused[2 * i + 1];
    }
  });
}
