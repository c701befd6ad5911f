/* The stages that are one call of OpenCV, here as in Python. */
#ifndef BCSDK_STAGES_OPENCV_H
#define BCSDK_STAGES_OPENCV_H

#include "bcsdk/model.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  BCSDK_OPENCV_AREA_RESIZE,
  BCSDK_OPENCV_CLAHE, /* `strength` is the clip limit, and `size` the tiles per side */
  BCSDK_OPENCV_STRETCH,
  BCSDK_OPENCV_GAUSSIAN, /* `strength` is sigma */
  BCSDK_OPENCV_MEDIAN    /* `size` is the radius */
} bcsdk_opencv_operation;

/* Writes the pixels of `result`. Both images are contiguous, with 8 bits. */
bcsdk_error bcsdk_run_opencv(bcsdk_opencv_operation operation, double strength, int size,
                             const bcsdk_image* image, const bcsdk_image* result);

#ifdef __cplusplus
}
#endif
#endif
