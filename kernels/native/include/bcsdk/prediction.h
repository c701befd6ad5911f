/* The options, description and results of a compiled model. */
#ifndef BCSDK_PREDICTION_H
#define BCSDK_PREDICTION_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One loaded model and its working memory. It serves one call at a time, so give each thread its
 * own. Contexts share the memory of their weights. */
typedef struct bcsdk_context bcsdk_context;

/* A field that is 0 or NULL has its default. */
typedef struct {
  const char* weights_path; /* required, unless the weights are embedded */
  int thread_count;         /* for each network; by default 1 */
  size_t max_pixels;        /* of an image; by default 80 million. It sizes the address space */
  /* Whether the context's images are one sequence, as in `bcsdk infer`. An image then gets the
   * reason "drift" if most recent ones are outliers. By default, cases are independent. */
  int detects_drift;
} bcsdk_options;

/* The text that stands for a code of a categorical column. */
typedef struct {
  const char* text;
  double code;
} bcsdk_category_label;

typedef struct {
  const char* name;
  const char* allowed_values; /* as a phrase, such as "a number" or "one of 0, 1" */
  const char* const* aliases; /* other names that tables use */
  size_t alias_count;
  const char* const* source_names; /* of columns that Python converts to this one, such as an age */
  size_t source_name_count;
  const bcsdk_category_label* labels;
  size_t label_count;
  int has_internal_codes; /* the codes only enumerate the labels, so a table must give a label */
} bcsdk_column_info;

/* Strings are UTF-8. */
typedef struct {
  const char *name, *version, *digest, *rule, *operating_point;
  const char* const* classes;
  size_t class_count;
  const char* const* members;
  size_t member_count;
  const bcsdk_column_info* columns; /* in the order of a row */
  size_t column_count;              /* 0 if the model takes no row */
  int allows_missing_values;
  size_t image_channel_count;       /* 3 for color, 1 for grayscale, 0 if it takes no image */
  const char* const* warning_codes; /* limitations of every prediction */
  size_t warning_count;
} bcsdk_model_info;

/* The arrays are valid until the next call with the same context. */
typedef struct {
  const char* label;
  size_t class_index;
  double probability;                 /* of malignancy */
  const double* probabilities;        /* one per class */
  const double* member_probabilities; /* of malignancy; NaN for a member that did not run */
  int review;                         /* whether a person must review the case */
  size_t reason_count;
  const char* const* reasons;      /* why, as sentences */
  const char* const* reason_codes; /* and as stable codes, such as "borderline" */
  const char* profile;             /* "exact" or "balanced" */
} bcsdk_result;

#ifdef __cplusplus
}
#endif
#endif
