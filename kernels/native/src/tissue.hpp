#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk {

// Loops over `count` contiguous pixels. A mask is 0 or 255.
template <Isa I>
struct TissueKernels {
  static void extract_green(const uint8_t* rgb, size_t count, uint8_t* green);
  static void whiten_background(const uint8_t* rgb, const uint8_t* mask, size_t count,
                                uint8_t* result);
  static size_t count_nonzero(const uint8_t* values, size_t count);
  // Counts the pixels that are at most `max_level` in every channel.
  static size_t count_dark_pixels(const uint8_t* rgb, size_t count, uint8_t max_level);
};

}  // namespace bcsdk
