#pragma once

#include "bcsdk/image_checks.h"
#include "src/image_view.hpp"

namespace bcsdk {

// The checks sample a grid of about this many pixels per side.
constexpr size_t kCheckSampleSide = 48;

// Rejects a crop if `spec` requires a whole mammogram, and the reverse.
bcsdk_error check_framing(const ImageView& image, bool has_box, const bcsdk_image_spec& spec,
                          bcsdk_image_header header);

}  // namespace bcsdk
