#include "bcsdk/macenko.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <string>

#include "src/macenko.hpp"
#include "src/macenko_algebra.hpp"
#include "src/parallel.hpp"
#include "src/pixel_rows.hpp"
#include "src/scratch.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

// The fraction of angles excluded at each end, and of concentrations at the top.
constexpr double kTailFraction = 0.01;
// Below this, the 99th percentile of the concentrations would measure the background.
constexpr size_t kMinStainedPercent = 2;
constexpr size_t kMinTissuePixels = 32;
// The sine of the angle between the stains. Below it, unmixing amplifies rounding error.
constexpr double kMinStainSeparation = 0.01;
constexpr size_t kMaxPixels = size_t{1} << 32;  // keeps the moments within 64 bits
constexpr size_t kMaxCachedChunks = 4096;       // 24 MB; later chunks are recomputed on each pass
constexpr size_t kChunksPerThread = 512;
constexpr double kWeightScale = 32767;

struct NoTissueError : std::invalid_argument {
  explicit NoTissueError(const std::string& reason) : invalid_argument("no tissue: " + reason) {}
};

void require_two_stains(bool has_two_stains) {
  if (!has_two_stains)
    throw NoTissueError("two stains are needed; the image has one hue. Use an H&E image in colour");
}

const DensityTable& get_density_table() {
  static const DensityTable table = [] {
    DensityTable result;
    for (int level = 0; level < 256; ++level) {
      const auto density =
          int16_t(std::lrint(-std::log((level + 1) / kIncidentLight) * kDensityScale));
      result.densities[level] = density;
      result.bytes[level] = uint8_t(density);
      result.bytes[256 + level] = uint8_t(uint16_t(density) >> 8);
    }
    return result;
  }();
  return table;
}

Projection round_projection(Vector3 weights) {
  Projection projection;
  for (int c = 0; c < 3; ++c) projection.weights[c] = int16_t(std::lrint(weights[c]));
  return projection;
}

Projection make_projection(Vector3 direction) {
  return round_projection(kWeightScale * normalize_vector(direction));
}

// Returns the factor that converts make_projection(direction) to the dot product with `direction`.
double get_projection_scale(Vector3 direction) {
  return compute_norm(direction) / (kWeightScale * kDensityScale);
}

// An image's optical densities, and the passes over them.
template <Isa I>
class DensityImage {
  using Kernels = MacenkoKernels<I>;

 public:
  DensityImage(const uint8_t* rgb, size_t pixel_count, TissueCriterion criterion, int thread_count)
      : rgb_(rgb),
        pixel_count_(pixel_count),
        chunk_count_((pixel_count + kChunkPixels - 1) / kChunkPixels),
        thread_count_(thread_count),
        chunk_cache_(1, std::min(chunk_count_, kMaxCachedChunks) * sizeof(DensityChunk)) {
    compute_moments(criterion, true);
  }

  // Selects the tissue pixels by `criterion` and accumulates their moments.
  void compute_moments(TissueCriterion criterion, bool is_first_pass = false) {
    criterion_ = criterion;
    moments_ = {};
    std::mutex merge_mutex;
    parallel_for(chunk_count_, kChunksPerThread, thread_count_, [&](size_t begin, size_t end) {
      Moments partial{};
      for_each_chunk(begin, end, is_first_pass,
                     [&](size_t, auto& chunk) { Kernels::add_moments(chunk, criterion, partial); });
      const std::lock_guard<std::mutex> lock(merge_mutex);
      moments_.stained_count += partial.stained_count;
      moments_.tissue_count += partial.tissue_count;
      for (int i = 0; i < 3; ++i) {
        moments_.sums[i] += partial.sums[i];
        for (int j = i; j < 3; ++j) moments_.products[i][j] += partial.products[i][j];
      }
    });
  }

  size_t pixel_count() const { return pixel_count_; }
  const Moments& moments() const { return moments_; }

