// Random rows of varying length, in exactly sized buffers. All instruction sets must agree.
#include "bcsdk/png.h"

#include <random>
#include <vector>

#include "check.hpp"

int main() {
  std::mt19937 generator(1);
  for (int trial = 0; trial < 500; ++trial) {
    const size_t row_count = 1 + generator() % 80, row_bytes = 1 + generator() % 600,
                 bytes_per_pixel = generator() % 10;
    std::vector<uint8_t> filtered(row_count * (row_bytes + 1)), expected;
    for (uint8_t& byte : filtered) byte = generator();
    for (size_t row = 0; row < row_count; ++row) filtered[row * (row_bytes + 1)] %= 5;
    const bool has_unknown_filter = trial % 10 == 0;
    if (has_unknown_filter)
      filtered[generator() % row_count * (row_bytes + 1)] = 5 + generator() % 251;
    const uint8_t* previous_row = trial % 3 ? &filtered[filtered.size() - row_bytes] : nullptr;
    for_each_isa([&] {
      std::vector<uint8_t> output(row_count * row_bytes);
      const auto status = bcsdk_png_unfilter(filtered.data(), row_count, row_bytes, bytes_per_pixel,
                                             previous_row, output.data());
      CHECK((status == BCSDK_OK) ==
            (bytes_per_pixel >= 1 && bytes_per_pixel <= 8 && !has_unknown_filter));
      if (expected.empty()) expected = output;
      CHECK(output == expected);
    });
  }
}
