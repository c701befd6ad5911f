/* Validation of table rows against a model's columns. No function allocates. */
#ifndef BCSDK_ROWS_H
#define BCSDK_ROWS_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Larger values overflow in float32 arithmetic. */
#define BCSDK_MAX_MAGNITUDE 1e30

typedef struct {
  double low, high;    /* the training range; -INFINITY and INFINITY for none */
  const double* codes; /* (code_count); if there are any, the only valid values */
  size_t code_count;
  double unknown_code; /* the value that means missing; NaN for none */
} bcsdk_column;

typedef struct {
  const bcsdk_column* columns; /* (column_count) */
  size_t column_count;
  int allow_missing; /* whether NaN is a valid cell */
} bcsdk_table;

/* A cell has one status. Each is a bit, so that a row's status is the union of its cells'. */
enum {
  BCSDK_CELL_VALID = 0,
  BCSDK_CELL_OUTLIER = 1, /* valid, but outside the training range: the case needs review */
  BCSDK_CELL_MISSING = 2,
  BCSDK_CELL_TOO_LARGE = 4,
  BCSDK_CELL_INVALID_CODE = 8,
  BCSDK_CELL_ERRORS = BCSDK_CELL_MISSING | BCSDK_CELL_TOO_LARGE | BCSDK_CELL_INVALID_CODE,
  BCSDK_ROW_EMPTY = 16 /* only of a row: every decoded value is NaN, so the case has no row */
};

/* Checks `row_count` rows. Arrays are row-major, and each output may be NULL.
 *   rows           (row_count, column_count), with NaN for a missing value
 *   decoded        the same shape: the stages' input, in which a column with codes has NaN for any
 *                  other value. It may be `rows`.
 *   cell_statuses  the same shape
 *   row_statuses   (row_count) */
bcsdk_status bcsdk_check_rows(const bcsdk_table* table, const double* rows, size_t row_count,
                              double* decoded, uint8_t* cell_statuses, uint8_t* row_statuses);

#ifdef __cplusplus
}
#endif
#endif
