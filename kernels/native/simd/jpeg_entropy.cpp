// Huffman decoding is scalar. It is compiled per instruction set for BMI2's single-cycle shifts.
//
// Its speed is the latency from one table lookup to the next, so a lookup yields up to two
// coefficients, and the only unpredictable branch is the end of a block.
#include "simd/vec.hpp"
#include "src/jpeg_blocks.hpp"

namespace bcsdk::jpeg {
namespace {

// The next bits of a stream, from the most significant. After a refill, at least 56 are valid.
struct BitBuffer {
  const uint8_t* cursor;
  uint64_t bits = 0;
  size_t bit_count = 0;

  void refill() {
    uint64_t word;
    __builtin_memcpy(&word, cursor, sizeof word);
    bits |= __builtin_bswap64(word) >> bit_count;
    cursor += (bit_count ^ 63) >> 3;
    bit_count |= 56;
  }

  void skip_bits(size_t count) {
    bits <<= count;
    bit_count -= count;
  }

  size_t get_position(const uint8_t* start) const { return 8 * (cursor - start) - bit_count; }

  // An entry consumes at most 31 bits, so the lookup need not wait for the refill.
  template <class Table>
  const CoefficientEntry& look_up(const Table& table) {
    const CoefficientEntry& entry = table.entries[bits >> (64 - Table::kIndexBits)];
    refill();
    return entry;
  }

  uint16_t peek_first_value(const CoefficientEntry& entry) const {
    return (bits >> entry.first_shift) + entry.first_bias;
  }
};

inline uint16_t decode_dc_difference(BitBuffer& buffer, const DcTable& table) {
  const auto consume = [&](const CoefficientEntry& entry) {
    const uint16_t value = buffer.peek_first_value(entry);
    buffer.skip_bits(entry.bit_count);
    return value;
  };
  const CoefficientEntry& entry = buffer.look_up(table);
  if (__builtin_expect(entry.bit_count, 1)) return consume(entry);
  return consume(decode_long_code(*table.codes, true, buffer.bits));
}

// Returns false if the block has more than 64 coefficients. Overwrites block[0].
inline bool decode_ac_coefficients(BitBuffer& buffer, const AcTable& table, int16_t* block) {
  for (size_t index = 0;;) {
    const CoefficientEntry& entry = buffer.look_up(table);
    const size_t first_index = index + entry.first_step;
    index = first_index + entry.second_step;
    block[kZigzag[index]] = entry.second_value;  // overwritten next if there is no second value
    block[kZigzag[first_index]] = buffer.peek_first_value(entry);
    if (__builtin_expect(index < 63, 1)) {
      buffer.skip_bits(entry.bit_count);
      continue;
    }
    const bool is_block_full = first_index - 63 < kEndOfBlockStep - 63;
    if (__builtin_expect(!is_block_full, 1)) {
      buffer.skip_bits(entry.bit_count);
      return index - 64 >= kEndOfBlockStep - 64;
    }
    if (entry.bit_count) {  // the entry's second coefficient is really the next block's DC
      buffer.skip_bits(64 - entry.first_shift);
      return first_index == 63;
    }
    const CoefficientEntry long_entry = decode_long_code(*table.codes, false, buffer.bits);
    index = first_index - kLongCodeStep + long_entry.first_step;
    block[kZigzag[index]] = buffer.peek_first_value(long_entry);
    buffer.skip_bits(long_entry.bit_count);
    if (index >= 63) return index == 63 || index >= kEndOfBlockStep;
  }
}

}  // namespace

template <Isa I>
bool decode_mcus(ScanState& state, const McuBlock* blocks, size_t block_count, size_t begin,
                 size_t end) {
  BitBuffer buffer{state.data + state.bit_position / 8};
  buffer.refill();
  buffer.skip_bits(state.bit_position % 8);
  for (size_t mcu_index = begin; mcu_index < end; ++mcu_index) {
    for (const McuBlock* block = blocks; block < blocks + block_count; ++block) {
      int16_t* coefficients = block->coefficients + mcu_index * block->mcu_stride;
      state.predictions[block->channel] += decode_dc_difference(buffer, *block->dc);
      if (!decode_ac_coefficients(buffer, *block->ac, coefficients)) return false;
      coefficients[0] = state.predictions[block->channel];
    }
    state.bit_position = buffer.get_position(state.data);
    if (state.bit_position > state.bit_count) return false;
  }
  return true;
}

template bool decode_mcus<kIsa>(ScanState&, const McuBlock*, size_t, size_t, size_t);

}  // namespace bcsdk::jpeg
