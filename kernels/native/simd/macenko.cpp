#include "src/macenko.hpp"

#include "simd/bytes.hpp"
#include "simd/math.hpp"
#include "simd/pixels.hpp"

namespace bcsdk {
namespace {

constexpr size_t kPixelsPerVector = kLanes<int16_t>;
using FloatVector = Vec<float>;
using Uint32Vector = Vec<uint32_t>;

inline FloatVector to_floats(Int32Vector values) {
  return __builtin_convertvector(values, FloatVector);
}

// One vector of pixels. Results have two halves: 0 for the even pixels and 1 for the odd pixels.
class PixelVector {
 public:
  PixelVector(const DensityChunk& chunk, size_t x)
      : channels{load(chunk.channels[0] + x), load(chunk.channels[1] + x),
                 load(chunk.channels[2] + x)} {}

  Int16Vector get_tissue_mask(TissueCriterion criterion) const {
    if (criterion == TissueCriterion::dense)
      return min(min(channels[0], channels[1]), channels[2]) > kDenseThreshold;
    return max(max(channels[0], channels[1]), channels[2]) > kStainedThreshold;
  }

  Int32Vector project_densities(Projection projection, int half) const {
    const auto red = (Uint32Vector)channels[0], green = (Uint32Vector)channels[1];
    const Uint32Vector pairs =
        half ? red >> 16 | (green & 0xffff0000) : (red & 0xffff) | green << 16;
    const int16_t* weights = projection.weights;
    return multiply_add_pairs((Int16Vector)pairs, broadcast_pair(weights[0], weights[1])) +
           multiply_add_pairs(channels[2],
                              half ? broadcast_pair(0, weights[2]) : broadcast_pair(weights[2], 0));
  }

  const Int16Vector channels[3];
};

// Sums a chunk's vectors exactly, without 64-bit lanes.
class WideAccumulator {
 public:
  void add_vector(Int32Vector values) {
    wrapped_ += (Uint32Vector)values;
    upper_ += values >> 16;
  }

  int64_t compute_total() const {
    return int64_t{reduce_sum(upper_)} * 65536 +
           reduce_sum(wrapped_ - ((Uint32Vector)upper_ << 16));
  }

 private:
  Uint32Vector wrapped_{};
  Int32Vector upper_{};
};

// Returns exp(-8z), with z and the result in units of 2^-16: a cubic for exp(-z), squared three
// times. The caller keeps 8 bits, accurate to 0.05 of a level. A float exp would take half of the
// total run time.
inline Uint16Vector compute_transmittance(Uint16Vector z) {
  const Uint16Vector curve = 32528 - multiply_high(z, splat<uint16_t>(9200));
  Uint16Vector light = ~(z - multiply_high(multiply_high(z, z), curve));
  for (int i = 0; i < 3; ++i) light = multiply_high(light, light);
  return light;
}

// The z that attenuates 256 to kIncidentLight, minus a correction for the rounding above.
constexpr int32_t kIncidentLightOffset = 527;

template <bool kUseAngles>
__attribute__((flatten)) void filter_keys(const DensityChunk& chunk, const KeyFilter filter,
                                          ChunkKeys& selected) {
  int32_t *first_end = selected.keys[0], *second_end = selected.keys[1];
  for (size_t x = 0; x < kChunkPixels; x += kPixelsPerVector) {
    const PixelVector pixels(chunk, x);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Int32Vector first = pixels.project_densities(filter.projections[0], half);
      Int32Vector second = pixels.project_densities(filter.projections[1], half);
      if (kUseAngles) {
        // This ratio is monotonic in the angle and needs no arctangent.
        const FloatVector mean_component = max(to_floats(first), splat(1.0f)),
                          cross_component = to_floats(second);
        const Int32Vector angle = __builtin_convertvector(
            cross_component / (abs(cross_component) + mean_component) * 0x1p30f, Int32Vector);
        const Int32Vector tissue_mask =
            (Int32Vector)((Uint32Vector)pixels.get_tissue_mask(filter.criterion)
                          << (half ? 0 : 16)) >>
            31;
        const Int32Vector background_keys = ~tissue_mask & kNoKey;
        first = (angle & tissue_mask) | background_keys;
        second = (-angle & tissue_mask) | background_keys;
      }
      first_end = append_above(first_end, first, splat(filter.thresholds[0]));
      second_end = append_above(second_end, second, splat(filter.thresholds[1]));
    }
  }
  selected.counts[0] = first_end - selected.keys[0];
  selected.counts[1] = second_end - selected.keys[1];
}

inline size_t count_above(const int32_t* keys, size_t key_count, int32_t threshold) {
  size_t total_count = 0;
  for (size_t begin = 0; begin < key_count; begin += UINT32_MAX) {
    uint32_t partial_count = 0;  // a 64-bit counter would halve the lane count
    for (size_t i = begin, end = min<size_t>(key_count, begin + UINT32_MAX); i < end; ++i)
      partial_count += keys[i] > threshold;
    total_count += partial_count;
  }
  return total_count;
}

}  // namespace

