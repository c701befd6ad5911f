/* Two compiled models in one program. It counts the allocations that predictions make. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "slide_model.h"
#include "wdbc_model.h"

enum { kSide = 64, kStride = 3 * kSide + 5, kThreadCount = 2 };

static _Thread_local size_t allocation_count;
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) {
  ++allocation_count;
  return __libc_malloc(size);
}

void* calloc(size_t count, size_t size) {
  ++allocation_count;
  return __libc_calloc(count, size);
}

void* aligned_alloc(size_t alignment, size_t size) {
  ++allocation_count;
  return __libc_memalign(alignment, size);
}

static uint8_t pixels[kSide][kStride];
static double row[30];
static const char* weights_path;

static void* run_models(void* output) {
  double* probabilities = output;
  const bcsdk_options options = {.weights_path = weights_path, .max_pixels = kSide * kSide};
  bcsdk_context *slide, *wdbc;
  bcsdk_result result;
  assert(!slide_model_create(&options, &slide) && !wdbc_model_create(NULL, &wdbc));
  assert(allocation_count > 0);
  allocation_count = 0;

  bcsdk_image image = {pixels, kSide, kSide, 3, 1, kStride};
  const double risk_row[] = {4, 70, NAN};
  for (int repeat = 0; repeat < 20; ++repeat) {
    assert(!slide_model_predict_case(slide, &image, NULL, risk_row, 3, &result) && result.review);
    assert(!slide_model_predict_image(slide, &image, NULL, &result));
    probabilities[0] = result.probability;
    assert(!wdbc_model_predict_row(wdbc, row, 30, &result));
    probabilities[1] = result.probability;
  }
  assert(!slide_model_run_self_test(slide) && !wdbc_model_run_self_test(wdbc));
  const bcsdk_box box = {60, 0, 10, 10};
  assert(slide_model_predict_image(slide, &image, &box, &result) == BCSDK_ERROR_INVALID_BOX);
  assert(!result.label && isnan(result.probability));
  ++image.width;
  assert(slide_model_predict_image(slide, &image, NULL, &result) == BCSDK_ERROR_LIMIT_EXCEEDED);
  assert(allocation_count == 0);

  image.stride = 1;
  assert(slide_model_predict_image(slide, &image, NULL, &result) == BCSDK_ERROR_INVALID_ARGUMENT);
  assert(strstr(slide_model_get_error_message(), "stride"));
  assert(wdbc_model_predict_row(wdbc, row, 29, &result) == BCSDK_ERROR_INVALID_ARGUMENT);
  assert(wdbc_model_predict_row(slide, row, 30, &result) == BCSDK_ERROR_INVALID_ARGUMENT);
  assert(wdbc_model_predict_row(NULL, row, 30, &result) == BCSDK_ERROR_INVALID_ARGUMENT);
  assert(wdbc_model_predict_row(wdbc, row, 30, NULL) == BCSDK_ERROR_INVALID_ARGUMENT);
  assert(wdbc_model_predict_row(wdbc, NULL, 30, &result) == BCSDK_ERROR_MISSING_INPUT);
  slide_model_destroy(slide);
  wdbc_model_destroy(wdbc);
  assert(slide_model_create(NULL, &slide) == BCSDK_ERROR_INVALID_ARGUMENT && !slide);
  slide_model_destroy(NULL);
  return NULL;
}

/* Reads the pixels and then the row from stdin. */
int main(int argument_count, char** arguments) {
  assert(argument_count == 2);
  weights_path = arguments[1];
  for (int y = 0; y < kSide; ++y) assert(fread(pixels[y], 3, kSide, stdin) == kSide);
  assert(fread(row, sizeof row, 1, stdin) == 1);
  pthread_t threads[kThreadCount];
  double probabilities[kThreadCount][2];
  for (int i = 0; i < kThreadCount; ++i)
    assert(!pthread_create(&threads[i], NULL, run_models, probabilities[i]));
  for (int i = 0; i < kThreadCount; ++i) assert(!pthread_join(threads[i], NULL));
  assert(memcmp(probabilities[0], probabilities[1], sizeof probabilities[0]) == 0);
  const bcsdk_model_info* info = wdbc_model_get_info();
  printf("%.17g %.17g %s %s %s\n", probabilities[0][0], probabilities[0][1], info->digest,
         info->classes[1], info->columns[29].name);
}
