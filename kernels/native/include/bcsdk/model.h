/* The runtime of compiled models. Only the code that `bcsdk compile` generates calls it. */
#ifndef BCSDK_MODEL_H
#define BCSDK_MODEL_H

#include "bcsdk/decision.h"
#include "bcsdk/image_checks.h"
#include "bcsdk/prediction.h"
#include "bcsdk/rows.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Incremented with every change to a struct of this file, or to a struct that one contains. */
#define BCSDK_MODEL_LAYOUT_VERSION 1
#define BCSDK_WEIGHTS_ID_BYTES 32

/* One case's input or stage output: an image, a row, or neither if it has not been computed. */
typedef struct {
  bcsdk_image image; /* contiguous, with 8 bits */
  size_t tile_count; /* the number of such images, one after another */
  double* row;
  size_t length;
} bcsdk_value;

enum { BCSDK_VALUE_IMAGE, BCSDK_VALUE_TABLE };

typedef struct {
  const uint8_t* weights;
  void* const* resources;
  bcsdk_value* values;
  size_t recheck_count; /* the networks of this many rechecks run in FP32 */
} bcsdk_stage_state;

/* A part of the weights that is loaded into an object, such as a network or a forest. */
typedef struct {
  size_t offset, size;
  bcsdk_error (*load)(const void* data, size_t size, int thread_count, void** resource);
  void (*free)(void* resource);
} bcsdk_resource;

typedef struct {
  const size_t* indices;
  size_t count;
} bcsdk_value_list;

typedef struct {
  size_t value_index;
  double margin;
} bcsdk_score_margin;

/* A network that runs again in FP32 if its errors, or those of a later one, could change a case. */
typedef struct {
  bcsdk_value_list stale_values;    /* its outputs, and the values that depend on them */
  const bcsdk_score_margin* scores; /* of it and the later networks */
  size_t score_count;
  const double* error_factors; /* (sample_count, perturbed values, classes); the first are all 1 */
  size_t sample_count;
} bcsdk_recheck;

typedef struct {
  const bcsdk_recheck* rechecks;
  size_t recheck_count;
  bcsdk_value_list perturbed_values; /* class probabilities */
  bcsdk_value_list ignored_scores;   /* taken as 0 in a sample */
  bcsdk_value_list stale_values;     /* the values that depend on those two lists */
  double max_probability_error;
  int (*is_enabled)(void); /* NULL for always */
} bcsdk_balanced_profile;

typedef struct {
  size_t image_offset;
  bcsdk_image image; /* without `pixels`; its width is 0 if the case has no image */
  const double *row, *expected_probabilities;
  double tolerance;
} bcsdk_self_test_case;

typedef struct {
  const char *text, *code;
  int is_image_outlier; /* whether it counts toward drift */
} bcsdk_reason;

typedef struct {
  int layout_version;
  bcsdk_model_info info;
  /* Runs each stage whose inputs are present and whose outputs are not. */
  bcsdk_error (*run_stages)(const bcsdk_stage_state* state);
  size_t value_count;
  size_t scratch_bytes, scratch_bytes_per_pixel; /* upper bounds */

  const uint8_t* embedded_weights; /* or NULL */
  size_t weights_size;
  uint8_t weights_id[BCSDK_WEIGHTS_ID_BYTES]; /* the first bytes of the weights */
  uint32_t weights_crc32;
  const bcsdk_resource* resources;
  size_t resource_count;

  bcsdk_image_spec image_spec;
  bcsdk_table table;
  size_t default_max_pixels;

  bcsdk_decision decision;
  size_t probabilities_index;
  const size_t *member_indices, *score_indices;
  const bcsdk_reason* flag_reasons; /* one per review flag */
  bcsdk_reason outlier_reason;      /* of a row */
  bcsdk_reason drift_reason;
  const bcsdk_balanced_profile* balanced; /* or NULL */

  const bcsdk_self_test_case* self_test_cases;
  size_t self_test_case_count;
} bcsdk_model;

/* The generated header documents these four. */
bcsdk_error bcsdk_create_context(const bcsdk_model* model, const bcsdk_options* options,
                                 bcsdk_context** context);
void bcsdk_destroy_context(bcsdk_context* context);
bcsdk_error bcsdk_predict_case(const bcsdk_model* model, bcsdk_context* context,
                               const bcsdk_image* image, const bcsdk_box* box, const double* row,
                               size_t column_count, bcsdk_result* result);
bcsdk_error bcsdk_run_self_test(const bcsdk_model* model, bcsdk_context* context);

/* For `run_stages` only. The memory is uninitialized, and lasts until the prediction ends. */
bcsdk_error bcsdk_allocate_bytes(size_t size, void** block);
bcsdk_error bcsdk_allocate_row(size_t length, bcsdk_value* value);
bcsdk_error bcsdk_allocate_image(size_t width, size_t height, size_t channel_count,
                                 size_t tile_count, bcsdk_value* value);

/* Stores `message` for bcsdk_last_error, and returns `error`. */
bcsdk_error bcsdk_report_error(bcsdk_error error, const char* message);

#ifdef __cplusplus
}
#endif
#endif
