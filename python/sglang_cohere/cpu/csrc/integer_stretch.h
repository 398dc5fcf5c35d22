// Integer weights that are unpacked once for many tokens.
//
// Unpacking takes the same ports as multiplying. So a stretch of some panels is unpacked into the
// first-level cache, and the tokens pass it in tiles.
#pragma once

#include "integer_arithmetic.h"

template <class Format>
class IntegerStretch {
  using Arithmetic = IntegerArithmetic<Format>;
  using Run = typename Arithmetic::Run;
  using Weights = typename Format::Weights;

 public:
  static constexpr int kPanels = 4 / kPanelVectors;
  // Measured on Zen 3 and Ice Lake. Fewer tokens do not pay for the unpacking.
  static constexpr int64_t kMinTokens = 14;

  // `next` is where the weights of the following call begin.
  static void multiply(const Packed& matrix, const float* x, int64_t tokens, const Slice& slice,
                       Sums out, const char* next) {
    IntegerStretch stretch;
    const int64_t length = Arithmetic::run_length(matrix);
    const Run* runs = reinterpret_cast<const Run*>(x + kBlockWords);
    const int64_t begin = slice.first_step * Format::kStepInputs;
    const int64_t end = begin + slice.steps * Format::kStepInputs;
    if (begin == 0)
      for (int p = 0; p < kPanels; ++p) std::fill_n(out.at(p, 0), tokens * kPanelWidth, 0.f);
    Panels panels = slice.panels;
    for (int64_t first = begin; first < end; first += kStretch) {
      stretch.unpack(matrix, panels, slice.first_panel, first, std::min(kStretch, end - first));
      panels.data = first + kStretch < end ? panels.data + kStretchBytes : next;
      Arithmetic::with_run_length(length, [&](auto run_length) {
        if (stretch.has_offsets_) {
          stretch.template pass<run_length, true>(x, runs, tokens, out, panels);
        } else {
          stretch.template pass<run_length, false>(x, runs, tokens, out, panels);
        }
      });
      x += kStretchWords;
      runs += kStretch / length;
    }
  }

 private:
  static constexpr int kVectors = kPanels * kPanelVectors, kRowWords = Arithmetic::kRowWords;
  static constexpr int kWordInputs = 4 / sizeof(typename Format::Operand);
  static constexpr int kStretchWords = kStretch / kWordInputs;
  static constexpr int kStretchBytes = kStretch / Format::kStepInputs * Format::kStepBytes;
  static constexpr int kFetchWords = 8;
#ifdef SC_HAS_BYTE_DOT
  static constexpr int kTokens = kSumRegisters / kVectors;
#else
  static constexpr int kTokens = kLanes == 16 ? 6 : 2;  // AVX2 needs registers for the products.
#endif

