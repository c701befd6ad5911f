// Runs a plan over an image in batches of rows, so that all intermediate data stays in cache. That
// includes the image between the erosion and the dilation of an opening.
#include "src/morphology.hpp"

#include <algorithm>
#include <limits>

#include "src/morphology_plan.hpp"
#include "src/parallel.hpp"
#include "src/pixel_rows.hpp"
#include "src/scratch.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

using Plan = MorphologyPlan;

constexpr size_t kBatchBytes = 8 << 10;  // of tables, which share the L1 cache with the image
constexpr size_t kMaxBatchRows = 16;
constexpr size_t kLoadedBytesPerThread = 16 << 20;

struct MorphologyJob {
  const Plan& plan;
  ptrdiff_t height;
  size_t row_length, channel_count;  // values per row and per pixel
  ptrdiff_t batch_rows;
};

// A ring of `slot_count` rows that are `stride` values apart.
template <class T>
struct RowRing {
  T* first_row;
  size_t stride, slot_count;

  T* operator[](ptrdiff_t y) const { return first_row + y % slot_count * stride; }

  void list_rows(ptrdiff_t begin, ptrdiff_t end, T** pointers) const {
    for (size_t slot = begin % slot_count; begin < end;
         ++begin, slot = slot + 1 < slot_count ? slot + 1 : 0)
      *pointers++ = first_row + slot * stride;
  }
};

template <class T>
RowRing<T> make_row_ring(const AlignedRowBuffer<T>& scratch, size_t first_slot, size_t slot_count) {
  return {scratch[first_slot], size_t(scratch[1] - scratch[0]), slot_count};
}

// An erosion or a dilation of rows [begin, end).
template <Isa I, class T>
class ExtremumFilter {
 public:
  ExtremumFilter(const MorphologyJob& job, bool is_max, RowRing<T> image, RowRing<T> result,
                 ptrdiff_t begin, ptrdiff_t end)
      : job_(job),
        is_max_(is_max),
        begin_(begin),
        next_row_(begin),
        border_value_(is_max ? std::numeric_limits<T>::lowest() : std::numeric_limits<T>::max()),
        tables_(job.plan.table_count * job.batch_rows + 1,
                job.row_length + (job.plan.right - job.plan.left) * job.channel_count,
                -job.plan.left * job.channel_count),
        levels_(count_all_level_slots(), job.row_length) {
    for (ptrdiff_t i = 0; i < job.plan.table_count * job.batch_rows; ++i) {
      std::fill(tables_[i] + job.plan.left * ptrdiff_t(job.channel_count), tables_[i],
                border_value_);
      std::fill_n(tables_[i] + job.row_length, job.plan.right * job.channel_count, border_value_);
    }
    build_row_pointers(image, result, end);
    for (const Plan::Step& step : job.plan.steps) {
      RowPass<T>& pass = passes_.emplace_back();
      pass.result = resolve_term(step.result);
      for (int i = step.begin; i < step.end; ++i)
        pass.terms[pass.term_count++] = resolve_term(job.plan.terms[i]);
      pass.length = job.row_length + step.extra_columns * job.channel_count;
    }
  }

  // Computes the rows before `end`. The input rows before end + plan.bottom must be available.
  void compute_rows_until(ptrdiff_t end) {
    const Plan& plan = job_.plan;
    if (next_row_ == begin_ && plan.level_count)
      for (ptrdiff_t y = plan.top - plan.bottom; y < 0; y += job_.batch_rows)
        compute_levels(y, std::min<ptrdiff_t>(y + job_.batch_rows, 0));
    while (next_row_ < end) {
      const ptrdiff_t y = next_row_ - begin_,
                      row_count = std::min(job_.batch_rows, end - next_row_);
      compute_levels(y, y + row_count);
      MorphologyKernels<I, T>::run_passes(passes_.data() + plan.level_count,
                                          passes_.size() - plan.level_count, is_max_, y, row_count);
      next_row_ += row_count;
    }
  }

 private:
  // A level is buffered from the oldest row that any step reads to the row being written.
  size_t count_level_slots(int level) const {
    const int newest = job_.plan.steps[level - 1].result.row;
    int oldest = newest;
    for (const Plan::Term& term : job_.plan.terms)
      if (term.plane == level) oldest = std::min(oldest, term.row);
    return newest - oldest + job_.batch_rows;
  }

