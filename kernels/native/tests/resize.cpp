// Random image sizes, in exactly sized buffers. All instruction sets must agree.
#include "bcsdk/resize.h"

#include <random>
#include <vector>

#include "check.hpp"

int main() {
  std::mt19937 generator(1);
  const auto draw_side = [&] { return size_t{1} + generator() % 70; };
  for (int trial = 0; trial < 300; ++trial) {
    const size_t height = draw_side(), width = draw_side(), channel_count = 1 + generator() % 4;
    const size_t new_height = draw_side(), new_width = draw_side();
    std::vector<uint8_t> image(height * width * channel_count), expected;
    for (uint8_t& value : image) value = generator();
    for_each_isa([&] {
      std::vector<uint8_t> result(new_height * new_width * channel_count);
      CHECK(bcsdk_resize(image.data(), height, width, channel_count, result.data(), new_height,
                         new_width) == BCSDK_OK);
      if (expected.empty()) expected = result;
      CHECK(result == expected);
    });
  }
  // The expected values are OpenCV's output.
  const uint8_t ramp[] = {0, 100, 255};
  uint8_t upscaled[5];
  CHECK(bcsdk_resize(ramp, 1, 3, 1, upscaled, 1, 5) == BCSDK_OK);
  CHECK(upscaled[0] == 0 && upscaled[1] == 40 && upscaled[2] == 100 && upscaled[3] == 193 &&
        upscaled[4] == 255);
}
