#include "src/lbp.hpp"

#include "simd/pixels.hpp"

namespace bcsdk {
namespace {

constexpr size_t kPixelsPerVector = kLanes<int16_t>;

// A sample point of the circle, resolved for one row of centers.
struct Tap {
  const int16_t* top;
  const int16_t* bottom;  // null if the point is exactly on a pixel
  int32_t top_weights, bottom_weights;
};

// One vector of center pixels.
class CenterVector {
 public:
  CenterVector(const Tap* taps, const int16_t* row, size_t x)
      : taps_(taps),
        x_(x),
        values_(load(row + x)),
        even_offsets_(multiply_add_pairs(values_, broadcast_pair(-(1 << kLbpWeightBits), 0))),
        odd_offsets_(multiply_add_pairs(values_, broadcast_pair(0, -(1 << kLbpWeightBits)))) {}

  // Returns all ones in the lanes where the sample at `point` is darker than its center.
  Uint16Vector get_darker_mask(int point) const {
    const Tap& tap = taps_[point];
    if (!tap.bottom) return (Uint16Vector)(load(tap.top + x_) < values_);
    const auto top = (Int16Vector)splat(tap.top_weights),
               bottom = (Int16Vector)splat(tap.bottom_weights);
    // A load at x pairs each even pixel with its right neighbor; a load at x + 1, each odd pixel.
    const auto interpolate_samples = [&](size_t x) {
      return multiply_add_pairs(load(tap.top + x), top) +
             multiply_add_pairs(load(tap.bottom + x), bottom);
    };
    return (Uint16Vector)(interleave_high_halves(interpolate_samples(x_) + even_offsets_,
                                                 interpolate_samples(x_ + 1) + odd_offsets_) >>
                          15);
  }

  // Returns the bits of up to 16 points, with point `begin` in the lowest bit.
  Uint16Vector compute_pattern(int begin, int end) const {
    Uint16Vector darker_bits{};
    for (int point = end - 1; point >= begin; --point)
      darker_bits = darker_bits + darker_bits - get_darker_mask(point);
    return darker_bits ^ splat<uint16_t>((1 << (end - begin)) - 1);
  }

