/* Tissue masks and tiles of H&E images. Images and masks have 8 bits and contiguous rows. */
#ifndef BCSDK_TISSUE_H
#define BCSDK_TISSUE_H

#include "bcsdk/errors.h"
#include "bcsdk/image.h"
#include "bcsdk/macenko.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BCSDK_MAX_TILES 4096

typedef struct {
  int background_level; /* the threshold for an image with no background, or with nothing else */
  int radius;           /* of the gaps and specks to remove */
  double min_tissue_fraction;
} bcsdk_tissue_options;

/* Writes a mask that is 255 on tissue. Unless `whitened` is NULL, also writes the image with a
 * white background. */
bcsdk_error bcsdk_mask_tissue(const bcsdk_image* image, bcsdk_tissue_options options, uint8_t* mask,
                              uint8_t* whitened);

/* Runs bcsdk_macenko. An image with fewer stained pixels than `min_stained_fraction` of its tissue
 * is darkened first, and is copied unchanged if it is still too pale. */
bcsdk_error bcsdk_normalize_stains(const bcsdk_image* image, const bcsdk_image* mask,
                                   const bcsdk_stains* reference, double min_stained_fraction,
                                   uint8_t* result);

/* Rounds `side` down to a multiple of `tile_side`, from 1 to `max_tile_count` tiles. */
size_t bcsdk_round_to_tiles(size_t side, size_t tile_side, size_t max_tile_count);

/* Writes up to BCSDK_MAX_TILES tiles that have `min_tissue_fraction` of tissue, in row order. A
 * mask with a single tile gives none, because that tile would duplicate the overview. */
bcsdk_status bcsdk_select_tiles(const bcsdk_image* mask, size_t tile_width, size_t tile_height,
                                double min_tissue_fraction, bcsdk_box* tiles, size_t* tile_count);

#ifdef __cplusplus
}
#endif
#endif
