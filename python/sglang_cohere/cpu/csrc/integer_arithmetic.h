// How a product stages and multiplies integers.
#pragma once

#include "compact.h"
#include "integer_formats.h"
#include "rotation.h"
#include "tile.h"
#include "token_pairs.h"

template <class Format>
class IntegerStretch;

template <class Format>
class IntegerArithmetic {
  friend class IntegerStretch<Format>;
  using Operand = typename Format::Operand;

  // A run of one token's inputs. These follow the operands in a staged row.
  struct Run {
    float scale, start, sum, excess;
  };
  // A 32-bit sum that starts from kRounder's bits is a float already, and needs no conversion. The
  // product that scales it also takes `excess`, the scaled kRounder, off again, so it must be
  // fused.
#if defined(SC_HAS_BYTE_DOT) && !defined(SC_MAY_ROUND_PRODUCTS)
  static constexpr bool kSumsAreFloats = Format::kZero * Format::kMaxRun * 127 < 1 << 22;
#else
  static constexpr bool kSumsAreFloats = false;
#endif
  static constexpr int64_t kMaxRuns = kBlockWords * 4 / sizeof(Operand) / kMinGroup;

 public:
  static constexpr int kRowWords = kBlockWords + kMaxRuns * sizeof(Run) / 4 + kCacheLine / 4;

  static void stage(const Packed& matrix, const float* values, int64_t count, float* row) {
    const int64_t length = run_length(matrix);
    Run* runs = reinterpret_cast<Run*>(row + kBlockWords);
    const float unit = Format::kHasTable ? matrix.unit : 1;
    with_run_length(length, [&](auto constant) __attribute__((always_inline)) {
      for (int64_t first = 0; first < count; first += constant)
        round_run<constant>(values + first, unit, reinterpret_cast<Operand*>(row) + first, *runs++);
    });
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
    const Run* runs = reinterpret_cast<const Run*>(x + kBlockWords);
    Panels panels = slice.panels;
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
                              scales[0]);
      if (has_offsets)
        widen_offsets<kVectors>(matrix, slice.first_panel, first, groups, scales[0], offsets[0]);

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
            add_run<true>(dots, runs, scales[group] + v, offsets[group] + v, sums, v);
          } else {
            add_run<false>(dots, runs, scales[group] + v, offsets[group] + v, sums, v);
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

  template <class Body>
  static SC_INLINE void with_run_length(int64_t length, Body body) {
    constexpr int kLengths = __builtin_ctzll(Format::kMaxRun / kMinGroup) + 1;
    with_constant<kLengths>(__builtin_ctzll(length / kMinGroup) + 1,
                            [&](auto doublings) __attribute__((always_inline)) {
                              body(std::integral_constant<int, kMinGroup << (doublings - 1)>{});
                            });
  }

  // The lift becomes part of the offsets.
  template <int Vectors>
  static SC_INLINE void widen_offsets(const Packed& matrix, int64_t panel, int64_t input,
                                      int64_t groups, const Floats* scales, Floats* offsets) {
    widen_factors<Vectors>(matrix.offsets, panel, input, matrix.group, groups, offsets);
    if (const float lift = matrix.lift)
#pragma GCC unroll 4
      for (int64_t i = 0; i < groups * Vectors; ++i)
        offsets[i] = multiply_add(scales[i], splat(lift), offsets[i]);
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
    if constexpr (kTakesTokenPairs<Format> && Tokens > 1) {
      multiply_token_pairs<Format, kRowWords, PanelCount>(matrix, x, steps, panels, ahead, dots);
    } else {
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
    }
#pragma GCC unroll 32
    for (int i = 0; i < Tokens * Vectors; ++i)
      done[i / Vectors][i % Vectors] = dots[i / Vectors][i % Vectors];
    // Through memory, or GCC keeps a second copy of each sum and spills inside the loop.
    // AVX-512 has the registers to do without.
    if constexpr (kCrowded && kLanes < 16) asm volatile("" : "+m"(done));
  }

  template <bool HasOffsets, int Tokens, int Vectors, int AllVectors>
  static SC_INLINE void add_run(const Words (&dots)[Tokens][Vectors], const Run* runs,
                                const Floats* scales, const Floats* offsets,
                                Floats (&sums)[Tokens][AllVectors], int first) {
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      const Run& run = run_of(runs, t);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v)
        sums[t][first + v] = add_product<HasOffsets>(sums[t][first + v], unrounded(dots[t][v], run),
                                                     scales[v], splat(run.sum), offsets[v]);
    }
  }

  // The products of levels with the inputs themselves, from those with the inputs' codes.
  static SC_INLINE Floats unrounded(Words dots, const Run& run) {
    if constexpr (kSumsAreFloats)
      return multiply_add(bits_as<Floats>(dots), splat(run.scale), splat(run.excess));
    return as_floats(Format::total(dots)) * run.scale;
  }

  template <bool HasOffsets>
  static SC_INLINE Floats add_product(Floats sum, Floats product, Floats scale, Floats total,
                                      const Floats& offset) {
    sum = multiply_add(product, scale, sum);
    return HasOffsets ? multiply_add(offset, total, sum) : sum;
  }

  template <int Length>
  static SC_INLINE void round_run(const float* values, float unit, Operand* operands, Run& run) {
    const auto [peak, step] = rounding_of(values, Length);
    int8_t codes[Length];
    Floats sums = {};
#pragma GCC unroll 8
    for (int i = 0; i < Length; i += kLanes) {
      const Floats shifted = multiply_add(load(values + i), splat(127 / peak), splat(kRounder));
      write(codes + i, low_bytes(bits_as<Words>(shifted)));
      sums += shifted - kRounder;
    }
    for (int i = 0; i < Length; ++i) operands[i] = codes[Format::input_of(i)];
    const auto [front, back] = sum_halves(sums);
    // Two bits shorter, the scale times kRounder is exact.
    run.scale = bits_as<float>(bits_as<uint32_t>(step * unit) & ~3u);
    run.excess = -kRounder * run.scale;
    run.sum = step * (front + back);
    run.start = bits_as<float>(Format::start(front, back) +
                               (kSumsAreFloats ? bits_as<uint32_t>(kRounder) : 0));
  }

  // The sums of the first two of every four lanes, and of the other two. Both are whole numbers.
  static SC_INLINE std::pair<int, int> sum_halves(Floats sums) {
    if constexpr (kLanes > 8) sums += partners<8>(sums, sums, kEachLane);
    if constexpr (kLanes > 4) sums += partners<4>(sums, sums, kEachLane);
    sums += partners<1>(sums, sums, kEachLane);
    // Cut to 16 bits, they stay small even if an input is not finite.
    const Words whole = bits_as<Words>(sums + kRounder);
    return {int16_t(whole[0]), int16_t(whole[2])};
  }
};
