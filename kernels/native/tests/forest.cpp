// Compares randomly generated forests with a scalar reference, then loads corrupted copies.
#include "bcsdk/forest.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "check.hpp"

namespace {

using ByteBuffer = std::vector<uint8_t>;

constexpr uint32_t kFeatureCount = 5;
std::mt19937 generator(1);

uint32_t draw_below(uint32_t limit) { return generator() % limit; }

// Multiples of 1/64 are exact in every precision, so outputs can be compared with ==.
double draw_number() { return (static_cast<int>(draw_below(1200)) - 200) / 64.0; }

template <class T>
void append_value(ByteBuffer& buffer, T value) {
  buffer.resize(buffer.size() + sizeof value);
  std::memcpy(&buffer[buffer.size() - sizeof value], &value, sizeof value);
}

struct Node {
  uint8_t kind;
  bool missing_right;
  uint32_t feature, left, set;
  double threshold, values[2];
};

struct ReferenceForest {
  ReferenceForest(size_t tree_count, uint32_t max_splits)
      : leaf_width(1 + draw_below(2)),
        row_bits(32 << draw_below(2)),
        sum_bits(32 << draw_below(2)),
        trees(tree_count) {
    for (auto& nodes : trees) {
      const uint32_t node_count =
          2 * (&nodes == &trees[0] ? max_splits : draw_below(max_splits + 1)) + 1;
      for (uint32_t discovered_count = 1; nodes.size() < node_count;) {
        const bool is_split = discovered_count < node_count &&
                              (nodes.size() + 1 == discovered_count || draw_below(3));
        const uint8_t kind = is_split ? 1 + (draw_below(5) == 0) : 0;
        nodes.push_back({kind,
                         is_split && draw_below(2),
                         draw_below(kFeatureCount),
                         discovered_count,
                         draw_below(1 << 12),
                         draw_number(),
                         {draw_number(), draw_number()}});
        discovered_count += 2 * is_split;
      }
    }
  }

  ByteBuffer pack() const {
    ByteBuffer output{'B', 'C', 'F', 'O', 'R', 'E', 'S', 'T'}, sections[8];
    for (const uint32_t word : {1u, kFeatureCount, 2u, leaf_width}) append_value(output, word);
    output.insert(output.end(), {0, 1, row_bits, sum_bits});
    for (const double number : {1.0, 0.0, 0.0}) append_value(output, number);
    append_value<uint32_t>(output, trees.size());
    for (size_t tree = 0; tree < trees.size(); ++tree) {
      append_value<uint32_t>(sections[0], trees[tree].size());
      append_value<uint32_t>(sections[1], get_first_score(tree));
      for (const Node& node : trees[tree]) {
        append_value<uint8_t>(sections[2], node.kind + 4 * node.missing_right);
        append_value<float>(sections[3], draw_below(200));
        if (node.kind != 0) append_value(sections[4], node.feature);
        if (node.kind == 1) append_value(sections[5], node.threshold);
        if (node.kind == 2) append_value(sections[6], uint64_t{node.set} << 32 | 1);
        for (size_t i = 0; i < leaf_width && node.kind == 0; ++i)
          append_value(sections[7], node.values[i]);
      }
    }
    for (const ByteBuffer& section : sections)
      output.insert(output.end(), section.begin(), section.end());
    return output;
  }

  double predict(const double* row, size_t score) const {
    double sum = 0;
    for (size_t tree = 0; tree < trees.size(); ++tree) {
      const Node* node = &trees[tree][0];
      while (node->kind)
        node = &trees[tree][node->left + is_right_branch(*node, row[node->feature])];
      if (score - get_first_score(tree) < leaf_width)
        sum += node->values[score - get_first_score(tree)];
    }
    return sum;
  }

  static bool is_right_branch(const Node& node, double value) {
    if (std::isnan(value)) return node.missing_right;
    if (node.kind == 1) return value > node.threshold;
    return value >= 0 && value < 32 && node.set >> static_cast<int>(value) & 1;
  }

  size_t get_first_score(size_t tree) const { return leaf_width == 1 ? tree % 2 : 0; }

