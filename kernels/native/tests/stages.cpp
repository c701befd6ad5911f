// The image checks and stage kernels on random sizes, in exactly sized buffers. All instruction
// sets must agree.
#include <algorithm>
#include <random>
#include <vector>

#include "bcsdk_kernels.h"
#include "check.hpp"

namespace {

using Bytes = std::vector<uint8_t>;

// Returns every output, and the status of each call that may reject the image.
Bytes run_kernels(const bcsdk_image& image, bcsdk_antialias_options resize_options) {
  Bytes outputs;
  const auto collect = [&](size_t size, auto&& call) {
    Bytes result(size);
    const int status = call(result.data());
    CHECK(status != BCSDK_INVALID_ARGUMENT);
    outputs.push_back(status);
    outputs.insert(outputs.end(), result.begin(), result.end());
    return result;
  };
  const size_t pixel_count = image.width * image.height;
  bcsdk_box box;
  for (const int framing : {BCSDK_FRAMING_CROP, BCSDK_FRAMING_WHOLE}) {
    const bcsdk_image_spec spec{image.channel_count == 3, 0, framing, 0, 0};
    collect(0, [&](uint8_t*) { return bcsdk_check_image(&image, nullptr, &spec, {}, &box); });
  }
  collect(pixel_count, [&](uint8_t* result) { return bcsdk_convert_image(&image, 1, result); });
  if (image.sample_bytes == 2) return outputs;
  collect(resize_options.width * resize_options.height * image.channel_count, [&](uint8_t* result) {
    return bcsdk_resize_antialiased(&image, resize_options, result);
  });
  if (image.channel_count == 1) {
    collect(pixel_count,
            [&](uint8_t* result) { return bcsdk_crop_breast(&image, 0.01, result, &box); });
    return outputs;
  }
  float statistics[BCSDK_COLOR_STATISTIC_COUNT];
  double deviation;
  CHECK(bcsdk_compute_color_statistics(&image, statistics) == BCSDK_OK);
  CHECK(bcsdk_compute_stain_deviation(&image, &deviation) == BCSDK_OK && deviation >= 0);
  Bytes mask_values(pixel_count);
  collect(3 * pixel_count, [&](uint8_t* result) {
    return bcsdk_mask_tissue(&image, {215, 1, 0.01}, mask_values.data(), result);
  });
  const bcsdk_image mask{mask_values.data(), image.width, image.height, 1, 1, 0};
  const bcsdk_stains reference{{{0.65, 0.70, 0.29}, {0.07, 0.99, 0.11}}, {1.5, 0.8}};
  collect(3 * pixel_count, [&](uint8_t* result) {
    return bcsdk_normalize_stains(&image, &mask, &reference, 0.5, result);
  });
  return outputs;
}

}  // namespace

int main() {
  std::mt19937 generator(1);
  const auto draw_side = [&](size_t max_side) { return size_t{1} + generator() % max_side; };
  for (int trial = 0; trial < 120; ++trial) {
    const size_t max_side = trial % 10 == 0 ? 600 : trial % 3 ? 140 : 9;
    bcsdk_image image{nullptr,
                      draw_side(max_side),
                      draw_side(std::min<size_t>(max_side, 140)),
                      generator() % 2 ? 3u : 1u,
                      trial % 7 ? 1u : 2u,
                      0};
    Bytes pixels(image.width * image.height * image.channel_count * image.sample_bytes);
    // Runs of white, black and noise.
    for (size_t i = 0, kind = 0; i < pixels.size(); ++i) {
      if (generator() % 200 == 0) kind = generator() % 3;
      pixels[i] = kind == 0 ? generator() : kind == 1 ? 255 : 0;
    }
    image.pixels = pixels.data();
    const bcsdk_antialias_options options{draw_side(30), draw_side(30), trial % 2 * 32u,
                                          trial % 4 < 2};
    Bytes expected;
    for_each_isa([&] {
      const Bytes actual = run_kernels(image, options);
      if (expected.empty()) expected = actual;
      CHECK(actual == expected);
    });
  }
}
