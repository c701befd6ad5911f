#include "bcsdk/outliers.h"

#include <array>
#include <cmath>
#include <numeric>

#include "src/image_plane.hpp"
#include "src/image_view.hpp"
#include "src/outliers.hpp"

namespace bcsdk {
namespace {

using Rgb = std::array<double, 3>;

constexpr size_t kSampleSide = 56;
// The percentiles of density that are background, tissue and nuclei.
constexpr size_t kDensityBands[3][2] = {{0, 2}, {40, 60}, {95, 100}};
constexpr int kBucketBits = 10;
constexpr double kDensityOffset = 0.05;  // keeps the logarithm and hues of an unstained band finite
constexpr size_t kLightRankDivisor = 100;  // 1 pixel in this many exceeds the incident light
// Hues of optical density in degrees, with red at -120, green at 0 and blue at 120. Hematoxylin and
// eosin absorb green most, so they are far from these hues: blue or green stains, and brown.
constexpr double kOtherStainHues[2] = {-100, 110};

// The logarithm of 1 + each level.
const std::array<float, 256>& get_log_levels() {
  static const auto table = [] {
    std::array<float, 256> logs;
    for (int level = 0; level < 256; ++level) logs[level] = float(std::log(level + 1));
    return logs;
  }();
  return table;
}

SampleGrid sample_rgb(const bcsdk_image* image) {
  const ImageView view(image);
  require(view.channel_count == 3 && view.sample_bytes == 1, "image must be RGB, with 8 bits");
  return SampleGrid(view, kSampleSide);
}

// Returns the mean density of each of kDensityBands.
std::array<Rgb, 3> compute_band_densities(const SampleGrid& grid) {
  // A pixel's three low bytes are its levels, and the bits above ascend with its total density.
  // Integers order the pixels identically on every CPU.
  const size_t count = grid.pixel_count;
  const auto storage = allocate_scratch<uint64_t>(2 * count);
  uint64_t *const pixels = storage.get(), *const unordered = pixels + count, *next = unordered;
  grid.for_each_pixel([&](const uint8_t* rgb) {
    const uint64_t transmittance = (rgb[0] + 1) * (rgb[1] + 1) * (rgb[2] + 1);
    *next++ = ((1 << 24) - transmittance) << 24 | rgb[2] << 16 | rgb[1] << 8 | rgb[0];
  });
  // A counting sort by the top bits has no branches, and leaves little for nth_element to compare.
  const auto get_bucket = [](uint64_t pixel) { return pixel >> (48 - kBucketBits); };
  std::array<uint32_t, (1 << kBucketBits) + 1> bucket_ends{};
  for (size_t i = 0; i < count; ++i) ++bucket_ends[get_bucket(unordered[i]) + 1];
  std::partial_sum(bucket_ends.begin(), bucket_ends.end(), bucket_ends.begin());
  for (size_t i = 0; i < count; ++i) pixels[bucket_ends[get_bucket(unordered[i])]++] = unordered[i];

  size_t begins[3], ends[3], last_boundary = 0;
  for (int band = 0; band < 3; ++band) {
    begins[band] = kDensityBands[band][0] * count / 100;
    ends[band] = std::max(kDensityBands[band][1] * count / 100, begins[band] + 1);
    for (const size_t boundary : {begins[band], ends[band]}) {
      if (boundary <= last_boundary || boundary == count) continue;
      const size_t bucket = get_bucket(pixels[boundary]);
      const size_t first = std::max<size_t>(last_boundary, bucket ? bucket_ends[bucket - 1] : 0);
      std::nth_element(pixels + first, pixels + boundary, pixels + bucket_ends[bucket]);
      last_boundary = boundary;
    }
  }

  const auto& logs = get_log_levels();
  std::array<Rgb, 3> densities;
  for (int band = 0; band < 3; ++band) {
    for (int channel = 0; channel < 3; ++channel) {
      double total = 0;
      for (size_t i = begins[band]; i < ends[band]; ++i)
        total += logs[uint8_t(pixels[i] >> 8 * channel)];
      densities[band][channel] = logs[255] - total / (ends[band] - begins[band]);
    }
  }
  return densities;
}

// Returns the logarithm of each channel's incident light.
std::array<float, 3> estimate_light(const SampleGrid& grid) {
  Plane channels(grid.pixel_count, 3);
  uint8_t *red = channels[0], *green = channels[1], *blue = channels[2];
  grid.for_each_pixel([&](const uint8_t* rgb) {
    *red++ = rgb[0];
    *green++ = rgb[1];
    *blue++ = rgb[2];
  });
  const size_t rank = grid.pixel_count - 1 - grid.pixel_count / kLightRankDivisor;
  std::array<float, 3> light;
  for (int i = 0; i < 3; ++i)
    light[i] = get_log_levels()[Histogram(channels[i], grid.pixel_count).find_level(rank)];
  return light;
}

void validate_matrices(const bcsdk_matrices& matrices, size_t min_row_count, const float* features,
                       size_t feature_count) {
  require(matrices.values && matrices.matrix_count && features,
          "the matrices and the features must not be null or empty");
  require(matrices.row_count >= min_row_count, "a matrix must have at least %zu rows; got %zu",
          min_row_count, matrices.row_count);
  require(matrices.column_count <= feature_count, "a matrix has %zu columns for %zu features",
          matrices.column_count, feature_count);
}

float project_vector(const float* matrix, size_t row_count, const float* vector, size_t length) {
  return dispatch_isa(
      [&](auto isa) { return compute_projected_norm<isa>(matrix, row_count, vector, length); });
}

float compute_subspace_distance(const bcsdk_matrices& subspaces, const float* features,
                                size_t length) {
  validate_matrices(subspaces, 2, features, length);
  require(subspaces.column_count == length, "features must have %zu values; got %zu",
          subspaces.column_count, length);
  const auto offsets = allocate_scratch<float>(length);
  float max_distance = -INFINITY;
  for (size_t index = 0; index < subspaces.matrix_count; ++index) {
    const float* mean = subspaces.values + index * subspaces.row_count * length;
    const float *scale = mean + length, *directions = scale + length;
    for (size_t i = 0; i < length; ++i) offsets[i] = (features[i] - mean[i]) * scale[i];
    double norm = 0;
    for (size_t i = 0; i < length; ++i) norm += offsets[i] * offsets[i];
    const float distance =
        float(norm) - project_vector(directions, subspaces.row_count - 2, offsets.get(), length);
    if (std::isnan(distance)) return distance;
    max_distance = std::max(max_distance, distance);
  }
  return max_distance;
}

float compute_projected_distance(const bcsdk_matrices& matrix, const float* features,
                                 size_t feature_count) {
  validate_matrices(matrix, 1, features, feature_count);
  const size_t length = matrix.column_count;
  const auto offsets = allocate_scratch<float>(length);
  for (size_t i = 0; i < length; ++i) offsets[i] = features[i] - matrix.values[i];
  return project_vector(matrix.values + length, matrix.row_count - 1, offsets.get(), length);
}

}  // namespace
}  // namespace bcsdk

