// JPEG byte, bit and Huffman readers. Section numbers refer to ITU-T T.81.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "src/status.hpp"

namespace bcsdk::jpeg {

struct ByteReader {
  const uint8_t *cursor, *end;

  bool is_at_end() const { return cursor == end; }

  ByteReader read_bytes(size_t byte_count) {
    require(byte_count <= static_cast<size_t>(end - cursor), "data is truncated");
    cursor += byte_count;
    return {cursor - byte_count, cursor};
  }

  unsigned read_byte() { return *read_bytes(1).cursor; }

  unsigned read_uint16() {
    const unsigned high = read_byte();
    return high << 8 | read_byte();
  }

  unsigned read_marker() {
    unsigned code = read_byte();
    require(code == 0xFF, "a marker is missing");
    while (code == 0xFF) code = read_byte();
    return code;
  }
};

// Reads entropy-coded data up to the next marker. Past it, reads return zeros and validate_position
// throws.
class BitReader {
 public:
  explicit BitReader(ByteReader bytes) : bytes_(bytes) {}

  // Returns the next 16 bits. Up to 32 bits may then be consumed.
  unsigned peek_bits() {
    if (bit_count_ < 32) refill_buffer();
    return buffer_ >> (bit_count_ - 16) & 0xFFFF;
  }

  void skip_bits(int bit_count) { bit_count_ -= bit_count; }

  // F.2.2.1: reads a signed value of `bit_count` bits.
  int read_signed(int bit_count) {
    skip_bits(bit_count);
    const int mask = (1 << bit_count) - 1, value = buffer_ >> bit_count_ & mask;
    return value - (2 * value <= mask) * mask;
  }

  void validate_position() const { require(bit_count_ >= padding_bit_count_, "data is truncated"); }

  // Returns a reader at the next marker. Like libjpeg, it accepts a few padding bytes.
  ByteReader finish_segment() {
    validate_position();
    refill_buffer();
    require(padding_bit_count_ > 0, "scan has trailing data after the last pixel");
    return bytes_;
  }

 private:
  void refill_buffer() {
    for (; bit_count_ <= 48; bit_count_ += 8) {
      const uint8_t*& cursor = bytes_.cursor;
      buffer_ <<= 8;
      if (cursor != bytes_.end &&
          (*cursor != 0xFF || (cursor + 1 != bytes_.end && cursor[1] == 0))) {
        buffer_ |= *cursor;
        cursor += 1 + (*cursor == 0xFF);
      } else {
        padding_bit_count_ += 8;
      }
    }
  }

  ByteReader bytes_;
  uint64_t buffer_ = 0;
  int bit_count_ = 0, padding_bit_count_ = 0;
};

// Annex C. A table that was never read contains no codes.
class HuffmanTable {
 public:
  struct Code {
    int length, symbol;
  };

  void read_table(ByteReader& reader) {
    *this = {};
    ByteReader code_counts = reader.read_bytes(16);
    for (int length = 1, code = 0, index = 0; length <= 16; ++length, code *= 2) {
      const int code_count = code_counts.read_byte();
      require(index + code_count <= 256 && code + code_count <= 1 << length,
              "invalid Huffman table");
      offsets_[length] = index - code;
      for (int i = 0; i < code_count; ++i, ++code) {
        const uint8_t symbol = symbols_[index++] = reader.read_byte();
        if (const int unused_bits = kLookupBits - length; unused_bits >= 0) {
          std::fill_n(lookup_table_ + (code << unused_bits), 1 << unused_bits,
                      length << 8 | symbol);
        }
      }
      code_limits_[length] = code;
    }
  }

  // Returns the code that starts the 16 bits of `lookahead`. Its length is 0 if there is none.
  Code find_code(int lookahead) const {
    if (const int entry = lookup_table_[lookahead >> (16 - kLookupBits)])
      return {entry >> 8, entry & 0xFF};
    for (int length = kLookupBits + 1; length <= 16; ++length) {
      if (const int code = lookahead >> (16 - length); code < code_limits_[length])
        return {length, symbols_[code + offsets_[length]]};
    }
    return {};
  }

  int decode_symbol(BitReader& bits) const {
    const Code code = find_code(bits.peek_bits());
    require(code.length, "invalid Huffman code");
    bits.skip_bits(code.length);
    return code.symbol;
  }

  // H.1.2.2, and F.2.2.1 for DC: a bit count followed by that many bits.
  int decode_difference(BitReader& bits) const {
    const int bit_count = decode_symbol(bits);
    require(bit_count <= 16, "invalid Huffman code");
    return bit_count == 16 ? 32768 : bits.read_signed(bit_count);
  }

 private:
  static constexpr int kLookupBits = 9;  // codes up to this length need one table lookup
  uint16_t lookup_table_[1 << kLookupBits] = {};
  uint8_t symbols_[256] = {};
  int code_limits_[17] = {}, offsets_[17] = {};
};

}  // namespace bcsdk::jpeg