  size_t count_all_level_slots() const {
    size_t slot_count = 0;
    for (int level = 1; level <= job_.plan.level_count; ++level)
      slot_count += count_level_slots(level);
    return slot_count;
  }

  // Lists `rows_per_plane_` rows each for the result, the image and every level, then the tables.
  void build_row_pointers(RowRing<T> image, RowRing<T> result, ptrdiff_t end) {
    const Plan& plan = job_.plan;
    const ptrdiff_t top = begin_ + plan.top, bottom = end + plan.bottom;
    const size_t table_row_count = plan.table_count * job_.batch_rows;
    T* border_row = tables_[table_row_count];
    std::fill_n(border_row, job_.row_length, border_value_);
    rows_per_plane_ = bottom - top;
    row_pointers_.assign((plan.level_count + 2) * rows_per_plane_ + table_row_count, border_row);
    result.list_rows(begin_, end, &row_pointers_[-plan.top]);
    const ptrdiff_t first_image_row = std::max<ptrdiff_t>(top, 0);
    image.list_rows(first_image_row, std::min(bottom, job_.height),
                    &row_pointers_[rows_per_plane_ + first_image_row - top]);
    for (size_t level = 1, first_slot = 0; int(level) <= plan.level_count; ++level) {
      const size_t slot_count = count_level_slots(level);
      make_row_ring(levels_, first_slot, slot_count)
          .list_rows(0, rows_per_plane_, &row_pointers_[(level + 1) * rows_per_plane_]);
      first_slot += slot_count;
    }
    for (size_t i = 0; i < table_row_count; ++i)
      row_pointers_[(plan.level_count + 2) * rows_per_plane_ + i] = tables_[i];
  }

  RowSource<T> resolve_term(Plan::Term term) const {
    const Plan& plan = job_.plan;
    const ptrdiff_t shift = term.column * ptrdiff_t(job_.channel_count);
    const int table = term.plane - plan.level_count - 1;
    if (table >= 0)
      return {&row_pointers_[(plan.level_count + 2) * rows_per_plane_ + table * job_.batch_rows], 0,
              shift};
    return {&row_pointers_[(term.plane + 1) * rows_per_plane_ + term.row - plan.top], -1, shift};
  }

  void compute_levels(ptrdiff_t begin, ptrdiff_t end) {
    for (int i = 0; i < job_.plan.level_count; ++i) {
      const ptrdiff_t y = std::max<ptrdiff_t>(begin, job_.plan.top - job_.plan.steps[i].result.row);
      if (y < end) MorphologyKernels<I, T>::run_passes(&passes_[i], 1, is_max_, y, end - y);
    }
  }

  const MorphologyJob& job_;
  bool is_max_;
  ptrdiff_t begin_, next_row_, rows_per_plane_ = 0;
  T border_value_;
  AlignedRowBuffer<T> tables_, levels_;
  ScratchVector<T*> row_pointers_;
  ScratchVector<RowPass<T>> passes_;
};

