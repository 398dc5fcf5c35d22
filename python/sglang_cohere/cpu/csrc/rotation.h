// Activations have outlier channels, which would take up the whole range of a rounded group.
// A Hadamard transform H spreads them over the group. With input scales c and n inputs,
//
//   x . w = H(x c) . H(w / c) / n
#pragma once

#include "rows.h"

// The transform of `count` vectors, lane by lane.
SC_INLINE void hadamard_across(float* values, int64_t count, int64_t stride) {
  for (int64_t half = 1; half < count; half *= 2)
    for (int64_t first = 0; first < count; first += 2 * half)
      for (float* a = values + first * stride; a < values + (first + half) * stride; a += stride) {
        const Floats left = load(a), right = load(a + half * stride);
        store(a, left + right);
        store(a + half * stride, left - right);
      }
}

template <int Distance = 1>
SC_INLINE Floats hadamard_within(Floats x) {
  const Floats signs = (kLaneNumbers & Distance) != 0 ? splat(-1) : splat(1);
  x = multiply_add(x, signs, partners<Distance>(x, x, kEachLane));
  if constexpr (2 * Distance < kLanes) return hadamard_within<2 * Distance>(x);
  return x;
}

inline void hadamard(float* values, int64_t count, int64_t group) {
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, hadamard_within(load(values + i)));
  for (int64_t i = 0; i < count; i += group) hadamard_across(values + i, group / kLanes, kLanes);
}

inline void spread_outliers(const Packed& matrix, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= matrix.input_scales[i];
  hadamard(values, count, matrix.group);
}
