// How a product stages and multiplies integers.
#pragma once

#include "compact.h"
#include "integer_formats.h"
#include "rotation.h"
#include "tile.h"

template <class Format>
class IntegerStretch;

template <class Format>
class IntegerArithmetic {
  friend class IntegerStretch<Format>;
  using Operand = typename Format::Operand;

  // A run of one token's inputs. These follow the operands in a staged row.
  struct Run {
    float scale, start, sum;
  };
  static constexpr int64_t kMaxRuns = kBlockWords * 4 / sizeof(Operand) / kMinGroup;

 public:
  static constexpr int kRowWords = kBlockWords + kMaxRuns * sizeof(Run) / 4 + kCacheLine / 4;

  static void stage(const Packed& matrix, const float* values, int64_t count, float* row) {
    const int64_t length = run_length(matrix);
    Run* runs = reinterpret_cast<Run*>(row + kBlockWords);
    for (int64_t run = 0; run * length < count; ++run) {
      runs[run] =
          round_run(values + run * length, length, reinterpret_cast<Operand*>(row) + run * length);
      if (Format::kHasTable) runs[run].scale *= matrix.unit;
    }
  }

  // `x` is the start of the depth block in which the slice lies.
  template <int Tokens, int PanelCount, class Ahead = Lookahead>
  __attribute__((noinline)) static void multiply(const Packed& matrix, const float* x,
                                                 const Slice& slice, Sums out, Ahead ahead) {
    constexpr int kVectors = PanelCount * kPanelVectors;
    // A lone token takes its panels in turns, which leaves registers for weights and masks.
    constexpr int kTurnPanels = Tokens > 1 ? PanelCount : std::min(PanelCount, 4 / kPanelVectors);
    constexpr int kTurnVectors = kTurnPanels * kPanelVectors;
    const int64_t length = run_length(matrix), run_steps = length / Format::kStepInputs;
    const int group_shift = __builtin_ctzll(matrix.group);
    const bool has_offsets = !Format::kHasTable && matrix.offsets[0].values.data;
    const float lift = matrix.lift;
    const Run* runs = reinterpret_cast<const Run*>(x + kBlockWords);
    Panels panels = slice.panels;
    ahead = ahead.template for_tokens<Tokens>();
    const int64_t skipped = slice.first_step % (kBlockWords / Format::kParts);
    x += skipped * Format::kParts;
    runs += skipped >> __builtin_ctzll(run_steps);

    // The registers hold a run's integer sums, so the float32 ones stay in the first-level cache.
    Floats sums[Tokens][kVectors];
    for (int t = 0; t < Tokens; ++t)
      for (int v = 0; v < kVectors; ++v)
        sums[t][v] = slice.first_step ? load(out.vector(t, v)) : Floats{};

    const int64_t end = (slice.first_step + slice.steps) * Format::kStepInputs;
    for (int64_t first = slice.first_step * Format::kStepInputs; first < end; first += kStretch) {
      const int64_t inputs = std::min(kStretch, end - first), groups = inputs >> group_shift;
      Floats scales[kStretch / kMinGroup][kVectors], offsets[kStretch / kMinGroup][kVectors];
      widen_factors<kVectors>(matrix.scales, slice.first_panel, first, matrix.group, groups,
                              scales[0], ahead.spares_caches);
      if (has_offsets)
        widen_factors<kVectors>(matrix.offsets, slice.first_panel, first, matrix.group, groups,
                                offsets[0], ahead.spares_caches);

      for (int64_t input = 0; input < inputs; input += length, ++runs) {
        const int64_t group = input >> group_shift;
#pragma GCC unroll 4
        for (int turn = 0; turn < PanelCount / kTurnPanels; ++turn) {
          const int64_t skip = turn * kTurnPanels * panels.panel_bytes;
          const int v = turn * kTurnVectors;
          Words dots[Tokens][kTurnVectors];
          multiply_run<kTurnPanels>(matrix, x, runs, run_steps,
                                    {panels.data + skip, panels.panel_bytes},
                                    ahead.from_panel(turn * kTurnPanels, panels), dots);
          if (has_offsets) {
            add_run<true>(dots, runs, scales[group] + v, offsets[group] + v, lift, sums, v);
          } else {
            add_run<false>(dots, runs, scales[group] + v, offsets[group] + v, 0, sums, v);
          }
          asm volatile("" : "+m"(sums));
        }
        x += run_steps * Format::kParts;
        panels.data += run_steps * Format::kStepBytes;
        ahead.data += run_steps * kStepLines * ahead.step_bytes;
      }
    }
    for (int t = 0; t < Tokens; ++t)
      for (int v = 0; v < kVectors; ++v) store(out.vector(t, v), sums[t][v]);
  }

