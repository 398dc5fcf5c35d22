// A run's integer sums on CPUs that multiply byte matrices: two tokens and eight inputs at a time.
#pragma once

#include "integer_formats.h"

#ifdef SC_HAS_BYTE_MATRIX
template <class Format>
constexpr bool kTakesTokenPairs = std::is_same_v<typename Format::Weights, Words>;

template <class Format, int RowWords, int PanelCount, class Ahead, int Tokens, int Vectors>
SC_INLINE void multiply_token_pairs(const Packed& matrix, const float* x, int64_t steps,
                                    Panels panels, Ahead ahead, Words (&dots)[Tokens][Vectors]) {
  constexpr int kPairs = Tokens / 2, kSteps = ceil_div(2, Format::kParts);
  auto regroup = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < kPairs * Vectors; ++i)
      regroup_sums(dots[i / Vectors * 2][i % Vectors], dots[i / Vectors * 2 + 1][i % Vectors]);
  };
  auto unpack = [&](int v, int part) __attribute__((always_inline)) {
    const char* step = panels.vector<Format>(v) + part / Format::kParts * Format::kStepBytes;
    return Format::template unpack<true>(matrix, step, part % Format::kParts);
  };
  regroup();
  do {
#pragma GCC unroll 8
    for (int line = 0; line < kSteps * Format::kStepBytes / kCacheLine; ++line)
      fetch_ahead<PanelCount>(panels, ahead);
#pragma GCC unroll 4
    for (int part = 0; part < kSteps * Format::kParts; part += 2, x += 2) {
      Words inputs[kPairs];
#pragma GCC unroll 4
      for (int pair = 0; pair < kPairs; ++pair)
        inputs[pair] = two_tokens(x + 2 * pair * RowWords, x + (2 * pair + 1) * RowWords);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) {
        const Words early = unpack(v, part), late = unpack(v, part + 1);
#pragma GCC unroll 4
        for (int pair = 0; pair < kPairs; ++pair)
          add_two_tokens(inputs[pair], early, late, dots[2 * pair][v], dots[2 * pair + 1][v]);
        if constexpr (Tokens % 2) {
          const float* own = x + (Tokens - 1) * RowWords;
          Words& sum = dots[Tokens - 1][v];
          sum = dot_bytes(bits_as<Words>(splat(own[0])), early, sum);
          sum = dot_bytes(bits_as<Words>(splat(own[1])), late, sum);
        }
        // Otherwise the compiler unpacks every vector first, and runs out of registers.
        asm volatile("" ::: "memory");
      }
    }
    panels.data += kSteps * Format::kStepBytes;
  } while (steps -= kSteps);
  regroup();
}
#else
template <class Format>
constexpr bool kTakesTokenPairs = false;

template <class Format, int RowWords, int PanelCount, class... Arguments>
void multiply_token_pairs(Arguments&&...);
#endif
