#include "src/network/executor.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <new>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "bcsdk/network.h"

namespace bcsdk::network {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr size_t kSpinCount = 200, kWaitsBeforeYield = 10;
constexpr size_t kMaxUpcomingLayers = 16, kMaxUpcomingWords = 256 << 10;
// About 200 us of work, several times the cost of starting a thread.
constexpr double kMinThreadMultiplications = 8e6;

// AddressSanitizer takes a mapping as valid throughout, so a poisoned guard follows each region.
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kGuardWords = 4096;
void poison_guard(float* guard) { __asan_poison_memory_region(guard, kGuardWords * sizeof(float)); }
void unpoison_bytes(void* data, size_t count) { __asan_unpoison_memory_region(data, count); }
#else
constexpr size_t kGuardWords = 0;
void poison_guard(float*) {}
void unpoison_bytes(void*, size_t) {}
#endif

// Subnormal numbers are up to a hundred times slower on x86, and too small to change a result.
class SubnormalFlush {
#if defined(__x86_64__)
 public:
  SubnormalFlush() { _mm_setcsr(control_ | 0x8040); }
  ~SubnormalFlush() { _mm_setcsr(control_); }

 private:
  const unsigned control_ = _mm_getcsr();
#endif
};

// Returns false if `counter` has not reached `value` after a few microseconds.
bool wait_until_reached(const std::atomic<size_t>& counter, size_t value) {
  for (size_t spin_count = 0; spin_count < kSpinCount; ++spin_count) {
    if (counter.load(std::memory_order_acquire) >= value) return true;
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

void run_task(const Task& task) {
  dispatch_isa([&](auto isa) {
    switch (task.layer->kind) {
      case Kind::convolution:
        return run_convolution<isa>(task);
      case Kind::winograd:
        return run_winograd<isa>(task);
      case Kind::depthwise:
        return run_depthwise<isa>(task);
      case Kind::pool:
        return run_pool<isa>(task);
      case Kind::map:
        return run_map<isa>(task);
      case Kind::reduce:
        return run_reduce<isa>(task);
      case Kind::top_k:
        return run_top_k(task);
    }
  });
}

// Dense layers on one pixel use each weight once, so they cannot hide its latency themselves.
Range find_upcoming_words(const std::vector<Layer>& layers, size_t index) {
  Range words{0, 0};
  const size_t end = std::min(layers.size(), index + kMaxUpcomingLayers);
  for (size_t next = index + 1; next < end; ++next) {
    const Layer& layer = layers[next];
    if (!is_present(layer.weights)) continue;
    if (get_pixel_count(layer.output) > 1 || layer.weights.section != Section::constants) break;
    if (!words.end) words.begin = layer.weights.offset;
    words.end = std::min<size_t>(layer.weights.offset + layer.weights.shape[4],
                                 words.begin + kMaxUpcomingWords);
  }
  return {words.begin, std::max(words.begin, words.end)};
}

template <class T>
void convert_values(const void* source, size_t offset, size_t count, float* destination) {
  std::copy_n(static_cast<const T*>(source) + offset, count, destination);
}

}  // namespace

double count_multiplications(const Layer& layer) {
  const double channel_count = get_channel_count(layer.output);
  switch (layer.kind) {
    case Kind::convolution:
      return channel_count * get_pixel_count(layer.output) * get_product_shape(layer).depth;
    case Kind::winograd:
      return channel_count * get_tile_count(layer) * get_position_count(layer) *
             get_product_shape(layer).depth;
    case Kind::depthwise:
      return channel_count * get_pixel_count(layer.output) * layer.vertical.size *
             layer.horizontal.size;
    default:
      return 0;
  }
}

MappedMemory::MappedMemory(size_t word_count) : byte_count_(word_count * sizeof(float)) {
  const size_t alignment = byte_count_ >= kHugePageBytes / 2 ? kHugePageBytes : 1;
  const size_t used_bytes = round_up(byte_count_, alignment);
  byte_count_ = used_bytes + alignment;
  mapping_ = mmap(nullptr, byte_count_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<float*>(round_up(reinterpret_cast<uintptr_t>(mapping_), alignment));
#if defined(MADV_HUGEPAGE)
  if (alignment > 1) madvise(data_, used_bytes, MADV_HUGEPAGE);
#endif
}

MappedMemory::~MappedMemory() {
  unpoison_bytes(mapping_, byte_count_);
  munmap(mapping_, byte_count_);
}

Executor::Executor(const Plan& plan, size_t thread_count)
    : plan_(plan),
      memory_(round_up(plan.header.arena_words, 16) + kGuardWords +
              thread_count * (plan.scratch_words + kGuardWords)),
      workers_(thread_count),
      partitions_(plan.layers.size()) {
  float* guard = memory_.get_data() + round_up(plan.header.arena_words, 16);
  poison_guard(guard);
  for (size_t index = 0; index < thread_count; ++index) {
    workers_[index].executor = this;
    workers_[index].scratch = guard + kGuardWords;
    guard += kGuardWords + plan.scratch_words;
    poison_guard(guard);
  }
  for (const Layer& layer : plan.layers) {
    case_multiplications_ += count_multiplications(layer);
    tasks_.push_back({&layer,
                      memory_.get_data(),
                      plan.constants,
                      workers_[0].scratch,
                      {},
                      {},
                      0,
                      find_upcoming_words(plan.layers, tasks_.size())});
  }
}

void Executor::run(const void* input, size_t case_count, float* const* outputs) {
  [[maybe_unused]] const SubnormalFlush flush;
  for (size_t first = 0; first < case_count; first += plan_.header.max_case_count) {
    const size_t count = std::min<size_t>(case_count - first, plan_.header.max_case_count);
    load_input(input, first, count);
    run_layers(count);
    for (size_t index = 0; index < plan_.outputs.size(); ++index) {
      if (!outputs[index]) continue;
      const Port& port = plan_.outputs[index];
      std::copy_n(memory_.get_data() + port.offset, count * get_value_count(port),
                  outputs[index] + first * get_value_count(port));
    }
  }
}

void Executor::measure_layers(const void* input, double* seconds) {
  [[maybe_unused]] const SubnormalFlush flush;
  load_input(input, 0, 1);
  prepare_partitions(1, 1);
  for (size_t index = 0; index < plan_.layers.size(); ++index) {
    const auto start = std::chrono::steady_clock::now();
    run_layer(index);
    seconds[index] =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
}

void Executor::load_input(const void* input, size_t first_case, size_t case_count) {
  const size_t value_count = get_value_count(plan_.input);
  const auto convert = plan_.input.element_type == BCSDK_ELEMENT_UINT8     ? convert_values<uint8_t>
                       : plan_.input.element_type == BCSDK_ELEMENT_FLOAT32 ? convert_values<float>
                                                                           : convert_values<double>;
  convert(input, first_case * value_count, case_count * value_count,
          memory_.get_data() + plan_.input.offset);
}

void Executor::prepare_partitions(size_t case_count, size_t thread_count) {
  if (case_count == partitioned_case_count_ && thread_count == partitioned_thread_count_) return;
  for (size_t index = 0; index < plan_.layers.size(); ++index) {
    partitions_[index] = partition_layer(plan_.layers[index], case_count, thread_count);
  }
  partitioned_case_count_ = case_count;
  partitioned_thread_count_ = thread_count;
}

void Executor::run_layers(size_t case_count) {
  const size_t thread_count = std::clamp<double>(
      case_count * case_multiplications_ / kMinThreadMultiplications, 1, workers_.size());
  prepare_partitions(case_count, thread_count);
  if (thread_count == 1) {
    for (size_t index = 0; index < plan_.layers.size(); ++index) run_layer(index);
    return;
  }
  completed_count_ = 0;
  for (Worker& worker : workers_) worker.next_number = 0;
  const auto start_worker = [](void* argument) -> void* {
    [[maybe_unused]] const SubnormalFlush flush;
    const Worker* worker = static_cast<Worker*>(argument);
    worker->executor->run_worker(worker - worker->executor->workers_.data());
    return nullptr;
  };
  size_t started_count = 1;  // if a thread cannot start, the others take its tasks
  for (; started_count < thread_count; ++started_count) {
    Worker& worker = workers_[started_count];
    if (pthread_create(&worker.thread, nullptr, start_worker, &worker)) break;
  }
  run_worker(0);
  for (size_t index = 1; index < started_count; ++index)
    pthread_join(workers_[index].thread, nullptr);
}

void Executor::run_worker(size_t worker_index) {
  const size_t thread_count = partitioned_thread_count_;
  float* scratch = workers_[worker_index].scratch;
  Range numbers{0, 0};
  for (size_t index = 0; index < plan_.layers.size(); ++index) {
    numbers = {numbers.end, numbers.end + partitions_[index].get_task_count()};
    for (size_t attempt = 0; attempt == 0 || !wait_until_reached(completed_count_, numbers.end);
         ++attempt) {
      const size_t owner_index = (worker_index + attempt) % thread_count;
      if (const size_t count = run_share(index, numbers, owner_index, scratch)) {
        completed_count_ += count;
      } else if (attempt > kWaitsBeforeYield) {
        sched_yield();
      }
    }
  }
}

size_t Executor::run_share(size_t layer_index, Range numbers, size_t owner_index, float* scratch) {
  const auto get_first_number = [&](size_t owner) {
    return numbers.begin +
           divide_up((numbers.end - numbers.begin) * owner, partitioned_thread_count_);
  };
  const size_t first = get_first_number(owner_index), end = get_first_number(owner_index + 1);
  std::atomic<size_t>& next_number = workers_[owner_index].next_number;
  Task task = tasks_[layer_index];
  task.scratch = scratch;
  size_t count = 0;
  for (size_t seen = next_number; std::max(seen, first) < end;) {
    const size_t number = std::max(seen, first);
    if (!next_number.compare_exchange_weak(seen, number + 1)) continue;
    partitions_[layer_index].select_task(number - numbers.begin, task);
    run_task(task);
    ++count;
    seen = number + 1;
  }
  return count;
}

void Executor::run_layer(size_t index) {
  Task task = tasks_[index];
  for (size_t number = 0, count = partitions_[index].get_task_count(); number < count; ++number) {
    partitions_[index].select_task(number, task);
    run_task(task);
  }
}

}  // namespace bcsdk::network
