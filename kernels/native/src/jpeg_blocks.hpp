// The kernels of baseline JPEG: from entropy-coded data to blocks, to samples, to pixels.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk::jpeg {

class HuffmanTable;

// An AC entry's index step that ends a block, and one that marks a code too long for the table.
constexpr unsigned kEndOfBlockStep = 128, kLongCodeStep = 64;

// The natural index of each zigzag index. Past a block's end it is 0, so that a store needs no
// test: the DC coefficient is written last.
constexpr uint8_t kZigzag[256] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                  12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                  35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                  58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

// The one or two coefficients that the next bits of the stream encode. A step is the distance in
// zigzag order from the previous coefficient; `second_step` is 0 if there is only one.
struct CoefficientEntry {
  uint8_t bit_count;    // of both coefficients
  uint8_t first_shift;  // 64 minus the bit count of the first
  uint8_t first_step, second_step;
  uint16_t first_bias;  // the first coefficient's code and magnitude bits plus this are its value
  int16_t second_value;
};

template <unsigned kBits>
struct CoefficientTable {
  static constexpr unsigned kIndexBits = kBits;
  CoefficientEntry entries[1 << kBits];
  const HuffmanTable* codes;
};
using DcTable = CoefficientTable<8>;
using AcTable = CoefficientTable<10>;

// Returns the entry of the one coefficient at the top of `bits`. Throws if its code is invalid.
CoefficientEntry decode_long_code(const HuffmanTable& codes, bool is_dc, uint64_t bits);

constexpr size_t kMaxMcuBlocks = 6;  // four of luma and two of chroma
// An MCU may start at the end of the data, and each of its coefficients may take 31 bits.
constexpr size_t kScanPaddingBytes = kMaxMcuBlocks * 64 * 4 + 16;

struct McuBlock {
  const DcTable* dc;
  const AcTable* ac;
  size_t channel;
  int16_t* coefficients;  // of this block in MCU 0
  size_t mcu_stride;      // in coefficients
};

// The state of a restart interval. `data` has no stuffed bytes, and kScanPaddingBytes of padding.
struct ScanState {
  const uint8_t* data;
  size_t bit_count, bit_position;
  uint16_t predictions[3];
};

// Decodes MCUs `begin` to `end` into zeroed blocks. Returns false if the data is invalid.
template <Isa I>
bool decode_mcus(ScanState& state, const McuBlock* blocks, size_t block_count, size_t begin,
                 size_t end);

// Arrays of blocks are padded to a multiple of this count, and so are rows of samples.
constexpr size_t kBlockGroupSize = 4;

// Writes 8 rows of samples, from -128 to 127, for adjacent blocks, and zeroes the blocks.
template <Isa I>
void transform_blocks(int16_t* coefficients, size_t block_count, const int16_t* quantization,
                      int16_t* samples, size_t row_stride);

// Doubles the width of a chroma row, blending in `far_row` unless that is null. `scratch` has
// `width` + 2 values.
template <Isa I>
void upsample_row(const int16_t* near_row, const int16_t* far_row, size_t width, int16_t* scratch,
                  int16_t* result);

enum class ColorSpace { grayscale, rgb, ycbcr };

// Writes grayscale or RGB pixels from one row of each channel.
template <Isa I>
void convert_row(const int16_t* const* rows, ColorSpace color_space, size_t width, uint8_t* pixels);

}  // namespace bcsdk::jpeg
