// Integer weights that are unpacked once for many tokens.
//
// Without a byte dot product, the additions fill the ports that unpacking needs too. So a stretch
// of two panels is unpacked into the first-level cache, and the tokens pass it two at a time.
#pragma once

#include "integer_arithmetic.h"

template <class Format>
class IntegerStretch {
  using Arithmetic = IntegerArithmetic<Format>;
  using Run = typename Arithmetic::Run;
  using Weights = typename Format::Weights;

 public:
  static constexpr int kPanels = 2;
  // Measured on Zen 3. Fewer tokens do not pay for the unpacking.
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
      with_constant<kLengths>(__builtin_ctzll(length / kMinGroup) + 1, [&](auto doublings) {
        constexpr int kLength = kMinGroup << (doublings - 1);
        if (stretch.has_offsets_) {
          stretch.template pass<kLength, true>(x, runs, tokens, out, panels);
        } else {
          stretch.template pass<kLength, false>(x, runs, tokens, out, panels);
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
  static constexpr int kLengths = __builtin_ctzll(Format::kMaxRun / kMinGroup) + 1;

  void unpack(const Packed& matrix, Panels panels, int64_t panel, int64_t first, int64_t inputs) {
    inputs_ = inputs;
    group_shift_ = __builtin_ctzll(matrix.group);
    has_offsets_ = !Format::kHasTable && matrix.offsets[0].values.data;
    lift_ = matrix.lift;
    const int64_t groups = inputs >> group_shift_;
    widen_factors<kVectors>(matrix.scales, panel, first, matrix.group, groups, scales_[0]);
    if (has_offsets_)
      widen_factors<kVectors>(matrix.offsets, panel, first, matrix.group, groups, offsets_[0]);
    for (int64_t word = 0; word < inputs / kWordInputs; word += Format::kParts) {
#pragma GCC unroll 4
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
    Lookahead ahead{next.data,
                    ceil_div(kStretchBytes, ceil_div(tokens, 2) * (kStretchWords / kFetchWords))};
    for (int64_t token = 0; token < tokens; token += 2) {
      const Run* own = &Arithmetic::run_of(runs, token);
      if (token + 1 < tokens) {
        tile<2, Length, HasOffsets>(x + token * kRowWords, own, out.from(0, token), next, ahead);
      } else {
        tile<1, Length, HasOffsets>(x + token * kRowWords, own, out.from(0, token), next, ahead);
      }
    }
  }

  template <int Tokens, int Length, bool HasOffsets>
  SC_INLINE void tile(const float* x, const Run* runs, Sums out, Panels next,
                      Lookahead& ahead) const {
    constexpr int kWords = Length / kWordInputs;
    const Weights(*weights)[kVectors] = weights_;
    for (int t = 0; t < 2; ++t) __builtin_prefetch(&Arithmetic::run_of(runs, 2 + t));
    for (int64_t input = 0; input < inputs_; input += Length, ++runs) {
      Words dots[Tokens][kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < Tokens * kVectors; ++i)
        dots[i / kVectors][i % kVectors] =
            bits_as<Words>(splat(Arithmetic::run_of(runs, i / kVectors).start));
#pragma GCC unroll 64
      for (int word = 0; word < kWords; ++word) {
        if (word % kFetchWords == 0) fetch_ahead<kPanels>(next, ahead);
        if (word % (kCacheLine / 4) == 0)
          for (int t = 0; t < 2; ++t) __builtin_prefetch(x + (2 + t) * kRowWords + word);
        Words inputs[Tokens];
#pragma GCC unroll 2
        for (int t = 0; t < Tokens; ++t) inputs[t] = bits_as<Words>(splat(x[t * kRowWords + word]));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (Tokens == 2) {
            Format::accumulate(inputs, weights[word][v], dots[0][v], dots[1][v]);
          } else {
            dots[0][v] = Format::accumulate(inputs[0], weights[word][v], dots[0][v]);
          }
        }
        // Otherwise the compiler loads every word's operands first, and runs out of registers.
        asm volatile("" ::: "memory");
      }
      const int64_t group = input >> group_shift_;
#pragma GCC unroll 2
      for (int t = 0; t < Tokens; ++t) {
        const Run run = Arithmetic::run_of(runs, t);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          store(out.vector(t, v), Arithmetic::template add_dot<HasOffsets>(
                                      load(out.vector(t, v)), dots[t][v], run, scales_[group][v],
                                      offsets_[group][v], lift_));
      }
      x += kWords;
      weights += kWords;
    }
  }

  Weights weights_[kStretchWords][kVectors];
  Floats scales_[kStretch / kMinGroup][kVectors], offsets_[kStretch / kMinGroup][kVectors];
  int64_t inputs_;
  int group_shift_;
  float lift_;
  bool has_offsets_;
};