  uint32_t leaf_width;
  uint8_t row_bits, sum_bits;
  std::vector<std::vector<Node>> trees;
};

std::vector<double> draw_rows(size_t value_count) {
  const double special_values[] = {NAN, INFINITY, -INFINITY, -0.0, 1e30, -1e30};
  std::vector<double> rows(value_count);
  for (double& value : rows) value = draw_below(8) ? draw_number() : special_values[draw_below(6)];
  return rows;
}

void test_predict_matches_reference(const ReferenceForest& reference) {
  const ByteBuffer packed = reference.pack();
  bcsdk_forest* forest;
  CHECK(bcsdk_forest_load(packed.data(), packed.size(), &forest) == BCSDK_OK);
  for (const size_t row_count : {0, 1, 15, 16, 17, 33, 63, 64, 65, 200, 511, 513, 1025}) {
    const auto rows = draw_rows(row_count * kFeatureCount);
    const std::vector<float> rows_float32(rows.begin(), rows.end());
    std::vector<double> expected(2 * row_count);
    for (size_t i = 0; i < expected.size(); ++i) {
      expected[i] = reference.predict(&rows[i / 2 * kFeatureCount], i % 2);
    }
    for_each_isa([&] {
      std::vector<double> output(2 * row_count, -1), output_float32 = output;
      CHECK(bcsdk_forest_predict_f64(forest, rows.data(), row_count, 1, output.data()) == BCSDK_OK);
      CHECK(bcsdk_forest_predict_f32(forest, rows_float32.data(), row_count, 3,
                                     output_float32.data()) == BCSDK_OK);
      CHECK(output == expected && output_float32 == expected);
    });
  }
  bcsdk_forest_free(forest);
}

void corrupt_bytes(ByteBuffer& packed) {
  const size_t offset =
      draw_below(draw_below(2) ? packed.size() : std::min<size_t>(packed.size(), 100));
  const uint32_t words[] = {0, 1, 3, 255, 1024, 1 << 24, 0x7fffffff, 0x7ff00000, 0x47efffff, ~0u};
  switch (draw_below(8)) {
    case 0:
      return packed.resize(offset + 1);
    case 1:
    case 2:
      std::memcpy(&packed[offset], &words[draw_below(10)],
                  std::min<size_t>(4, packed.size() - offset));
      return;
    case 3:
      return std::swap(packed[offset], packed[draw_below(packed.size())]);
    default:
      packed[offset] ^= 1 << draw_below(8);
  }
}

// Returns whether `packed` loads. If it does, prediction must succeed.
bool try_load_and_predict(const ByteBuffer& packed) {
  bcsdk_forest* forest;
  if (bcsdk_forest_load(packed.data(), packed.size(), &forest) != BCSDK_OK) {
    CHECK(forest == nullptr && *bcsdk_last_error());
    return false;
  }
  const size_t feature_count = bcsdk_forest_features(forest), row_count = draw_below(2) ? 1 : 40;
  if (feature_count < 2000) {
    const auto rows = draw_rows(row_count * feature_count);
    std::vector<double> output(row_count * bcsdk_forest_outputs(forest));
    for_each_isa([&] {
      CHECK(bcsdk_forest_predict_f64(forest, rows.data(), row_count, 1, output.data()) == BCSDK_OK);
    });
  }
  bcsdk_forest_free(forest);
  return true;
}

}  // namespace

// argv[1] sets the number of corrupted forests, for a longer run.
int main(int argc, char** argv) {
  for (const uint32_t split_count : {0, 1, 15, 16, 63, 64, 127, 128, 255, 256, 900}) {
    for (int i = 0; i < 3; ++i)
      test_predict_matches_reference(ReferenceForest(1 + draw_below(12), split_count));
  }
  for (int i = 0; i < 3; ++i) test_predict_matches_reference(ReferenceForest(1100, 3));

  const int trial_count = argc > 1 ? std::atoi(argv[1]) : 10'000;
  int loaded_count = 0;
  for (int trial = 0; trial < trial_count; ++trial) {
    ByteBuffer packed = ReferenceForest(1 + draw_below(3), draw_below(10)).pack();
    for (uint32_t mutation_count = 1 + draw_below(3); mutation_count > 0; --mutation_count)
      corrupt_bytes(packed);
    loaded_count += try_load_and_predict(ByteBuffer(packed));  // the copy has no spare capacity
  }
  CHECK(loaded_count > trial_count / 20 && loaded_count < trial_count / 2);
}
