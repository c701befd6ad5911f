#include "src/model_weights.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "src/errors.hpp"

namespace bcsdk {

Weights::~Weights() {
  if (is_mapped_) munmap(const_cast<uint8_t*>(data_), size_);
}

bcsdk_error Weights::open(const bcsdk_model& model, const char* path) {
  size_ = model.weights_size;
  data_ = model.embedded_weights;
  if (data_) return BCSDK_ERROR_NONE;
  require(path, "weights_path must not be null, because the weights are not embedded");
  const auto report_system_error = [&](int number) {
    return report_error(BCSDK_ERROR_INVALID_WEIGHTS, "%s: %s", path, std::strerror(number));
  };
  const int descriptor = ::open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return report_system_error(errno);
  struct stat status;
  const bool has_size = fstat(descriptor, &status) == 0 && size_t(status.st_size) == size_;
  void* memory = has_size ? mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int mapping_error = errno;
  close(descriptor);
  if (memory == MAP_FAILED) return report_system_error(mapping_error);
  data_ = static_cast<const uint8_t*>(memory);
  is_mapped_ = has_size;
  if (has_size && std::memcmp(data_, model.weights_id, BCSDK_WEIGHTS_ID_BYTES) == 0)
    return BCSDK_ERROR_NONE;
  return report_error(BCSDK_ERROR_INVALID_WEIGHTS,
                      "%s is truncated, or is not the weights file of this library; use the file "
                      "of %zu bytes that `bcsdk compile` wrote with it",
                      path, size_);
}

// The checksum of zlib.
uint32_t Weights::compute_crc32() const {
  uint32_t table[256];
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xedb88320;
  }
  uint32_t crc = ~0u;
  for (size_t i = 0; i < size_; ++i) crc = table[uint8_t(crc ^ data_[i])] ^ crc >> 8;
  return ~crc;
}

}  // namespace bcsdk
