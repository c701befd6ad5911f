#include "bcsdk/morphology.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "check.hpp"

namespace {

std::minstd_rand generator;

struct Footprint {
  int height, width;
  std::vector<uint8_t> members;
};

template <class F>
Footprint make_footprint(int height, int width, F&& is_member) {
  Footprint footprint{height, width, {}};
  for (int y = 0; y < height; ++y)
    for (int x = 0; x < width; ++x)
      footprint.members.push_back(is_member(y - height / 2, x - width / 2));
  return footprint;
}

template <class T>
T erode_pixel(const std::vector<T>& image, int height, int width, const Footprint& footprint,
              int pixel) {
  T min_value = std::numeric_limits<T>::max();
  for (size_t i = 0; i < footprint.members.size(); ++i) {
    const int y = pixel / width + int(i) / footprint.width - footprint.height / 2;
    const int x = pixel % width + int(i) % footprint.width - footprint.width / 2;
    if (footprint.members[i] && y >= 0 && y < height && x >= 0 && x < width)
      min_value = std::min(min_value, image[y * width + x]);
  }
  return min_value;
}

// Buffers have their exact sizes, so that the sanitizers detect any out-of-bounds access.
template <class T>
void test_footprint(int height, int width, const Footprint& footprint, int thread_count = 1) {
  std::vector<T> pixels(height * width);
  for (T& pixel : pixels) pixel = T(generator());
  for (int operation = BCSDK_ERODE; operation <= BCSDK_TOP_HAT; ++operation) {
    std::vector<T> expected;
    for_each_isa([&] {
      std::vector<T> result(pixels.size());
      CHECK(bcsdk_morphology(
                operation, {pixels.data(), size_t(height), size_t(width), 1, sizeof(T)},
                {footprint.members.data(), size_t(footprint.height), size_t(footprint.width)},
                result.data(), thread_count) == BCSDK_OK);
      if (expected.empty()) expected = result;
      CHECK(result == expected);
    });
    if (operation != BCSDK_ERODE) continue;
    for (int pixel = 0; pixel < height * width; pixel += 1 + height * width / 100)
      CHECK(expected[pixel] == erode_pixel(pixels, height, width, footprint, pixel));
  }
}

}  // namespace

int main() {
  const auto include_all = [](int, int) { return true; };
  const Footprint footprints[] = {
      make_footprint(21, 21, [](int y, int x) { return y * y + x * x <= 100; }),
      make_footprint(3, 3, include_all), make_footprint(70, 40, include_all),
      make_footprint(8, 13, [](int, int) { return generator() % 2; }),
      make_footprint(9, 9, [](int y, int x) { return y == -4 && x == 4; })};
  for (const Footprint& footprint : footprints) {
    for (const int width : {1, 3, 15, 16, 17, 33, 63, 64, 65, 130}) {
      for (const int height : {1, 50}) {
        test_footprint<uint8_t>(height, width, footprint);
        test_footprint<uint16_t>(height, width, footprint);
        test_footprint<float>(height, width, footprint);
      }
    }
  }
  test_footprint<float>(600, 500, footprints[0], 2);

  const uint8_t one = 1, zero = 0;
  const float nan = NAN, half = 0.5f;
  float result;
  const auto is_rejected = [&](int operation, const float& pixel, const uint8_t& member) {
    return bcsdk_morphology(operation, {&pixel, 1, 1, 1, 4}, {&member, 1, 1}, &result, 1) ==
           BCSDK_INVALID_ARGUMENT;
  };
  CHECK(!is_rejected(BCSDK_ERODE, half, one));
  CHECK(is_rejected(BCSDK_ERODE, nan, one));
  CHECK(is_rejected(BCSDK_ERODE, half, zero));
  CHECK(is_rejected(6, half, one));
}
