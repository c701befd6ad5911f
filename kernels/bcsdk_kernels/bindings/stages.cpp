// The image checks and the stage arithmetic that compiled models call too. These bindings validate
// their own arguments. They share one file because each file that includes pybind11 compiles
// slowly.
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>

#include "bcsdk_kernels.h"
#include "floats.hpp"

namespace bcsdk {
namespace {

using Bytes = py::array_t<uint8_t>;
using Floats = py::array_t<float, py::array::c_style | py::array::forcecast |
                                      py::detail::npy_api::NPY_ARRAY_ALIGNED_>;
using Box = std::array<int64_t, 4>;
using Header = std::tuple<bool, bool, int>;

void require_shape(bool is_valid, const char* expected, const py::array& array) {
  if (!is_valid)
    throw py::value_error(std::string(expected) + "; got shape " +
                          std::string(py::str(array.attr("shape"))));
}

// An array as a bcsdk_image. It is copied unless its pixels, and if required its rows, are
// adjacent.
struct Image : bcsdk_image {
  explicit Image(py::array source, bool allows_stride = false) : array(std::move(source)) {
    if (!py::isinstance<py::array_t<uint8_t>>(array) &&
        !py::isinstance<py::array_t<uint16_t>>(array))
      throw py::type_error("image must be uint8 or uint16, in native byte order");
    require_shape(array.ndim() == 2 || array.ndim() == 3, "image must have 2 or 3 axes", array);
    height = array.shape(0);
    width = array.shape(1);
    channel_count = array.ndim() == 3 ? array.shape(2) : 1;
    sample_bytes = array.itemsize();
    const py::ssize_t pixel_bytes = channel_count * sample_bytes, row_bytes = width * pixel_bytes;
    const bool is_usable =
        array.strides(array.ndim() - 1) == array.itemsize() && array.strides(1) == pixel_bytes &&
        (allows_stride ? array.strides(0) >= row_bytes : array.strides(0) == row_bytes) &&
        (uintptr_t(array.data()) | array.strides(0)) % sample_bytes == 0;
    if (!is_usable) array = array.attr("copy")();
    pixels = array.data();
    stride = is_usable ? array.strides(0) : 0;
  }

  // Allocates an 8-bit image with this one's channels.
  Bytes allocate_result(size_t new_height, size_t new_width) const {
    if (array.ndim() == 2) return Bytes({new_height, new_width});
    return Bytes({new_height, new_width, channel_count});
  }

