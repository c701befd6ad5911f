#include "src/lbp.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include "src/errors.hpp"
#include "src/parallel.hpp"
#include "src/pixel_rows.hpp"
#include "src/scratch.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

// Positions are rounded to five decimals, as in scikit-image. All later arithmetic is integer.
constexpr int64_t kPositionScale = 100000;
constexpr int64_t kWeightScale = 1 << kLbpWeightBits;
constexpr size_t kSamplesPerThread = 8 << 20;

size_t count_bins(bcsdk_lbp_pattern pattern) {
  require(pattern.points >= 1 && pattern.points <= kLbpMaxPoints,
          "points must be from 1 to 24; got %d", pattern.points);
  require(pattern.radius > 0 && std::isfinite(pattern.radius),
          "radius must be positive and finite; got %g", pattern.radius);
  require(pattern.method >= BCSDK_LBP_DEFAULT && pattern.method <= BCSDK_LBP_NRI_UNIFORM,
          "method must be one of the BCSDK_LBP constants; got %d", pattern.method);
  const size_t point_count = pattern.points;
  if (pattern.method == BCSDK_LBP_UNIFORM) return point_count + 2;
  if (pattern.method == BCSDK_LBP_NRI_UNIFORM) return point_count * (point_count - 1) + 3;
  return size_t{1} << point_count;
}

size_t get_code_bytes(size_t bin_count) {
  return bin_count <= 1 << 8 ? 1 : bin_count <= 1 << 16 ? 2 : 4;
}

// One coordinate of a sample point, measured outward so that mirrored points round identically.
struct AxisOffset {
  AxisOffset(double offset, size_t extent) {
    // Pixels outside the image are 0, so an offset beyond `extent` needs no more padding.
    const int64_t distance =
        std::llrint(std::min<double>(std::abs(offset), extent) * kPositionScale);
    fraction = distance % kPositionScale;
    weight = (fraction * kWeightScale + kPositionScale / 2) / kPositionScale;
    ptrdiff_t integer_part = distance / kPositionScale;
    if (weight == kWeightScale) integer_part += 1, weight = fraction = 0;
    inner_index = offset < 0 && weight > 0;
    first_offset = offset < 0 ? -integer_part - inner_index : integer_part;
  }

  int64_t fraction;        // distance from the inner pixel toward the outer, times kPositionScale
  int64_t weight;          // the same distance, times kWeightScale
  ptrdiff_t first_offset;  // offset of the upper or left pixel
  int inner_index;         // index (0 or 1) of the pixel nearer to the center
};

LbpPoint compute_point(AxisOffset y, AxisOffset x) {
  LbpPoint point{y.first_offset, x.first_offset, y.weight == 0 && x.weight == 0, {}};
  if (point.is_on_pixel) return point;
  // Three weights are derived from the fourth, so they sum to one and a constant patch ties
  // exactly.
  constexpr int64_t kArea = kPositionScale * kPositionScale;
  const int64_t outer_weight =
      std::max((y.fraction * x.fraction * kWeightScale + kArea / 2) / kArea,
               y.weight + x.weight - kWeightScale);
  point.weights[!y.inner_index][!x.inner_index] = int16_t(outer_weight);
  point.weights[!y.inner_index][x.inner_index] = int16_t(y.weight - outer_weight);
  point.weights[y.inner_index][!x.inner_index] = int16_t(x.weight - outer_weight);
  point.weights[y.inner_index][x.inner_index] =
      int16_t(kWeightScale - y.weight - x.weight + outer_weight);
  return point;
}

LbpCircle build_circle(bcsdk_grey_image image, bcsdk_lbp_pattern pattern) {
  require(image.pixels && image.height > 0 && image.width > 0, "image must not be null or empty");
  require(image.pixel_bytes == 1 || image.pixel_bytes == 2, "pixel_bytes must be 1 or 2; got %zu",
          image.pixel_bytes);
  LbpCircle circle{pattern.points, pattern.method, get_code_bytes(count_bins(pattern)), {}};
  for (int i = 0; i < pattern.points; ++i) {
    const double angle = 2 * M_PI * i / pattern.points;
    circle.points[i] = compute_point(AxisOffset(-pattern.radius * std::sin(angle), image.height),
                                     AxisOffset(pattern.radius * std::cos(angle), image.width));
  }
  return circle;
}

