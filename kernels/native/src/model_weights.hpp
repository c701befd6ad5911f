#pragma once

#include "bcsdk/model.h"

namespace bcsdk {

// A model's weights: those in the program, or else a read-only mapping of their file.
class Weights {
 public:
  Weights() = default;
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  ~Weights();

  // Checks the size and the id, which reads only the first page.
  bcsdk_error open(const bcsdk_model& model, const char* path);
  uint32_t compute_crc32() const;
  const uint8_t* data() const { return data_; }

 private:
  const uint8_t* data_ = nullptr;
  size_t size_ = 0;
  bool is_mapped_ = false;
};

}  // namespace bcsdk