  // Returns both keys at the boundary of the top kTailFraction, by nearest rank. Thresholds
  // estimated from a sample limit the selection to about 2% of the keys.
  std::array<int32_t, 2> find_tail_keys(bool use_angles, Vector3 first, Vector3 second) const {
    const size_t key_count = use_angles ? moments_.tissue_count : pixel_count_;
    const auto rank = size_t(std::llrint(kTailFraction * (key_count - 1)));
    KeyFilter filter{use_angles,
                     criterion_,
                     {make_projection(first), make_projection(second)},
                     {kNoKey, kNoKey}};
    ChunkKeys sampled;
    Kernels::collect_keys(sample_densities(), filter, sampled);
    for (int i = 0; i < 2; ++i) {
      const double expected_count = kTailFraction * sampled.counts[i];
      const auto margin = size_t(expected_count + 3.5 * std::sqrt(expected_count) + 2);
      if (margin < sampled.counts[i])
        filter.thresholds[i] = Kernels::select_key(sampled.keys[i], sampled.counts[i], margin) - 1;
    }
    auto keys = collect_keys_above(filter);
    if (std::min(keys[0].size(), keys[1].size()) <= rank) {  // thresholds were too high
      filter.thresholds[0] = filter.thresholds[1] = kNoKey;
      keys = collect_keys_above(filter);
    }
    return {Kernels::select_key(keys[0].data(), keys[0].size(), rank),
            Kernels::select_key(keys[1].data(), keys[1].size(), rank)};
  }

  void apply_transform(const StainTransform& transform, uint8_t* result) const {
    parallel_for(chunk_count_, kChunksPerThread, thread_count_, [&](size_t begin, size_t end) {
      for_each_chunk(begin, end, false, [&](size_t i, auto& chunk) {
        Kernels::apply_transform(chunk, transform, count_chunk_pixels(i),
                                 result + 3 * i * kChunkPixels);
      });
    });
  }

 private:
  size_t count_chunk_pixels(size_t chunk) const {
    return std::min(kChunkPixels, pixel_count_ - chunk * kChunkPixels);
  }

  template <class F>
  void for_each_chunk(size_t begin, size_t end, bool is_first_pass, F&& body) const {
    DensityChunk scratch;
    for (size_t i = begin; i < end; ++i) {
      DensityChunk& chunk =
          i < kMaxCachedChunks ? reinterpret_cast<DensityChunk*>(chunk_cache_[0])[i] : scratch;
      if (is_first_pass || i >= kMaxCachedChunks)
        Kernels::compute_densities(rgb_ + 3 * i * kChunkPixels, count_chunk_pixels(i),
                                   get_density_table(), chunk);
      body(i, chunk);
    }
  }

  // Golden-ratio strides do not alias with the row length of any image.
  DensityChunk sample_densities() const {
    uint8_t sampled_rgb[3 * kChunkPixels];
    for (uint32_t i = 0; i < kChunkPixels; ++i)
      std::copy_n(rgb_ + 3 * (uint64_t{i * 0x9e3779b9u} * pixel_count_ >> 32), 3,
                  sampled_rgb + 3 * i);
    DensityChunk chunk;
    Kernels::compute_densities(sampled_rgb, kChunkPixels, get_density_table(), chunk);
    return chunk;
  }

  std::array<ScratchVector<int32_t>, 2> collect_keys_above(const KeyFilter& filter) const {
    std::array<ScratchVector<int32_t>, 2> merged;
    std::mutex merge_mutex;
    parallel_for(chunk_count_, kChunksPerThread, thread_count_, [&](size_t begin, size_t end) {
      std::array<ScratchVector<int32_t>, 2> partial;
      for (auto& keys : partial) keys.reserve((end - begin) * kChunkPixels / 32);
      ChunkKeys selected;
      for_each_chunk(begin, end, false, [&](size_t, auto& chunk) {
        Kernels::collect_keys(chunk, filter, selected);
        for (int i = 0; i < 2; ++i)
          partial[i].insert(partial[i].end(), selected.keys[i],
                            selected.keys[i] + selected.counts[i]);
      });
      const std::lock_guard<std::mutex> lock(merge_mutex);
      for (int i = 0; i < 2; ++i) {
        merged[i].swap(partial[i]);
        merged[i].insert(merged[i].end(), partial[i].begin(), partial[i].end());
      }
    });
    return merged;
  }

