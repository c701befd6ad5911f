// The connected regions of a mask, as horizontal runs of pixels.
#pragma once

#include "src/image_plane.hpp"

namespace bcsdk {

struct PixelRun {
  int y, begin, end;
  size_t region;  // the index of its region's first run
  // Twice the area that the run adds to its region's outline, a polygon through pixel centers.
  int doubled_area;
};

// Returns the runs of nonzero pixels, which connect diagonally, or of zero pixels, which do not.
ScratchVector<PixelRun> find_runs(const Plane& mask, bool is_foreground);

// Keeps the region with the largest outline, filled with 255. Returns the area of that outline.
double keep_largest_region(Plane& mask);

}  // namespace bcsdk
