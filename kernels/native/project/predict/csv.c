#include "csv.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

size_t split_record(char** cursor, char** cells, size_t max_count) {
  char* input = *cursor;
  for (size_t count = 0;; ++count) {
    input += strspn(input, " \t");
    char *cell = input, *end = input;
    int is_quoted = *input == '"';
    if (is_quoted) ++input;
    for (; *input && (is_quoted || !strchr(",\r\n", *input)); ++input) {
      if (is_quoted && *input == '"') {
        is_quoted = input[1] == '"';
        if (!is_quoted) continue;
        ++input;
      }
      *end++ = *input;
    }
    const char separator = *input;
    if (separator) input += separator == '\r' && input[1] == '\n' ? 2 : 1;
    while (end > cell && isspace((unsigned char)end[-1])) --end;
    *end = '\0';
    if (count < max_count) cells[count] = cell;
    if (separator != ',') {
      *cursor = input;
      return count + 1;
    }
  }
}

static const char* skip_punctuation(const char* name) {
  while (*name && (unsigned char)*name < 128 && !isalnum((unsigned char)*name) &&
         !strchr("<>+=", *name) && strcmp(name, "-") != 0)
    ++name;
  return name;
}

int is_same_name(const char* first, const char* second) {
  for (;; ++first, ++second) {
    first = skip_punctuation(first);
    second = skip_punctuation(second);
    if (tolower((unsigned char)*first) != tolower((unsigned char)*second)) return 0;
    if (!*first) return 1;
  }
}

int is_column_header(const char* header, const bcsdk_column_info* column) {
  for (size_t i = 0; i < column->alias_count; ++i)
    if (is_same_name(header, column->aliases[i])) return 1;
  return is_same_name(header, column->name);
}

static const bcsdk_category_label* find_label(const char* cell, const bcsdk_column_info* column) {
  const bcsdk_category_label* match = NULL;
  for (size_t i = 0; i < column->label_count; ++i) {
    if (strcmp(cell, column->labels[i].text) == 0) return &column->labels[i];
    if (strcasecmp(cell, column->labels[i].text) == 0) match = &column->labels[i];
  }
  return match;
}

int parse_cell(const char* cell, const bcsdk_column_info* column, double* value) {
  static const char* const missing_tokens[] = {"",     "na",   "n/a",     "#n/a", "nan",
                                               "null", "none", "unknown", "?",    "-"};
  char* end;
  *value = strtod(cell, &end);
  const int is_number = *cell && !*end && !cell[strspn(cell, "0123456789+-.eE")];
  if (is_number && !column->has_internal_codes) return 1;
  const bcsdk_category_label* label = find_label(cell, column);
  *value = label ? label->code : NAN;
  for (size_t i = 0; i < sizeof missing_tokens / sizeof *missing_tokens; ++i)
    if (strcasecmp(cell, missing_tokens[i]) == 0) return 1;
  return label != NULL;
}
