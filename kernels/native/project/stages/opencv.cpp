#include "stages/opencv.h"

#include <opencv2/imgproc.hpp>

namespace {

cv::Mat wrap_image(const bcsdk_image& image) {
  return cv::Mat(int(image.height), int(image.width), CV_8UC(int(image.channel_count)),
                 const_cast<void*>(image.pixels));
}

// `result` has the right size and type, so OpenCV writes into its memory.
void run_operation(bcsdk_opencv_operation operation, double strength, int size,
                   const cv::Mat& image, cv::Mat result) {
  switch (operation) {
    case BCSDK_OPENCV_AREA_RESIZE:
      return cv::resize(image, result, result.size(), 0, 0, cv::INTER_AREA);
    case BCSDK_OPENCV_CLAHE:
      return cv::createCLAHE(strength, {size, size})->apply(image, result);
    case BCSDK_OPENCV_STRETCH:
      return cv::normalize(image, result, 0, 255, cv::NORM_MINMAX);
    case BCSDK_OPENCV_GAUSSIAN:
      return cv::GaussianBlur(image, result, {0, 0}, strength);
    case BCSDK_OPENCV_MEDIAN:
      return cv::medianBlur(image, result, 2 * size + 1);
  }
}

}  // namespace

bcsdk_error bcsdk_run_opencv(bcsdk_opencv_operation operation, double strength, int size,
                             const bcsdk_image* image, const bcsdk_image* result) {
  try {
    run_operation(operation, strength, size, wrap_image(*image), wrap_image(*result));
    return BCSDK_ERROR_NONE;
  } catch (const std::bad_alloc&) {
    return bcsdk_report_error(BCSDK_ERROR_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return bcsdk_report_error(BCSDK_ERROR_INVALID_ARGUMENT, error.what());
  }
}
