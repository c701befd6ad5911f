// Baseline JPEG, one row of minimum coded units (MCUs) at a time, so that the intermediate data
// stays in the CPU cache. Section numbers refer to ITU-T T.81.
#include <cstring>
#include <memory>
#include <vector>

#include "bcsdk/jpeg.h"
#include "src/jpeg_blocks.hpp"
#include "src/jpeg_tables.hpp"

namespace bcsdk::jpeg {
namespace {

constexpr size_t kChunkMcus = 4 * kBlockGroupSize;  // decoded before they are transformed
constexpr size_t kMinSubsampledWidth = 5;  // libjpeg replicates the chroma of narrower images
constexpr CoefficientEntry kLongCodeEntry = {0, 0, kLongCodeStep, 0, 0, 0};

// Returns the entry of the one coefficient at the top of `bits`, or kLongCodeEntry unless its code
// and its sign are within `known_bit_count` bits (F.2.2).
CoefficientEntry create_entry(const HuffmanTable& codes, bool is_dc, uint64_t bits,
                              int known_bit_count) {
  const auto [length, symbol] = codes.find_code(bits >> 48);
  const int size = symbol & 15, zero_run = symbol >> 4;
  if (!length || length + (size > 0) > known_bit_count || (is_dc && zero_run))
    return kLongCodeEntry;
  const bool is_negative = !(bits << length >> 63);
  const unsigned bias = (is_negative ? 1 - (1 << size) : 0) - (bits >> (64 - length) << size);
  const unsigned step = size || zero_run == 15 ? zero_run + 1 : kEndOfBlockStep;
  return {uint8_t(length + size), uint8_t(64 - length - size), uint8_t(step), 0, uint16_t(bias), 0};
}

template <class Table>
void build_table(const HuffmanTable& codes, Table& table) {
  constexpr bool kIsDc = std::is_same_v<Table, DcTable>;
  constexpr int kBits = Table::kIndexBits;
  table.codes = &codes;
  for (uint64_t index = 0; index < 1 << kBits; ++index)
    table.entries[index] = create_entry(codes, kIsDc, index << (64 - kBits), kBits);
  if (kIsDc) return;
  for (uint64_t index = 0; index < 1 << kBits; ++index) {
    CoefficientEntry& entry = table.entries[index];
    if (entry.first_step >= kLongCodeStep) continue;
    const uint64_t remaining_bits = index << (64 - kBits) << entry.bit_count;
    const CoefficientEntry& next = table.entries[remaining_bits >> (64 - kBits)];
    const int bit_count = entry.bit_count + 64 - next.first_shift;
    if (bit_count > kBits) continue;
    entry.second_step = next.first_step;
    entry.second_value = (remaining_bits >> next.first_shift) + next.first_bias;
    entry.bit_count = bit_count;
  }
}

struct Component {
  unsigned id, quantization_index;
  size_t mcu_columns, mcu_rows;  // in blocks
  int16_t quantization[64];
  std::vector<int16_t> coefficients;  // of one chunk
  std::vector<int16_t> samples;       // a ring of two MCU rows
  std::vector<int16_t> upsampled_row;
  size_t row_stride;

  int16_t* get_row(size_t y) { return &samples[(y & (16 * mcu_rows - 1)) * row_stride]; }
  int16_t* get_blocks(size_t row) { return &coefficients[row * kChunkMcus * mcu_columns * 64]; }
};

class BaselineDecoder {
 public:
  BaselineDecoder(ByteReader reader, size_t height, size_t width, size_t channel_count)
      : reader_(reader), height_(height), width_(width), channel_count_(channel_count) {
    require(reader_.read_marker() == kStartOfImage, "start-of-image marker is missing");
    for (unsigned marker = 0; marker != kStartOfScan;) {
      marker = reader_.read_marker();
      const ByteReader segment = reader_.read_bytes(size_t{reader_.read_uint16()} - 2);
      if (marker == kBaseline || marker == kExtended) {
        read_frame(segment);
      } else if (marker == kStartOfScan) {
        read_scan_header(segment);
      } else if (!tables_.read_segment(marker, segment)) {
        read_metadata(marker, segment);
      }
    }
    color_space_ = detect_color_space();
    scan_data_.reset(new uint8_t[reader_.end - reader_.cursor + kScanPaddingBytes]);
  }

  template <Isa I>
  void decode_image(uint8_t* pixels) {
    const size_t mcu_height = 8 * components_[0].mcu_rows;
    start_interval();
    for (size_t mcu_y = 0, y = 0; y < height_; ++mcu_y) {
      for (size_t mcu_x = 0; mcu_x < mcus_per_row_; mcu_x += kChunkMcus)
        decode_chunk<I>(mcu_y, mcu_x, std::min(kChunkMcus, mcus_per_row_ - mcu_x));
      // An MCU's last row waits for the chroma of the next MCU row.
      const size_t decoded_height = (mcu_y + 1) * mcu_height;
      for (; y < (decoded_height < height_ ? decoded_height - 1 : height_); ++y)
        write_row<I>(y, pixels + y * width_ * channel_count_);
    }
    validate_interval_end();
    require(reader_.read_marker() == kEndOfImage, "end-of-image marker is missing");
  }