template <Isa I>
void MacenkoKernels<I>::compute_densities(const uint8_t* __restrict rgb, size_t pixel_count,
                                          const DensityTable& table, DensityChunk& chunk) {
  size_t converted_count = 0;
  if (kHasFastByteLookup && pixel_count == kChunkPixels) {
    alignas(64) uint8_t planes[3][kChunkPixels], low[kChunkPixels], high[kChunkPixels];
    for (size_t x = 0; x < kChunkPixels; ++x)
      for (int c = 0; c < 3; ++c) planes[c][x] = rgb[3 * x + c];
    for (int c = 0; c < 3; ++c) {
      for (size_t x = 0; x < kChunkPixels; x += kLanes<uint8_t>) {
        Uint8Vector lookup_results[2];
        look_up_bytes(table.bytes, 256, 256, load(planes[c] + x), lookup_results);
        store(low + x, lookup_results[0]);
        store(high + x, lookup_results[1]);
      }
      auto* bytes = reinterpret_cast<uint8_t*>(chunk.channels[c]);
      for (size_t x = 0; x < kChunkPixels; ++x) bytes[2 * x] = low[x], bytes[2 * x + 1] = high[x];
    }
    converted_count = pixel_count;
  }
  for (size_t x = converted_count; x < pixel_count; ++x)
    for (int c = 0; c < 3; ++c) chunk.channels[c][x] = table.densities[rgb[3 * x + c]];
  for (auto& channel : chunk.channels)
    for (size_t x = pixel_count; x < kChunkPixels; ++x) channel[x] = 0;
}

template <Isa I>
__attribute__((flatten)) void MacenkoKernels<I>::add_moments(const DensityChunk& chunk,
                                                             TissueCriterion criterion,
                                                             Moments& moments) {
  const Int16Vector ones = splat<int16_t>(1);
  Int16Vector tissue_counts{}, stained_counts{};
  Int32Vector sums[3] = {};
  WideAccumulator products[3][3];
  for (size_t x = 0; x < kChunkPixels; x += kPixelsPerVector) {
    const PixelVector pixels(chunk, x);
    const Int16Vector tissue_mask = pixels.get_tissue_mask(criterion);
    tissue_counts -= tissue_mask;
    stained_counts -= pixels.get_tissue_mask(TissueCriterion::stained);
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      const Int16Vector masked = pixels.channels[i] & tissue_mask;
      sums[i] += multiply_add_pairs(masked, ones);
#pragma GCC unroll 3
      for (int j = i; j < 3; ++j)
        products[i][j].add_vector(multiply_add_pairs(masked, pixels.channels[j]));
    }
  }
  moments.stained_count += reduce_sum(multiply_add_pairs(stained_counts, ones));
  moments.tissue_count += reduce_sum(multiply_add_pairs(tissue_counts, ones));
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) {
    moments.sums[i] += reduce_sum(sums[i]);
#pragma GCC unroll 3
    for (int j = i; j < 3; ++j) moments.products[i][j] += products[i][j].compute_total();
  }
}

template <Isa I>
void MacenkoKernels<I>::collect_keys(const DensityChunk& chunk, const KeyFilter& filter,
                                     ChunkKeys& selected) {
  (filter.use_angles ? filter_keys<true> : filter_keys<false>)(chunk, filter, selected);
}

// Bisection: 32 vector passes over a short list are faster than the branches of quickselect.
template <Isa I>
int32_t MacenkoKernels<I>::select_key(const int32_t* keys, size_t key_count, size_t rank) {
  int64_t low = INT32_MIN, high = INT32_MAX;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (count_above(keys, key_count, int32_t(middle)) > rank)
      low = middle + 1;
    else
      high = middle;
  }
  return int32_t(low);
}

template <Isa I>
__attribute__((flatten)) void MacenkoKernels<I>::apply_transform(const DensityChunk& chunk,
                                                                 const StainTransform& transform,
                                                                 size_t pixel_count,
                                                                 uint8_t* __restrict rgb) {
  alignas(64) uint8_t planes[3][kChunkPixels];
  for (int c = 0; c < 3; ++c) {
    const Projection projection = transform.channels[c];
    const int shift = transform.shifts[c];
    for (size_t x = 0; x < pixel_count; x += kPixelsPerVector) {
      const PixelVector densities(chunk, x);
      const auto compute_exponent = [&](int half) {
        const Int32Vector density =
            (densities.project_densities(projection, half) >> shift) + kIncidentLightOffset;
        return (Uint32Vector)min(max(density, Int32Vector{}), splat<int32_t>(UINT16_MAX));
      };
      const Uint16Vector light =
          compute_transmittance((Uint16Vector)(compute_exponent(0) | compute_exponent(1) << 16));
      store(planes[c] + x, __builtin_convertvector(light >> 8, Vec<uint8_t, kPixelsPerVector>));
    }
  }
  for (size_t x = 0; x < pixel_count; ++x)
    for (int c = 0; c < 3; ++c) rgb[3 * x + c] = planes[c][x];
}

template struct MacenkoKernels<kIsa>;

}  // namespace bcsdk
