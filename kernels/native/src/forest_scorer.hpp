#pragma once

#include <cstddef>
#include <memory>

#include "src/forest_model.hpp"

namespace bcsdk::forest {

// Sums the leaves that rows reach, choosing the algorithm by forest, batch size and CPU. All
// algorithms give bit-identical sums.
class Scorer {
 public:
  virtual ~Scorer() = default;
  // Writes row_count x score_count sums.
  virtual void sum_leaves(const float* rows, size_t row_count, double* sums) const = 0;
  virtual void sum_leaves(const double* rows, size_t row_count, double* sums) const = 0;
  // Returns the minimum row count that justifies another thread.
  virtual size_t get_grain_size() const = 0;
};

std::unique_ptr<Scorer> make_scorer(const Model& model);

}  // namespace bcsdk::forest
