#pragma once

#include <vector>

#include "src/network/plan.hpp"

namespace bcsdk::network {

// The records are copies, so a change to a mapped file cannot invalidate them.
struct Plan {
  Header header;
  Port input;
  std::vector<Port> outputs;
  std::vector<Layer> layers;
  const float* constants;
  size_t scratch_words = 0;  // for each thread
};

// Throws std::invalid_argument unless running the plan stays within its arena and constants.
Plan read_plan(const void* data, size_t size);

size_t get_value_count(const Port& port);

}  // namespace bcsdk::network
