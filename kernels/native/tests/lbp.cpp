#include "bcsdk/lbp.h"

#include <numeric>
#include <random>
#include <vector>

#include "check.hpp"

namespace {

// Buffers have their exact sizes, so that the sanitizers detect any out-of-bounds access.
void test_pattern(size_t height, size_t width, size_t pixel_bytes, bcsdk_lbp_pattern pattern,
                  int thread_count) {
  std::minstd_rand generator(width);
  std::vector<uint8_t> pixels(height * width * pixel_bytes);
  for (auto& byte : pixels) byte = generator() % 2 * 255;
  const bcsdk_grey_image image{pixels.data(), height, width, pixel_bytes};
  size_t bin_count, code_bytes;
  CHECK(bcsdk_lbp_codes(pattern, &bin_count, &code_bytes) == BCSDK_OK);

  std::vector<uint8_t> expected;
  for_each_isa([&] {
    std::vector<uint8_t> codes(height * width * code_bytes);
    CHECK(bcsdk_lbp(image, pattern, codes.data(), thread_count) == BCSDK_OK);
    if (expected.empty()) expected = codes;
    CHECK(codes == expected);
    if (bin_count > 1000) return;
    const size_t row_count = 1 + (height > 2), column_count = 1 + width / 40;
    std::vector<int64_t> counts(row_count * column_count * bin_count);
    CHECK(bcsdk_lbp_histogram(image, pattern, row_count, column_count, counts.data(),
                              thread_count) == BCSDK_OK);
    CHECK(std::accumulate(counts.begin(), counts.end(), size_t{0}) == height * width);
  });
}

}  // namespace

int main() {
  for (const size_t width : {1, 7, 16, 31, 32, 33, 63, 64, 65, 129})
    for (const int point_count : {1, 8, 16, 17, 24})
      for (const double radius : {0.3, 1.0, 2.5, 32.0, 1e9})
        for (int method = BCSDK_LBP_DEFAULT; method <= BCSDK_LBP_NRI_UNIFORM; ++method)
          for (const size_t pixel_bytes : {1, 2})
            test_pattern(1 + width % 9, width, pixel_bytes, {point_count, radius, method}, 1);
  test_pattern(1100, 700, 2, {24, 3, BCSDK_LBP_UNIFORM}, 2);

  uint8_t pixel = 0, code;
  int64_t counts[10];
  const bcsdk_lbp_pattern default_pattern{8, 1, BCSDK_LBP_UNIFORM};
  CHECK(bcsdk_lbp({&pixel, 0, 1, 1}, default_pattern, &code, 1) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_lbp({&pixel, 1, 1, 1}, {25, 1, 0}, &code, 1) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_lbp({&pixel, 1, 1, 1}, default_pattern, nullptr, 1) == BCSDK_INVALID_ARGUMENT);
  CHECK(bcsdk_lbp_histogram({&pixel, 1, 1, 1}, default_pattern, 2, 1, counts, 1) ==
        BCSDK_INVALID_ARGUMENT);
}
