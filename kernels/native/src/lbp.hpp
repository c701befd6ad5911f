#pragma once

#include <stddef.h>
#include <stdint.h>

#include "bcsdk/lbp.h"
#include "src/isa.hpp"

namespace bcsdk {

constexpr int kLbpMaxPoints = 24;
constexpr int kLbpWeightBits = 15;
// Kernels process full blocks of this many pixels, so scratch rows are rounded up to it.
constexpr size_t kLbpBlockPixels = 64;
// Pixels are offset to signed values, which the paired multiply instruction requires.
constexpr int16_t kLbpZeroLevel = INT16_MIN;

struct LbpPoint {
  ptrdiff_t row, column;  // offset from the center to the top left of the four sampled pixels
  bool is_on_pixel;       // if set, the point is exactly that pixel and `weights` is unused
  int16_t weights[2][2];
};

struct LbpCircle {
  int point_count;
  int method;
  size_t code_bytes;
  LbpPoint points[kLbpMaxPoints];
};

template <Isa>
struct LbpKernels {
  // Copies an image row and adds kLbpZeroLevel.
  static void widen_pixels(const void* pixels, size_t pixel_bytes, size_t width, int16_t* row);
  // rows[0] is the row of the centers. Rows are padded with kLbpZeroLevel to the circle's extent.
  static void encode_pixels(const LbpCircle& circle, const int16_t* const* rows, size_t width,
                            void* codes);
};

}  // namespace bcsdk
