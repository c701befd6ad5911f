/* Entropic optimal transport, and the fusion of two probabilities through a 2x2 plan. */
#ifndef BCSDK_SINKHORN_H
#define BCSDK_SINKHORN_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  size_t problems, rows, columns;
  /* Nonzero if all problems share one array. Otherwise the problems' arrays are concatenated. */
  int shared_a, shared_b, shared_cost;
  double reg;
  double tolerance;       /* on bcsdk_convergence.error */
  int64_t max_iterations; /* an iteration is one pass over the matrix */
} bcsdk_transport;

typedef struct {
  double error; /* L1 distance of both marginals from a and b, divided by the total mass */
  int64_t iterations;
  uint8_t converged;
} bcsdk_convergence;

/* Minimizes <plan, cost> - reg * entropy(plan) over plans with row sums a and column sums b.
 * Arrays are contiguous: a (rows), b (columns), cost and plan (rows, columns). */
bcsdk_status bcsdk_sinkhorn_f32(const bcsdk_transport* transport, const float* a, const float* b,
                                const float* cost, float* plans, bcsdk_convergence* reports,
                                int threads);
bcsdk_status bcsdk_sinkhorn_f64(const bcsdk_transport* transport, const double* a, const double* b,
                                const double* cost, double* plans, bcsdk_convergence* reports,
                                int threads);

typedef struct {
  double reg;
  double blend;         /* weight of the squared distance in the cost */
  int confidence_blend; /* if set, each case's blend is p's fraction of the total confidence */
  double false_negative, false_positive;
  double up, down;
} bcsdk_pair_fusion;

/* Fuses image probabilities p with risk probabilities q; NaN marks a missing one. Either of
 * `fused` (cases) and `plans` (cases, 2, 2) may be NULL. */
bcsdk_status bcsdk_sinkhorn_fusion_f32(const bcsdk_pair_fusion* fusion, const float* p,
                                       const float* q, size_t cases, float* fused, float* plans,
                                       int threads);
bcsdk_status bcsdk_sinkhorn_fusion_f64(const bcsdk_pair_fusion* fusion, const double* p,
                                       const double* q, size_t cases, double* fused, double* plans,
                                       int threads);

#ifdef __cplusplus
}
#endif
#endif
