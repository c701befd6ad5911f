#include "src/morphology_plan.hpp"

#include <algorithm>
#include <optional>
#include <tuple>

#include "src/morphology.hpp"
#include "src/scratch.hpp"
#include "src/status.hpp"

namespace bcsdk {
namespace {

using Plan = MorphologyPlan;
using Term = Plan::Term;

constexpr size_t kMaxSide = 4096;
constexpr int kMaxDirectBorderColumns = 2;
constexpr int kRadix = 4;
constexpr int kStepCost = 2;           // cost of a store, in loads
constexpr int kMaxCoreCandidates = 8;  // shorter runs tried as the core of a run

// A rectangle of footprint elements: equal runs in adjacent columns.
struct Block {
  int height, top, left, width;
  int bottom() const { return top + height; }
  bool has_same_run(const Block& other) const { return height == other.height && top == other.top; }
};

// Returns the blocks by ascending height. Elements too far from the anchor to overlap the image are
// omitted. If that removes all of them, one element just outside the image replaces them.
ScratchVector<Block> extract_blocks(bcsdk_footprint footprint, size_t height, size_t width) {
  const int row_count = int(footprint.height), column_count = int(footprint.width);
  const int extent_y = int(std::min(height, kMaxSide)), extent_x = int(std::min(width, kMaxSide));
  const int y0 = std::max(0, row_count / 2 - extent_y + 1),
            y1 = std::min(row_count, row_count / 2 + extent_y);
  const int x0 = std::max(0, column_count / 2 - extent_x + 1);
  const int x1 = std::min(column_count, column_count / 2 + extent_x);
  const ScratchVector<uint8_t> zero_row(column_count);
  ScratchVector<int> run_starts(column_count);
  ScratchVector<Block> blocks;
  const uint8_t* previous_row = zero_row.data();
  for (int y = y0; y <= y1; ++y) {
    const uint8_t* row = y < y1 ? footprint.members + y * column_count : zero_row.data();
    if (std::equal(row + x0, row + x1, previous_row + x0)) continue;
    for (int x = x0; (x = int(std::mismatch(row + x, row + x1, previous_row + x).first - row)) < x1;
         ++x) {
      if (!previous_row[x]) run_starts[x] = y;
      if (row[x]) continue;
      const Block run{y - run_starts[x], run_starts[x] - row_count / 2, x - column_count / 2, 1};
      Block* last = blocks.empty() ? nullptr : &blocks.back();
      if (last && last->has_same_run(run) && last->left + last->width == run.left)
        ++last->width;
      else
        blocks.push_back(run);
    }
    previous_row = row;
  }
  if (blocks.empty())
    blocks.push_back(height < kMaxSide ? Block{1, extent_y, 0, 1} : Block{1, 0, extent_x, 1});
  std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) {
    return std::tie(a.height, a.top, a.left) < std::tie(b.height, b.top, b.left);
  });
  return blocks;
}

Plan make_empty_plan(const ScratchVector<Block>& blocks) {
  Plan plan;
  plan.terms.reserve(4 * blocks.size() + 32);
  plan.steps.reserve(blocks.size() + 8);
  for (const Block& block : blocks) {
    plan.top = std::min(plan.top, block.top);
    plan.bottom = std::max(plan.bottom, block.bottom() - 1);
    plan.left = std::min(plan.left, block.left);
    plan.right = std::max(plan.right, block.left + block.width - 1);
  }
  return plan;
}

// A footprint of up to kMaxTerms elements reads the image directly, in one step. The image has no
// padding, so each border column gets its own step, without the out-of-bounds elements.
std::optional<Plan> try_direct_plan(const ScratchVector<Block>& blocks, size_t image_width) {
  Term members[kMaxTerms];
  int term_count = 0;
  for (const Block& block : blocks) {
    if (term_count + block.height * block.width > kMaxTerms) return {};
    for (int i = 0; i < block.height * block.width; ++i)
      members[term_count++] = {Plan::kImage, block.top + i / block.width,
                               block.left + i % block.width};
  }
  Plan plan = make_empty_plan(blocks);
  const ptrdiff_t width = image_width, border_column_count = plan.right - plan.left;
  if (border_column_count > kMaxDirectBorderColumns || border_column_count >= width) return {};
  const auto add_step = [&](ptrdiff_t x, ptrdiff_t length) {
    const int begin = int(plan.terms.size());
    for (int i = 0; i < term_count; ++i)
      if (x + members[i].column >= 0 && x + members[i].column < width)
        plan.terms.push_back({Plan::kImage, members[i].row, x + members[i].column});
    plan.steps.push_back({{Plan::kResult, 0, x}, begin, int(plan.terms.size()), length - width});
  };
  add_step(-plan.left, width - border_column_count);
  for (ptrdiff_t x = 0; x < -plan.left; ++x) add_step(x, 1);
  for (ptrdiff_t x = width - plan.right; x < width; ++x) add_step(x, 1);
  for (const Plan::Step& step : plan.steps)
    if (step.begin == step.end) return {};
  return plan;
}

// Calls callback(offset) for the minimum number of equal tiles that cover [0, length).
template <class F>
void for_each_tile(int length, int tile_size, F&& callback) {
  for (int offset = 0; offset < length; offset += tile_size)
    callback(std::min(offset, length - tile_size));
}

