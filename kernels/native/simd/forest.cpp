// Evaluates every split of a tree on a vector of rows, so that no row needs a gather.
#include "simd/bytes.hpp"
#include "simd/vec.hpp"
#include "src/forest_sweep.hpp"

namespace bcsdk::forest {
namespace {

using Uint16Vector = Vec<uint16_t>;
using Uint32Vector = Vec<uint32_t>;

constexpr size_t kTreesPerFlush = 256;  // the sum of this many bytes is less than 2^16

inline Int8Vector broadcast_bytes(uint32_t bytes) { return (Int8Vector)splat(bytes); }

// Processes several vectors at a time, because each one is a serial dependency chain.
template <size_t kVectorCount>
inline void find_leaves(const SweptSplit* splits, size_t split_count, const ByteColumn* columns,
                        size_t row, ByteColumn& leaf_indices) {
  Int8Vector leaf_index[kVectorCount] = {};
  for (const SweptSplit* split = splits; split != splits + split_count; ++split) {
    const int8_t* bytes = columns[split->column].rows + row;
    const Int8Vector limit = broadcast_bytes(split->limit),
                     from_leaf = broadcast_bytes(split->from_leaf);
    const Int8Vector to_leaf = broadcast_bytes(split->to_leaf);
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectorCount; ++i) {
      const Int8Vector value = load(bytes + i * kVectorBytes);
      leaf_index[i] = replace_where_below(leaf_index[i], from_leaf, to_leaf, value, limit);
    }
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < kVectorCount; ++i)
    store(leaf_indices.rows + row + i * kVectorBytes, leaf_index[i]);
}

template <class V>
inline void accumulate_vector(int8_t* total, V value) {
  store(total, (V)load(total) + value);
}

// Each plane has two columns of 16-bit totals: row pairs read as one number, and the odd rows only.
// The totals of the even rows are the difference.
template <size_t kPlaneCount>
void add_planes(const uint8_t* tables, SweptTree tree, const ByteColumn& leaf_indices,
                size_t row_count, ByteColumn* totals) {
  for (size_t row = 0; row < row_count; row += kVectorBytes) {
    Uint8Vector planes[kPlaneCount];
    look_up_bytes(tables, tree.stride, tree.leaf_count, (Uint8Vector)load(leaf_indices.rows + row),
                  planes);
    for (size_t plane = 0; plane < kPlaneCount; ++plane) {
      accumulate_vector(totals[2 * plane].rows + row, (Uint16Vector)planes[plane]);
      accumulate_vector(totals[2 * plane + 1].rows + row, (Uint16Vector)planes[plane] >> 8);
    }
  }
}

// Adds the 16-bit totals to `sums` and resets them, before they can overflow.
void flush_totals(const SweepPlan& plan, ByteColumn* totals, size_t row_count, double* sums) {
  for (size_t score = 0; score < plan.score_count; ++score, totals += 2 * plan.plane_count) {
    for (size_t row = 0; row < row_count; row += kVectorBytes) {
      int64_t units[2][kLanes<uint16_t>] = {};
      for (size_t plane = 0; plane < plan.plane_count; ++plane) {
        int8_t* pairs = totals[2 * plane].rows + row;
        int8_t* odds = totals[2 * plane + 1].rows + row;
        const Uint16Vector odd = (Uint16Vector)load(odds),
                           even = (Uint16Vector)load(pairs) - (odd << 8);
        for (size_t i = 0; i < kLanes<uint16_t>; ++i) {
          units[0][i] += int64_t{even[i]} << 8 * plane;
          units[1][i] += int64_t{odd[i]} << 8 * plane;
        }
        store(pairs, Uint16Vector{});
        store(odds, Uint16Vector{});
      }
      for (size_t i = 0; i < min(kVectorBytes, row_count - row); ++i) {
        sums[(row + i) * plan.score_count + score] += units[i % 2][i / 2] * plan.unit;
      }
    }
  }
}

// The float32 total of row 4i + j is element i of column j.
void add_float_leaves(const uint8_t* tables, SweptTree tree, const ByteColumn& leaf_indices,
                      size_t row_count, ByteColumn* totals) {
  for (size_t row = 0; row < row_count; row += kVectorBytes) {
    Uint8Vector planes[4];
    look_up_bytes(tables, tree.stride, tree.leaf_count, (Uint8Vector)load(leaf_indices.rows + row),
                  planes);
    Uint32Vector halves[2][2];  // indexed by row parity, then by low or high half
    for (size_t half = 0; half < 2; ++half) {
      const auto low = (Uint16Vector)planes[2 * half], high = (Uint16Vector)planes[2 * half + 1];
      halves[0][half] = (Uint32Vector)((low & 0xff) | high << 8);
      halves[1][half] = (Uint32Vector)(low >> 8 | (high & 0xff00));
    }
    for (size_t j = 0; j < 2; ++j) {
      const Uint32Vector low = halves[j][0], high = halves[j][1];
      accumulate_vector(totals[j].rows + row, (Vec<float>)((low & 0xffff) | high << 16));
      accumulate_vector(totals[j + 2].rows + row, (Vec<float>)(low >> 16 | (high & 0xffff0000)));
    }
  }
}

int8_t* get_float_total(const SweepPlan& plan, ByteColumn* totals, size_t row, size_t score) {
  return totals[2 * plan.plane_count * score + row % 4].rows + row / 4 * 4;
}

float read_float(const int8_t* bytes) { return ((Vec<float, 1>)load<int8_t, 4>(bytes))[0]; }

void collect_pending_rows(const uint8_t* table, SweptTree tree, const ByteColumn& leaf_indices,
                          size_t row_count, PendingRows& pending_rows) {
  size_t pending_count = 0;
  for (size_t first_row = 0; first_row < row_count; first_row += 64) {
    uint64_t pending_mask = 0;
    for (size_t i = 0; i < 64 && first_row + i < row_count; i += kVectorBytes) {
      Uint8Vector subtree_flags[1];
      look_up_bytes(table, tree.stride, tree.leaf_count,
                    (Uint8Vector)load(leaf_indices.rows + first_row + i), subtree_flags);
      pending_mask |= extract_sign_bits((Int8Vector)subtree_flags[0]) << i;
    }
    if (row_count - first_row < 64) pending_mask &= (uint64_t{1} << (row_count - first_row)) - 1;
    for (; pending_mask; pending_mask &= pending_mask - 1)
      pending_rows.row_indices[pending_count++] = first_row + __builtin_ctzll(pending_mask);
  }
  pending_rows.count = pending_count;
}

void add_pending_rows(const SweepPlan& plan, SweptTree tree, const PendingRows& pending_rows,
                      ByteColumn* totals, double* sums) {
  for (size_t value = 0, score = tree.first_score; value < plan.leaf_width; ++value, ++score) {
    for (size_t i = 0; i < pending_rows.count; ++i) {
      if (plan.float32_sums) {
        int8_t* total = get_float_total(plan, totals, pending_rows.row_indices[i], score);
        store(total, read_float(total) + static_cast<float>(pending_rows.values[i][value]));
      } else {
        sums[pending_rows.row_indices[i] * plan.score_count + score] +=
            pending_rows.values[i][value];
      }
    }
  }
}

void read_float_totals(const SweepPlan& plan, ByteColumn* totals, size_t row_count, double* sums) {
  for (size_t row = 0; row < row_count; ++row) {
    for (size_t score = 0; score < plan.score_count; ++score) {
      *sums++ = read_float(get_float_total(plan, totals, row, score));
    }
  }
}

void initialize_sums(const SweepPlan& plan, ByteColumn* totals, size_t row_count, double* sums) {
  for (size_t score = 0; score < plan.score_count; ++score) {
    const auto initial_total = splat<float>(plan.float32_sums ? plan.initial_sums[score] : 0);
    for (size_t i = 0; i < 2 * plan.plane_count; ++i, ++totals) {
      for (size_t row = 0; row < row_count; row += kVectorBytes)
        store(totals->rows + row, initial_total);
    }
    for (size_t row = 0; row < row_count; ++row)
      sums[row * plan.score_count + score] = plan.initial_sums[score];
  }
}

void fill_set_columns(const SweepPlan& plan, ByteColumn* columns, size_t row_count) {
  for (const SetColumn* set = plan.sets; set != plan.sets + plan.set_count; ++set) {
    for (size_t row = 0; row < row_count; row += kVectorBytes) {
      Uint8Vector results[1];
      const auto categories = (Uint8Vector)load(columns[set->source_column].rows + row);
      look_up_bytes(set->table, set->stride, set->entry_count, categories, results);
      store(columns[set->target_column].rows + row, results[0]);
    }
  }
}

}  // namespace

