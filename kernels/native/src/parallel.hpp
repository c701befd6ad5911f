#pragma once

#include <algorithm>
#include <cstddef>
#include <future>
#include <vector>

namespace bcsdk {

// Calls body(begin, end) over [0, item_count) on up to `thread_count` threads, with at least
// `grain_size` items each, and rethrows the first exception.
//
// Threads last for one call, so no pool survives a fork or spins next to an inference engine's
// pool. Starting a thread costs tens of microseconds: choose a `grain_size` worth about 200 us.
template <class F>
void parallel_for(size_t item_count, size_t grain_size, int thread_count, F&& body) {
  const size_t chunk_count =
      std::min<size_t>(std::max(thread_count, 1), item_count / std::max<size_t>(grain_size, 1));
  if (chunk_count <= 1) return body(size_t{0}, item_count);
  std::vector<std::future<void>> futures;
  for (size_t chunk_index = 1; chunk_index < chunk_count; ++chunk_index) {
    // launch::deferred is the fallback when the system cannot create another thread.
    futures.push_back(std::async(std::launch::async | std::launch::deferred, [&, chunk_index] {
      body(item_count * chunk_index / chunk_count, item_count * (chunk_index + 1) / chunk_count);
    }));
  }
  body(size_t{0}, item_count / chunk_count);
  for (auto& future : futures) future.get();
}

}  // namespace bcsdk
