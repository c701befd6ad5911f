/* Converts a table's values to those that an imported forest was trained on. */
#ifndef BCSDK_RECODE_H
#define BCSDK_RECODE_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In column `column_index`, values[i] becomes codes[i], and any other value becomes NaN. */
typedef struct {
  size_t column_index;
  const double* values; /* ascending */
  const double* codes;
  size_t value_count;
} bcsdk_categories;

/* Recodes row-major `rows` in place. Afterwards, every value that equals `missing_value` in float32
 * becomes NaN; pass NaN for none. */
bcsdk_status bcsdk_recode_rows(const bcsdk_categories* categories, size_t category_count,
                               double missing_value, double* rows, size_t row_count,
                               size_t column_count);

#ifdef __cplusplus
}
#endif
#endif