 private:
  // B.2.2.
  void read_frame(ByteReader segment) {
    require(!mcus_per_row_, "duplicate frame header");
    require(segment.read_byte() == 8, "precision must be 8 bits");
    require(segment.read_uint16() == height_ && segment.read_uint16() == width_ &&
                segment.read_byte() == channel_count_,
            "frame dimensions differ from height, width and channels");
    for (size_t channel = 0; channel < channel_count_; ++channel) {
      Component& component = components_[channel];
      component.id = segment.read_byte();
      const unsigned sampling = segment.read_byte();
      const bool may_subsample = !channel && width_ >= kMinSubsampledWidth;
      require(sampling == 0x11 || (may_subsample && (sampling == 0x21 || sampling == 0x22)),
              "sampling must be 4:4:4, 4:2:2 or 4:2:0");
      component.mcu_columns = channel_count_ == 1 ? 1 : sampling >> 4;
      component.mcu_rows = channel_count_ == 1 ? 1 : sampling & 15;
      component.quantization_index = segment.read_byte();
      require(component.quantization_index < 4, "invalid frame header");
    }
    require(segment.is_at_end(), "invalid frame header");
    mcus_per_row_ = (width_ - 1) / (8 * components_[0].mcu_columns) + 1;
  }

  void read_metadata(unsigned marker, ByteReader segment) {
    require(marker == kComment || (marker >= kFirstApplication && marker <= kLastApplication),
            "marker 0x%02x is not part of baseline JPEG", marker);
    const auto has_signature = [&](const char* signature, ptrdiff_t min_size) {
      return segment.end - segment.cursor >= min_size && !std::memcmp(segment.cursor, signature, 5);
    };
    has_jfif_segment_ |= marker == kFirstApplication && has_signature("JFIF", 14);
    if (marker == kAdobeApplication && has_signature("Adobe", 12))
      adobe_transform_ = segment.cursor[11];
  }

  // The rules are libjpeg's.
  ColorSpace detect_color_space() const {
    if (channel_count_ == 1) return ColorSpace::grayscale;
    if (has_jfif_segment_) return ColorSpace::ycbcr;
    require(adobe_transform_ <= 1, "unknown color transform %d", adobe_transform_);
    const bool has_rgb_ids =
        components_[0].id == 'R' && components_[1].id == 'G' && components_[2].id == 'B';
    return (adobe_transform_ < 0 ? has_rgb_ids : !adobe_transform_) ? ColorSpace::rgb
                                                                    : ColorSpace::ycbcr;
  }

  // B.2.3. Sequential scans ignore the last three bytes.
  void read_scan_header(ByteReader segment) {
    require(mcus_per_row_ && segment.read_byte() == channel_count_,
            "the first scan must have every channel");
    unsigned built_mask = 0;  // one bit per table
    for (size_t channel = 0; channel < channel_count_; ++channel) {
      Component& component = components_[channel];
      require(segment.read_byte() == component.id, "invalid scan header");
      const unsigned table_ids = segment.read_byte(), dc = table_ids >> 4, ac = table_ids & 15;
      require(dc < 2 && ac < 2, "Huffman table identifiers must be 0 or 1");
      if (!(built_mask & 1 << dc)) build_table(tables_.huffman[0][dc], dc_tables_[dc]);
      if (!(built_mask & 4 << ac)) build_table(tables_.huffman[1][ac], ac_tables_[ac]);
      built_mask |= 1 << dc | 4 << ac;
      prepare_component(component);
      for (size_t row = 0; row < component.mcu_rows; ++row) {
        for (size_t column = 0; column < component.mcu_columns; ++column) {
          blocks_[block_count_++] = {&dc_tables_[dc], &ac_tables_[ac], channel,
                                     component.get_blocks(row) + 64 * column,
                                     64 * component.mcu_columns};
        }
      }
    }
    require(segment.end - segment.cursor == 3, "invalid scan header");
  }

  void prepare_component(Component& component) {
    const uint16_t* steps = tables_.quantization[component.quantization_index];
    require(steps[0], "quantization table is missing");
    for (size_t i = 0; i < 64; ++i) component.quantization[kZigzag[i]] = steps[i];
    const size_t group_count = (mcus_per_row_ - 1) / kBlockGroupSize + 1;
    component.row_stride = group_count * kBlockGroupSize * component.mcu_columns * 8;
    component.coefficients.resize(component.mcu_rows * kChunkMcus * component.mcu_columns * 64);
    component.samples.resize(16 * component.mcu_rows * component.row_stride);
    component.upsampled_row.resize(2 * component.row_stride);
  }

