/* The stages that rearrange rows or combine probabilities. */
#ifndef BCSDK_STAGES_ROWS_H
#define BCSDK_STAGES_ROWS_H

#include "stages/values.h"

static inline bcsdk_error run_select(const bcsdk_value* input, const size_t* columns,
                                     size_t column_count, bcsdk_value* result) {
  TRY(bcsdk_allocate_row(column_count, result));
  for (size_t i = 0; i < column_count; ++i) {
    TRY(require(columns[i] < input->length, "a selected column is not in the input"));
    result->row[i] = input->row[columns[i]];
  }
  return BCSDK_ERROR_NONE;
}

static inline bcsdk_error run_join(const bcsdk_value* const* inputs, size_t input_count,
                                   bcsdk_value* result) {
  size_t length = 0;
  for (size_t i = 0; i < input_count; ++i) {
    TRY(require(inputs[i]->row != NULL, "the inputs of a join must be rows"));
    length += inputs[i]->length;
  }
  TRY(bcsdk_allocate_row(length, result));
  for (size_t i = 0, offset = 0; i < input_count; offset += inputs[i++]->length)
    memcpy(result->row + offset, inputs[i]->row, inputs[i]->length * sizeof(double));
  return BCSDK_ERROR_NONE;
}

static inline bcsdk_error run_recode(const bcsdk_value* input, const bcsdk_categories* categories,
                                     size_t category_count, double missing_value,
                                     bcsdk_value* result) {
  TRY(run_join(&input, 1, result));
  return (bcsdk_error)bcsdk_recode_rows(categories, category_count, missing_value, result->row, 1,
                                        result->length);
}

/* `fusion.classes` is 0 unless the rule's parameters determine it. */
static inline bcsdk_error run_fuse(const bcsdk_value* const* members, bcsdk_fusion fusion,
                                   double min_probability, bcsdk_value* result) {
  for (size_t i = 0; i < fusion.members && !fusion.classes; ++i)
    fusion.classes = members[i]->length;
  bcsdk_value stacked;
  TRY(bcsdk_allocate_row(fusion.members * fusion.classes, &stacked));
  TRY(bcsdk_allocate_row(fusion.classes, result));
  double* next = stacked.row;
  for (size_t i = 0; i < fusion.members; ++i) {
    const double* row = members[i]->row;
    TRY(require(!is_present(members[i]) || members[i]->length == fusion.classes,
                "each member of a fusion must have one probability per class"));
    for (size_t k = 0; k < fusion.classes; ++k)
      *next++ = !row ? NAN : row[k] < min_probability ? min_probability : row[k];
  }
  return (bcsdk_error)bcsdk_fuse_f64(&fusion, stacked.row, 1, result->row, 1);
}

static inline bcsdk_error run_sinkhorn(const bcsdk_value* image, const bcsdk_value* risk,
                                       bcsdk_risk_fusion fusion, bcsdk_value* result) {
  if (!is_present(image) || !is_present(risk)) {
    *result = is_present(image) ? *image : *risk;
    return BCSDK_ERROR_NONE;
  }
  TRY(require(image->length == 2 && risk->length == 2,
              "sinkhorn takes two probabilities per input"));
  TRY(bcsdk_allocate_row(2, result));
  return (bcsdk_error)bcsdk_fuse_risk(&fusion, image->row, risk->row, 1, result->row, 1);
}

#endif
