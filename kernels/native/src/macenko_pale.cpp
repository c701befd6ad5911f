// Stain vectors are estimated from pixels that absorb in all three channels. If those are few, as
// under a bright lamp, the estimate is unreliable and would bleach the image.
#include <cmath>

#include "bcsdk/tissue.h"
#include "src/errors.hpp"
#include "src/image_view.hpp"
#include "src/macenko.hpp"
#include "src/tissue.hpp"

namespace bcsdk {
namespace {

constexpr uint8_t kMaxStainedLevel = 206;  // an optical density of 0.15

// Doubles the optical density relative to 255. Normalization removes the factor again.
void darken_samples(const uint8_t* samples, size_t count, uint8_t* result) {
  uint8_t table[256];
  for (int level = 0; level < 256; ++level)
    table[level] = uint8_t(std::lrint(kIncidentLight * level * level / (255 * 255)));
  for (size_t i = 0; i < count; ++i) result[i] = table[samples[i]];
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_error bcsdk_normalize_stains(const bcsdk_image* image, const bcsdk_image* mask,
                                   const bcsdk_stains* reference, double min_stained_fraction,
                                   uint8_t* result) {
  return translate_errors([&] {
    const ImageView view(image, 3), mask_view(mask, 1);
    require(result && result != view.pixels, "result must not be null or alias the image");
    const size_t count = view.pixel_count();
    const size_t tissue_count = dispatch_isa([&](auto isa) {
      return TissueKernels<isa>::count_nonzero(mask_view.get_row(0), mask_view.pixel_count());
    });
    const auto is_pale = [&](const uint8_t* rgb) {
      return dispatch_isa([&](auto isa) {
        return TissueKernels<isa>::count_dark_pixels(rgb, count, kMaxStainedLevel) <
               min_stained_fraction * tissue_count;
      });
    };
    const uint8_t* source = view.get_row(0);
    if (is_pale(source)) {
      darken_samples(source, 3 * count, result);
      if (is_pale(result)) {
        std::copy_n(source, 3 * count, result);
        return BCSDK_ERROR_NONE;
      }
      source = result;
    }
    int has_no_tissue = 0;
    const bcsdk_status status =
        bcsdk_macenko(source, count, BCSDK_TISSUE_DENSE, reference, result, &has_no_tissue, 1);
    return has_no_tissue ? BCSDK_ERROR_BLANK_IMAGE : static_cast<bcsdk_error>(status);
  });
}
