/* Detects drift: a sequence of images of which most are outliers, as from another site. */
#ifndef BCSDK_DRIFT_H
#define BCSDK_DRIFT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The last 16 images. All zeros at the start of a sequence. */
typedef struct {
  uint16_t outlier_bits; /* bit 0 is the newest image */
  int image_count;
} bcsdk_drift_window;

/* Adds an image to `window`. Returns whether it has at least 4 images, and 60% are outliers. */
int bcsdk_update_drift_window(bcsdk_drift_window* window, int is_outlier);

#ifdef __cplusplus
}
#endif
#endif
