// Section numbers refer to ITU-T T.81.
#include "bcsdk/jpeg.h"

#include <array>
#include <cmath>

#include "src/jpeg_blocks.hpp"
#include "src/jpeg_tables.hpp"

namespace bcsdk::jpeg {
namespace {

constexpr size_t kMaxChannels = 4;

// A.3.3, in integer arithmetic so that the output is identical on every CPU. Valid coefficients
// have 16 bits. Those of corrupt data are clamped to 18 bits, so no sum overflows.
constexpr int kCosineBits = 20;
constexpr int64_t kMaxCoefficient = 1 << 17;
using Block = std::array<std::array<int64_t, 8>, 8>;

const Block kCosines = [] {
  Block cosines;
  for (int u = 0; u < 8; ++u) {
    for (int x = 0; x < 8; ++x) {
      const double value = u ? std::cos((2 * x + 1) * u * M_PI / 16) / 2 : std::sqrt(0.125);
      cosines[u][x] = std::llround(std::ldexp(value, kCosineBits));
    }
  }
  return cosines;
}();

// Table H.1.
int predict_sample(unsigned predictor, int left, int above, int above_left) {
  switch (predictor) {
    case 1:
      return left;
    case 2:
      return above;
    case 3:
      return above_left;
    case 4:
      return left + above - above_left;
    case 5:
      return left + ((above - above_left) >> 1);
    case 6:
      return above + ((left - above_left) >> 1);
    default:
      return (left + above) >> 1;
  }
}

class JpegDecoder {
 public:
  JpegDecoder(ByteReader reader, size_t height, size_t width, size_t channel_count,
              uint16_t* output)
      : reader_(reader),
        height_(height),
        width_(width),
        channel_count_(channel_count),
        output_(output) {}

  void decode_image() {
    require(reader_.read_marker() == kStartOfImage, "start-of-image marker is missing");
    while (decoded_channel_mask_ != (1u << channel_count_) - 1) {
      const unsigned marker = reader_.read_marker();
      ByteReader segment = reader_.read_bytes(size_t{reader_.read_uint16()} - 2);
      if (marker == kBaseline || marker == kExtended || marker == kLossless) {
        read_frame(segment, marker == kLossless);
      }
      tables_.read_segment(marker, segment);
      if (marker == kStartOfScan) read_scan(segment);
    }
  }

 private:
  struct ScanComponent {  // one channel of a scan
    size_t channel;
    const HuffmanTable *dc, *ac;
  };

  void read_frame(ByteReader segment, bool is_lossless) {
    require(!precision_, "duplicate frame header");
    is_lossless_ = is_lossless;
    precision_ = segment.read_byte();
    require(precision_ >= 2 && precision_ <= 16, "precision must be from 2 to 16 bits; got %u",
            precision_);
    require(segment.read_uint16() == height_ && segment.read_uint16() == width_ &&
                segment.read_byte() == channel_count_,
            "frame dimensions differ from height, width and channels");
    require(is_lossless || channel_count_ == 1, "only grayscale is supported for lossy JPEG");
    for (size_t channel = 0; channel < channel_count_; ++channel) {
      component_ids_[channel] = segment.read_byte();
      require(segment.read_byte() == 0x11 || channel_count_ == 1,
              "subsampled channels are not supported");
      quantization_table_index_ = segment.read_byte() & 3;
    }
  }

  void read_scan(ByteReader segment) {
    const size_t component_count = segment.read_byte();
    require(precision_ && component_count >= 1 && component_count <= channel_count_,
            "invalid scan header");
    ScanComponent components[kMaxChannels];
    for (size_t i = 0; i < component_count; ++i) {
      const unsigned id = segment.read_byte(), table_ids = segment.read_byte();
      size_t channel = 0;
      while (component_ids_[channel] != id || decoded_channel_mask_ >> channel & 1) {
        require(++channel < channel_count_, "invalid scan header");
      }
      decoded_channel_mask_ |= 1 << channel;
      components[i] = {channel, &tables_.huffman[0][table_ids >> 4 & 3],
                       &tables_.huffman[1][table_ids & 3]};
    }
    if (!is_lossless_) return decode_blocks(components[0]);
    const unsigned predictor = segment.read_byte(), shift = segment.read_uint16() & 15;
    require(predictor >= 1 && predictor <= 7 && shift < precision_ &&
                tables_.restart_interval % width_ == 0,
            "invalid scan header");
    decode_samples(components, component_count, predictor, shift);
  }

