// Products with super-blocks, for CPUs that sum bytes in 16 bits.
//
// A group's whole-number scale multiplies its 16-bit sums in the instruction that widens them.
// Offsets go through the inputs' sums, once for each group. A lone token and a tile compute the
// same integers and round in the same order, so a result does not depend on the batch.
#pragma once

#include "super_block_format.h"

template <class Format>
class SuperBlocks {
  using Factors = SuperBlockFactors<Format>;
  static constexpr int kGroup = Format::kGroup, kGroups = Format::kGroups;
  // A run is as many inputs as 16-bit sums can take. With four bits that is two groups.
  static constexpr int kRun = Format::kMaxRun, kRuns = kStretch / kRun, kRunGroups = kRun / kGroup;
  // The inputs that are rounded with one step.
  static constexpr int kRounded = std::max(kRun, 32);
  static constexpr int kWords = kStretch / 4, kVectors = kPanelVectors, kParts = Format::kParts;
  static constexpr int kBytes = kStretch / Format::kStepInputs * Format::kStepBytes;

  // One token's share of a super-block. The words and the starts hold integers.
  struct alignas(kCacheLine) Inputs {
    float words[kWords];
    float steps[kStretch / kRounded];
    float starts[kGroups];
    float sums[Format::kHasOffsets ? kGroups : 1];
  };

 public:
  static constexpr int kRowWords = (kBlockWords / kWords * sizeof(Inputs) + kCacheLine) / 4;

  // A token that `is_alone` in its product is staged for `stream`, and any other for `tile`.
  static void stage(const float* values, int64_t count, float* row, bool is_alone) {
    Inputs* inputs = reinterpret_cast<Inputs*>(row);
    for (int64_t first = 0; first < count; first += kStretch, ++inputs)
      for (int part = 0; part < kStretch / kRounded; ++part)
        round(values + first + part * kRounded, part, is_alone, *inputs);
  }

  // A slice of one section's panels. `next` is where the weights of the following call begin.
  static void multiply(const Packed& matrix, const float* x, int64_t tokens, bool is_alone,
                       const Slice& slice, Sums out, const char* next) {
    const Inputs* inputs = reinterpret_cast<const Inputs*>(x);
    const int64_t first = slice.first_step * Format::kStepInputs;
    if (first == 0)
      for (int panel = 0; panel < kSectionPanels; ++panel)
        std::fill_n(out.at(panel, 0), tokens * kPanelWidth, 0.f);
    const int64_t count = slice.steps * Format::kStepInputs / kStretch;
    for (int64_t index = 0; index < count; ++index) {
      const Panels weights{slice.panels.data + index * kBytes, slice.panels.panel_bytes};
      const Factors factors(matrix, slice.first_panel, first + index * kStretch);
      const char* later = index + 1 < count ? weights.data + kBytes : next;
      if (is_alone) {
        stream(weights, factors, inputs[index], later, out);
      } else {
        reuse(weights, factors, inputs + index, tokens, later, out);
      }
    }
  }

 private:
  // Their float32 sums then stay in registers too. On Zen 3 that beats tiles of four to six.
  static constexpr int kTokens = 3;
  static constexpr int kLines = kBytes / kCacheLine, kRunLines = kLines / kRuns;

  // One panel's turn fetches a quarter of all four panels' next super-block. Four streams keep the
  // memory busier than one does.
  struct Quarter {
    Panels later;

    Quarter(const char* next, int64_t panel_bytes, int panel)
        : later{next + panel * kBytes / kSectionPanels, panel_bytes} {}
    SC_INLINE void fetch_line(int line) const {
      const char* panel = later.data + line % kSectionPanels * later.panel_bytes;
      fetch<1>(panel + line / kSectionPanels * kCacheLine, 0);
    }
    // Several tokens fetch one half while they unpack, and the other in their first tile.
    SC_INLINE void fetch_for_run(int half, int run) const {
      constexpr int kRows = kLines / kSectionPanels / 2;
      if (run < kRows)
        fetch<kSectionPanels>(later.data + (half * kRows + run) * kCacheLine, later.panel_bytes);
    }
  };

  static SC_INLINE Floats step_of(const Inputs& inputs, int run) {
    return splat(inputs.steps[run * kRun / kRounded]);
  }
  static SC_INLINE const Inputs& of_token(const Inputs* first, int64_t token) {
    return *reinterpret_cast<const Inputs*>(reinterpret_cast<const float*>(first) +
                                            token * kRowWords);
  }
  static SC_INLINE Words codes(const char* step, int v, int part) {
    return Format::template codes<Words>(step + v * sizeof(Words), part);
  }

  // In a tile's run of two groups, the low half of each lane sums the first and the high half the
  // second. So two words, one of each group, swap halves.
  template <class Word>
  static SC_INLINE void swap_halves(Word& first, Word& second) {
    const Word low = (first & 0xffff) | second << 16;
    second = first >> 16 | (second & 0xffff0000);
    first = low;
  }

