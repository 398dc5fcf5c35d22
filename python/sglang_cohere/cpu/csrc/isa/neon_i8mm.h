// NEON with the product of byte matrices, which does the work of two dot products.
#pragma once

#include "neon_dot.h"

#define SC_HAS_BYTE_MATRIX

// Eight inputs of one token, then eight of another.
SC_INLINE Words two_tokens(const float* first, const float* second) {
  return vcombine_u32(read<uint32x2_t>(first), read<uint32x2_t>(second));
}

SC_INLINE Words matrix_bytes(Words x, Words weights, Words sums) {
  return bits_as<Words>(
      vmmlaq_s32(bits_as<int32x4_t>(sums), bits_as<int8x16_t>(x), bits_as<int8x16_t>(weights)));
}

// Adds the sums of two tokens and four outputs. `early` and `late` each have four inputs of every
// output. `left` has both tokens' first two outputs, and `right` their other two.
SC_INLINE void add_two_tokens(Words x, Words early, Words late, Words& left, Words& right) {
  left = matrix_bytes(x, vzip1q_u32(early, late), left);
  right = matrix_bytes(x, vzip2q_u32(early, late), right);
}

// Turns two tokens' sums into `left` and `right`, and back.
SC_INLINE void regroup_sums(Words& a, Words& b) {
  const auto first = bits_as<uint64x2_t>(a), second = bits_as<uint64x2_t>(b);
  a = bits_as<Words>(vzip1q_u64(first, second));
  b = bits_as<Words>(vzip2q_u64(first, second));
}