 private:
  const Tap* taps_;
  size_t x_;
  Int16Vector values_;
  Int32Vector even_offsets_, odd_offsets_;  // the negated centers, on the scale of the samples
};

template <class T>
inline Vec<T> find_min_rotation(Vec<T> bits, int point_count) {
  const T mask = T((1 << point_count) - 1);
  Vec<T> min_bits = bits;
  for (int rotation = 1; rotation < point_count; ++rotation) {
    bits = (bits >> 1 | bits << (point_count - 1)) & mask;
    min_bits = min(min_bits, bits);
  }
  return min_bits;
}

template <bool kIsRotationVariant>
inline Uint16Vector compute_uniform_codes(const CenterVector& centers, int point_count) {
  Uint16Vector was_darker = centers.get_darker_mask(0),
               one_count = splat<uint16_t>(point_count) + was_darker, transition_count{};
  Uint16Vector rotation{}, remaining = splat<uint16_t>(point_count);
  for (int point = 1; point < point_count; ++point) {
    const Uint16Vector is_darker = centers.get_darker_mask(point);
    one_count += is_darker;
    transition_count -= is_darker ^ was_darker;
    if (kIsRotationVariant) {
      remaining -= 1;
      rotation |=
          remaining & was_darker & ~is_darker;  // a uniform pattern has at most one rising edge
    }
    was_darker = is_darker;
  }
  const auto n = splat<uint16_t>(point_count);
  const auto is_uniform = (Int16Vector)transition_count < 3;
  if (!kIsRotationVariant) return is_uniform ? one_count : n + 1;
  // For the all-ones pattern, `rotation` is 0 and the formula needs no special case.
  const Uint16Vector codes = one_count == 0 ? one_count : (one_count - 1) * n + rotation + 1;
  return is_uniform ? codes : n * (n - 1) + 2;
}

template <class Code, int kMethod>
inline void encode_vector(const CenterVector& centers, int point_count, Code* codes) {
  if constexpr (sizeof(Code) == 4) {
    uint16_t low[kPixelsPerVector], high[kPixelsPerVector];
    store(low, centers.compute_pattern(0, 16));
    store(high, centers.compute_pattern(16, point_count));
    for (size_t i = 0; i < kPixelsPerVector; i += kLanes<Code>) {
      const auto load_widened = [&](const uint16_t* source) {
        return __builtin_convertvector((load<uint16_t, kLanes<Code>>(source + i)), Vec<Code>);
      };
      const Vec<Code> bits = load_widened(low) | load_widened(high) << 16;
      store(codes + i,
            kMethod == BCSDK_LBP_ROR ? find_min_rotation<Code>(bits, point_count) : bits);
    }
  } else {
    Uint16Vector narrow_codes;
    if (kMethod == BCSDK_LBP_DEFAULT || kMethod == BCSDK_LBP_ROR)
      narrow_codes = centers.compute_pattern(0, point_count);
    else
      narrow_codes = compute_uniform_codes<kMethod == BCSDK_LBP_NRI_UNIFORM>(centers, point_count);
    if (kMethod == BCSDK_LBP_ROR)
      narrow_codes = find_min_rotation<uint16_t>(narrow_codes, point_count);
    using Codes = Vec<Code, kPixelsPerVector>;
    store(codes, __builtin_convertvector(narrow_codes, Codes));
  }
}

template <class Code, int kMethod>
__attribute__((flatten)) void encode_row(const Tap* taps, int point_count, const int16_t* row,
                                         size_t width, Code* codes) {
  Code tail_codes[kPixelsPerVector];
  for (size_t x = 0; x < width; x += kPixelsPerVector)
    encode_vector<Code, kMethod>(CenterVector(taps, row, x), point_count,
                                 x + kPixelsPerVector <= width ? codes + x : tail_codes);
  __builtin_memcpy(codes + width / kPixelsPerVector * kPixelsPerVector, tail_codes,
                   width % kPixelsPerVector * sizeof(Code));
}

template <int kMethod>
void encode_row(const Tap* taps, const LbpCircle& circle, const int16_t* row, size_t width,
                void* codes) {
  const auto encode_as = [&](auto code) {
    using Code = decltype(code);
    encode_row<Code, kMethod>(taps, circle.point_count, row, width, static_cast<Code*>(codes));
  };
  if (circle.code_bytes == 1) return encode_as(uint8_t{});
  if (circle.code_bytes == 2) return encode_as(uint16_t{});
  if constexpr (kMethod == BCSDK_LBP_DEFAULT || kMethod == BCSDK_LBP_ROR) encode_as(uint32_t{});
}

template <class Pixel>
void widen_row(const Pixel* __restrict pixels, size_t width, int16_t* __restrict row) {
  for (size_t x = 0; x < width; ++x) row[x] = int16_t(pixels[x] + kLbpZeroLevel);
}

}  // namespace

template <Isa I>
void LbpKernels<I>::widen_pixels(const void* pixels, size_t pixel_bytes, size_t width,
                                 int16_t* row) {
  if (pixel_bytes == 1) return widen_row(static_cast<const uint8_t*>(pixels), width, row);
  widen_row(static_cast<const uint16_t*>(pixels), width, row);
}

template <Isa I>
void LbpKernels<I>::encode_pixels(const LbpCircle& circle, const int16_t* const* rows, size_t width,
                                  void* codes) {
  Tap taps[kLbpMaxPoints];
  for (int i = 0; i < circle.point_count; ++i) {
    const LbpPoint& point = circle.points[i];
    taps[i].top = rows[point.row] + point.column;
    taps[i].bottom = point.is_on_pixel ? nullptr : rows[point.row + 1] + point.column;
    __builtin_memcpy(&taps[i].top_weights, point.weights[0], 4);
    __builtin_memcpy(&taps[i].bottom_weights, point.weights[1], 4);
  }
  switch (circle.method) {
    case BCSDK_LBP_DEFAULT:
      return encode_row<BCSDK_LBP_DEFAULT>(taps, circle, rows[0], width, codes);
    case BCSDK_LBP_ROR:
      return encode_row<BCSDK_LBP_ROR>(taps, circle, rows[0], width, codes);
    case BCSDK_LBP_UNIFORM:
      return encode_row<BCSDK_LBP_UNIFORM>(taps, circle, rows[0], width, codes);
    default:
      return encode_row<BCSDK_LBP_NRI_UNIFORM>(taps, circle, rows[0], width, codes);
  }
}

template struct LbpKernels<kIsa>;

}  // namespace bcsdk
