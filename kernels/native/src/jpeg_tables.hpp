// JPEG markers, and the table segments that every coding process shares (ITU-T T.81, B.2.4).
#pragma once

#include "src/jpeg_bits.hpp"

namespace bcsdk::jpeg {

enum Marker : unsigned {
  kBaseline = 0xC0,
  kExtended = 0xC1,
  kLossless = 0xC3,
  kHuffmanTables = 0xC4,
  kFirstRestart = 0xD0,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantizationTables = 0xDB,
  kRestartInterval = 0xDD,
  kFirstApplication = 0xE0,
  kAdobeApplication = 0xEE,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

struct Tables {
  HuffmanTable huffman[2][4];         // DC, then AC
  uint16_t quantization[4][64] = {};  // in zigzag order
  unsigned restart_interval = 0;

  // Returns whether `marker` is that of a table segment. Other segments are ignored.
  bool read_segment(unsigned marker, ByteReader segment) {
    while (marker == kHuffmanTables && !segment.is_at_end()) {
      const unsigned id = read_table_id(segment);
      huffman[id >> 4][id & 3].read_table(segment);
    }
    while (marker == kQuantizationTables && !segment.is_at_end()) {
      const unsigned id = read_table_id(segment);
      for (uint16_t& step : quantization[id & 3])
        step = id >> 4 ? segment.read_uint16() : segment.read_byte();
    }
    if (marker == kRestartInterval) restart_interval = segment.read_uint16();
    return marker == kHuffmanTables || marker == kQuantizationTables || marker == kRestartInterval;
  }

  // Returns whether a restart marker precedes the minimum coded unit (MCU) at `mcu_index`.
  bool is_restart(size_t mcu_index) const {
    return restart_interval && mcu_index && mcu_index % restart_interval == 0;
  }

  void read_restart_marker(size_t mcu_index, ByteReader& reader) const {
    require(reader.read_marker() == kFirstRestart + (mcu_index / restart_interval - 1) % 8,
            "restart marker is missing");
  }

 private:
  static unsigned read_table_id(ByteReader& segment) {
    const unsigned id = segment.read_byte();
    require(!(id & ~0x13), "invalid table identifier 0x%02x", id);
    return id;
  }
};

}  // namespace bcsdk::jpeg
