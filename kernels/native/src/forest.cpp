#include "bcsdk/forest.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "src/forest_model.hpp"
#include "src/forest_scorer.hpp"
#include "src/parallel.hpp"
#include "src/status.hpp"

using namespace bcsdk;
using namespace bcsdk::forest;

struct bcsdk_forest {
  bcsdk_forest(const void* packed, size_t size)
      : model(read_model(packed, size)), scorer(make_scorer(model)) {}

  const Model model;
  const std::unique_ptr<Scorer> scorer;
};

namespace {

double compute_sigmoid(double score) { return 1 / (1 + std::exp(-score)); }

void apply_softmax(double* scores, size_t score_count) {
  const double max_score = *std::max_element(scores, scores + score_count);
  double total = 0;
  for (size_t i = 0; i < score_count; ++i) total += scores[i] = std::exp(scores[i] - max_score);
  for (size_t i = 0; i < score_count; ++i) scores[i] /= total;
}

// Runs in place from the last row to the first, because a binary link writes two outputs per sum.
void apply_link(const Model& model, size_t row_count, double* values) {
  for (size_t row = row_count; row-- > 0;) {
    double* outputs = values + row * model.output_count();
    for (size_t i = 0; i < model.score_count; ++i) {
      const double base = model.base[i] - model.get_initial_sum(i);
      outputs[i] = base + model.scale * values[row * model.score_count + i];
      if (model.link == Link::exp) outputs[i] = std::exp(outputs[i]);
      if (model.link == Link::sigmoid || model.link == Link::binary_sigmoid) {
        outputs[i] = compute_sigmoid(outputs[i]);
      }
    }
    if (model.link == Link::softmax) apply_softmax(outputs, model.score_count);
    if (model.link >= Link::binary) {
      outputs[1] = outputs[0];
      outputs[0] = 1 - outputs[1];
    }
  }
}

template <class T>
bcsdk_status predict_rows(const bcsdk_forest* forest, const T* rows, size_t row_count,
                          int thread_count, double* outputs) {
  return translate_exceptions([&] {
    require(forest && (row_count == 0 || (rows && outputs)),
            "forest, rows and out must not be null");
    const Model& model = forest->model;
    parallel_for(row_count, forest->scorer->get_grain_size(), thread_count,
                 [&](size_t begin, size_t end) {
                   double* chunk_outputs = outputs + begin * model.output_count();
                   forest->scorer->sum_leaves(rows + begin * model.feature_count, end - begin,
                                              chunk_outputs);
                   apply_link(model, end - begin, chunk_outputs);
                 });
  });
}

}  // namespace

bcsdk_status bcsdk_forest_load(const void* packed, size_t size, bcsdk_forest** forest) {
  return translate_exceptions([&] {
    require(packed && forest, "packed and forest must not be null");
    *forest = nullptr;
    *forest = new bcsdk_forest(packed, size);
  });
}

void bcsdk_forest_free(bcsdk_forest* forest) { delete forest; }

size_t bcsdk_forest_features(const bcsdk_forest* forest) { return forest->model.feature_count; }

size_t bcsdk_forest_outputs(const bcsdk_forest* forest) { return forest->model.output_count(); }

bcsdk_status bcsdk_forest_predict_f32(const bcsdk_forest* forest, const float* rows, size_t count,
                                      int threads, double* out) {
  return predict_rows(forest, rows, count, threads, out);
}

bcsdk_status bcsdk_forest_predict_f64(const bcsdk_forest* forest, const double* rows, size_t count,
                                      int threads, double* out) {
  return predict_rows(forest, rows, count, threads, out);
}
