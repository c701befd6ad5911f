// Scratch rows for kernels that stream over an image.
#pragma once

#include <cstddef>
#include <cstdint>

#include "src/scratch.hpp"

namespace bcsdk {

constexpr size_t kCacheLineBytes = 64;

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Uninitialized rows aligned to cache lines, each preceded by `left_padding` elements.
template <class T>
class AlignedRowBuffer {
 public:
  AlignedRowBuffer(size_t row_count, size_t row_length, size_t left_padding = 0)
      : left_padding_(round_up(left_padding, kLineElements)),
        // An odd number of cache lines per row spreads a column over all cache sets.
        stride_(round_up(left_padding_ + row_length, kLineElements) | kLineElements),
        element_count_(row_count * stride_),
        storage_(allocate_scratch<T>(element_count_ + kLineElements)) {}

  T* operator[](size_t row) const { return begin() + row * stride_ + left_padding_; }

  // The range of all elements, including padding.
  T* begin() const {
    return storage_.get() +
           -reinterpret_cast<uintptr_t>(storage_.get()) % kCacheLineBytes / sizeof(T);
  }
  T* end() const { return begin() + element_count_; }

 private:
  static constexpr size_t kLineElements = kCacheLineBytes / sizeof(T);
  size_t left_padding_, stride_, element_count_;
  ScratchArray<T> storage_;
};

}  // namespace bcsdk