  void unpack(const Packed& matrix, Panels panels, int64_t panel, int64_t first, int64_t inputs) {
    inputs_ = inputs;
    group_shift_ = __builtin_ctzll(matrix.group);
    has_offsets_ = !Format::kHasTable && matrix.offsets[0].values.data;
    const int64_t groups = inputs >> group_shift_;
    widen_factors<kVectors>(matrix.scales, panel, first, matrix.group, groups, scales_[0]);
    if (has_offsets_)
      Arithmetic::template widen_offsets<kVectors>(matrix, panel, first, groups, scales_[0],
                                                   offsets_[0]);
    for (int64_t word = 0; word < inputs / kWordInputs; word += Format::kParts) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Weights parts[Format::kParts];
#pragma GCC unroll 8
        for (int part = 0; part < Format::kParts; ++part)
          parts[part] = Format::template unpack<false>(matrix, panels.vector<Format>(v), part);
#pragma GCC unroll 8
        for (int part = 0; part < Format::kParts; ++part) weights_[word + part][v] = parts[part];
      }
      panels.data += Format::kStepBytes;
    }
  }

  // Each tile fetches its share of the weights that come next.
  template <int Length, bool HasOffsets>
  __attribute__((noinline)) void pass(const float* x, const Run* runs, int64_t tokens, Sums out,
                                      Panels next) const {
    const int64_t fetches = ceil_div(tokens, kTokens) * (kStretchWords / kFetchWords);
    Lookahead ahead{next.data, ceil_div(kStretchBytes, fetches)};
    for (int64_t token = 0; token < tokens; token += kTokens)
      with_constant<kTokens>(tokens - token, [&](auto count) __attribute__((always_inline)) {
        tile<count, Length, HasOffsets>(x + token * kRowWords, &Arithmetic::run_of(runs, token),
                                        out.from(0, token), next, ahead);
      });
  }

  template <int Tokens, int Length, bool HasOffsets>
  SC_INLINE void tile(const float* x, const Run* runs, Sums out, Panels next,
                      Lookahead& ahead) const {
    constexpr int kWords = Length / kWordInputs;
    const Weights(*weights)[kVectors] = weights_;
    float* sums[kVectors];
    for (int v = 0; v < kVectors; ++v) sums[v] = out.vector(0, v);
    for (int t = 0; t < kTokens; ++t) __builtin_prefetch(&Arithmetic::run_of(runs, kTokens + t));
    for (int64_t input = 0; input < inputs_; input += Length, ++runs) {
      Words dots[Tokens][kVectors];
#pragma GCC unroll 32
      for (int i = 0; i < Tokens * kVectors; ++i)
        dots[i / kVectors][i % kVectors] =
            bits_as<Words>(splat(Arithmetic::run_of(runs, i / kVectors).start));
#pragma GCC unroll 64
      for (int word = 0; word < kWords; ++word) {
        if (word % kFetchWords == 0) fetch_ahead<kPanels>(next, ahead);
        if (word % (kCacheLine / 4) == 0)
          for (int t = 0; t < kTokens; ++t)
            __builtin_prefetch(x + (kTokens + t) * kRowWords + word);
        Words inputs[Tokens];
#pragma GCC unroll 8
        for (int t = 0; t < Tokens; ++t) inputs[t] = bits_as<Words>(splat(x[t * kRowWords + word]));
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) accumulate(inputs, weights[word][v], dots, v);
        // Otherwise the compiler loads every word's operands first, and runs out of registers.
        asm volatile("" ::: "memory");
      }
      add_run<HasOffsets>(dots, runs, input >> group_shift_, sums);
      x += kWords;
      weights += kWords;
    }
  }

  // Loads set the pace here, so each value is loaded once, and in an order that the registers
  // allow.
  template <bool HasOffsets, int Tokens>
  SC_INLINE void add_run(const Words (&dots)[Tokens][kVectors], const Run* runs, int64_t group,
                         float* (&sums)[kVectors]) const {
    Floats products[Tokens][kVectors], totals[Tokens];
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        products[t][v] = Arithmetic::unrounded(dots[t][v], Arithmetic::run_of(runs, t));
#if SC_LANES >= 8
      finish_here(products[t][0], products[t][1]);
      finish_here(products[t][2], products[t][3]);
#endif
    }
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) totals[t] = splat(Arithmetic::run_of(runs, t).sum);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Floats scale = scales_[group][v], offset = offsets_[group][v];
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t) {
        float* sum = sums[v] + t * kPanelWidth;
        store(sum, Arithmetic::template add_product<HasOffsets>(load(sum), products[t][v], scale,
                                                                totals[t], offset));
      }
      // Otherwise the compiler keeps a pointer to each sum.
      asm volatile("" : "+r"(sums[v]));
    }
  }

  template <int Tokens>
  static SC_INLINE void accumulate(const Words (&inputs)[Tokens], const Weights weights,
                                   Words (&dots)[Tokens][kVectors], int v) {
#ifndef SC_HAS_BYTE_DOT
    if constexpr (Tokens == 2) return Format::accumulate(inputs, weights, dots[0][v], dots[1][v]);
#endif
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t)
      dots[t][v] = Format::accumulate(inputs[t], weights, dots[t][v]);
  }

  Weights weights_[kStretchWords][kVectors];
  Floats scales_[kStretch / kMinGroup][kVectors], offsets_[kStretch / kMinGroup][kVectors];
  int64_t inputs_;
  int group_shift_;
  bool has_offsets_;
};