using namespace bcsdk;

bcsdk_status bcsdk_compute_color_statistics(const bcsdk_image* image, float* statistics) {
  return translate_exceptions([&] {
    require(statistics, "statistics must not be null");
    const auto [background, tissue, nuclei] = compute_band_densities(sample_rgb(image));
    Rgb contrast;
    for (int i = 0; i < 3; ++i) {
      *statistics++ = float(background[i]);
      contrast[i] = nuclei[i] - background[i];
    }
    for (const auto& [red, green, blue] : {tissue, nuclei, contrast}) {
      const double total = red + green + blue + kDensityOffset;
      for (const double value : {std::log(total), (red - green) / total, (blue - green) / total})
        *statistics++ = float(value);
    }
  });
}

bcsdk_status bcsdk_compute_stain_deviation(const bcsdk_image* image, double* deviation) {
  return translate_exceptions([&] {
    require(deviation, "deviation must not be null");
    const SampleGrid grid = sample_rgb(image);
    const auto light = estimate_light(grid);
    const auto& logs = get_log_levels();
    float weights[2][3];
    for (int hue = 0; hue < 2; ++hue)
      for (int i = 0; i < 3; ++i)
        weights[hue][i] = float(std::cos((kOtherStainHues[hue] - 120 * (i - 1)) * M_PI / 180));
    double hue_energies[2] = {}, total_energy = 0;
    grid.for_each_pixel([&](const uint8_t* rgb) {
      const float red = light[0] - logs[rgb[0]], green = light[1] - logs[rgb[1]],
                  blue = light[2] - logs[rgb[2]], mean = (red + green + blue) * (1.0f / 3);
      total_energy += mean * mean;
      for (int hue = 0; hue < 2; ++hue) {
        const float density =
            weights[hue][0] * red + weights[hue][1] * green + weights[hue][2] * blue;
        const float positive_part = (density + std::abs(density)) / 2;  // without a branch
        hue_energies[hue] += positive_part * positive_part;
      }
    });
    const double hue_energy = std::max(hue_energies[0], hue_energies[1]);
    *deviation = total_energy ? std::sqrt(hue_energy / total_energy) : 0;
  });
}

double bcsdk_score_image_size(size_t width, size_t height, double min_side, double max_side) {
  const double side = std::max(width, height);
  return std::max(min_side - side, side - max_side);
}

bcsdk_status bcsdk_compute_squared_distance(bcsdk_matrices subspaces, const float* features,
                                            size_t feature_count, float* distance) {
  return translate_exceptions([&] {
    require(distance, "distance must not be null");
    *distance = compute_subspace_distance(subspaces, features, feature_count);
  });
}

bcsdk_status bcsdk_compute_histology_distances(const bcsdk_histology_model* model,
                                               const float* features, size_t feature_count,
                                               const float* colors, size_t color_count,
                                               float* distances) {
  return translate_exceptions([&] {
    require(model && distances, "model and distances must not be null");
    distances[0] = compute_projected_distance(model->early, features, feature_count);
    distances[1] = compute_subspace_distance(model->subspace, features, feature_count);
    distances[2] = compute_projected_distance(model->color, colors, color_count);
    distances[3] = compute_projected_distance(model->magnification, features, feature_count);
  });
}
