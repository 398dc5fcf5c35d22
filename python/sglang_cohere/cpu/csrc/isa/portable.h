// Any CPU: the compiler lowers 128-bit vectors to SSE2, NEON or scalar code.
#pragma once

#define SC_LANES 4
#include "lanes.h"

constexpr int kSumRegisters = 12;
constexpr int kTileVectors = 4;

SC_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }
#define SC_MAY_ROUND_PRODUCTS
SC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
SC_INLINE Words widen_shorts(Shorts values) { return __builtin_convertvector(values, Words); }

// Scaling by 2^112 moves a float16 exponent to float32's bias, subnormals included.
SC_INLINE Floats widen_half(Shorts halves) {
  const Words bits = widen_shorts(halves);
  const Words magnitude = (bits & 0x7fff) << 13;
  const Words finite = bits_as<Words>(bits_as<Floats>(magnitude) * 0x1p112f);
  const Words value = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite;
  return bits_as<Floats>(value | (bits & 0x8000) << 16);
}

SC_INLINE Shorts narrow_half(Floats values) {
  const Words bits = bits_as<Words>(values);
  const Words magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's rounded digits in the low bits.
  const Words subnormal = bits_as<Words>(bits_as<Floats>(magnitude) + 0.5f) - 0x3f000000;
  Words half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x47800000 ? Words{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Shorts);
}

#define SC_HAS_BYTE_DOT
constexpr bool kSignedWeights = false;

// Adds to each lane the products of its four signed inputs and unsigned weights.
SC_INLINE Words dot_bytes(Words x, Words weights, Words sum) {
  // Every such product fits 16 bits.
  using SignedHalves = int16_t __attribute__((vector_size(4 * kLanes)));
  const HalfWords w = bits_as<HalfWords>(weights), inputs = bits_as<HalfWords>(x);
  auto add = [&](HalfWords factors, HalfWords in_high_bytes) {
    const SignedHalves values = bits_as<SignedHalves>(in_high_bytes) >> 8;
    const Words products = bits_as<Words>(factors * bits_as<HalfWords>(values));
    sum += bits_as<Words>((bits_as<Ints>(products << 16) >> 16) + (bits_as<Ints>(products) >> 16));
  };
  add(w & 0xff, inputs << 8);
  add(w >> 8, inputs);
  return sum;
}

SC_INLINE Shorts bytes_as_shorts(Bytes bytes) { return __builtin_convertvector(bytes, Shorts); }
SC_INLINE Ints bytes_as_ints(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }

inline Words look_up(Words table, Words indices) {
  uint8_t entries[16], found[16];
  write(entries, table), write(found, indices);
  for (uint8_t& index : found) index = entries[index];
  return read<Words>(found);
}
