/* Macenko stain normalization of 8-bit RGB images. */
#ifndef BCSDK_MACENKO_H
#define BCSDK_MACENKO_H

#include "bcsdk/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Index 0 is hematoxylin and index 1 is eosin. */
typedef struct {
  double densities[2][3];       /* unit vectors of optical density: red, green, blue */
  double max_concentrations[2]; /* the 99th percentiles */
} bcsdk_stains;

/* Selects the pixels from which the stains are estimated: those with a density above 0.15 in
 * every channel (DENSE), or above 0.3 in any channel (STAINED). DENSE falls back to STAINED. */
enum { BCSDK_TISSUE_DENSE, BCSDK_TISSUE_STAINED };

/* `rgb` contains 3 x `pixels` bytes. If either function fails because the image has too little
 * tissue to separate two stains, it sets *no_tissue to 1. `no_tissue` may be NULL. */
bcsdk_status bcsdk_macenko_fit(const uint8_t* rgb, size_t pixels, int tissue, bcsdk_stains* stains,
                               int* no_tissue, int threads);

/* Normalizes the image to the stains of `reference`. `result` may alias `rgb`. */
bcsdk_status bcsdk_macenko(const uint8_t* rgb, size_t pixels, int tissue,
                           const bcsdk_stains* reference, uint8_t* result, int* no_tissue,
                           int threads);

#ifdef __cplusplus
}
#endif
#endif