  // Returns whether a restart marker precedes this sample or block, and if so moves `bits` past it.
  bool consume_restart_marker(size_t unit_index, BitReader& bits) const {
    if (!tables_.is_restart(unit_index)) return false;
    ByteReader remaining = bits.finish_segment();
    tables_.read_restart_marker(unit_index, remaining);
    bits = BitReader(remaining);
    return true;
  }

  // H.1.2.1.
  void decode_samples(const ScanComponent* components, size_t component_count, unsigned predictor,
                      unsigned shift) {
    const ptrdiff_t left = -static_cast<ptrdiff_t>(channel_count_),
                    above = left * ptrdiff_t(width_);
    BitReader bits(reader_);
    uint16_t* pixel = output_;
    for (size_t y = 0; y < height_; ++y) {
      const bool is_first_row = consume_restart_marker(y * width_, bits) || !y;
      for (size_t x = 0; x < width_; ++x, pixel += channel_count_) {
        for (size_t i = 0; i < component_count; ++i) {
          uint16_t* sample = pixel + components[i].channel;
          const int prediction =
              is_first_row ? (x ? sample[left] : 1 << (precision_ - shift - 1))
              : !x ? sample[above]
                   : predict_sample(predictor, sample[left], sample[above], sample[above + left]);
          *sample = prediction + components[i].dc->decode_difference(bits);
        }
      }
      bits.validate_position();
    }
    reader_ = bits.finish_segment();
    const unsigned mask = (1 << precision_) - 1;
    for (size_t i = 0; i < component_count; ++i) {
      for (size_t offset = components[i].channel; offset < height_ * width_ * channel_count_;
           offset += channel_count_) {
        output_[offset] = output_[offset] << shift & mask;
      }
    }
  }

  // F.2.2.
  void decode_blocks(const ScanComponent& component) {
    const uint16_t* quantization_steps = tables_.quantization[quantization_table_index_];
    require(quantization_steps[0], "quantization table is missing");
    BitReader bits(reader_);
    int16_t dc = 0;
    for (size_t y = 0, block = 0; y < height_; y += 8) {
      for (size_t x = 0; x < width_; x += 8) {
        if (consume_restart_marker(block++, bits)) dc = 0;
        Block rows{};  // row transforms, accumulated per coefficient
        const auto add_coefficient = [&](int index, int64_t value) {
          value = std::clamp(value * quantization_steps[index], -kMaxCoefficient, kMaxCoefficient);
          const int natural_index = kZigzag[index];
          for (int i = 0; i < 8; ++i)
            rows[natural_index / 8][i] += value * kCosines[natural_index % 8][i];
        };
        add_coefficient(0, dc += component.dc->decode_difference(bits));
        for (int index = 1; index < 64; ++index) {
          const int symbol = component.ac->decode_symbol(bits), zero_run = symbol >> 4,
                    bit_count = symbol & 15;
          if (!bit_count && zero_run != 15) break;
          require((index += zero_run) < 64, "block has more than 64 coefficients");
          add_coefficient(index, bits.read_signed(bit_count));
        }
        store_block(rows, y, x);
      }
      bits.validate_position();
    }
    reader_ = bits.finish_segment();
  }

  void store_block(const Block& rows, size_t top, size_t left) const {
    const int64_t max_sample = (1 << precision_) - 1;
    for (size_t y = 0; y < std::min<size_t>(8, height_ - top); ++y) {
      for (size_t x = 0; x < std::min<size_t>(8, width_ - left); ++x) {
        int64_t sum = (max_sample + 2)
                      << (2 * kCosineBits - 1);  // level shift plus rounding offset
        for (int v = 0; v < 8; ++v) sum += rows[v][x] * kCosines[v][y];
        output_[(top + y) * width_ + left + x] =
            std::clamp<int64_t>(sum >> 2 * kCosineBits, 0, max_sample);
      }
    }
  }

  ByteReader reader_;
  const size_t height_, width_, channel_count_;
  uint16_t* const output_;
  bool is_lossless_ = false;
  unsigned precision_ = 0, quantization_table_index_ = 0, component_ids_[kMaxChannels] = {};
  unsigned decoded_channel_mask_ = 0;  // one bit per channel
  Tables tables_;
};

}  // namespace
}  // namespace bcsdk::jpeg

bcsdk_status bcsdk_jpeg_decode(const uint8_t* data, size_t size, size_t height, size_t width,
                               size_t channels, uint16_t* out) {
  using namespace bcsdk;
  return translate_exceptions([&] {
    require(data && out, "data and out must not be null");
    require(height && width && channels && channels <= jpeg::kMaxChannels,
            "image must be non-empty with 1 to 4 channels; got height=%zu, width=%zu, channels=%zu",
            height, width, channels);
    jpeg::JpegDecoder({data, data + size}, height, width, channels, out).decode_image();
  });
}
