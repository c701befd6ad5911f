/* The interface of a model that `bcsdk compile` generated. Research software, not a medical device.
 *
 * A function that returns a bcsdk_error returns 0 on success. Otherwise
 * example_model_get_error_message gives the cause.
 */
#ifndef EXAMPLE_MODEL_H
#define EXAMPLE_MODEL_H

#include "bcsdk/errors.h"
#include "bcsdk/image.h"
#include "bcsdk/prediction.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Returns the model's name, digest, classes and columns. */
const bcsdk_model_info* example_model_get_info(void);

/* Loads the model, and reserves all the memory that predictions need. `options` may be NULL if the
 * weights are embedded. The weights file must not be modified while a context exists. */
bcsdk_error example_model_create(const bcsdk_options* options, bcsdk_context** context);

/* `context` may be NULL. */
void example_model_destroy(bcsdk_context* context);

/* Predicts one image, or the part of it inside `box` unless that is NULL. */
bcsdk_error example_model_predict_image(bcsdk_context* context, const bcsdk_image* image,
                                        const bcsdk_box* box, bcsdk_result* result);

/* Predicts one row, which has a value for each of the model's columns. NaN is a missing value. */
bcsdk_error example_model_predict_row(bcsdk_context* context, const double* row,
                                      size_t column_count, bcsdk_result* result);

/* Predicts a case that may have both inputs. Each of `image`, `box` and `row` may be NULL. */
bcsdk_error example_model_predict_case(bcsdk_context* context, const bcsdk_image* image,
                                       const bcsdk_box* box, const double* row, size_t column_count,
                                       bcsdk_result* result);

/* Verifies the checksum of the weights, and predicts the bundle's self-test cases on this CPU. */
bcsdk_error example_model_run_self_test(bcsdk_context* context);

/* Returns the message of the last call that failed on this thread. */
const char* example_model_get_error_message(void);

#ifdef __cplusplus
}
#endif
#endif
