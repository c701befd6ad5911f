#pragma once

#include "bcsdk/sinkhorn.h"
#include "src/isa.hpp"

namespace bcsdk {

// Workspace arrays are zero-padded to a multiple of this: the lane count of the widest vector.
inline constexpr size_t kTransportPadding = 16;
// The number of workspace arrays of doubles: with the length of a, with the length of b, and with
// the length of b for each band.
inline constexpr size_t kRowArrayCount = 2, kColumnArrayCount = 12, kBandArrayCount = 3;

template <class T>
struct TransportJob {
  const bcsdk_transport* transport;
  size_t padded_rows, padded_columns;
  const double* a;  // padded and normalized to a sum of 1
  const double* b;
  double mass;
  const T* cost;
  T* plan;
  double* workspace;
  // Rows are summed in bands that depend only on the shape, so the thread count never changes the
  // result.
  size_t band_count;
  int thread_count;
};

// Calls callback(context, band) for every band, on up to `thread_count` threads.
void for_each_band(size_t band_count, int thread_count, void (*callback)(const void*, size_t),
                   const void* context);

// Returns false if a cost is not finite.
template <Isa I, class T>
bool solve_transport(const TransportJob<T>& job, bcsdk_convergence& report);

// Computes the 2x2 plans of mass 1 with p in row 1 and q in column 1, for a cost whose off-diagonal
// sum exceeds its diagonal sum by `gap` times the regularization.
template <Isa I>
void solve_pairs(const double* p, const double* q, const double* gap, size_t problem_count,
                 double* plans);

// Returns false if a probability is outside [0, 1].
template <Isa I, class T>
bool fuse_pairs(const bcsdk_pair_fusion& fusion, const T* p, const T* q, size_t case_count,
                T* fused, T* plans);

}  // namespace bcsdk
