// The int8 KV cache. Each head of each token is a byte for every value, times a bfloat16 scale.
//
// The scale's 16 bits are the lowest bits of the head's first 16 bytes. Those values are rounded to
// the nearest code that ends in the right bit. So a head fills whole cache lines, in any KV pool.
#pragma once

#include "rows.h"

template <class Cache>
constexpr bool kIsScaled = std::is_same_v<Cache, int8_t>;
constexpr int kScaleBits = 16;

SC_INLINE float scale_of(const int8_t* head) {
  auto low_bits = [&](int first) {
    return uint32_t((read<uint64_t>(head + first) & 0x0101010101010101) * 0x0102040810204080 >> 56);
  };
  return bits_as<float>(low_bits(8) << 24 | low_bits(0) << 16);
}

// The values must be finite. A head that `is_broken` reads as NaN.
inline void store_scaled(const float* values, int64_t count, bool is_broken, int8_t* head) {
  float peak = 1e-30f;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, std::abs(values[i]));
  // Rounded up, and a code to spare for the scale's bit.
  const uint32_t bits = (bits_as<uint32_t>(peak / 126) + 0xffff) >> 16;
  const float inverse = 1 / bits_as<float>(bits << 16);
  const uint32_t stored = is_broken ? 0x7fc0 : bits;
  auto rounded = [](float x) {
    return bits_as<int32_t>(x + kRounder) - bits_as<int32_t>(kRounder);
  };
  for (int64_t i = kScaleBits; i < count; ++i) head[i] = rounded(values[i] * inverse);
  for (int i = 0; i < kScaleBits; ++i) {
    const int bit = stored >> i & 1;
    head[i] = 2 * rounded((values[i] * inverse - bit) / 2) + bit;
  }
}
