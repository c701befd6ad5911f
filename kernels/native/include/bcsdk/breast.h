/* Breast segmentation of whole mammograms. */
#ifndef BCSDK_BREAST_H
#define BCSDK_BREAST_H

#include "bcsdk/errors.h"
#include "bcsdk/image.h"
#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The segmentation subsamples an image to between 1 and 2 times this size. */
#define BCSDK_BREAST_MASK_SIDE 256

/* Finds the breast's bounding box in an 8-bit grayscale image, and writes the pixels of that box
 * contiguously, with 0 outside the breast. `result` must be as large as the image.
 *
 * The breast is the largest bright region after a morphological opening, whose radius is
 * `opening_fraction` of the image's longer side. If the region includes a frame or a white strip,
 * that is erased and the image is segmented again. */
bcsdk_error bcsdk_crop_breast(const bcsdk_image* image, double opening_fraction, uint8_t* result,
                              bcsdk_box* box);

#ifdef __cplusplus
}
#endif
#endif
