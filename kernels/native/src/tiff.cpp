// Sections 13 and 14 of TIFF 6.0.
#include "bcsdk/tiff.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "src/status.hpp"

namespace bcsdk {
namespace {

constexpr unsigned kClearCode = 256, kEndCode = 257, kFirstStringCode = 258, kMaxCodes = 4096;
constexpr int kMinCodeBits = 9;
constexpr size_t kVectorCopyBytes = 16;  // strings up to this long are copied as one vector

constexpr auto kLiterals = [] {
  std::array<uint8_t, 256 + kVectorCopyBytes> bytes{};
  for (size_t i = 0; i < 256; ++i) bytes[i] = uint8_t(i);
  return bytes;
}();

// Reads `code_bits` bits at `bit_offset`. They must be within `data`.
inline unsigned read_code(const uint8_t* data, size_t size, size_t bit_offset, int code_bits) {
  const size_t byte_offset = bit_offset / 8;
  const uint32_t third_byte = byte_offset + 2 < size ? data[byte_offset + 2] : 0;
  const uint32_t window =
      uint32_t{data[byte_offset]} << 24 | data[byte_offset + 1] << 16 | third_byte << 8;
  return window << bit_offset % 8 >> (32 - code_bits);
}

// Each dictionary string is an earlier output string plus the byte that follows it. The dictionary
// therefore points into the output, and a code costs one copy; libtiff follows a linked list.
void decompress_lzw(const uint8_t* data, size_t size, uint8_t* output, uint8_t* const output_end) {
  const uint8_t* starts[kMaxCodes + 1];  // the extra entry absorbs writes to a full dictionary
  uint16_t lengths[kMaxCodes + 1];
  for (size_t i = 0; i < 256; ++i) starts[i] = &kLiterals[i], lengths[i] = 1;
  require(size >= 2 && read_code(data, size, 0, kMinCodeBits) == kClearCode,
          "LZW data does not begin with a clear code");
  unsigned next_code = kFirstStringCode;
  int code_bits = kMinCodeBits;
  for (size_t bit_offset = 0; output != output_end;) {
    const unsigned code = bit_offset + code_bits <= 8 * size
                              ? read_code(data, size, bit_offset, code_bits)
                              : kEndCode;
    bit_offset += code_bits;
    if (code == kClearCode || code == kEndCode) {
      require(code == kClearCode, "data is truncated");
      next_code = kFirstStringCode, code_bits = kMinCodeBits;
      continue;
    }
    require(code < next_code, "invalid LZW code");
    const uint8_t* source = starts[code];
    const size_t remaining_bytes = output_end - output,
                 length = std::min<size_t>(lengths[code], remaining_bytes);
    if (length <= kVectorCopyBytes && remaining_bytes >= kVectorCopyBytes) {
      std::memmove(output, source, kVectorCopyBytes);
    } else {
      std::memmove(output, source, length);
    }
    output[length - 1] = source[length - 1];  // the newest string ends with the byte just written
    starts[next_code] = output, lengths[next_code] = uint16_t(length + 1);
    output += length;
    if (next_code < kMaxCodes && ++next_code == 1u << code_bits && next_code < kMaxCodes)
      ++code_bits;
  }
}

template <class T>
void accumulate_rows(T* row, size_t row_count, size_t row_length, size_t channel_count) {
  for (; row_count--; row += row_length) {
    for (size_t channel = 0; channel < channel_count; ++channel) {
      T sum = 0;
#pragma GCC unroll 4
      for (size_t i = channel; i < row_length; i += channel_count) row[i] = sum += row[i];
    }
  }
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_status bcsdk_tiff_lzw(const uint8_t* data, size_t size, uint8_t* out, size_t out_size) {
  return translate_exceptions([&] {
    require(data && out, "data and out must not be null");
    decompress_lzw(data, size, out, out + out_size);
  });
}

bcsdk_status bcsdk_tiff_unpredict(void* samples, size_t rows, size_t width, size_t channels,
                                  size_t sample_bytes) {
  return translate_exceptions([&] {
    require(samples, "samples must not be null");
    require(sample_bytes == 1 || sample_bytes == 2, "sample_bytes must be 1 or 2; got %zu",
            sample_bytes);
    if (sample_bytes == 1) {
      accumulate_rows(static_cast<uint8_t*>(samples), rows, width * channels, channels);
    } else {
      accumulate_rows(static_cast<uint16_t*>(samples), rows, width * channels, channels);
    }
  });
}