class PlanBuilder {
 public:
  PlanBuilder(const ScratchVector<Block>& blocks, int level_count)
      : plan_(make_empty_plan(blocks)) {
    plan_.level_count = level_count;
    pending_terms_.reserve(2 * kMaxTerms);
    for (int level = 1; level <= level_count; ++level) {
      const int row = plan_.bottom - get_level_span(level) + 1;
      for_each_tile(get_level_span(level), get_level_span(level - 1),
                    [&](int y) { pending_terms_.push_back({level - 1, row + y, 0}); });
      emit_steps({level, row, 0}, 0);
    }
    ScratchVector<Term> column_terms;
    for (const Block& block : blocks) {
      if (runs_.empty() || !runs_.back().block.has_same_run(block)) add_run(block);
      add_columns(block, column_terms);
    }
    if (column_terms.size() == 1 && column_terms[0].column == 0) {  // the last table is the result
      plan_.steps.back().result.plane = Plan::kResult;
      return;
    }
    pending_terms_ = std::move(column_terms);
    emit_steps({Plan::kResult, 0, 0}, 0);
  }

  size_t estimate_cost() const { return plan_.terms.size() + kStepCost * plan_.steps.size(); }
  Plan release_plan() { return std::move(plan_); }

  // Returns the number of rows that a level covers.
  static int get_level_span(int level) {
    return level == 0 ? 1 : kRadix * get_level_span(level - 1);
  }

 private:
  struct Run {
    Block block;
    int table;
  };

  int allocate_table() { return plan_.level_count + ++plan_.table_count; }

  // Converts the pending terms to steps. More than kMaxTerms terms are accumulated in a table.
  void emit_steps(Term result, int extra_columns) {
    const bool needs_accumulator =
        pending_terms_.size() > kMaxTerms && result.plane == Plan::kResult;
    const Term partial = needs_accumulator ? Term{allocate_table(), 0, 0} : result;
    for (size_t emitted_count = 0; emitted_count < pending_terms_.size();) {
      const int begin = int(plan_.terms.size());
      if (emitted_count) plan_.terms.push_back(partial);
      while (emitted_count < pending_terms_.size() && int(plan_.terms.size()) - begin < kMaxTerms)
        plan_.terms.push_back(pending_terms_[emitted_count++]);
      plan_.steps.push_back({emitted_count == pending_terms_.size() ? result : partial, begin,
                             int(plan_.terms.size()), extra_columns});
    }
    pending_terms_.clear();
  }

  void add_run(const Block& block) {
    int level = plan_.level_count;
    while (get_level_span(level) > block.height) --level;
    const int tile_size = get_level_span(level);
    const auto count_tiles = [&](int row_count) { return (row_count + tile_size - 1) / tile_size; };
    const Run* core = nullptr;
    int min_term_count = count_tiles(block.height);
    for (size_t i = runs_.size() - std::min<size_t>(runs_.size(), kMaxCoreCandidates);
         i < runs_.size(); ++i) {
      const int rows_above = runs_[i].block.top - block.top;
      const int rows_below = block.bottom() - runs_[i].block.bottom();
      if (rows_above < 0 || rows_below < 0 ||
          1 + count_tiles(rows_above) + count_tiles(rows_below) >= min_term_count)
        continue;
      core = &runs_[i];
      min_term_count = 1 + count_tiles(rows_above) + count_tiles(rows_below);
    }
    const int rows_above = core ? core->block.top - block.top : block.height;
    const int rows_below = core ? block.bottom() - core->block.bottom() : 0;
    if (core) pending_terms_.push_back({core->table, 0, 0});
    for_each_tile(rows_above, tile_size,
                  [&](int y) { pending_terms_.push_back({level, block.top + std::max(y, 0), 0}); });
    for_each_tile(rows_below, tile_size, [&](int y) {
      pending_terms_.push_back({level, block.bottom() - tile_size - std::max(y, 0), 0});
    });
    runs_.push_back({block, allocate_table()});
    emit_steps({runs_.back().table, 0, 0}, 0);
  }

  void add_columns(const Block& block, ScratchVector<Term>& column_terms) {
    Term source{runs_.back().table, 0, block.left};
    int tile_size = 1;
    const auto shift_term = [&](int x) { return Term{source.plane, 0, source.column + x}; };
    for (; block.width > (kRadix + kStepCost + 2) * tile_size; tile_size *= kRadix) {
      for_each_tile(tile_size * kRadix, tile_size,
                    [&](int x) { pending_terms_.push_back(shift_term(x)); });
      source = {allocate_table(), 0, 0};
      emit_steps(source, block.width - tile_size * kRadix);
    }
    for_each_tile(block.width, tile_size, [&](int x) { column_terms.push_back(shift_term(x)); });
  }

  Plan plan_;
  ScratchVector<Run> runs_;
  ScratchVector<Term> pending_terms_;
};

}  // namespace

MorphologyPlan plan_morphology(bcsdk_footprint footprint, size_t height, size_t width) {
  require(footprint.members && footprint.height <= kMaxSide && footprint.width <= kMaxSide,
          "footprint must be non-null and at most 4096 x 4096; got %zu x %zu", footprint.height,
          footprint.width);
  const uint8_t* end = footprint.members + footprint.height * footprint.width;
  require(std::any_of(footprint.members, end, [](uint8_t member) { return member; }),
          "footprint is all zeros; set at least one element to 1");
  const ScratchVector<Block> blocks = extract_blocks(footprint, height, width);
  if (auto direct = try_direct_plan(blocks, width)) return std::move(*direct);
  PlanBuilder best(blocks, 0);
  for (int level_count = 1; 2 * PlanBuilder::get_level_span(level_count) <= blocks.back().height;
       ++level_count) {
    PlanBuilder candidate(blocks, level_count);
    if (candidate.estimate_cost() >= best.estimate_cost()) break;
    best = std::move(candidate);
  }
  return best.release_plan();
}

}  // namespace bcsdk
