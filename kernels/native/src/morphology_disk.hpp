#pragma once

#include "bcsdk/morphology.h"
#include "src/errors.hpp"
#include "src/scratch.hpp"

namespace bcsdk {

// A disk or a square with a side of 2 * `radius` + 1, in scratch memory.
class Footprint {
 public:
  Footprint(size_t radius, bool is_disk) : side_(2 * radius + 1), members_(side_ * side_, 1) {
    if (is_disk) bcsdk_fill_disk(radius, members_.data());
  }

  void apply(int operation, const uint8_t* pixels, size_t width, size_t height, uint8_t* result,
             size_t channel_count = 1) const {
    require_success(bcsdk_morphology(operation, {pixels, height, width, channel_count, 1},
                                     {members_.data(), side_, side_}, result, 1));
  }

 private:
  size_t side_;
  ScratchVector<uint8_t> members_;
};

}  // namespace bcsdk