  // Copies the data up to the next marker without its stuffed bytes (B.1.1.5).
  void start_interval() {
    uint8_t* destination = scan_data_.get();
    for (bool is_stuffed = true; is_stuffed;) {
      const auto* marker = static_cast<const uint8_t*>(
          std::memchr(reader_.cursor, 0xFF, reader_.end - reader_.cursor));
      require(marker && marker + 1 < reader_.end, "data is truncated");
      is_stuffed = !marker[1];
      destination = std::copy(reader_.cursor, marker + is_stuffed, destination);
      reader_.cursor = is_stuffed ? marker + 2 : marker;
    }
    std::fill_n(destination, kScanPaddingBytes, 0);
    state_ = {scan_data_.get(), size_t(destination - scan_data_.get()) * 8, 0, {}};
  }

  void validate_interval_end() const {
    require(state_.bit_count - state_.bit_position < 8, "scan has data after the last block");
  }

  template <Isa I>
  void decode_chunk(size_t mcu_y, size_t mcu_x, size_t mcu_count) {
    const size_t interval = tables_.restart_interval;
    for (size_t begin = 0, end; begin < mcu_count; begin = end) {
      const size_t mcu_index = mcu_y * mcus_per_row_ + mcu_x + begin;
      if (tables_.is_restart(mcu_index)) {
        validate_interval_end();
        tables_.read_restart_marker(mcu_index, reader_);
        start_interval();
      }
      end = interval ? std::min(mcu_count, begin + interval - mcu_index % interval) : mcu_count;
      require(decode_mcus<I>(state_, blocks_, block_count_, begin, end), "invalid scan data");
    }
    for (size_t channel = 0; channel < channel_count_; ++channel) {
      Component& component = components_[channel];
      for (size_t row = 0; row < component.mcu_rows; ++row) {
        int16_t* samples = component.get_row(8 * (mcu_y * component.mcu_rows + row));
        transform_blocks<I>(component.get_blocks(row), mcu_count * component.mcu_columns,
                            component.quantization, samples + 8 * mcu_x * component.mcu_columns,
                            component.row_stride);
      }
    }
  }

  template <Isa I>
  void write_row(size_t y, uint8_t* pixels) {
    const int16_t* rows[3] = {components_[0].get_row(y)};
    for (size_t channel = 1; channel < channel_count_; ++channel)
      rows[channel] = get_chroma_row<I>(channel, y);
    convert_row<I>(rows, color_space_, width_, pixels);
  }

  // Returns the chroma of image row `y` at full resolution.
  template <Isa I>
  const int16_t* get_chroma_row(size_t channel, size_t y) {
    Component &luma = components_[0], &chroma = components_[channel];
    if (luma.mcu_columns == 1) return chroma.get_row(y);
    const size_t far_y = y % 2 ? std::min(y + 1, height_ - 1) : std::max<size_t>(y, 1) - 1;
    // Luma is never upsampled, so its row is free as scratch.
    upsample_row<I>(chroma.get_row(y / luma.mcu_rows),
                    luma.mcu_rows == 2 ? chroma.get_row(far_y / 2) : nullptr, (width_ + 1) / 2,
                    luma.upsampled_row.data(), chroma.upsampled_row.data());
    return chroma.upsampled_row.data();
  }

  ByteReader reader_;
  const size_t height_, width_, channel_count_;
  size_t mcus_per_row_ = 0, block_count_ = 0;
  bool has_jfif_segment_ = false;
  int adobe_transform_ = -1;  // negative without an Adobe segment
  ColorSpace color_space_;
  Tables tables_;
  DcTable dc_tables_[2];
  AcTable ac_tables_[2];
  Component components_[3];
  McuBlock blocks_[kMaxMcuBlocks];
  std::unique_ptr<uint8_t[]> scan_data_;
  ScanState state_;
};

}  // namespace

CoefficientEntry decode_long_code(const HuffmanTable& codes, bool is_dc, uint64_t bits) {
  const CoefficientEntry entry = create_entry(codes, is_dc, bits, 64);
  require(entry.bit_count, "invalid Huffman code");
  return entry;
}

}  // namespace bcsdk::jpeg

bcsdk_status bcsdk_jpeg_decode_baseline(const uint8_t* data, size_t size, size_t height,
                                        size_t width, size_t channels, uint8_t* out) {
  using namespace bcsdk;
  return translate_exceptions([&] {
    require(data && out, "data and out must not be null");
    require(height && width && (channels == 1 || channels == 3),
            "image must be non-empty with 1 or 3 channels; got height=%zu, width=%zu, channels=%zu",
            height, width, channels);
    const auto decoder = std::make_unique<jpeg::BaselineDecoder>(
        jpeg::ByteReader{data, data + size}, height, width, channels);
    dispatch_isa([&](auto isa) { decoder->decode_image<isa>(out); });
  });
}
