// Vector arithmetic that every instruction set shares.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include SC_ISA_HEADER

constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// Calls `body` with `count`, from 1 to Max, as a compile-time constant.
template <int Max, class Body>
SC_INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

SC_INLINE Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }

template <class Vector>
SC_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

SC_INLINE Floats abs(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & 0x7fffffff); }

// Volatile keeps the mask in memory: AVX2 has no register to spare, and would spill a sum.
template <uint32_t Mask>
SC_INLINE Words masked(Words values) {
  if constexpr (kSumRegisters > 12) return values & Mask;
  static const volatile Words mask = Words{} + Mask;
  return values & mask;
}

#ifndef SC_HAS_LOW_BYTES
SC_INLINE Bytes low_bytes(Words values) { return __builtin_convertvector(values, Bytes); }
#endif

#ifndef SC_HAS_GATHER
SC_INLINE Words gather(const uint32_t* table, Words indices) {
  Words found;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[indices[lane]];
  return found;
}
#endif

#ifndef SC_HAS_SHORT_PICK
// Picks from 128 shorts, and ignores an index's higher bits.
inline HalfWords pick_shorts(const uint16_t* table, HalfWords indices) {
  for (int lane = 0; lane < 2 * kLanes; ++lane) indices[lane] = table[indices[lane] % 128];
  return indices;
}

template <uint16_t Bit>
SC_INLINE HalfWords choose_by_bit(HalfWords bits, HalfWords unset, HalfWords set) {
  return (bits & Bit) != 0 ? set : unset;
}
#endif

// Adding this rounds a small number to a whole one, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;

SC_INLINE Ints nearest(Floats x) {
  return bits_as<Ints>(x + kRounder) - bits_as<int32_t>(kRounder);
}

// Lane i of the result is lane i ^ Distance, of `b` where i has that bit and otherwise of `a`.
template <int Distance, class Vector, int... Lane>
SC_INLINE Vector partners(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((Lane ^ Distance) + (Lane & Distance ? kLanes : 0))...);
#else
  return __builtin_shuffle(a, b, Ints{((Lane ^ Distance) + (Lane & Distance ? kLanes : 0))...});
#endif
}

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;
constexpr Ints kLaneNumbers = lane_numbers(kEachLane);

// Lane i of the result is the sum of the lanes of `vectors[i]`.
template <int Count = kLanes>
SC_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    const Floats a = sum_each<kHalf>(vectors), b = sum_each<kHalf>(vectors + kHalf);
    const Ints from_b = (kLaneNumbers & kHalf) != 0;
    return (from_b ? b : a) + partners<kHalf>(a, b, kEachLane);
  }
}

template <int Distance = kLanes / 2>
SC_INLINE float sum_lanes(Floats values) {
  values += partners<Distance>(values, values, kEachLane);
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(values);
  return values[0];
}

template <int Distance = kLanes / 2, class Vector>
SC_INLINE auto max_lane(Vector values) {
  values = max(values, partners<Distance>(values, values, kEachLane));
  if constexpr (Distance > 1) {
    return max_lane<Distance / 2>(values);
  } else {
    return values[0];
  }
}

constexpr float kLog2E = 1.44269504088896341f;

// 2^x within 2e-7, for x <= 0. Exactly 0 below 2^-100, so that no subnormal slows a product.
SC_INLINE Floats exp2_negative(Floats x) {
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
  Floats power = splat(1.5403530e-4f);
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
    power = multiply_add(power, fraction, splat(term));
  const Floats value = bits_as<Floats>(bits_as<Words>(power) + (bits_as<Words>(shifted) << 23));
  return x < -100.f ? Floats{} : x == x ? value : x;
}

SC_INLINE Floats times_sigmoid(Floats x, Floats z) {
  const Floats decay = exp2_negative(-abs(z) * kLog2E);
  return (z < 0.f ? x * decay : x) / (1.f + decay);
}

SC_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// 1 + tanh(u) is 2 sigmoid(2u), and the first factor is 2 sqrt(2 / pi).
SC_INLINE Floats gelu(Floats x) {
  return times_sigmoid(x, 1.5957691216f * x * (1.f + 0.044715f * x * x));
}

// Rounds to the nearest bfloat16, which is left in the upper half of each word.
SC_INLINE Words round_to_bf16(Floats values) {
  const Words bits = bits_as<Words>(values);
  const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (values == values ? rounded : bits | 0x400000) & 0xffff0000;
}
