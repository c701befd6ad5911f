#pragma once

#include <stddef.h>

#include "src/isa.hpp"

namespace bcsdk {

// Returns the squared norm of the product of a row-major matrix and `vector`.
template <Isa I>
float compute_projected_norm(const float* matrix, size_t row_count, const float* vector,
                             size_t length);

}  // namespace bcsdk
