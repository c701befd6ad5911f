#include "bcsdk/png.h"

#include "src/png.hpp"
#include "src/status.hpp"

using namespace bcsdk;

bcsdk_status bcsdk_png_unfilter(const uint8_t* filtered, size_t rows, size_t row_bytes,
                                size_t pixel_bytes, const uint8_t* above, uint8_t* out) {
  return translate_exceptions([&] {
    require(filtered && out, "filtered and out must not be null");
    require(pixel_bytes >= 1 && pixel_bytes <= kMaxPngPixelBytes,
            "pixel_bytes must be from 1 to 8; got %zu", pixel_bytes);
    for (size_t row = 0; row < rows; ++row) {
      require(filtered[row * (row_bytes + 1)] <= kPngPaeth,
              "unknown filter type %d; expected 0 to 4", filtered[row * (row_bytes + 1)]);
    }
    dispatch_isa([&](auto isa) {
      unfilter_png_rows<isa>({filtered, rows, row_bytes, pixel_bytes, above, out});
    });
  });
}
