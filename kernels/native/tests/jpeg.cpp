// Frames of random symbols must decode. Corrupted frames must decode or return an error.
#include "bcsdk/jpeg.h"

#include <algorithm>
#include <random>
#include <vector>

#include "check.hpp"

namespace {

using Bytes = std::vector<uint8_t>;

std::mt19937 generator(1);

uint8_t draw_below(unsigned limit) { return generator() % limit; }

void append_segment(Bytes& buffer, uint8_t marker, const Bytes& body) {
  buffer.insert(buffer.end(), {0xFF, marker, 0, static_cast<uint8_t>(body.size() + 2)});
  buffer.insert(buffer.end(), body.begin(), body.end());
}

// The only Huffman code, 0, announces a 7-bit value, so each byte below 128 is one value.
Bytes encode_frame(bool is_lossless, uint8_t precision, uint8_t height, uint8_t width,
                   uint8_t channel_count, uint8_t luma_sampling = 0x11) {
  Bytes output{0xFF, 0xD8}, huffman_table(18), quantization_table(65, 3),
      frame_header{precision, 0, height, 0, width, channel_count};
  Bytes scan{channel_count};
  quantization_table[0] = 0;
  append_segment(output, 0xDB, quantization_table);
  huffman_table[1] = 1;
  huffman_table[17] = 7;
  append_segment(output, 0xC4, huffman_table);
  huffman_table[0] = 0x10;
  append_segment(output, 0xC4, huffman_table);
  for (uint8_t channel = 0; channel < channel_count; ++channel) {
    frame_header.insert(frame_header.end(), {channel, channel ? uint8_t{0x11} : luma_sampling, 0});
    scan.insert(scan.end(), {channel, 0});
  }
  scan.insert(scan.end(), {static_cast<uint8_t>(1 + draw_below(7)), 0, draw_below(3)});
  append_segment(output, is_lossless ? 0xC3 : 0xC1, frame_header);
  append_segment(output, 0xDD, {0, 0});
  append_segment(output, 0xDA, scan);
  const int columns = luma_sampling >> 4, rows = luma_sampling & 15;
  const int mcu_count = ((height - 1) / (8 * rows) + 1) * ((width - 1) / (8 * columns) + 1);
  const int symbol_count = is_lossless ? height * width * channel_count
                                       : mcu_count * (columns * rows + channel_count - 1) * 64;
  for (int i = 0; i < symbol_count; ++i) output.push_back(draw_below(128));
  output.insert(output.end(), {0xFF, 0xD9});
  return output;
}

// Returns whether `data` still decodes after some of its bytes change.
template <class Sample, class Decoder>
bool check_frame(Decoder decode, Bytes data, size_t height, size_t width, size_t channel_count) {
  std::vector<Sample> output(height * width * channel_count);
  const auto try_decode = [&](const Bytes data) {  // the copy has no spare capacity
    return decode(data.data(), data.size(), height, width, channel_count, output.data()) ==
           BCSDK_OK;
  };
  CHECK(try_decode(data) && +*std::max_element(output.begin(), output.end()) < 4096);
  CHECK(!try_decode(Bytes(data.begin(), data.begin() + generator() % (data.size() - 2))));
  for (int mutation_count = 1 + draw_below(3); mutation_count > 0; --mutation_count)
    data[generator() % data.size()] = draw_below(256);
  return try_decode(data);
}

void check_baseline_frames() {
  constexpr uint8_t kLumaSamplings[] = {0x11, 0x11, 0x21, 0x22};
  for (int trial = 0; trial < 200; ++trial) {
    const uint8_t height = 1 + draw_below(40), width = 5 + draw_below(150),
                  channel_count = trial % 4 ? 3 : 1;
    const Bytes data =
        encode_frame(false, 8, height, width, channel_count, kLumaSamplings[trial % 4]);
    check_frame<uint8_t>(bcsdk_jpeg_decode_baseline, data, height, width, channel_count);
  }
}

// A 19x17 image in 4:2:0, and the hash of the pixels that libjpeg-turbo decodes from it.
void check_baseline_pixels() {
  const Bytes data = {
      255, 216, 255, 224, 0,   16,  74,  70,  73,  70,  0,   1,   1,   0,   0,   1,   0,  1,   0,
      0,   255, 219, 0,   67,  0,   16,  11,  12,  14,  12,  10,  16,  14,  13,  14,  18, 17,  16,
      19,  24,  40,  26,  24,  22,  22,  24,  49,  35,  37,  29,  40,  58,  51,  61,  60, 57,  51,
      56,  55,  64,  72,  92,  78,  64,  68,  87,  69,  55,  56,  80,  109, 81,  87,  95, 98,  103,
      104, 103, 62,  77,  113, 121, 112, 100, 120, 92,  101, 103, 99,  255, 219, 0,   67, 1,   17,
      18,  18,  24,  21,  24,  47,  26,  26,  47,  99,  66,  56,  66,  99,  99,  99,  99, 99,  99,
      99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99, 99,  99,
      99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99,  99, 99,  99,
      99,  99,  99,  99,  99,  99,  255, 192, 0,   17,  8,   0,   17,  0,   19,  3,   1,  34,  0,
      2,   17,  1,   3,   17,  1,   255, 196, 0,   24,  0,   1,   1,   1,   1,   1,   0,  0,   0,
      0,   0,   0,   0,   0,   0,   0,   0,   0,   5,   3,   4,   2,   255, 196, 0,   29, 16,  0,
      1,   4,   3,   1,   1,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   1,  2,   3,
      4,   5,   17,  50,  18,  19,  255, 196, 0,   23,  1,   1,   1,   1,   1,   0,   0,  0,   0,
      0,   0,   0,   0,   0,   0,   0,   0,   2,   6,   4,   5,   255, 196, 0,   30,  17, 0,   1,
      3,   4,   3,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   0,   1,   2,  3,   4,
      5,   19,  50,  18,  49,  81,  255, 218, 0,   12,  3,   1,   0,   2,   17,  3,   17, 0,   63,
      0,   163, 74,  139, 224, 145, 28,  228, 53,  204, 55,  235, 30,  144, 230, 159, 44, 228, 105,
      132, 23,  150, 203, 180, 166, 121, 166, 151, 34,  54,  93,  65,  84,  198, 193, 18, 163, 187,
      56,  22,  155, 246, 11,  62,  80,  15,  141, 23,  170, 78,  229, 66,  45,  142, 15, 88,  206,
      192, 13,  199, 98,  138, 244, 89,  0,   28,  146, 76,  255, 217};
  Bytes pixels(17 * 19 * 3);
  CHECK(bcsdk_jpeg_decode_baseline(data.data(), data.size(), 17, 19, 3, pixels.data()) == BCSDK_OK);
  uint32_t hash = 0;
  for (const uint8_t value : pixels) hash = hash * 31 + value;
  CHECK(hash == 2734012267u);
}

}  // namespace

int main() {
  const int trial_count = 10'000;
  int decoded_count = 0;
  for (int trial = 0; trial < trial_count; ++trial) {
    const bool is_lossless = trial % 2;
    const uint8_t height = 1 + draw_below(12), width = 1 + draw_below(12),
                  channel_count = 1 + is_lossless * draw_below(4);
    const Bytes data = encode_frame(is_lossless, 12, height, width, channel_count);
    decoded_count += check_frame<uint16_t>(bcsdk_jpeg_decode, data, height, width, channel_count);
  }
  CHECK(decoded_count > trial_count / 20 && decoded_count < trial_count * 9 / 10);
  for_each_isa(check_baseline_frames);
  for_each_isa(check_baseline_pixels);
}
