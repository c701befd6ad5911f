#include "bcsdk/drift.h"

namespace {

constexpr int kWindowSize = 16;  // the bits of outlier_bits
constexpr int kMinImageCount = 4;
constexpr double kMinOutlierFraction = 0.6;

}  // namespace

int bcsdk_update_drift_window(bcsdk_drift_window* window, int is_outlier) {
  window->outlier_bits = uint16_t(window->outlier_bits << 1 | (is_outlier ? 1 : 0));
  if (window->image_count < kWindowSize) ++window->image_count;
  return window->image_count >= kMinImageCount &&
         __builtin_popcount(window->outlier_bits) >= kMinOutlierFraction * window->image_count;
}
