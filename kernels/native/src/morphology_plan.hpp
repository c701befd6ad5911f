// A footprint compiled into steps that each take the extremum (min or max) of a few rows.
//
// The footprint is split into vertical runs. For one result row, each distinct run becomes a
// *table*: the extremum of the image over those rows. The result is the extremum of the tables,
// each shifted to its columns. A run reuses a shorter run that it contains, so a disk costs about
// two loads per pixel of its diameter. Long runs are built from *levels*, which hold the extremum
// of 4, 16, 64... rows. Wide blocks of equal runs are built the same way across columns, so the
// cost of a rectangle is logarithmic in its sides.
#pragma once

#include <cstddef>

#include "bcsdk/morphology.h"
#include "src/scratch.hpp"

namespace bcsdk {

struct MorphologyPlan {
  static constexpr int kImage = 0;  // planes 1 to `level_count` are the levels; the tables follow
  static constexpr int kResult = -1;

  struct Term {
    int plane, row;
    ptrdiff_t column;
  };

  struct Step {
    Term result;
    int begin, end;           // range in `terms`, at most kMaxTerms long
    ptrdiff_t extra_columns;  // columns to compute, minus the image width
  };

  int top = 0, bottom = 0, left = 0, right = 0;  // inclusive extent from the anchor
  int level_count = 0;                           // step i writes level i + 1
  int table_count = 0;
  ScratchVector<Term> terms;
  ScratchVector<Step> steps;
};

MorphologyPlan plan_morphology(bcsdk_footprint footprint, size_t height, size_t width);

}  // namespace bcsdk
