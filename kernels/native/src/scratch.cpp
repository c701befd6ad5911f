#include "src/scratch.hpp"

#include <sys/mman.h>

#include <cstdint>
#include <new>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) static_cast<void>(0)
#endif

namespace bcsdk {
namespace {

constexpr size_t kAlignment = 64;

thread_local ScratchArena* active_arena;

// A block is followed by at least one byte, in which AddressSanitizer detects an overflow.
size_t get_padded_size(size_t size_bytes) { return (size_bytes / kAlignment + 1) * kAlignment; }

}  // namespace

ScratchArena::ScratchArena(size_t capacity_bytes)
    : capacity_bytes_(get_padded_size(capacity_bytes)) {
  void* memory = mmap(nullptr, capacity_bytes_, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  memory_ = static_cast<char*>(memory);
}

ScratchArena::~ScratchArena() { munmap(memory_, capacity_bytes_); }

void* ScratchArena::allocate(size_t size_bytes) {
  if (size_bytes >= capacity_bytes_ - used_bytes_) throw std::bad_alloc();
  char* block = memory_ + used_bytes_;
  used_bytes_ += get_padded_size(size_bytes);
  ASAN_POISON_MEMORY_REGION(block + size_bytes, get_padded_size(size_bytes) - size_bytes);
  return block;
}

void ScratchArena::deallocate(void* block, size_t size_bytes) {
  const size_t padded_size = get_padded_size(size_bytes);
  if (static_cast<char*>(block) + padded_size != memory_ + used_bytes_) return;
  ASAN_UNPOISON_MEMORY_REGION(block, padded_size);
  used_bytes_ -= padded_size;
}

bool ScratchArena::contains(const void* block) const {
  return uintptr_t(block) - uintptr_t(memory_) < capacity_bytes_;
}

ScratchScope::ScratchScope(ScratchArena& arena)
    : arena_(arena),
      previous_arena_(std::exchange(active_arena, &arena)),
      used_bytes_(arena.used_bytes_) {}

ScratchScope::~ScratchScope() {
  ASAN_UNPOISON_MEMORY_REGION(arena_.memory_ + used_bytes_, arena_.used_bytes_ - used_bytes_);
  arena_.used_bytes_ = used_bytes_;
  active_arena = previous_arena_;
}

// An aligned heap allocation is several times slower than a plain one.
void* allocate_scratch_bytes(size_t size_bytes, size_t alignment) {
  if (active_arena) return active_arena->allocate(size_bytes);
  if (alignment <= alignof(std::max_align_t)) return ::operator new(size_bytes);
  return ::operator new(size_bytes, std::align_val_t{alignment});
}

void free_scratch_bytes(void* block, size_t size_bytes, size_t alignment) {
  if (active_arena && active_arena->contains(block))
    return active_arena->deallocate(block, size_bytes);
  if (alignment <= alignof(std::max_align_t)) return ::operator delete(block);
  ::operator delete(block, std::align_val_t{alignment});
}

}  // namespace bcsdk