template <Isa I>
void sweep_block(const SweepPlan& plan, SubtreeFinisher& finisher, ByteColumn* columns,
                 size_t row_count, ByteColumn* totals, double* sums) {
  constexpr decltype(&add_float_leaves) kAddPlanes[kMaxPlanes] = {
      add_planes<1>, add_planes<2>, add_planes<3>, add_planes<4>,
      add_planes<5>, add_planes<6>, add_planes<7>};
  const auto add_leaves = plan.float32_sums ? add_float_leaves : kAddPlanes[plan.plane_count - 1];
  fill_set_columns(plan, columns, row_count);
  initialize_sums(plan, totals, row_count, sums);
  const SweptSplit* splits = plan.splits;
  const uint8_t* tables = plan.tables;
  for (size_t tree_number = 1; tree_number <= plan.tree_count; ++tree_number) {
    const SweptTree tree = plan.trees[tree_number - 1];
    const size_t split_count = tree.leaf_count - 1;
    ByteColumn leaf_indices;
    size_t row = 0;
    for (; row + 7 * kVectorBytes < row_count; row += 8 * kVectorBytes) {
      find_leaves<8>(splits, split_count, columns, row, leaf_indices);
    }
    for (; row + 3 * kVectorBytes < row_count; row += 4 * kVectorBytes) {
      find_leaves<4>(splits, split_count, columns, row, leaf_indices);
    }
    for (; row + kVectorBytes < row_count; row += 2 * kVectorBytes) {
      find_leaves<2>(splits, split_count, columns, row, leaf_indices);
    }
    if (row < row_count) find_leaves<1>(splits, split_count, columns, row, leaf_indices);
    splits += split_count;
    for (size_t i = 0; i < plan.leaf_width; ++i, tables += plan.plane_count * tree.stride) {
      add_leaves(tables, tree, leaf_indices, row_count,
                 totals + 2 * plan.plane_count * (tree.first_score + i));
    }
    if (tree.is_truncated) {
      PendingRows pending_rows;
      collect_pending_rows(tables, tree, leaf_indices, row_count, pending_rows);
      tables += tree.stride;
      finisher.finish_rows(tree_number - 1, leaf_indices, pending_rows);
      add_pending_rows(plan, tree, pending_rows, totals, sums);
    }
    if (!plan.float32_sums &&
        (tree_number % kTreesPerFlush == 0 || tree_number == plan.tree_count)) {
      flush_totals(plan, totals, row_count, sums);
    }
  }
  if (plan.float32_sums) read_float_totals(plan, totals, row_count, sums);
}

template void sweep_block<kIsa>(const SweepPlan&, SubtreeFinisher&, ByteColumn*, size_t,
                                ByteColumn*, double*);

}  // namespace bcsdk::forest
