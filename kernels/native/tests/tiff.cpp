// Decodes valid and corrupted output of a reference LZW encoder, in exactly sized buffers.
#include "bcsdk/tiff.h"

#include <map>
#include <random>
#include <vector>

#include "check.hpp"

using Bytes = std::vector<uint8_t>;

Bytes compress_lzw(const Bytes& uncompressed) {
  Bytes compressed;
  std::map<unsigned, unsigned> table;  // keyed by prefix code and next byte
  size_t bit_offset = 0;
  const auto write_code = [&](unsigned code) {
    for (int bit = 31 - __builtin_clz(258 + table.size()); bit >= 0; --bit, ++bit_offset) {
      if (bit_offset % 8 == 0) compressed.push_back(0);
      compressed.back() |= (code >> bit & 1) << (7 - bit_offset % 8);
    }
  };
  write_code(256);
  unsigned prefix_code = uncompressed[0];
  for (size_t i = 1; i < uncompressed.size(); ++i) {
    const unsigned extended_key = prefix_code << 8 | uncompressed[i];
    if (table.count(extended_key)) {
      prefix_code = table[extended_key];
      continue;
    }
    write_code(prefix_code);
    table.emplace(extended_key, 258 + table.size());
    if (258 + table.size() == 4094) write_code(256), table.clear();
    prefix_code = uncompressed[i];
  }
  write_code(prefix_code);
  return {compressed.begin(), compressed.end()};
}

int main() {
  std::mt19937 generator(1);
  for (int trial = 0; trial < 200; ++trial) {
    Bytes uncompressed(1 + generator() % (trial % 10 ? 300 : 20000));
    const unsigned level_count = 1 << generator() % 9;
    for (uint8_t& byte : uncompressed) byte = generator() % level_count;
    Bytes compressed = compress_lzw(uncompressed), output(uncompressed.size());
    const auto decompress = [&](const Bytes& data) {
      return bcsdk_tiff_lzw(data.data(), data.size(), output.data(), output.size());
    };
    CHECK(decompress(compressed) == BCSDK_OK && output == uncompressed);
    CHECK(decompress({compressed.begin(), compressed.end() - 1}) != BCSDK_OK);
    for (int mutation = 0; mutation < 20; ++mutation) {
      compressed[generator() % compressed.size()] = generator();
      decompress(compressed);
    }
  }
  uint16_t samples[] = {1, 10, 2, 65535, 5, 6, 1, 1};
  CHECK(bcsdk_tiff_unpredict(samples, 2, 2, 2, 2) == BCSDK_OK);
  CHECK(samples[2] == 3 && samples[3] == 9 && samples[4] == 5 && samples[7] == 7);
}