  py::array array;
};

// Calls the C API with the GIL released, and raises CaseError if it rejects the case.
template <class F>
void run_case_call(F&& call) {
  bcsdk_error error;
  {
    py::gil_scoped_release released;
    error = call();
  }
  if (error <= BCSDK_ERROR_OUT_OF_MEMORY) return check_status(static_cast<bcsdk_status>(error));
  py::set_error(py::module_::import("bcsdk_kernels._native").attr("CaseError"),
                py::make_tuple(bcsdk_last_error(), bcsdk_get_error_name(error)));
  throw py::error_already_set();
}

py::tuple to_tuple(const bcsdk_box& box) {
  return py::make_tuple(box.x, box.y, box.width, box.height);
}

bcsdk_image_header to_header(const Header& header) {
  return {std::get<0>(header), std::get<1>(header), std::get<2>(header)};
}

bcsdk_matrices to_matrices(const Floats& array) {
  const py::ssize_t rank = array.ndim();
  require_shape(rank == 2 || rank == 3, "parameters must be a matrix or a stack of them", array);
  return {array.data(), size_t(rank == 3 ? array.shape(0) : 1), size_t(array.shape(rank - 2)),
          size_t(array.shape(rank - 1))};
}

void define_image_checks(py::module_& module) {
  module.attr("MIN_IMAGE_SIDE") = BCSDK_MIN_IMAGE_SIDE;
  module.def("check_image", [](py::array pixels, std::optional<Box> requested, Header header,
                               bool is_color, bool is_histology, int framing, size_t max_crop_side,
                               double box_margin) {
    const Image image(pixels, true);
    const bcsdk_image_spec spec{is_color, is_histology, framing, max_crop_side, box_margin};
    const auto [x, y, width, height] = requested.value_or(Box{});
    bcsdk_box box{x, y, width, height}, region;
    run_case_call([&] {
      return bcsdk_check_image(&image, requested ? &box : nullptr, &spec, to_header(header),
                               &region);
    });
    return to_tuple(region);
  });
  module.def("pad_box", [](Box box, double margin, size_t width, size_t height) {
    return to_tuple(bcsdk_pad_box({box[0], box[1], box[2], box[3]}, margin, width, height));
  });
  module.def("detect_whole_mammogram", [](py::array pixels, Header header, size_t max_crop_side) {
    const Image image(pixels, true);
    char evidence[128];
    check_status(bcsdk_detect_whole_mammogram(&image, to_header(header), max_crop_side, evidence,
                                              sizeof evidence));
    return std::string(evidence);
  });
  module.def("convert_image", [](py::array pixels, bool is_grayscale) {
    const Image image(pixels, true);
    Bytes result = is_grayscale ? Bytes({image.height, image.width})
                                : image.allocate_result(image.height, image.width);
    uint8_t* output = result.mutable_data();
    run_without_gil([&] {
      return bcsdk_convert_image(&image, is_grayscale ? 1 : image.channel_count, output);
    });
    return result;
  });
}

void define_outliers(py::module_& module) {
  module.attr("COLOR_STATISTIC_COUNT") = BCSDK_COLOR_STATISTIC_COUNT;
  py::class_<bcsdk_drift_window>(module, "DriftWindow")
      .def(py::init([] { return bcsdk_drift_window{}; }))
      .def("update", [](bcsdk_drift_window& window, bool is_outlier) {
        return bcsdk_update_drift_window(&window, is_outlier) != 0;
      });
  module.def("score_image_size", &bcsdk_score_image_size);
  module.def("compute_color_statistics", [](py::array pixels) {
    const Image image(pixels, true);
    Floats statistics(BCSDK_COLOR_STATISTIC_COUNT);
    check_status(bcsdk_compute_color_statistics(&image, statistics.mutable_data()));
    return statistics;
  });
  module.def("compute_stain_deviation", [](py::array pixels) {
    const Image image(pixels, true);
    double deviation;
    check_status(bcsdk_compute_stain_deviation(&image, &deviation));
    return deviation;
  });
  module.def("compute_squared_distance", [](const Floats& parameters, const Floats& features) {
    require_shape(features.ndim() == 2, "features must have one row per case", features);
    Floats distances(features.shape(0));
    for (py::ssize_t i = 0; i < features.shape(0); ++i) {
      check_status(bcsdk_compute_squared_distance(to_matrices(parameters), features.data(i),
                                                  features.shape(1), distances.mutable_data(i)));
    }
    return distances;
  });
  module.def("compute_histology_distances",
             [](const std::tuple<Floats, Floats, Floats, Floats>& matrices, const Floats& features,
                const Floats& colors) {
               require_shape(features.ndim() == 2, "features must have one row per case", features);
               require_shape(colors.ndim() == 2 && colors.shape(0) == features.shape(0),
                             "colors must have one row per case", colors);
               const auto& [early, subspace, color, magnification] = matrices;
               const bcsdk_histology_model model{to_matrices(early), to_matrices(subspace),
                                                 to_matrices(color), to_matrices(magnification)};
               Floats distances({features.shape(0), py::ssize_t{BCSDK_HISTOLOGY_DISTANCE_COUNT}});
               for (py::ssize_t i = 0; i < features.shape(0); ++i) {
                 check_status(bcsdk_compute_histology_distances(
                     &model, features.data(i), features.shape(1), colors.data(i), colors.shape(1),
                     distances.mutable_data(i)));
               }
               return distances;
             });
}

void define_histology(py::module_& module) {
  module.def("round_to_tiles", &bcsdk_round_to_tiles);
  module.def("mask_tissue", [](py::array pixels, int background_level, int radius,
                               double min_tissue_fraction, bool whiten) {
    const Image image(pixels);
    Bytes mask({image.height, image.width});
    py::array result = whiten ? image.allocate_result(image.height, image.width) : pixels;
    uint8_t* mask_values = mask.mutable_data();
    auto* whitened = static_cast<uint8_t*>(whiten ? result.mutable_data() : nullptr);
    run_case_call([&] {
      return bcsdk_mask_tissue(&image, {background_level, radius, min_tissue_fraction}, mask_values,
                               whitened);
    });
    return py::make_tuple(result, mask);
  });
  module.def("normalize_stains", [](py::array pixels, py::array mask_values,
                                    std::array<double, 8> stains, double min_stained_fraction) {
    const Image image(pixels), mask(mask_values);
    const auto [h0, h1, h2, e0, e1, e2, max_h, max_e] = stains;
    const bcsdk_stains reference{{{h0, h1, h2}, {e0, e1, e2}}, {max_h, max_e}};
    Bytes result = image.allocate_result(image.height, image.width);
    uint8_t* output = result.mutable_data();
    run_case_call([&] {
      return bcsdk_normalize_stains(&image, &mask, &reference, min_stained_fraction, output);
    });
    return result;
  });
  module.def("select_tiles",
             [](py::array mask_values, size_t width, size_t height, double min_tissue_fraction) {
               const Image mask(mask_values);
               const std::unique_ptr<bcsdk_box[]> tiles(new bcsdk_box[BCSDK_MAX_TILES]);
               size_t tile_count;
               check_status(bcsdk_select_tiles(&mask, width, height, min_tissue_fraction,
                                               tiles.get(), &tile_count));
               py::list boxes;
               for (size_t i = 0; i < tile_count; ++i) boxes.append(to_tuple(tiles[i]));
               return boxes;
             });
}

void define_image_stages(py::module_& module) {
  module.attr("BREAST_MASK_SIDE") = BCSDK_BREAST_MASK_SIDE;
  module.def("create_disk", [](size_t radius) {
    Bytes disk({2 * radius + 1, 2 * radius + 1});
    bcsdk_fill_disk(radius, disk.mutable_data());
    return disk;
  });
  module.def("crop_breast", [](py::array pixels, double opening_fraction) {
    const Image image(pixels);
    Bytes buffer(image.height * image.width);
    uint8_t* output = buffer.mutable_data();
    bcsdk_box box;
    run_case_call([&] { return bcsdk_crop_breast(&image, opening_fraction, output, &box); });
    return py::make_tuple(Bytes({box.height, box.width}, output, buffer), to_tuple(box));
  });
  module.def("compute_lbp_features", [](py::array pixels, int point_count, double radius,
                                        int method, size_t cells) {
    const Image image(pixels);
    require_shape(pixels.ndim() == 2, "image must be grayscale", pixels);
    const bcsdk_lbp_pattern pattern{point_count, radius, method};
    size_t bin_count, code_bytes;
    check_status(bcsdk_lbp_codes(pattern, &bin_count, &code_bytes));
    Floats features(cells * cells * bin_count);
    float* output = features.mutable_data();
    run_without_gil([&] {
      return bcsdk_compute_lbp_features(
          {image.pixels, image.height, image.width, image.sample_bytes}, pattern, cells, output);
    });
    return features;
  });
  module.def("get_crop_window", [](size_t width, size_t height, size_t new_width, size_t new_height,
                                   size_t shorter_side) {
    if (!width || !height) throw py::value_error("width and height must not be 0");
    const auto window =
        bcsdk_get_crop_window(width, height, {new_width, new_height, shorter_side, 0});
    return py::make_tuple(window.scaled_width, window.scaled_height, window.left, window.top);
  });
  module.def("resize_antialiased", [](py::array pixels, size_t width, size_t height,
                                      size_t shorter_side, bool is_bicubic) {
    const Image image(pixels);
    Bytes result = image.allocate_result(height, width);
    uint8_t* output = result.mutable_data();
    run_case_call([&] {
      return bcsdk_resize_antialiased(&image, {width, height, shorter_side, is_bicubic}, output);
    });
    return result;
  });
}

void define_row_stages(py::module_& module) {
  using Doubles = DenseArray<double>;
  module.def("shift_prior", [](const Doubles& probabilities, double source, double target) {
    Doubles shifted(
        std::vector(probabilities.shape(), probabilities.shape() + probabilities.ndim()));
    std::transform(
        probabilities.data(), probabilities.data() + probabilities.size(), shifted.mutable_data(),
        [&](double probability) { return bcsdk_shift_prior(probability, source, target); });
    return shifted;
  });
  module.def("fuse_risk", [](const Doubles& image, const Doubles& risk,
                             std::array<double, 9> parameters, int thread_count) {
    for (const Doubles* input : {&image, &risk}) {
      require_shape(input->ndim() == 2 && input->shape(0) == image.shape(0) && input->shape(1) == 2,
                    "each input must have two probabilities per case", *input);
    }
    const auto [reg, blend, is_confidence, negative, positive, up, down, image_prior, risk_prior] =
        parameters;
    const bcsdk_risk_fusion fusion{
        {reg, blend, is_confidence != 0, negative, positive, up, down}, image_prior, risk_prior};
    const py::ssize_t case_count = image.shape(0);
    Doubles fused({case_count, py::ssize_t{2}});
    double* output = fused.mutable_data();
    run_kernel_call(case_count, [&] {
      return bcsdk_fuse_risk(&fusion, image.data(), risk.data(), case_count, output, thread_count);
    });
    return fused;
  });
  module.def("recode_rows", [](const Doubles& rows,
                               const std::vector<std::tuple<size_t, Doubles, Doubles>>& lookups,
                               double missing_value) {
    require_shape(rows.ndim() == 2, "rows must have 2 axes", rows);
    std::vector<bcsdk_categories> categories;
    for (const auto& [column_index, values, codes] : lookups) {
      require_shape(codes.size() == values.size(), "each value must have one code", codes);
      categories.push_back({column_index, values.data(), codes.data(), size_t(values.size())});
    }
    const py::ssize_t row_count = rows.shape(0), column_count = rows.shape(1);
    Doubles result({row_count, column_count}, rows.data());
    double* output = result.mutable_data();
    run_kernel_call(rows.size(), [&] {
      return bcsdk_recode_rows(categories.data(), categories.size(), missing_value, output,
                               row_count, column_count);
    });
    return result;
  });
}

const Binding binding([](py::module_& module) {
  module.attr("CaseError") = py::reinterpret_steal<py::object>(
      PyErr_NewException("bcsdk_kernels.stages.CaseError", PyExc_ValueError, nullptr));
  define_image_checks(module);
  define_outliers(module);
  define_histology(module);
  define_image_stages(module);
  define_row_stages(module);
});

}  // namespace
}  // namespace bcsdk
