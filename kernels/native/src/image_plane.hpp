// Small 8-bit grayscale images in scratch memory, and the statistics that segmentation needs.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "src/scratch.hpp"

namespace bcsdk {

struct Plane {
  Plane(size_t width, size_t height) : width(width), height(height), values(width * height) {}

  uint8_t* operator[](size_t y) { return values.data() + y * width; }
  const uint8_t* operator[](size_t y) const { return values.data() + y * width; }
  size_t size() const { return values.size(); }

  size_t width, height;
  ScratchVector<uint8_t> values;
};

// Flags for the rows and columns that are uniform and above a threshold, which tissue never is.
struct BrightLines {
  BrightLines(const Plane& plane, double threshold);
  ScratchVector<uint8_t> rows, columns;
};

class Histogram {
 public:
  Histogram(const uint8_t* values, size_t value_count);

  // These three describe the values that are at most `max_level`.
  size_t count_values(int max_level) const;
  double compute_mean(int max_level) const;    // 0 if there are none
  double compute_median(int max_level) const;  // 0 if there are none

  // Returns the level of the value at `rank` in ascending order, which must exist.
  int find_level(size_t rank) const;
  // Returns the lowest level that maximizes the variance between the two classes, or 0.
  int find_otsu_level() const;

 private:
  double sum_values(int max_level) const;
  std::array<size_t, 256> counts_{};
};

}  // namespace bcsdk
