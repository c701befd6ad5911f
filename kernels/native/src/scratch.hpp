// Memory for the duration of one kernel call. It comes from the heap, except on a thread that has
// an active ScratchArena: a compiled model activates its own, so that predicting allocates nothing.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

namespace bcsdk {

// A stack of blocks in reserved address space, of which only the used pages take memory.
class ScratchArena {
 public:
  explicit ScratchArena(size_t capacity_bytes);
  ScratchArena(const ScratchArena&) = delete;
  ScratchArena& operator=(const ScratchArena&) = delete;
  ~ScratchArena();

  // Returns a block aligned to a cache line. Throws std::bad_alloc if the arena is full.
  void* allocate(size_t size_bytes);
  // Reclaims `block` if it is the newest. Others are reclaimed at the end of their ScratchScope.
  void deallocate(void* block, size_t size_bytes);
  bool contains(const void* block) const;

 private:
  friend class ScratchScope;
  char* memory_;
  size_t capacity_bytes_, used_bytes_ = 0;
};

// Activates `arena` on this thread, and at its end reclaims every block allocated meanwhile.
class ScratchScope {
 public:
  explicit ScratchScope(ScratchArena& arena);
  ScratchScope(const ScratchScope&) = delete;
  ScratchScope& operator=(const ScratchScope&) = delete;
  ~ScratchScope();

 private:
  ScratchArena &arena_, *previous_arena_;
  size_t used_bytes_;
};

void* allocate_scratch_bytes(size_t size_bytes, size_t alignment);
void free_scratch_bytes(void* block, size_t size_bytes, size_t alignment);

template <class T>
struct ScratchAllocator {
  using value_type = T;

  ScratchAllocator() = default;
  template <class U>
  ScratchAllocator(ScratchAllocator<U>) {}

  T* allocate(size_t count) {
    if (count > size_t(-1) / 2 / sizeof(T)) throw std::bad_alloc();
    return static_cast<T*>(allocate_scratch_bytes(count * sizeof(T), alignof(T)));
  }
  void deallocate(T* block, size_t count) {
    free_scratch_bytes(block, count * sizeof(T), alignof(T));
  }
  bool operator==(ScratchAllocator) const { return true; }
  bool operator!=(ScratchAllocator) const { return false; }
};

template <class T>
using ScratchVector = std::vector<T, ScratchAllocator<T>>;

template <class T>
struct ScratchDeleter {
  size_t count = 0;
  void operator()(T* block) const { ScratchAllocator<T>().deallocate(block, count); }
};

template <class T>
using ScratchArray = std::unique_ptr<T[], ScratchDeleter<T>>;

// Returns uninitialized elements.
template <class T>
ScratchArray<T> allocate_scratch(size_t count) {
  static_assert(std::is_trivial_v<T>);
  return ScratchArray<T>(ScratchAllocator<T>().allocate(count), {count});
}

}  // namespace bcsdk