  static SC_INLINE void round(const float* values, int part, bool is_alone, Inputs& inputs) {
    constexpr int kOwnGroups = kRounded / kGroup;
    const auto [peak, step] = rounding_of(values, kRounded);
    inputs.steps[part] = step;
    int8_t bytes[kRounded];
    for (int i = 0; i < kRounded; ++i)
      bytes[i] = bits_as<int32_t>(values[i] * (127 / peak) + kRounder);
    uint32_t starts[kOwnGroups];
    for (int own = 0; own < kOwnGroups; ++own) {
      int16_t sum = 0, front = 0;
      for (int i = 0; i < kGroup; ++i) {
        sum += bytes[own * kGroup + i];
        front += bytes[own * kGroup + i] * (i % 4 < 2);
      }
      starts[own] = Format::start(front, sum - front);
      if constexpr (Format::kHasOffsets) inputs.sums[part * kOwnGroups + own] = step * sum;
    }
    if constexpr (kRunGroups == 2)
      if (!is_alone) {
        uint32_t words[2][kGroup / 4];
        std::memcpy(words, bytes, sizeof words);
        for (int i = 0; i < kGroup / 4; ++i) swap_halves(words[0][i], words[1][i]);
        std::memcpy(bytes, words, sizeof words);
        swap_halves(starts[0], starts[1]);
        starts[0] = uint16_t(starts[0] + starts[1]) | ((starts[0] >> 16) + (starts[1] >> 16)) << 16;
      }
    std::memcpy(inputs.words + part * kRounded / 4, bytes, sizeof bytes);
    std::memcpy(inputs.starts + part * kOwnGroups, starts, sizeof starts);
  }

