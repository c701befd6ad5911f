#ifndef PREDICT_CSV_H
#define PREDICT_CSV_H

#include "example_model.h"

/* Splits the record at `*cursor` in place, and moves the cursor to the next one. Returns the number
 * of cells, of which the first `max_count` are stored, without quotes and surrounding spaces. */
size_t split_record(char** cursor, char** cells, size_t max_count);

/* Compares two column names, ignoring case, spaces and punctuation other than signs. */
int is_same_name(const char* first, const char* second);

/* Returns whether `header` is the name of `column`, or an alias. */
int is_column_header(const char* header, const bcsdk_column_info* column);

/* Reads a number, a category label, or a missing value as NaN. Returns 0 for any other text. */
int parse_cell(const char* cell, const bcsdk_column_info* column, double* value);

#endif
