/* The stages that run a trained model, and the functions that load one. */
#ifndef BCSDK_STAGES_MODELS_H
#define BCSDK_STAGES_MODELS_H

#include "bcsdk/network.h"
#include "stages/values.h"

static inline bcsdk_error load_forest(const void* data, size_t size, int thread_count,
                                      void** resource) {
  bcsdk_forest* forest;
  (void)thread_count;
  TRY(bcsdk_forest_load(data, size, &forest));
  *resource = forest;
  return BCSDK_ERROR_NONE;
}

static inline void free_forest(void* resource) { bcsdk_forest_free(resource); }

static inline bcsdk_error run_forest(const bcsdk_value* input, const bcsdk_forest* forest,
                                     bcsdk_value* result) {
  TRY(require(input->length == bcsdk_forest_features(forest),
              "the input of a forest has the wrong length"));
  TRY(bcsdk_allocate_row(bcsdk_forest_outputs(forest), result));
  return (bcsdk_error)bcsdk_forest_predict_f64(forest, input->row, 1, 1, result->row);
}

typedef struct {
  bcsdk_network* network;
  bcsdk_network_context* context;
  float** outputs; /* one pointer per output of the network; null for one that no stage reads */
} network_session;

/* If this fails, the caller still frees a `resource` that is not null. */
static inline bcsdk_error load_network(const void* plan, size_t size, int thread_count,
                                       void** resource) {
  network_session* session = *resource = calloc(1, sizeof *session);
  if (session) {
    TRY(bcsdk_network_load(plan, size, &session->network));
    TRY(bcsdk_network_create_context(session->network, thread_count, &session->context));
    session->outputs = calloc(bcsdk_network_get_output_count(session->network), sizeof(float*));
    if (session->outputs) return BCSDK_ERROR_NONE;
  }
  return bcsdk_report_error(BCSDK_ERROR_OUT_OF_MEMORY, "out of memory");
}

static inline void free_network(void* resource) {
  network_session* session = resource;
  bcsdk_network_free_context(session->context);
  bcsdk_network_free(session->network);
  free(session->outputs);
  free(session);
}

/* Points `*data` to the `count` elements of `input`, converted to `type` if they have another. */
static inline bcsdk_error convert_network_input(const bcsdk_value* input, size_t count,
                                                bcsdk_element_type type, const void** data) {
  *data = input->row ? (const void*)input->row : input->image.pixels;
  if (type == (input->row ? BCSDK_ELEMENT_FLOAT64 : BCSDK_ELEMENT_UINT8)) return BCSDK_ERROR_NONE;
  TRY(require(type != BCSDK_ELEMENT_UINT8, "a network that takes bytes needs an image"));
  bcsdk_value row = *input;
  if (!input->row) {
    TRY(bcsdk_allocate_row(count, &row));
    for (size_t i = 0; i < count; ++i) row.row[i] = get_pixels(input)[i];
  }
  float* floats = NULL;
  if (type == BCSDK_ELEMENT_FLOAT32) TRY(convert_to_floats(&row, &floats));
  *data = floats ? (const void*)floats : row.row;
  return BCSDK_ERROR_NONE;
}

/* For a stack of tiles, each result is the mean over them. */
static inline bcsdk_error run_network(const bcsdk_value* input, const network_session* session,
                                      bcsdk_value* const* results, size_t result_count) {
  const bcsdk_network* network = session->network;
  const bcsdk_network_tensor tensor = bcsdk_network_get_input(network);
  const size_t tile_count = input->row ? 1 : input->tile_count;
  TRY(require(tensor.value_count == (input->row ? input->length : count_samples(&input->image)) &&
                  result_count <= bcsdk_network_get_output_count(network),
              "the input or the outputs of a network stage do not match its graph"));
  const void* data;
  TRY(convert_network_input(input, tile_count * tensor.value_count, tensor.element_type, &data));
  for (size_t i = 0; i < result_count; ++i) {
    TRY(bcsdk_allocate_row(bcsdk_network_get_output(network, i).value_count, results[i]));
    TRY(allocate_floats(tile_count * results[i]->length, &session->outputs[i]));
  }
  TRY(bcsdk_network_run(session->context, data, tile_count, session->outputs));
  for (size_t i = 0; i < result_count; ++i) {
    const size_t length = results[i]->length;
    for (size_t k = 0; k < length; ++k) {
      float total = 0;
      for (size_t tile = 0; tile < tile_count; ++tile)
        total += session->outputs[i][tile * length + k];
      results[i]->row[k] = total / (float)tile_count;
    }
  }
  return BCSDK_ERROR_NONE;
}

#endif
