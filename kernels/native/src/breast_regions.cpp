#include "src/breast_regions.hpp"

namespace bcsdk {
namespace {

size_t find_root(ScratchVector<PixelRun>& runs, size_t index) {
  while (runs[index].region != index) index = runs[index].region = runs[runs[index].region].region;
  return index;
}

void link_runs(ScratchVector<PixelRun>& runs, size_t upper_index, size_t lower_index) {
  const PixelRun& upper = runs[upper_index];
  PixelRun& lower = runs[lower_index];
  // A trapezoid's rectangle, and half a pixel at each end where one run is longer.
  const int overlap = std::min(upper.end, lower.end) - std::max(upper.begin, lower.begin);
  if (overlap > 0)
    lower.doubled_area +=
        2 * (overlap - 1) + (upper.begin != lower.begin) + (upper.end != lower.end);
  const size_t first = find_root(runs, upper_index), second = find_root(runs, lower_index);
  runs[std::max(first, second)].region = std::min(first, second);
}

void fill_holes(Plane& mask) {
  const auto runs = find_runs(mask, false);
  ScratchVector<uint8_t> is_outside(runs.size());
  for (const PixelRun& run : runs) {
    is_outside[run.region] |=
        run.y == 0 || run.y + 1 == int(mask.height) || run.begin == 0 || run.end == int(mask.width);
  }
  for (const PixelRun& run : runs)
    if (!is_outside[run.region]) std::fill(mask[run.y] + run.begin, mask[run.y] + run.end, 1);
}

}  // namespace

ScratchVector<PixelRun> find_runs(const Plane& mask, bool is_foreground) {
  const auto is_member = [=](uint8_t value) { return (value != 0) == is_foreground; };
  const int reach = is_foreground ? 1 : 0;
  ScratchVector<PixelRun> runs;
  for (size_t y = 0, upper = 0; y < mask.height; ++y) {
    const size_t upper_end = runs.size();
    const uint8_t *row = mask[y], *row_end = row + mask.width;
    for (const uint8_t* next = row; (next = std::find_if(next, row_end, is_member)) != row_end;) {
      const int begin = int(next - row);
      next = std::find_if_not(next, row_end, is_member);
      const int end = int(next - row);
      runs.push_back({int(y), begin, end, runs.size(), 0});
      while (upper < upper_end && runs[upper].end + reach <= begin) ++upper;
      for (size_t i = upper; i < upper_end && runs[i].begin < end + reach; ++i)
        link_runs(runs, i, runs.size() - 1);
    }
    upper = upper_end;
  }
  for (size_t i = 0; i < runs.size(); ++i) runs[i].region = find_root(runs, i);
  return runs;
}

double keep_largest_region(Plane& mask) {
  fill_holes(mask);
  const auto runs = find_runs(mask, true);
  if (runs.empty()) return 0;
  ScratchVector<int> doubled_areas(runs.size());
  for (const PixelRun& run : runs) doubled_areas[run.region] += run.doubled_area;
  const auto largest = std::max_element(doubled_areas.rbegin(), doubled_areas.rend());
  const size_t region = &*largest - doubled_areas.data();
  for (const PixelRun& run : runs)
    std::fill(mask[run.y] + run.begin, mask[run.y] + run.end, run.region == region ? 255 : 0);
  return *largest / 2.0;
}

}  // namespace bcsdk
