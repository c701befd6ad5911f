#pragma once

#include <pthread.h>

#include <atomic>
#include <vector>

#include "src/network/partition.hpp"
#include "src/network/validation.hpp"

namespace bcsdk::network {

// Zeroed memory that returns to the system when it is freed. It uses huge pages where possible.
class MappedMemory {
 public:
  explicit MappedMemory(size_t word_count);
  MappedMemory(const MappedMemory&) = delete;
  ~MappedMemory();
  float* get_data() const { return data_; }

 private:
  size_t byte_count_;
  void* mapping_;
  float* data_;
};

// Runs the layers of a plan in order, each on all threads.
//
// Each thread owns a contiguous share of a layer's tasks, which is about the same part of the image
// in every layer, so few values move between cores. A thread that has finished its share takes
// tasks from the others. One that the system has not scheduled therefore delays the others only
// while it holds a task.
class Executor {
 public:
  Executor(const Plan& plan, size_t thread_count);

  void run(const void* input, size_t case_count, float* const* outputs);
  // Runs one case on one thread, and writes the time of each layer.
  void measure_layers(const void* input, double* seconds);

 private:
  // The tasks of all layers are numbered consecutively.
  struct alignas(128) Worker {
    Executor* executor;
    float* scratch;
    pthread_t thread;
    alignas(64) std::atomic<size_t> next_number;  // the tasks of its shares below this are claimed
  };

  void load_input(const void* input, size_t first_case, size_t case_count);
  void prepare_partitions(size_t case_count, size_t thread_count);
  void run_layers(size_t case_count);
  void run_worker(size_t worker_index);
  // Claims and runs tasks of one share of a layer, and returns how many.
  size_t run_share(size_t layer_index, Range numbers, size_t owner_index, float* scratch);
  void run_layer(size_t index);

  const Plan& plan_;
  const MappedMemory memory_;  // the arena, and then each thread's scratch memory
  std::vector<Worker> workers_;
  std::vector<Task> tasks_;  // for each layer, with what all of its tasks share
  std::vector<Partition> partitions_;
  double case_multiplications_ = 0;
  size_t partitioned_case_count_ = 0, partitioned_thread_count_ = 0;
  alignas(64) std::atomic<size_t> completed_count_;
};

// The multiplications that `layer` executes for one case.
double count_multiplications(const Layer& layer);

}  // namespace bcsdk::network