  // One token uses each code as it is unpacked.
  static SC_INLINE void stream(Panels panels, const Factors& factors, const Inputs& inputs,
                               const char* later, Sums out) {
#pragma GCC unroll 1
    for (int panel = 0; panel < kSectionPanels; ++panel) {
      const char* weights = panels.data + panel * panels.panel_bytes;
      const Quarter ahead(later, panels.panel_bytes, panel);
      const int first = panel * kVectors;
      factors.fetch_share(panel);
      Floats scaled[kVectors] = {}, sums[kVectors];
      typename Factors::Units units[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = load(out.vector(0, first + v));
        units[v] = factors.units(first + v);
      }
#pragma GCC unroll 4
      for (int run = 0; run < kRuns; ++run) {
        Ints totals[kVectors] = {};
        int line = run * kRunLines;
#pragma GCC unroll 2
        for (int own = 0; own < kRunGroups; ++own) {
          const int group = run * kRunGroups + own;
          Words dots[kVectors];
          for (Words& dot : dots) dot = bits_as<Words>(splat(inputs.starts[group]));
#pragma GCC unroll 8
          for (int word = 0; word < kGroup / 4; ++word) {
            const int part = word % kParts;
            if (part < Format::kLines) ahead.fetch_line(line++);
            const Words input = bits_as<Words>(splat(inputs.words[group * (kGroup / 4) + word]));
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v)
              dots[v] = Format::accumulate(input, codes(weights, v, part), dots[v]);
            if (part == kParts - 1) weights += Format::kStepBytes;
          }
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            totals[v] += Format::total(dots[v]) * factors.scale(group, first + v);
            if constexpr (Format::kHasOffsets)
              sums[v] = multiply_add(factors.offset(group, first + v, units[v]),
                                     splat(inputs.sums[group]), sums[v]);
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          scaled[v] = multiply_add(as_floats(totals[v]), step_of(inputs, run), scaled[v]);
          // Otherwise the compiler puts off all runs' scaling, and runs out of registers.
          finish_here(scaled[v], sums[v]);
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        store(out.vector(0, first + v),
              multiply_add(scaled[v], factors.overall(first + v), sums[v]));
    }
  }

  // Several tokens pass a panel's unpacked codes in tiles.
  static SC_INLINE void reuse(Panels panels, const Factors& factors, const Inputs* inputs,
                              int64_t tokens, const char* later, Sums out) {
#pragma GCC unroll 1
    for (int panel = 0; panel < kSectionPanels; ++panel) {
      const Quarter ahead(later, panels.panel_bytes, panel);
      SuperBlocks block;
      factors.fetch_share(panel);
      block.unpack(panels.data + panel * panels.panel_bytes, ahead);
      block.widen(factors, panel * kVectors);
      block.pass(inputs, tokens, out.from(panel, 0), ahead);
    }
  }

  SC_INLINE void unpack(const char* weights, Quarter ahead) {
#pragma GCC unroll 4
    for (int run = 0; run < kRuns; ++run, weights += kBytes / kRuns) {
      ahead.fetch_for_run(0, run);
#pragma GCC unroll 32
      for (int i = 0; i < kVectors * kGroup / Format::kStepInputs; ++i) {
        const int v = i % kVectors, step = i / kVectors;
        const char* lines = weights + step * Format::kStepBytes;
        Words parts[kRunGroups][kParts];
        if constexpr (kRunGroups == 2) {
          Words both[] = {read<Words>(lines + v * sizeof(Words)),
                          read<Words>(lines + kBytes / kGroups + v * sizeof(Words))};
          swap_halves(both[0], both[1]);
#pragma GCC unroll 4
          for (int n = 0; n < 4; ++n) parts[n / 2][n % 2] = both[n / 2] >> n % 2 * 4 & 0x0f0f0f0f;
        } else {
#pragma GCC unroll 8
          for (int part = 0; part < kParts; ++part) parts[0][part] = codes(lines, v, part);
        }
#pragma GCC unroll 8
        for (int n = 0; n < kRunGroups * kParts; ++n)
          weights_[(run * kRunGroups + n / kParts) * kGroup / 4 + step * kParts + n % kParts][v] =
              parts[n / kParts][n % kParts];
      }
    }
  }

  SC_INLINE void widen(const Factors& factors, int first) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const auto units = factors.units(first + v);
      overall_[v] = factors.overall(first + v);
#pragma GCC unroll 16
      for (int run = 0; run < kRuns; ++run) {
        const int low = run * kRunGroups, high = low + kRunGroups - 1;
        const Words scales = (bits_as<Words>(factors.scale(low, first + v)) & 0xffff) |
                             bits_as<Words>(factors.scale(high, first + v)) << 16;
        if constexpr (Format::kHasOffsets)
#pragma GCC unroll 2
          for (int group = low; group <= high; ++group)
            offsets_[group][v] = factors.offset(group, first + v, units);
        scales_[run][v] = scales;
      }
    }
  }

  __attribute__((noinline)) void pass(const Inputs* inputs, int64_t tokens, Sums out,
                                      Quarter ahead) const {
    int64_t token = 0;
    for (; token + kTokens <= tokens; token += kTokens)
      tile<kTokens>(&of_token(inputs, token), out.from(0, token), ahead, token == 0);
    if (token < tokens)
      with_constant<kTokens - 1>(tokens - token, [&](auto rest) {
        tile<rest>(&of_token(inputs, token), out.from(0, token), ahead, token == 0);
      });
  }

  template <int Tokens>
  SC_INLINE void tile(const Inputs* first, Sums out, Quarter ahead, bool fetches) const {
    Floats scaled[Tokens][kVectors] = {};
#pragma GCC unroll 1
    for (int run = 0; run < kRuns; ++run) {
      if (fetches) ahead.fetch_for_run(1, run);
      Words dots[Tokens][kVectors];
#pragma GCC unroll 16
      for (int word = 0; word < kRun / 4; ++word) {
        Words weights[kVectors];
        for (int v = 0; v < kVectors; ++v) weights[v] = weights_[run * (kRun / 4) + word][v];
#pragma GCC unroll 4
        for (int t = 0; t < Tokens; ++t) {
          const Inputs& inputs = of_token(first, t);
          if (word == 0)
            for (Words& dot : dots[t]) dot = bits_as<Words>(splat(inputs.starts[run * kRunGroups]));
          const Words input = bits_as<Words>(splat(inputs.words[run * (kRun / 4) + word]));
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v)
            dots[t][v] = Format::accumulate(input, weights[v], dots[t][v]);
          // Otherwise the compiler loads every operand first, and runs out of registers.
          asm volatile("" ::: "memory");
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < Tokens * kVectors; ++i) {
        const int t = i / kVectors, v = i % kVectors;
        const Floats total = as_floats(bits_as<Ints>(add_halves(dots[t][v], scales_[run][v])));
        scaled[t][v] = multiply_add(total, step_of(of_token(first, t), run), scaled[t][v]);
      }
    }
    Floats sums[Tokens][kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < Tokens * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = load(out.vector(i / kVectors, i % kVectors));
    if constexpr (Format::kHasOffsets)
#pragma GCC unroll 64
      for (int i = 0; i < kGroups * Tokens * kVectors; ++i) {
        const int group = i / (Tokens * kVectors), t = i / kVectors % Tokens, v = i % kVectors;
        sums[t][v] =
            multiply_add(offsets_[group][v], splat(of_token(first, t).sums[group]), sums[t][v]);
      }
#pragma GCC unroll 16
    for (int i = 0; i < Tokens * kVectors; ++i) {
      const int t = i / kVectors, v = i % kVectors;
      store(out.vector(t, v), multiply_add(scaled[t][v], overall_[v], sums[t][v]));
    }
  }

  Words weights_[kWords][kVectors], scales_[kRuns][kVectors];
  Floats overall_[kVectors], offsets_[kGroups][kVectors];
};
