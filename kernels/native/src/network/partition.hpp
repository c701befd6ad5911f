// Divides a layer into tasks. The division changes the speed, but never a result.
#pragma once

#include "src/network/task.hpp"

namespace bcsdk::network {

struct Partition {
  size_t row_count, rows_per_task, panel_count, panels_per_task, group_count;

  size_t get_task_count() const;
  void select_task(size_t index, Task& task) const;
};

Partition partition_layer(const Layer& layer, size_t case_count, size_t thread_count);

// The scratch memory that is enough for any task of `layer`.
size_t get_scratch_words(const Layer& layer, size_t max_case_count);

}  // namespace bcsdk::network
