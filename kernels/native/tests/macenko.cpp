#include "bcsdk/macenko.h"

#include <cmath>
#include <random>
#include <vector>

#include "check.hpp"

namespace {

const bcsdk_stains kReference{{{0.65, 0.70, 0.29}, {0.07, 0.99, 0.11}}, {1.9, 1.0}};

// Buffers have their exact sizes, so that the sanitizers detect any out-of-bounds access.
void test_image(size_t pixel_count, double max_concentration, int tissue, int thread_count) {
  std::minstd_rand generator(pixel_count);
  std::vector<uint8_t> image(3 * pixel_count), expected;
  // Random mixtures of two stains. `max_concentration` = 5 reaches the darkest pixels, which
  // produce the largest sums.
  for (size_t pixel = 0; pixel < pixel_count; ++pixel) {
    const double hematoxylin = max_concentration * (generator() % 100) / 100,
                 eosin = max_concentration * (generator() % 100) / 100;
    for (int c = 0; c < 3; ++c) {
      const double density =
          hematoxylin * kReference.densities[0][c] + eosin * kReference.densities[1][c];
      image[3 * pixel + c] = uint8_t(250 * std::exp(-density));
    }
  }
  for_each_isa([&] {
    std::vector<uint8_t> result(image.size());
    bcsdk_stains stains;
    CHECK(bcsdk_macenko_fit(image.data(), pixel_count, tissue, &stains, nullptr, thread_count) ==
          BCSDK_OK);
    CHECK(stains.densities[0][0] >= stains.densities[1][0]);
    CHECK(bcsdk_macenko(image.data(), pixel_count, tissue, &kReference, result.data(), nullptr,
                        thread_count) == BCSDK_OK);
    if (expected.empty()) expected = result;
    CHECK(result == expected);
    result = image;
    CHECK(bcsdk_macenko(result.data(), pixel_count, tissue, &kReference, result.data(), nullptr,
                        thread_count) == BCSDK_OK);
    CHECK(result == expected);
  });
}

}  // namespace

int main() {
  for (const size_t pixel_count : {127, 128, 129, 1023, 1024, 1025, 5000})
    for (const double max_concentration : {0.4, 1.0, 5.0})
      for (const int tissue : {BCSDK_TISSUE_DENSE, BCSDK_TISSUE_STAINED})
        test_image(pixel_count, max_concentration, tissue, 1);
  test_image(1100000, 1, BCSDK_TISSUE_DENSE, 2);

  for_each_isa([] {
    for (const size_t pixel_count : {1, 3000}) {
      for (const uint8_t level : {0, 100, 255}) {
        const std::vector<uint8_t> constant_image(3 * pixel_count, level);
        bcsdk_stains stains;
        int no_tissue = 0;
        CHECK(bcsdk_macenko_fit(constant_image.data(), pixel_count, BCSDK_TISSUE_DENSE, &stains,
                                &no_tissue, 1) == BCSDK_INVALID_ARGUMENT);
        CHECK(no_tissue == 1);
      }
    }
  });
}
