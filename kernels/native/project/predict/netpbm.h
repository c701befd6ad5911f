#ifndef PREDICT_NETPBM_H
#define PREDICT_NETPBM_H

#include "example_model.h"

/* Decodes a binary PGM or PPM file of `size` bytes in place, so that `image` points into `data`.
 * A null byte must follow the data. Returns NULL, or else the cause of the failure. */
const char* decode_netpbm(char* data, size_t size, bcsdk_image* image);

#endif
