#include "src/image_plane.hpp"

#include <numeric>

namespace bcsdk {
namespace {

constexpr int kMaxLineRange = 6;  // in 8-bit levels, along a row or column of a frame

}  // namespace

BrightLines::BrightLines(const Plane& plane, double threshold)
    : rows(plane.height), columns(plane.width) {
  const auto is_bright_line = [&](uint8_t low, uint8_t high) {
    return low > threshold && high - low <= kMaxLineRange;
  };
  const size_t width = plane.width;
  ScratchVector<uint8_t> column_lows(width, 255), column_highs(width, 0);
  uint8_t *lows = column_lows.data(), *highs = column_highs.data();
  for (size_t y = 0; y < plane.height; ++y) {
    const uint8_t* row = plane[y];
    uint8_t low = 255, high = 0;
    for (size_t x = 0; x < width; ++x) {
      const uint8_t value = row[x];
      low = std::min(low, value);
      high = std::max(high, value);
      lows[x] = std::min(lows[x], value);
      highs[x] = std::max(highs[x], value);
    }
    rows[y] = is_bright_line(low, high);
  }
  for (size_t x = 0; x < width; ++x) columns[x] = is_bright_line(lows[x], highs[x]);
}

// Adjacent values are often equal, and a single counter would serialize their increments.
Histogram::Histogram(const uint8_t* values, size_t value_count) {
  constexpr size_t kCopyCount = 4;
  size_t copies[kCopyCount][256] = {}, i = 0;
  for (; i + kCopyCount <= value_count; i += kCopyCount)
    for (size_t copy = 0; copy < kCopyCount; ++copy) ++copies[copy][values[i + copy]];
  for (; i < value_count; ++i) ++counts_[values[i]];
  for (const auto& copy : copies)
    for (int level = 0; level < 256; ++level) counts_[level] += copy[level];
}

size_t Histogram::count_values(int max_level) const {
  return std::accumulate(counts_.begin(), counts_.begin() + max_level + 1, size_t{0});
}

double Histogram::sum_values(int max_level) const {
  double total = 0;
  for (int level = 0; level <= max_level; ++level) total += double(level) * counts_[level];
  return total;
}

double Histogram::compute_mean(int max_level) const {
  const size_t count = count_values(max_level);
  return count ? sum_values(max_level) / count : 0;
}

double Histogram::compute_median(int max_level) const {
  const size_t count = count_values(max_level);
  return count ? (find_level((count - 1) / 2) + find_level(count / 2)) / 2.0 : 0;
}

int Histogram::find_level(size_t rank) const {
  int level = 0;
  for (; rank >= counts_[level]; ++level) rank -= counts_[level];
  return level;
}

int Histogram::find_otsu_level() const {
  const double count = count_values(255), total = sum_values(255);
  double lower_count = 0, lower_total = 0, max_variance = 0;
  int best_level = 0;
  for (int level = 0; level < 256; ++level) {
    lower_count += counts_[level];
    lower_total += double(level) * counts_[level];
    const double upper_count = count - lower_count;
    if (lower_count == 0 || upper_count == 0) continue;
    const double gap = (total - lower_total) / upper_count - lower_total / lower_count;
    const double variance = lower_count * upper_count * gap * gap;
    if (variance > max_variance) {
      max_variance = variance;
      best_level = level;
    }
  }
  return best_level;
}

}  // namespace bcsdk
