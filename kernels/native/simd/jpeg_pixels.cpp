// The inverse DCT, chroma upsampling and color conversion, each with the rounding of libjpeg's
// default method. A vector holds one row of a different block in each 16-byte segment.
#include "simd/words.hpp"
#include "src/jpeg_blocks.hpp"

namespace bcsdk::jpeg {
namespace {

constexpr size_t kSegmentCount = kVectorBytes / 16;
constexpr int kCosineBits = 13, kGuardBits = 2;  // the guard bits last between the two passes
constexpr int16_t kLevelShift = 128;

inline Sums weigh_pairs(Words pairs, int16_t first, int16_t second) {
  return multiply_pairs(pairs, (Words)splat(uint16_t(first) | uint32_t(uint16_t(second)) << 16));
}

// The matrix of libjpeg's "islow" transform, on half of each segment. No sum exceeds 31 bits.
template <size_t kHalf, int kShift>
[[gnu::always_inline]] inline void transform_half(const Words (&rows)[8], Sums (&sums)[8]) {
  const auto pair = [&](size_t a, size_t b) {
    return interleave_as<int16_t, kHalf>(rows[a], rows[b]);
  };
  const Words x04 = pair(0, 4), x26 = pair(2, 6), x13 = pair(1, 3), x57 = pair(5, 7);
  const Sums outer = weigh_pairs(x04, 8192, 8192) + (1 << (kShift - 1)),
             inner = weigh_pairs(x04, 8192, -8192) + (1 << (kShift - 1)),
             outer_offset = weigh_pairs(x26, 10703, 4433),
             inner_offset = weigh_pairs(x26, 4433, -10704);
  const auto set_outputs = [&](size_t index, Sums even, Sums odd) {
    sums[index] = (even + odd) >> kShift;
    sums[7 - index] = (even - odd) >> kShift;
  };
  set_outputs(0, outer + outer_offset,
              weigh_pairs(x13, 11363, 9633) + weigh_pairs(x57, 6437, 2260));
  set_outputs(1, inner + inner_offset,
              weigh_pairs(x13, 9633, -2259) + weigh_pairs(x57, -11362, -6436));
  set_outputs(2, inner - inner_offset,
              weigh_pairs(x13, 6437, -11362) + weigh_pairs(x57, 2261, 9633));
  set_outputs(3, outer - outer_offset,
              weigh_pairs(x13, 2260, -6436) + weigh_pairs(x57, 9633, -11363));
}

// Transforms the columns of each block, and then transposes it.
template <int kShift>
[[gnu::always_inline]] inline void transform_columns(Words (&rows)[8]) {
  Sums low[8], high[8];
  transform_half<0, kShift>(rows, low);
  transform_half<1, kShift>(rows, high);
  for (size_t i = 0; i < 8; ++i) rows[i] = pack_words(low[i], high[i]);
#pragma GCC unroll 3
  for (size_t round = 0; round < 3; ++round) {
    Words next[8];
    for (size_t i = 0; i < 4; ++i) {
      next[2 * i] = interleave_as<int16_t, 0>(rows[i], rows[i + 4]);
      next[2 * i + 1] = interleave_as<int16_t, 1>(rows[i], rows[i + 4]);
    }
    for (size_t i = 0; i < 8; ++i) rows[i] = next[i];
  }
}

// Returns bytes kOffset to kOffset + 15 of each segment's 8 RGB pixels. A segment of `red_green`
// has 8 red values and then 8 green ones.
template <size_t kOffset, size_t... I>
inline Vec<uint8_t> interleave_channels(Vec<uint8_t> red_green, Vec<uint8_t> blue,
                                        std::index_sequence<I...>) {
  constexpr size_t kChannelOffsets[] = {0, 8, kVectorBytes};
  return __builtin_shufflevector(
      red_green, blue,
      (I / 16 * 16 + kChannelOffsets[(kOffset + I % 16) % 3] + (kOffset + I % 16) / 3)...);
}

template <size_t kSegment, size_t... I>
inline Vec<uint8_t, 16> get_segment(Vec<uint8_t> bytes, std::index_sequence<I...>) {
  return __builtin_shufflevector(bytes, bytes, (16 * kSegment + I)...);
}

template <size_t... kSegments>
inline void store_segments(uint8_t* destination, size_t stride, Vec<uint8_t> bytes,
                           std::index_sequence<kSegments...>) {
  (store(destination + kSegments * stride,
         get_segment<kSegments>(bytes, std::make_index_sequence<16>{})),
   ...);
}

inline void store_pixels(Words red, Words green, Words blue, uint8_t* pixels) {
  const Vec<uint8_t> red_green = pack_bytes(red, green), blues = pack_bytes(blue, blue);
  constexpr auto lanes = std::make_index_sequence<kVectorBytes>{};
  constexpr auto segments = std::make_index_sequence<kSegmentCount>{};
  store_segments(pixels, 24, interleave_channels<0>(red_green, blues, lanes), segments);
  store_segments(pixels + 8, 24, interleave_channels<8>(red_green, blues, lanes), segments);
}

// JFIF's conversion, with 16 fraction bits. The integer part of each weight is added separately.
inline void convert_ycbcr(Words luma, Words blue_chroma, Words red_chroma, uint8_t* pixels) {
  const Words low = interleave_as<int16_t, 0>(blue_chroma, red_chroma),
              high = interleave_as<int16_t, 1>(blue_chroma, red_chroma);
  const auto add_chroma = [&](int16_t blue_weight, int16_t red_weight) {
    return luma + kLevelShift +
           pack_words((weigh_pairs(low, blue_weight, red_weight) + (1 << 15)) >> 16,
                      (weigh_pairs(high, blue_weight, red_weight) + (1 << 15)) >> 16);
  };
  store_pixels(add_chroma(0, 26345) + red_chroma, add_chroma(-22554, 18734) - red_chroma,
               add_chroma(-14942, 0) + blue_chroma + blue_chroma, pixels);
}

}  // namespace

template <Isa I>
void transform_blocks(int16_t* coefficients, size_t block_count, const int16_t* quantization,
                      int16_t* samples, size_t row_stride) {
  Vec<uint16_t> steps[8];  // unsigned, because the products of corrupt data overflow
  for (size_t i = 0; i < 8; ++i) steps[i] = (Vec<uint16_t>)load_segments(quantization + 8 * i, 0);
  for (size_t block = 0; block < block_count; block += kSegmentCount) {
    int16_t* source = coefficients + 64 * block;
    Words rows[8];
    for (size_t i = 0; i < 8; ++i)
      rows[i] = (Words)((Vec<uint16_t>)load_segments(source + 8 * i, 64) * steps[i]);
    transform_columns<kCosineBits - kGuardBits>(rows);
    transform_columns<kCosineBits + kGuardBits + 3>(rows);
    for (size_t i = 0; i < 8; ++i) {
      store(samples + i * row_stride + 8 * block,
            min(max(rows[i], splat<int16_t>(-kLevelShift)), splat<int16_t>(kLevelShift - 1)));
      store(source + i * kLanes<int16_t>, Words{});
    }
  }
}

// The triangle filter: each output is 3/4 of the nearest sample and 1/4 of the next, on each axis.
template <Isa I>
void upsample_row(const int16_t* near_row, const int16_t* far_row, size_t width,
                  int16_t* __restrict scratch, int16_t* __restrict result) {
  const int16_t even_rounding = far_row ? 8 : 4, odd_rounding = far_row ? 7 : 8;
  if (!far_row) far_row = near_row;
  for (size_t x = 0; x < width; ++x) scratch[x + 1] = 3 * near_row[x] + far_row[x];
  scratch[0] = scratch[1];
  scratch[width + 1] = scratch[width];
  for (size_t x = 0; x < width; ++x) {
    result[2 * x] = int16_t(3 * scratch[x + 1] + scratch[x] + even_rounding) >> 4;
    result[2 * x + 1] = int16_t(3 * scratch[x + 1] + scratch[x + 2] + odd_rounding) >> 4;
  }
}

template <Isa I>
void convert_row(const int16_t* const* rows, ColorSpace color_space, size_t width,
                 uint8_t* __restrict pixels) {
  const int16_t *first = rows[0], *second = rows[1], *third = rows[2];
  if (color_space == ColorSpace::grayscale) {
    for (size_t x = 0; x < width; ++x) pixels[x] = first[x] + kLevelShift;
    return;
  }
  constexpr size_t kPixelCount = kLanes<int16_t>;
  uint8_t last_pixels[3 * kPixelCount];
  for (size_t x = 0; x < width; x += kPixelCount) {
    uint8_t* destination = x + kPixelCount <= width ? pixels + 3 * x : last_pixels;
    if (color_space == ColorSpace::ycbcr) {
      convert_ycbcr(load(first + x), load(second + x), load(third + x), destination);
    } else {
      store_pixels(load(first + x) + kLevelShift, load(second + x) + kLevelShift,
                   load(third + x) + kLevelShift, destination);
    }
  }
  const size_t last_count = width % kPixelCount;
  __builtin_memcpy(pixels + 3 * (width - last_count), last_pixels, 3 * last_count);
}

template void transform_blocks<kIsa>(int16_t*, size_t, const int16_t*, int16_t*, size_t);
template void upsample_row<kIsa>(const int16_t*, const int16_t*, size_t, int16_t*, int16_t*);
template void convert_row<kIsa>(const int16_t* const*, ColorSpace, size_t, uint8_t*);

}  // namespace bcsdk::jpeg
