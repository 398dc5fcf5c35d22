// norm(x) times packed weights, blocked for the caches and shared among threads.
//
// The inputs are staged once as operands[depth block][token][words]. A task then takes a
// block of tokens and a group of panels through every depth block, and applies the epilogue.
// Each sum adds its terms in the same order whatever the batch, so results do not depend on it.
#pragma once

#include <vector>

#include "float_arithmetic.h"
#include "fp8_arithmetic.h"
#include "integer_stretch.h"
#include "norm.h"

// Measured on Zen 3. The other instruction sets multiply these formats as they do any integers.
#if SC_LANES == 8 && !defined(SC_HAS_BYTE_DOT)
#define SC_IS_PLAIN_AVX2
#include "super_blocks.h"
#else
#include "super_block_format.h"
template <class Format>
class SuperBlocks;
#endif

inline bool is_amd() {
#if SC_LANES >= 8 && defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// A block's operands (2 KB a token) and sums (1 KB) should fit the second-level cache. Measured
// on Zen 5, which has 1 MB like most CPUs with AVX-512, and on Zen 3, which has half that.
constexpr int64_t kBlockTokens = kLanes == 16 ? 192 : 96;
constexpr int64_t kGroupPanels = 16;
// With few tokens, up to four streams and a short lookahead keep the memory busy.
constexpr int stream_panels(int tokens) {
  return tokens * kPanelVectors * 4 <= kSumRegisters ? 4 : 2;
}
constexpr int kStreamTokens = kSumRegisters / (2 * kTileVectors);
// Measured on Zen 3, Zen 4 and Ice Lake.
inline int64_t stream_ahead_bytes() { return kLanes < 16 ? 384 : is_amd() ? 1536 : 1024; }
// Measured on Zen 3 and Ice Lake. 8-bit weights gain nothing.
#if SC_LANES >= 8
template <class Format>
constexpr bool kUnpacksOnce = kIsInteger<Format> && !std::is_same_v<Format, Int8Format>;
#else
template <class Format>
constexpr bool kUnpacksOnce = false;
#endif
// The operands of this many tokens fit the second-level cache whole.
constexpr int64_t kStraightTokens = 16;
// Bounds the staged operands of a long prompt.
constexpr int64_t kPassTokens = 4 * kBlockTokens;

struct PanelGroup {
  const Section* section;
  int64_t first, count;  // Panels within the section.
};

// One pass of a product, in steps that threads can share.
class Pass {
 public:
  virtual ~Pass() = default;
  virtual void stage(int64_t token, float* own) const = 0;
  virtual void run_task(int64_t task, float* own) const = 0;

  int64_t tokens, tasks;
  int64_t operand_floats, own_floats;  // The scratch that it needs: shared, and for each thread.
  float* staged = nullptr;
};

// The rows of x that a pass reads. Its results go to consecutive rows from `first` on.
struct TokenRows {
  int64_t first, count;
  const int32_t* picks = nullptr;  // If present, result row r reads row picks[r].
};

template <class Format>
class Product final : public Pass {
 public:
  // `threads` is how many will share this product's tasks.
  Product(const Rows& x, TokenRows rows, const Norm& norm, const Packed& matrix,
          const Section* sections, int64_t section_count, int threads)
      : x_(x),
        rows_(rows),
        norm_(norm),
        matrix_(matrix),
        expander_(matrix.compact),
        steps_(ceil_div(matrix.group ? matrix.inputs : x.columns, Format::kStepInputs)),
        depth_blocks_(ceil_div(steps_, kBlockSteps)),
        blocks_(ceil_div(rows.count, kBlockTokens)) {
    groups_ = split(sections, section_count, threads);
    tokens = rows.count;
    tasks = groups_.size() * blocks_;
    operand_floats = depth_blocks_ * tokens * kOperandStride;
    own_floats = std::max(kGroupPanels * kSumPanelFloats, 2 * steps_ * Format::kStepInputs + 1);
  }

  void stage(int64_t token, float* values) const override {
    const int64_t row = rows_.first + token;
    read_row(x_, rows_.picks ? rows_.picks[row] : row, 0, x_.columns, values);
    if (norm_.weight.data) normalise(values, norm_, 0);
    const int64_t inputs = steps_ * Format::kStepInputs;
    std::fill(values + x_.columns, values + inputs + 1, 0.f);
    if (matrix_.sources) {
      float* gathered = values + inputs + 1;
      for (int64_t i = 0; i < inputs; ++i) gathered[i] = values[matrix_.sources[i]];
      values = gathered;
    }
    if (matrix_.input_scales) spread_outliers(matrix_, values, inputs);
    for (int64_t block = 0; block < depth_blocks_; ++block, values += kBlockInputs) {
      const int64_t count = steps_in(block) * Format::kStepInputs;
      if constexpr (kHasSuperBlocks<Format>) {
        Arithmetic::stage(values, count, operands(block, token), tokens == 1);
      } else {
        Arithmetic::stage(matrix_, values, count, operands(block, token));
      }
    }
  }

  void run_task(int64_t task, float* own) const override {
    const PanelGroup& group = groups_[task / blocks_];
    const int64_t first = task % blocks_ * tokens / blocks_;
    const int64_t count = (task % blocks_ + 1) * tokens / blocks_ - first;
    const Sums sums{own, (count + 1) * kPanelWidth};
    if constexpr (kHasSuperBlocks<Format>) {
      by_super_blocks(group, first, count, sums);
    } else if (count <= kStreamTokens) {
      stream(group, first, count, sums);
    } else {
      reuse(group, first, count, sums);
    }
    apply_epilogue(group, rows_.first + first, count, sums);
  }

 private:
  using Integers =
      std::conditional_t<kHasSuperBlocks<Format>, SuperBlocks<Format>, IntegerArithmetic<Format>>;
  using Reals =
      std::conditional_t<std::is_same_v<Format, Fp8Format>, Fp8Arithmetic, FloatArithmetic<Format>>;
  using Arithmetic = std::conditional_t<kIsInteger<Format>, Integers, Reals>;
  // Steps of more than a cache line are fetched a line at a time.
  static constexpr int64_t kFetchBytes = std::min<int64_t>(Format::kStepBytes, kCacheLine);
  static constexpr int64_t kOperandStride = Arithmetic::kRowWords;
  static constexpr int64_t kBlockSteps = kBlockWords / Format::kParts;
  static constexpr int64_t kBlockInputs = kBlockSteps * Format::kStepInputs;
  static constexpr int64_t kSumPanelFloats = (kBlockTokens + 1) * kPanelWidth;

  std::vector<PanelGroup> split(const Section* sections, int64_t count, int threads) const {
    auto panels_of = [](const Section& section) {
      const int64_t halves = section.epilogue == kSwiglu ? 2 : 1;
      return round_up(halves * ceil_div(section.out.columns, kPanelWidth), kSectionPanels);
    };
    int64_t total = 0;
    for (int64_t i = 0; i < count; ++i) total += panels_of(sections[i]);
    // Wide groups reuse a block's operands; narrow ones keep every thread busy to the end.
    constexpr int64_t kTasksPerThread = 8;
    const int64_t even = round_up(ceil_div(total, threads * kTasksPerThread), kSectionPanels);
    const bool is_narrow = rows_.count <= kStraightTokens;
    const int64_t width = is_narrow ? kSectionPanels : std::min(kGroupPanels, even);
    std::vector<PanelGroup> groups;
    for (int64_t i = 0; i < count; ++i)
      for (int64_t first = 0, panels = panels_of(sections[i]); first < panels; first += width)
        groups.push_back({sections + i, first, std::min(width, panels - first)});
    return groups;
  }

  float* operands(int64_t depth_block, int64_t token) const {
    return staged + (depth_block * tokens + token) * kOperandStride;
  }

  Slice slice(const PanelGroup& group, int64_t panel, int64_t depth_block) const {
    const int64_t index = group.section->first_panel + group.first + panel;
    const int64_t first_step = depth_block * kBlockSteps;
    const char* data = matrix_.data + index * matrix_.panel_bytes + first_step * Format::kStepBytes;
    Panels panels{data, matrix_.panel_bytes};
    if (is_compact()) panels = expander_.panels_at(matrix_, index, first_step / kCompactLines);
    return {panels, index, first_step, steps_in(depth_block)};
  }

  bool is_compact() const { return kMayBeCompact<Format> && expander_.block_bytes; }

  int64_t steps_in(int64_t depth_block) const {
    return std::min(kBlockSteps, steps_ - depth_block * kBlockSteps);
  }

  // A few tokens read the sections in the order of memory, so that fetching never starts anew.
  void by_super_blocks(const PanelGroup& group, int64_t first, int64_t tokens, Sums sums) const {
    auto multiply = [&](int64_t block, int64_t panel, const Slice& weights, const char* next) {
      Arithmetic::multiply(matrix_, operands(block, first), tokens, rows_.count == 1, weights,
                           sums.from(panel, 0), next);
    };
    if (rows_.count > kStraightTokens) return for_each_slice<kSectionPanels>(group, multiply);
    for (int64_t panel = 0; panel < group.count; panel += kSectionPanels)
      for (int64_t block = 0; block < depth_blocks_; ++block) {
        const bool is_last = block + 1 == depth_blocks_;
        const Slice next = slice(group, panel + is_last * kSectionPanels, is_last ? 0 : block + 1);
        multiply(block, panel, slice(group, panel, block), next.panels.data);
      }
  }

  // Few tokens: memory sets the pace, so read several panels at once, each from end to end.
  void stream(const PanelGroup& group, int64_t first, int64_t tokens, Sums sums) const {
    with_constant<kStreamTokens>(
        tokens, [&](auto count) { read_panels<count, stream_panels(count)>(group, first, sums); });
  }

  template <int Tokens, int PanelCount>
  void read_panels(const PanelGroup& group, int64_t first, Sums sums) const {
    const int64_t ahead_bytes = stream_ahead_bytes();
    for (int64_t panel = 0; panel < group.count; panel += PanelCount)
      for (int64_t block = 0; block < depth_blocks_; ++block) {
        const Slice weights = slice(group, panel, block);
        if constexpr (kMayBeCompact<Format>)
          if (is_compact()) {
            read_compact<Tokens, PanelCount>(operands(block, first), weights, sums.from(panel, 0));
            continue;
          }
        Arithmetic::template multiply<Tokens, PanelCount>(
            matrix_, operands(block, first), weights, sums.from(panel, 0),
            Lookahead{weights.panels.data + ahead_bytes, kFetchBytes});
      }
  }

  // Each block is multiplied as soon as it is expanded, and the next arrives meanwhile.
  template <int Tokens, int PanelCount>
  __attribute__((noinline)) void read_compact(const float* x, Slice weights, Sums sums) const {
    const int64_t bytes = expander_.block_bytes;
    const int64_t end = weights.first_step + weights.steps;
    for (; weights.first_step < end; weights.first_step += kCompactLines) {
      weights.steps = std::min(kCompactLines, end - weights.first_step);
      const Expanded<PanelCount, 1> lines(expander_, weights);
      weights.panels.data += kSectionPanels * bytes;
      const int64_t share = bytes / kCompactLines;
      const Lookahead ahead{weights.panels.data, PanelCount * share};
      Arithmetic::template multiply<Tokens, PanelCount>(matrix_, x, lines.slice(), sums,
                                                        CompactLookahead{ahead, share});
    }
  }

  // Many tokens: each tile uses a cached slice of weights and fetches its share of the next.
  void reuse(const PanelGroup& group, int64_t first, int64_t tokens, Sums sums) const {
    if constexpr (kUnpacksOnce<Format>)
      if (tokens >= IntegerStretch<Format>::kMinTokens) {
        using Stretch = IntegerStretch<Format>;
        return for_each_slice<Stretch::kPanels>(
            group, [&](int64_t block, int64_t panel, const Slice& weights, const char* next) {
              Stretch::multiply(matrix_, operands(block, first), tokens, weights,
                                sums.from(panel, 0), next);
            });
      }
    const int64_t share = ceil_div(kFetchBytes, ceil_div(tokens, kTileTokens));
    for_each_slice<kTilePanels>(
        group, [&](int64_t block, int64_t panel, const Slice& weights, const char* next) {
          Lookahead ahead{next, share};
          for_each_tile<kTileTokens>(tokens, [&](int64_t token, auto count) {
            Arithmetic::template multiply<count, kTilePanels>(
                matrix_, operands(block, first + token), weights, sums.from(panel, token), ahead);
            ahead.data += share * weights.steps * (Format::kStepBytes / kFetchBytes);
          });
        });
  }

  // The body is also told where the following slice's weights begin, which may be the next task's.
  template <int PanelCount, class Body>
  SC_INLINE void for_each_slice(const PanelGroup& group, Body body) const {
    for (int64_t block = 0; block < depth_blocks_; ++block)
      for (int64_t panel = 0; panel < group.count; panel += PanelCount) {
        const Slice weights = slice(group, panel, block);
        const bool last_panel = panel + PanelCount == group.count;
        const Slice next = !last_panel                 ? slice(group, panel + PanelCount, block)
                           : block + 1 < depth_blocks_ ? slice(group, 0, block + 1)
                           : blocks_ == 1              ? slice(group, group.count, 0)
                                                       : weights;
        if constexpr (kMayBeCompact<Format>)
          if (is_compact()) {
            const Expanded<PanelCount, kBlockSteps / kCompactLines> lines(expander_, weights,
                                                                          next.panels.data);
            body(block, panel, lines.slice(), lines.slice().panels.data);
            continue;
          }
        body(block, panel, weights, next.panels.data);
      }
  }

  static void apply_epilogue(const PanelGroup& group, int64_t first_row, int64_t tokens,
                             Sums sums) {
    const Rows& out = group.section->out;
    const Epilogue epilogue = group.section->epilogue;
    const float* bias = group.section->bias;
    const int64_t halves = epilogue == kSwiglu ? 2 : 1;
    const int64_t first = group.first / halves * kPanelWidth;
    const int64_t columns = std::min(group.count / halves * kPanelWidth, out.columns - first);
    with_element(out.dtype, [&](auto element) {
      for (int64_t token = 0; token < tokens; ++token) {
        auto* row = row_of<decltype(element)>(out, first_row + token) + first;
        for (int64_t column = 0; column < columns; column += kLanes) {
          const float* sum = sums.at(column / kPanelWidth * halves, token) + column % kPanelWidth;
          Floats value = load(sum);
          if (bias) value += load(bias + first + column, columns - column);
          if (epilogue == kGelu) value = gelu(value);
          if (epilogue == kSwiglu) value = silu(value) * load(sum + sums.panel_floats);
          if (epilogue == kGate) value *= silu(load(row + column, columns - column));
          if (epilogue == kAdd) value += load(row + column, columns - column);
          store(row + column, value, columns - column);
        }
      }
    });
  }

  const Rows& x_;
  const TokenRows rows_;
  const Norm& norm_;
  const Packed& matrix_;
  const Expander expander_;
  const int64_t steps_, depth_blocks_, blocks_;
  std::vector<PanelGroup> groups_;
};
