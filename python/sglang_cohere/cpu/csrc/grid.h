// A grid: a table of words whose nibbles are the codes of eight inputs, or of four.
#pragma once

#include "tile.h"

// AVX-512 picks among 64 shorts in one instruction. On Zen 5 a tree of those beats gathers for
// grids of up to this many index bits.
constexpr int kShuffledBits = kLanes == 16 ? 10 : 0;

class Grid {
 public:
  // A small grid's codes take two bits where there are eight, so an entry folds into a short.
  explicit Grid(const Compact& form) : words_(form.grid) {
    if (!form.indices || form.index_bits > kShuffledBits) return;
    const int fold = form.indices == 2 ? 12 : 14;
    for (int entry = 0; entry < 1 << form.index_bits; ++entry)
      shorts_[entry] = words_[entry] | words_[entry] >> fold;
  }

  // Each half of a word has an index in its low bits. Writes two lines of codes, or one.
  template <int Bits, int Indices>
  SC_INLINE void look_up(HalfWords indices, Words* lines) const {
    if constexpr (Bits > kShuffledBits) {
      const Words both = bits_as<Words>(indices & uint16_t{(1 << Bits) - 1});
      const Words low = gather(words_, both & 0xffff), high = gather(words_, both >> 16);
      lines[0] = Indices == 2 ? low | high << 4 : low;
      if (Indices == 1) lines[1] = high;
    } else if constexpr (Indices == 2) {
      const Words x = bits_as<Words>(pick<Bits>(shorts_, indices));
      lines[0] = mix<0x0f0f0000>(x << 12, mix<0x0000f0f0>(x >> 12, x));
    } else {
      const Words x = bits_as<Words>(pick<Bits>(shorts_, indices));
      lines[0] = mix<0xffff0000>(x << 14, x) & 0x33333333;
      lines[1] = mix<0xffff0000>(x >> 2, x >> 16) & 0x33333333;
    }
  }

 private:
  template <uint32_t FromFirst>
  static SC_INLINE Words mix(Words first, Words second) {
    return (first & FromFirst) | (second & ~FromFirst);
  }

  template <int Bits>
  static SC_INLINE HalfWords pick(const uint16_t* table, HalfWords indices) {
    constexpr uint16_t kHalf = 1 << (Bits - 1);
    if constexpr (Bits == 7) {
      return pick_shorts(table, indices);
    } else {
      const HalfWords low = pick<Bits - 1>(table, indices);
      const HalfWords high = pick<Bits - 1>(table + kHalf, indices);
      return choose_by_bit<kHalf>(indices, low, high);
    }
  }

  const uint32_t* words_;
  alignas(kCacheLine) uint16_t shorts_[1 << kShuffledBits];
};
