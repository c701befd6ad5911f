/* The decision: class probabilities -> a label and review flags. No function allocates. */
#ifndef BCSDK_DECISION_H
#define BCSDK_DECISION_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A bundle's decision at one operating point. */
typedef struct {
  size_t class_count;
  const uint8_t* is_malignant;    /* (class_count); at least one class is, and one is not */
  double threshold;               /* a case is malignant from this probability */
  double review_low, review_high; /* a probability strictly between these is borderline */
  size_t member_count;
  double max_spread;  /* of the members' standard deviation; negative for no limit */
  int biopsy_index;   /* the member that a risk record cannot override; negative for none */
  size_t score_count; /* the number of outlier scores */
} bcsdk_decision;

/* Returns the number of review flags per case. In order, they are:
 *   borderline;
 *   members_disagree, if `max_spread` is set;
 *   risk_lowers, risk_raises and no_image, if `biopsy_index` is set;
 *   one for each outlier score, which is set if the score is positive. */
size_t bcsdk_count_review_flags(const bcsdk_decision* decision);

/* Returns the probability of malignancy of one case's (class_count) `probabilities`. */
double bcsdk_sum_malignant_classes(const bcsdk_decision* decision, const double* probabilities);

/* Returns whether a probability of malignancy is in [0, 1], with a margin of 1e-4 for rounding.
 * A case with any other value, or NaN, must be reported as an error. */
int bcsdk_is_probability(double probability);

/* Classifies `case_count` cases. Arrays are row-major, and NaN is a value that was not computed.
 *   probabilities            (case_count, class_count)
 *   member_probabilities     (case_count, member_count), each a probability of malignancy
 *   scores                   (case_count, score_count)
 *   labels                   (case_count) class indices
 *   malignant_probabilities  (case_count)
 *   flags                    (case_count, bcsdk_count_review_flags(decision)), each 0 or 1
 * An array without elements may be NULL. If `case_count` is 0, only `decision` is validated. */
bcsdk_status bcsdk_classify_cases(const bcsdk_decision* decision, const double* probabilities,
                                  const double* member_probabilities, const double* scores,
                                  size_t case_count, int64_t* labels,
                                  double* malignant_probabilities, uint8_t* flags);

#ifdef __cplusplus
}
#endif
#endif
