// Codes of under four bits. They are expanded to 4-bit lines in the first-level cache, which the
// usual tiles then multiply.
//
// A section is [block][4 panels], so that a few tokens read it as one stream. A panel's block holds
// 256 inputs, as lines of [16 outputs][32 bits]. An output's words are:
//
//   indices   one or two for each eight inputs, whose entries in a grid are codes. They alternate
//             between two streams, in the low and the high halves of the words.
//   pairs     16 words with each code's two lowest bits, if it has that many plain ones
//   singles   8 words with its remaining plain bit, which beside a grid is the highest
//
// The pairs and singles of consecutive lines share a word's nibbles, from the lowest bit up.
#pragma once

#include "factors.h"
#include "grid.h"

constexpr int64_t kCompactInputs = 256, kCompactLines = kCompactInputs / 8;

inline int64_t compact_block_bytes(const Compact& form) {
  return (form.index_bits * form.indices + 8 * form.plain_bits) * kCacheLine;
}

// The next index of both streams. The bits above it are left as they are.
template <int Bits>
SC_INLINE HalfWords index_pair(const char* block, int pair) {
  const int bit = pair * Bits % 16;
  const char* line = block + pair * Bits / 16 * kCacheLine;
  const HalfWords low = read<HalfWords>(line) >> bit;
  return bit + Bits > 16 ? low | read<HalfWords>(line + kCacheLine) << (-bit & 15) : low;
}

// `Top` puts a single bit above a grid's codes.
template <int Bits, bool Top>
SC_INLINE Words plain_bits(const char* words, int line) {
  Words codes = {};
  if constexpr (Bits >= 2)
    codes = read<Words>(words + line / 2 * kCacheLine) >> line % 2 * 2 & 0x33333333;
  if constexpr (Bits % 2) {
    constexpr int kPlace = Top ? 3 : Bits - 1;
    const Words singles = read<Words>(words + (Bits / 2 * 16 + line / 4) * kCacheLine);
    const int rise = kPlace - line % 4;
    codes |= (rise >= 0 ? singles << rise : singles >> -rise) & 0x11111111u << kPlace;
  }
  return codes;
}

template <int IndexBits, int Indices, int PlainBits>
void expand_block(const Grid& grid, uint32_t shift, const char* block, char* __restrict lines) {
  for (int v = 0; v < kPanelVectors; ++v, block += sizeof(Words), lines += sizeof(Words))
#pragma GCC unroll 16
    for (int first = 0; first < kCompactLines; first += 2) {
      Words codes[2] = {};
#pragma GCC unroll 2
      for (int i = 0; i < Indices; ++i)
        if constexpr (Indices > 0)
          grid.look_up<IndexBits, Indices>(index_pair<IndexBits>(block, first / 2 * Indices + i),
                                           codes + i);
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const Words plain = plain_bits<PlainBits, Indices != 0>(
            block + IndexBits * Indices * kCacheLine, first + i);
        write(lines + (first + i) * kCacheLine,
              Indices ? codes[i] | plain : plain + shift * 0x11111111);
      }
    }
}

using ExpandBlock = void (*)(const Grid&, uint32_t shift, const char* block, char* lines);

// `cpu/matrices/compact.py` lists the same forms.
inline ExpandBlock decoder_for(const Compact& form) {
  if (form.indices == 2)
    return form.index_bits == 8 ? expand_block<8, 2, 1> : expand_block<9, 2, 1>;
  if (form.index_bits == 8) return expand_block<8, 1, 1>;
  if (form.index_bits == 9) return expand_block<9, 1, 1>;
  if (form.index_bits == 10) return expand_block<10, 1, 1>;
  if (form.index_bits == 12) return expand_block<12, 1, 0>;
  if (form.index_bits == 13) return expand_block<13, 1, 0>;
  if (form.plain_bits == 1) return expand_block<0, 0, 1>;
  if (form.plain_bits == 2) return expand_block<0, 0, 2>;
  if (form.plain_bits == 3) return expand_block<0, 0, 3>;
  return nullptr;
}

class Expander {
 public:
  explicit Expander(const Compact& form)
      : block_bytes(compact_block_bytes(form)),
        decoder_(decoder_for(form)),
        shift_(form.shift),
        grid_(form) {}

  void expand(const char* block, char* lines) const { decoder_(grid_, shift_, block, lines); }

  Panels panels_at(const Packed& matrix, int64_t panel, int64_t block) const {
    const int64_t within = panel % kSectionPanels;
    const char* section = matrix.data + (panel - within) * matrix.panel_bytes;
    return {section + (block * kSectionPanels + within) * block_bytes, block_bytes};
  }

  const int64_t block_bytes;  // Zero for a matrix that is not compact.

 private:
  const ExpandBlock decoder_;
  const uint32_t shift_;
  const Grid grid_;
};

// Some panels' lines for up to `Blocks` blocks of inputs.
template <int PanelCount, int Blocks>
class Expanded {
 public:
  // `slice` counts steps of one line. The weights at `next` are fetched meanwhile, if it is given.
  Expanded(const Expander& expander, const Slice& slice, const char* next = nullptr)
      : slice_(slice) {
    const int64_t bytes = expander.block_bytes;
    for (int64_t block = 0; block * kCompactLines < slice.steps; ++block)
      for (int panel = 0; panel < PanelCount; ++panel) {
        const int64_t at = (block * kSectionPanels + panel) * bytes;
        for (int64_t byte = 0; next && byte < bytes; byte += kCacheLine)
          fetch<1>(next + at + byte, 0);
        expander.expand(slice.panels.data + at, lines_[panel][block]);
      }
    slice_.panels = {lines_[0][0], sizeof lines_[0]};
  }

  const Slice& slice() const { return slice_; }

 private:
  alignas(kCacheLine) char lines_[PanelCount][Blocks][kCompactLines * kCacheLine];
  Slice slice_;
};

// Fetches compact weights while a tile reads expanded ones, which have another stride.
struct CompactLookahead : Lookahead {
  int64_t panel_bytes;

  SC_INLINE CompactLookahead from_panel(int64_t panel, Panels) const {
    return {Lookahead::from_panel(panel, {data, panel_bytes}), panel_bytes};
  }
};

template <int PanelCount>
SC_INLINE void fetch_ahead(Panels, CompactLookahead& ahead) {
  fetch_ahead<PanelCount>({ahead.data, ahead.panel_bytes}, static_cast<Lookahead&>(ahead));
}