template <Isa I, class T>
void run_band(int operation, const MorphologyJob& job, T* pixels, T* results, ptrdiff_t begin,
              ptrdiff_t end) {
  using Kernels = MorphologyKernels<I, T>;
  const Plan& plan = job.plan;
  const RowRing<T> image{pixels, job.row_length, size_t(job.height)};
  const RowRing<T> result{results, job.row_length, size_t(job.height)};
  const auto for_each_batch = [&](auto&& body) {
    for (ptrdiff_t y = begin; y < end; y += job.batch_rows) {
      const ptrdiff_t batch_end = std::min(y + job.batch_rows, end);
      body(y, batch_end);
      // With NaN, the result would depend on the order of the terms.
      require(Kernels::are_all_finite(image[y], (batch_end - y) * job.row_length),
              "image must be finite; got NaN or infinity. Replace those values first");
    }
  };
  if (operation == BCSDK_ERODE || operation == BCSDK_DILATE) {
    ExtremumFilter<I, T> filter(job, operation == BCSDK_DILATE, image, result, begin, end);
    return for_each_batch(
        [&](ptrdiff_t, ptrdiff_t batch_end) { filter.compute_rows_until(batch_end); });
  }
  const ptrdiff_t lag = operation == BCSDK_GRADIENT ? 0 : plan.bottom - plan.top;
  const size_t slot_count = std::min(lag + job.batch_rows, job.height);
  const AlignedRowBuffer<T> scratch(slot_count, job.row_length);
  const RowRing<T> intermediate = make_row_ring(scratch, 0, slot_count);
  if (operation == BCSDK_GRADIENT) {
    ExtremumFilter<I, T> erosion(job, false, image, intermediate, begin, end);
    ExtremumFilter<I, T> dilation(job, true, image, result, begin, end);
    return for_each_batch([&](ptrdiff_t y, ptrdiff_t batch_end) {
      erosion.compute_rows_until(batch_end);
      dilation.compute_rows_until(batch_end);
      for (; y < batch_end; ++y)
        Kernels::subtract_rows(result[y], intermediate[y], job.row_length, result[y]);
    });
  }
  const bool is_closing = operation == BCSDK_CLOSING;
  const auto clamp_row = [&](ptrdiff_t y) { return std::clamp<ptrdiff_t>(y, 0, job.height); };
  ExtremumFilter<I, T> first_filter(job, is_closing, image, intermediate,
                                    clamp_row(begin + plan.top), clamp_row(end + plan.bottom));
  ExtremumFilter<I, T> second_filter(job, !is_closing, intermediate, result, begin, end);
  for_each_batch([&](ptrdiff_t y, ptrdiff_t batch_end) {
    first_filter.compute_rows_until(clamp_row(batch_end + plan.bottom));
    second_filter.compute_rows_until(batch_end);
    if (operation == BCSDK_TOP_HAT)
      Kernels::subtract_rows(image[y], result[y], (batch_end - y) * job.row_length, result[y]);
  });
}

template <class T>
void run_operation(int operation, bcsdk_morphology_image image, const Plan& plan, void* result,
                   int thread_count) {
  const size_t row_length = image.width * image.channels, row_bytes = row_length * sizeof(T);
  const size_t batch_rows = std::clamp<size_t>(
      kBatchBytes / (std::max(plan.table_count, 1) * row_bytes), 1, kMaxBatchRows);
  const MorphologyJob job{plan, ptrdiff_t(image.height), row_length, image.channels,
                          ptrdiff_t(batch_rows)};
  // Each band recomputes the rows that overlap the adjacent bands.
  const size_t grain_size = std::max<size_t>(
      kLoadedBytesPerThread / (plan.terms.size() * row_bytes), plan.bottom - plan.top);
  // The rows of all planes use one pointer type. The image rows are only read.
  T* pixels = static_cast<T*>(const_cast<void*>(image.pixels));
  dispatch_isa([&](auto isa) {
    parallel_for(image.height, grain_size, thread_count, [&](size_t begin, size_t end) {
      run_band<isa, T>(operation, job, pixels, static_cast<T*>(result), begin, end);
    });
  });
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

void bcsdk_fill_disk(size_t radius, uint8_t* members) {
  const ptrdiff_t extent = radius;
  for (ptrdiff_t y = -extent; y <= extent; ++y)
    for (ptrdiff_t x = -extent; x <= extent; ++x) *members++ = x * x + y * y <= extent * extent;
}

bcsdk_status bcsdk_morphology(int operation, bcsdk_morphology_image image,
                              bcsdk_footprint footprint, void* result, int threads) {
  return translate_exceptions([&] {
    require(operation >= BCSDK_ERODE && operation <= BCSDK_TOP_HAT,
            "operation must be from BCSDK_ERODE to BCSDK_TOP_HAT; got %d", operation);
    require(image.pixels && image.height && image.width && image.channels,
            "image must not be null or empty");
    require(result && result != image.pixels, "result must not be null or alias image.pixels");
    const size_t value_bytes = image.value_bytes;
    require(value_bytes == 1 || value_bytes == 2 || value_bytes == 4,
            "value_bytes must be 1, 2 or 4; got %zu", value_bytes);
    const auto run_typed = value_bytes == 1   ? run_operation<uint8_t>
                           : value_bytes == 2 ? run_operation<uint16_t>
                                              : run_operation<float>;
    run_typed(operation, image, plan_morphology(footprint, image.height, image.width), result,
              threads);
  });
}