  const uint8_t* rgb_;
  size_t pixel_count_, chunk_count_;
  int thread_count_;
  AlignedRowBuffer<uint8_t> chunk_cache_;
  TissueCriterion criterion_;
  Moments moments_;
};

struct StainFit {
  Vector3 stains[2];
  Vector3 unmixing[2];  // the dot product with a pixel's densities is a concentration
  double max_concentrations[2];
};

// Returns the plane of maximum density variance: an axis along the mean, and one orthogonal to it.
std::array<Vector3, 2> compute_stain_plane(const Moments& moments) {
  const double tissue_count = double(moments.tissue_count);
  const Vector3 mean{moments.sums[0] / tissue_count, moments.sums[1] / tissue_count,
                     moments.sums[2] / tissue_count};
  std::array<Vector3, 3> covariance;
  for (int i = 0; i < 3; ++i)
    for (int j = i; j < 3; ++j)
      covariance[i][j] = covariance[j][i] =
          moments.products[i][j] / tissue_count - mean[i] * mean[j];
  const Vector3 normal = find_min_eigenvector(covariance);
  const Vector3 cross_axis = normalize_vector(cross(normal, mean));
  return {cross(cross_axis, normal), cross_axis};
}

// Returns nullopt if the tissue does not contain two distinct stains.
template <Isa I>
std::optional<StainFit> try_fit_stains(const DensityImage<I>& image) {
  if (size_t(image.moments().tissue_count) < kMinTissuePixels) return {};
  const auto [mean_axis, cross_axis] = compute_stain_plane(image.moments());
  const auto compute_direction = [mean_axis = mean_axis, cross_axis = cross_axis](double key) {
    return normalize_vector((0x1p30 - std::abs(key)) * mean_axis + key * cross_axis);
  };
  const auto angle_keys = image.find_tail_keys(true, mean_axis, cross_axis);
  StainFit fit{
      {compute_direction(angle_keys[0]), compute_direction(-double(angle_keys[1]))}, {}, {}};
  // Hematoxylin absorbs more red than eosin does.
  if (fit.stains[0][0] < fit.stains[1][0]) std::swap(fit.stains[0], fit.stains[1]);

  const Vector3 normal = cross(fit.stains[0], fit.stains[1]);
  if (compute_norm(normal) < kMinStainSeparation) return {};
  fit.unmixing[0] = 1 / dot(normal, normal) * cross(fit.stains[1], normal);
  fit.unmixing[1] = 1 / dot(normal, normal) * cross(normal, fit.stains[0]);
  const auto max_keys = image.find_tail_keys(false, fit.unmixing[0], fit.unmixing[1]);
  for (int i = 0; i < 2; ++i) {
    fit.max_concentrations[i] = max_keys[i] * get_projection_scale(fit.unmixing[i]);
    // The scale of a nearly absent stain would be determined by rounding error.
    if (max_keys[i] <= 2 * kWeightScale) return {};
  }
  return fit;
}

template <Isa I>
StainFit fit_stains(DensityImage<I>& image) {
  const size_t stained_count = image.moments().stained_count;
  if (stained_count < kMinTissuePixels ||
      100 * stained_count < kMinStainedPercent * image.pixel_count())
    throw NoTissueError("at least " + std::to_string(kMinStainedPercent) + "% of the pixels, and " +
                        std::to_string(kMinTissuePixels) + " of them, must be stained; got " +
                        std::to_string(stained_count) + " of " +
                        std::to_string(image.pixel_count()) + ". Use a tile with more tissue");
  if (const auto fit = try_fit_stains(image)) return *fit;
  // A bright image can be full of tissue and still transmit nearly all light in one channel.
  image.compute_moments(TissueCriterion::stained);
  const auto fit = try_fit_stains(image);
  require_two_stains(fit.has_value());
  return *fit;
}