// Encodes consecutive image rows, buffering only the rows that the circle spans.
template <Isa I>
class RowEncoder {
 public:
  RowEncoder(bcsdk_grey_image image, const LbpCircle& circle, size_t begin, size_t end)
      : image_(image),
        circle_(circle),
        row_extent_(compute_extent(&LbpPoint::row)),
        slot_count_(std::min<size_t>(2 * row_extent_ + 1, image.height)),
        ring_(slot_count_ + 1,
              round_up(image.width, kLbpBlockPixels) + compute_extent(&LbpPoint::column) + 1,
              compute_extent(&LbpPoint::column)),
        rows_(end - begin + 2 * row_extent_, ring_[slot_count_]),
        first_row_(ptrdiff_t(begin) - row_extent_),
        next_row_(begin),
        next_input_row_(std::max<ptrdiff_t>(first_row_, 0)) {
    std::fill(ring_.begin(), ring_.end(), kLbpZeroLevel);
  }

  void encode_next_row(void* codes) {
    const auto* pixels = static_cast<const uint8_t*>(image_.pixels);
    for (; next_input_row_ <= std::min<ptrdiff_t>(next_row_ + row_extent_, image_.height - 1);
         ++next_input_row_) {
      int16_t* row = rows_[next_input_row_ - first_row_] = ring_[next_input_row_ % slot_count_];
      LbpKernels<I>::widen_pixels(pixels + next_input_row_ * image_.width * image_.pixel_bytes,
                                  image_.pixel_bytes, image_.width, row);
    }
    LbpKernels<I>::encode_pixels(circle_, &rows_[next_row_++ - first_row_], image_.width, codes);
  }

 private:
  ptrdiff_t compute_extent(ptrdiff_t LbpPoint::* axis) const {
    ptrdiff_t max_extent = 0;
    for (int i = 0; i < circle_.point_count; ++i)
      max_extent = std::max({max_extent, -(circle_.points[i].*axis), circle_.points[i].*axis + 1});
    return max_extent;
  }

  bcsdk_grey_image image_;
  const LbpCircle& circle_;
  ptrdiff_t row_extent_;
  size_t slot_count_;
  AlignedRowBuffer<int16_t> ring_;  // the last row stays at zero level, for rows outside the image
  ScratchVector<int16_t*> rows_;
  ptrdiff_t first_row_, next_row_, next_input_row_;
};

// Calls body(encoder, begin, end) for bands of rows.
template <class F>
void for_each_band(bcsdk_grey_image image, const LbpCircle& circle, int thread_count, F&& body) {
  const size_t grain_size = kSamplesPerThread / (image.width * circle.point_count);
  dispatch_isa([&](auto isa) {
    parallel_for(image.height, grain_size, thread_count, [&](size_t begin, size_t end) {
      RowEncoder<isa> encoder(image, circle, begin, end);
      body(encoder, begin, end);
    });
  });
}

// The histograms of one row of cells.
template <class Code>
class CellHistograms {
 public:
  CellHistograms(size_t width, size_t column_count, size_t bin_count)
      : bin_count_(bin_count),
        codes_(width),
        cell_edges_(column_count + 1),
        counts_(column_count * bin_count * kCounterCopies) {
    for (size_t i = 0; i <= column_count; ++i) cell_edges_[i] = i * width / column_count;
  }

  Code* row_buffer() { return codes_.data(); }

  void count_row_codes() {
    const Code* codes = codes_.data();
    for (size_t cell = 0; cell + 1 < cell_edges_.size(); ++cell) {
      int64_t* counts = &counts_[cell * bin_count_ * kCounterCopies];
      size_t x = cell_edges_[cell];
      const size_t end = cell_edges_[cell + 1];
      for (; x + kCounterCopies <= end; x += kCounterCopies)
        for (size_t copy = 0; copy < kCounterCopies; ++copy)
          ++counts[codes[x + copy] * kCounterCopies + copy];
      for (; x < end; ++x) ++counts[codes[x] * kCounterCopies];
    }
  }

