#include "src/outliers.hpp"

#include "simd/math.hpp"
#include "simd/tail.hpp"

namespace bcsdk {
namespace {

// Several rows at a time, because each sum is a serial dependency chain.
template <size_t kRowCount>
inline float sum_squared_dots(const float* rows, const float* vector, size_t length) {
  Vec<float> sums[kRowCount] = {};
  for_each_vector<float>(length, [&](size_t i, size_t lane_count) {
    const Vec<float> values = load_partial(vector + i, lane_count);
    for (size_t row = 0; row < kRowCount; ++row)
      sums[row] += values * load_partial(rows + row * length + i, lane_count);
  });
  float total = 0;
  for (const Vec<float>& sum : sums) total += reduce_sum(sum) * reduce_sum(sum);
  return total;
}

}  // namespace

template <Isa I>
[[gnu::flatten]] float compute_projected_norm(const float* matrix, size_t row_count,
                                              const float* vector, size_t length) {
  float total = 0;
  size_t row = 0;
  for (; row + 4 <= row_count; row += 4)
    total += sum_squared_dots<4>(matrix + row * length, vector, length);
  for (; row < row_count; ++row)
    total += sum_squared_dots<1>(matrix + row * length, vector, length);
  return total;
}

template float compute_projected_norm<kIsa>(const float*, size_t, const float*, size_t);

}  // namespace bcsdk