// Unmixing, scaling and mixing are linear, so they compose into one matrix.
StainTransform build_stain_transform(const StainFit& source, const bcsdk_stains& reference) {
  StainTransform transform;
  for (int c = 0; c < 3; ++c) {
    Vector3 row{};
    for (int i = 0; i < 2; ++i) {
      const double gain = reference.max_concentrations[i] / source.max_concentrations[i];
      row = row + reference.densities[i][c] * gain * source.unmixing[i];
    }
    require_two_stains(2 * compute_norm(row) <= kWeightScale);
    int shift = 0;
    for (row = 2 * row; shift < 30 && 2 * compute_norm(row) <= kWeightScale; row = 2 * row) ++shift;
    transform.channels[c] = round_projection(row);
    transform.shifts[c] = shift;
  }
  return transform;
}

void validate_reference(const bcsdk_stains* reference) {
  require(reference, "reference must not be null");
  for (int i = 0; i < 2; ++i) {
    const double* stain = reference->densities[i];
    require(std::abs(compute_norm({stain[0], stain[1], stain[2]}) - 1) < 0.05,
            "each stain vector of reference must have length 1; got %g",
            compute_norm({stain[0], stain[1], stain[2]}));
    require(reference->max_concentrations[i] > 0 && reference->max_concentrations[i] <= 1000,
            "max_concentrations must be above 0 and at most 1000; got %g",
            reference->max_concentrations[i]);
  }
}

// Fits the stains and calls body(image, fit). Shared by both C entry points.
template <class F>
void run_with_fit(const uint8_t* rgb, size_t pixel_count, int tissue, int* no_tissue,
                  int thread_count, F&& body) {
  require(rgb && pixel_count > 0 && pixel_count <= kMaxPixels,
          "rgb must be non-null with 1 to 2^32 pixels; got pixels=%zu", pixel_count);
  require(tissue == BCSDK_TISSUE_DENSE || tissue == BCSDK_TISSUE_STAINED,
          "tissue must be one of the BCSDK_TISSUE constants; got %d", tissue);
  const TissueCriterion criterion =
      tissue == BCSDK_TISSUE_DENSE ? TissueCriterion::dense : TissueCriterion::stained;
  try {
    dispatch_isa([&](auto isa) {
      DensityImage<isa> image(rgb, pixel_count, criterion, thread_count);
      body(image, fit_stains(image));
    });
  } catch (const NoTissueError&) {
    if (no_tissue) *no_tissue = 1;
    throw;
  }
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_status bcsdk_macenko_fit(const uint8_t* rgb, size_t pixels, int tissue, bcsdk_stains* stains,
                               int* no_tissue, int threads) {
  return translate_exceptions([&] {
    require(stains, "stains must not be null");
    run_with_fit(rgb, pixels, tissue, no_tissue, threads, [&](const auto&, const StainFit& fit) {
      for (int i = 0; i < 2; ++i) {
        std::copy_n(fit.stains[i].begin(), 3, stains->densities[i]);
        stains->max_concentrations[i] = fit.max_concentrations[i];
      }
    });
  });
}

bcsdk_status bcsdk_macenko(const uint8_t* rgb, size_t pixels, int tissue,
                           const bcsdk_stains* reference, uint8_t* result, int* no_tissue,
                           int threads) {
  return translate_exceptions([&] {
    validate_reference(reference);
    require(result, "result must not be null");
    run_with_fit(rgb, pixels, tissue, no_tissue, threads,
                 [&](const auto& image, const StainFit& fit) {
                   image.apply_transform(build_stain_transform(fit, *reference), result);
                 });
  });
}