  void flush_counts(int64_t* totals) {
    for (size_t i = 0; i < counts_.size(); ++i) totals[i / kCounterCopies] += counts_[i];
    std::fill(counts_.begin(), counts_.end(), 0);
  }

 private:
  // Adjacent pixels often have the same code, and a single counter would serialize the increments.
  static constexpr size_t kCounterCopies = sizeof(Code) == 1 ? 4 : 1;
  size_t bin_count_;
  ScratchVector<Code> codes_;
  ScratchVector<size_t> cell_edges_;
  ScratchVector<int64_t> counts_;
};

template <class Code>
void count_cell_codes(bcsdk_grey_image image, const LbpCircle& circle, size_t row_count,
                      size_t column_count, size_t bin_count, int64_t* counts, int thread_count) {
  std::mutex counts_mutex;
  for_each_band(image, circle, thread_count, [&](auto& encoder, size_t y, size_t end) {
    CellHistograms<Code> histograms(image.width, column_count, bin_count);
    for (size_t row = ((y + 1) * row_count - 1) / image.height; y < end; ++row) {
      for (const size_t edge = std::min(end, (row + 1) * image.height / row_count); y < edge; ++y) {
        encoder.encode_next_row(histograms.row_buffer());
        histograms.count_row_codes();
      }
      const std::lock_guard<std::mutex> lock(counts_mutex);
      histograms.flush_counts(counts + row * column_count * bin_count);
    }
  });
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_status bcsdk_lbp_codes(bcsdk_lbp_pattern pattern, size_t* bins, size_t* code_bytes) {
  return translate_exceptions([&] {
    require(bins && code_bytes, "bins and code_bytes must not be null");
    *bins = count_bins(pattern);
    *code_bytes = get_code_bytes(*bins);
  });
}

bcsdk_status bcsdk_lbp(bcsdk_grey_image image, bcsdk_lbp_pattern pattern, void* codes,
                       int threads) {
  return translate_exceptions([&] {
    const LbpCircle circle = build_circle(image, pattern);
    require(codes, "codes must not be null");
    for_each_band(image, circle, threads, [&](auto& encoder, size_t begin, size_t end) {
      for (size_t y = begin; y < end; ++y)
        encoder.encode_next_row(static_cast<uint8_t*>(codes) + y * image.width * circle.code_bytes);
    });
  });
}

bcsdk_status bcsdk_lbp_histogram(bcsdk_grey_image image, bcsdk_lbp_pattern pattern, size_t rows,
                                 size_t columns, int64_t* counts, int threads) {
  return translate_exceptions([&] {
    const LbpCircle circle = build_circle(image, pattern);
    require(counts, "counts must not be null");
    require(rows >= 1 && rows <= image.height && columns >= 1 && columns <= image.width,
            "rows and columns must be from 1 to the image's height and width; got %zu and %zu",
            rows, columns);
    const auto count_codes = circle.code_bytes == 1   ? count_cell_codes<uint8_t>
                             : circle.code_bytes == 2 ? count_cell_codes<uint16_t>
                                                      : count_cell_codes<uint32_t>;
    count_codes(image, circle, rows, columns, count_bins(pattern), counts, threads);
  });
}

bcsdk_status bcsdk_compute_lbp_features(bcsdk_grey_image image, bcsdk_lbp_pattern pattern,
                                        size_t cells, float* features) {
  return translate_exceptions([&] {
    require(features, "features must not be null");
    const size_t bin_count = count_bins(pattern);
    ScratchVector<int64_t> counts(cells * cells * bin_count);
    require_success(bcsdk_lbp_histogram(image, pattern, cells, cells, counts.data(), 1));
    for (auto cell = counts.begin(); cell != counts.end(); cell += bin_count) {
      const double total = std::accumulate(cell, cell + bin_count, int64_t{0});
      for (size_t i = 0; i < bin_count; ++i) *features++ = std::sqrt(float(cell[i] / total));
    }
  });
}