 private:
  static constexpr int kStepLines = Format::kStepBytes / kCacheLine;

  static const Run& run_of(const Run* runs, int token) {
    return *reinterpret_cast<const Run*>(reinterpret_cast<const float*>(runs) + token * kRowWords);
  }

  static int64_t run_length(const Packed& matrix) {
    // Without the rotation, an outlier in a long run would cost more than 8-bit weights do.
    constexpr int64_t kUnrotatedRun = 32;
    const bool shorten = Format::kBits == 8 && !matrix.input_scales;
    return std::min<int64_t>(matrix.group, shorten ? kUnrotatedRun : Format::kMaxRun);
  }

  template <int PanelCount, class Ahead, int Tokens, int Vectors>
  static SC_INLINE void multiply_run(const Packed& matrix, const float* x, const Run* runs,
                                     int64_t steps, Panels panels, Ahead ahead,
                                     Words (&done)[Tokens][Vectors]) {
    constexpr bool kCrowded = Tokens > 1;
    Words dots[Tokens][Vectors];
#pragma GCC unroll 32
    for (int i = 0; i < Tokens * Vectors; ++i)
      dots[i / Vectors][i % Vectors] = bits_as<Words>(splat(run_of(runs, i / Vectors).start));
    do {
#pragma GCC unroll 8
      for (int line = 0; line < kStepLines; ++line) fetch_ahead<PanelCount>(panels, ahead);
#pragma GCC unroll 8
      for (int part = 0; part < Format::kParts; ++part, ++x) {
        typename Format::Weights weights[Vectors];
#pragma GCC unroll 16
        for (int t = 0; t < Tokens; ++t) {
          const Words input = bits_as<Words>(splat(x[t * kRowWords]));
#pragma GCC unroll 16
          for (int v = 0; v < Vectors; ++v) {
            if (t == 0)
              weights[v] =
                  Format::template unpack<kCrowded>(matrix, panels.vector<Format>(v), part);
            dots[t][v] = Format::accumulate(input, weights[v], dots[t][v]);
          }
        }
        // Otherwise the compiler loads every part's operands first, and runs out of registers.
        if constexpr (kCrowded || kStepLines > 1) asm volatile("" ::: "memory");
      }
      panels.data += Format::kStepBytes;
    } while (--steps);
#pragma GCC unroll 32
    for (int i = 0; i < Tokens * Vectors; ++i)
      done[i / Vectors][i % Vectors] = dots[i / Vectors][i % Vectors];
    // Through memory, or GCC keeps a second copy of each sum and spills inside the loop.
    // AVX-512 has the registers to do without.
    if constexpr (kCrowded && kLanes < 16) asm volatile("" : "+m"(done));
  }

  template <bool HasOffsets, int Tokens, int Vectors, int AllVectors>
  static SC_INLINE void add_run(const Words (&dots)[Tokens][Vectors], const Run* runs,
                                const Floats* scales, const Floats* offsets, float lift,
                                Floats (&sums)[Tokens][AllVectors], int first) {
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      const Run run = run_of(runs, t);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v)
        sums[t][first + v] =
            add_dot<HasOffsets>(sums[t][first + v], dots[t][v], run, scales[v], offsets[v], lift);
    }
  }

  template <bool HasOffsets>
  static SC_INLINE Floats add_dot(Floats sum, Words dots, const Run& run, Floats scale,
                                  const Floats& offset, float lift) {
    const Floats dot = __builtin_convertvector(Format::total(dots), Floats);
    const Floats step = splat(run.scale), total = splat(run.sum);
    if (!HasOffsets) return multiply_add(dot * step, scale, sum);
    return multiply_add(multiply_add(dot, step, total * lift), scale,
                        multiply_add(offset, total, sum));
  }

  static SC_INLINE Run round_run(const float* values, int64_t length, Operand* operands) {
    const auto [peak, scale] = rounding_of(values, length);
    int32_t codes[Format::kMaxRun];
    Ints sums = {};
    for (int64_t i = 0; i < length; i += kLanes) {
      // The shifts change nothing but the codes of values that are not finite.
      const Ints code =
          bits_as<Ints>(bits_as<Words>(nearest(load(values + i) * (127 / peak))) << 24) >> 24;
      write(codes + i, code);
      sums += code;
    }
    for (int64_t i = 0; i < length; i += kMinGroup)
#pragma GCC unroll 16
      for (int64_t j = 0; j < kMinGroup; ++j) operands[i + j] = codes[i + Format::input_of(j)];
    int halves[2] = {};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) halves[lane / 2 % 2] += sums[lane];
    return {scale, bits_as<float>(Format::start(halves[0], halves[1])),
            scale * (halves[0] + halves[1])};
  }
};
