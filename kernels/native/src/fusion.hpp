#pragma once

#include "bcsdk/fusion.h"
#include "src/isa.hpp"

namespace bcsdk {

// Scratch size of fuse_cases, in vectors: one per input column, padding to round their count up,
// and two accumulator rows of one vector per class.
inline constexpr size_t kFusionPaddingColumns = 4, kFusionAccumulatorRows = 2;

// Returns false if a probability is outside [0, 1]. `scratch` must be aligned to the vector size.
template <Isa I, class T>
bool fuse_cases(const bcsdk_fusion& fusion, const T* probabilities, size_t case_count, T* fused,
                void* scratch);

}  // namespace bcsdk
