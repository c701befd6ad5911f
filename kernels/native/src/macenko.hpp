// Optical densities are fixed point, so sums and percentiles are exact and independent of the
// instruction set and the thread count.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "src/isa.hpp"

namespace bcsdk {

constexpr double kIncidentLight = 240;
constexpr int kDensityScale = 4096;
// A pixel is dense if every channel exceeds kDenseThreshold, and stained if any channel exceeds
// kStainedThreshold. TissueCriterion selects which of the two sets the stains are estimated from.
constexpr int16_t kDenseThreshold = int16_t(0.15 * kDensityScale);
constexpr int16_t kStainedThreshold = int16_t(0.3 * kDensityScale);
enum class TissueCriterion { dense, stained };

constexpr size_t kChunkPixels = 1024;
constexpr int32_t kNoKey = INT32_MIN;

// The optical density of each 8-bit level, as int16 values and as two byte tables.
struct DensityTable {
  int16_t densities[256];
  uint8_t bytes[2 * 256];  // low bytes, then high bytes
};

// Past the end of an image, densities are zero.
struct alignas(64) DensityChunk {
  int16_t channels[3][kChunkPixels];
};

// Sums over the tissue pixels, and the number of stained pixels.
struct Moments {
  int64_t stained_count;
  int64_t tissue_count;
  int64_t sums[3];
  int64_t products[3][3];  // the upper triangle
};

// A weighted sum of a pixel's densities. It cannot overflow if the norm of `weights` is at most
// 32767.
struct Projection {
  int16_t weights[3];
};

// Defines two keys per pixel, of which only those above `thresholds` are collected. The keys are
// the two projections. With `use_angles`, they are a value that increases with a tissue pixel's
// angle from the first projection toward the second, and its negation.
struct KeyFilter {
  bool use_angles;
  TissueCriterion criterion;
  Projection projections[2];
  int32_t thresholds[2];
};

struct ChunkKeys {
  size_t counts[2];
  int32_t keys[2][kChunkPixels + 16];  // padded for a full vector store at the end
};

// The output density of channel c is channels[c] >> shifts[c], in units of 1 / (2 * kDensityScale).
struct StainTransform {
  Projection channels[3];
  int shifts[3];
};

template <Isa>
struct MacenkoKernels {
  static void compute_densities(const uint8_t* rgb, size_t pixel_count, const DensityTable& table,
                                DensityChunk& chunk);
  static void add_moments(const DensityChunk& chunk, TissueCriterion criterion, Moments& moments);
  static void collect_keys(const DensityChunk& chunk, const KeyFilter& filter, ChunkKeys& selected);
  // Returns the key at index `rank` in descending order.
  static int32_t select_key(const int32_t* keys, size_t key_count, size_t rank);
  static void apply_transform(const DensityChunk& chunk, const StainTransform& transform,
                              size_t pixel_count, uint8_t* rgb);
};

}  // namespace bcsdk
