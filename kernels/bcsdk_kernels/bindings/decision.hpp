#pragma once

#include <cstdint>
#include <vector>

#include "bcsdk/decision.h"
#include "floats.hpp"

namespace bcsdk {

// A bcsdk_decision that owns its arrays, with the review reason of each flag.
class Classifier {
 public:
  Classifier(const py::bytes& is_malignant, double threshold, double review_low, double review_high,
             size_t member_count, double max_spread, int biopsy_index, size_t score_count,
             const py::tuple& reasons);
  Classifier(const Classifier&) = delete;

  const bcsdk_decision& get_decision() const { return decision_; }
  size_t flag_count() const { return reasons_.size(); }

  // Returns the reasons of those of one case's `flags` that are set.
  py::list list_reasons(const uint8_t* flags) const;

 private:
  std::vector<uint8_t> is_malignant_;
  bcsdk_decision decision_;
  py::tuple reasons_;
};

}  // namespace bcsdk
