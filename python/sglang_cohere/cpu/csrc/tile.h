// The register tile behind every floating-point product, attention's included.
#pragma once

#include "formats.h"

constexpr int kTileTokens = kSumRegisters / kTileVectors;
constexpr int kTilePanels = kTileVectors / kPanelVectors;

// Word w of token t is `words[t * TokenStride + w * word_stride]`.
template <int TokenStride>
struct Operands {
  const float* words;
  int64_t word_stride;

  Operands from_token(int64_t token) const { return {words + token * TokenStride, word_stride}; }
};

struct Panels {
  const char* data;
  int64_t panel_bytes;

  template <class Format>
  const char* vector(int index) const {
    return data + index / kPanelVectors * panel_bytes +
           index % kPanelVectors * kLanes * Format::kCellBytes;
  }
};

// Laid out like a float32 panel: sums[panel][token][16 outputs].
struct Sums {
  float* data;
  int64_t panel_floats;

  float* at(int64_t panel, int64_t token) const {
    return data + panel * panel_floats + token * kPanelWidth;
  }
  float* vector(int64_t token, int index) const {
    return at(index / kPanelVectors, token) + index % kPanelVectors * kLanes;
  }
  Sums from(int64_t panel, int64_t token) const { return {at(panel, token), panel_floats}; }
};

// Weights to fetch from memory meanwhile, `step_bytes` further on with each fetch.
struct Lookahead {
  const char* data;
  int64_t step_bytes;

  SC_INLINE Lookahead from_panel(int64_t panel, Panels panels) const {
    return {data + panel * panels.panel_bytes, step_bytes};
  }
};

struct NoLookahead {};

// Into the second-level cache. Fetches that pass it by lose a quarter of the speed on Zen 4.
template <int Lines>
SC_INLINE void fetch(const char* first, int64_t stride) {
#pragma GCC unroll 8
  for (int line = 0; line < Lines; ++line) __builtin_prefetch(first + line * stride, 0, 2);
}

template <int PanelCount>
SC_INLINE void fetch_ahead(Panels panels, Lookahead& ahead) {
  fetch<PanelCount>(ahead.data, panels.panel_bytes);
  ahead.data += ahead.step_bytes;
}

template <int PanelCount>
SC_INLINE void fetch_ahead(Panels, NoLookahead) {}

// One depth block of some panels of a matrix.
struct Slice {
  Panels panels;
  int64_t first_panel, first_step, steps;
};

// The words of each token in a depth block. Measured on Zen 5, where half or twice as many
// are within 3%, and a quarter loses 7%.
constexpr int64_t kBlockWords = 512;

template <class Format, int Tokens, int PanelCount, int TokenStride, class Ahead>
__attribute__((noinline)) void tile(Operands<TokenStride> x, Panels panels, int64_t steps, Sums out,
                                    bool accumulate, Ahead ahead) {
  constexpr int kVectors = PanelCount * kPanelVectors;

  Floats sums[Tokens][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < Tokens * kVectors; ++i) {
    const int t = i / kVectors, v = i % kVectors;
    sums[t][v] = accumulate ? load(out.vector(t, v)) : Floats{};
  }

  for (int64_t step = 0; step < steps; ++step) {
    fetch_ahead<PanelCount>(panels, ahead);
#pragma GCC unroll 4
    for (int part = 0; part < Format::kParts; ++part) {
      Floats weights[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v)
        weights[v] = Format::unpack(panels.vector<Format>(v), part, v % kPanelVectors);
#pragma GCC unroll 16
      for (int t = 0; t < Tokens; ++t) {
        const Floats input = splat(x.words[t * TokenStride]);
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v)
          sums[t][v] = Format::accumulate(input, weights[v], sums[t][v]);
      }
      x.words += x.word_stride;
    }
    panels.data += Format::kStepBytes;
  }

#pragma GCC unroll 32
  for (int i = 0; i < Tokens * kVectors; ++i)
    store(out.vector(i / kVectors, i % kVectors), sums[i / kVectors][i % kVectors]);
}

// Calls `body(first token, constant token count)` over near-equal tiles, because a tile
// with few tokens has too few sums to hide the multiplier's latency.
template <int MaxTokens, class Body>
SC_INLINE void for_each_tile(int64_t tokens, Body body) {
  for (int64_t first = 0, tiles = ceil_div(tokens, MaxTokens); tiles > 0; --tiles) {
    const int64_t count = ceil_div(tokens - first, tiles);
    with_constant<MaxTokens>(count, [&](auto constant) { body(first, constant); });
    first += count;
  }
}
