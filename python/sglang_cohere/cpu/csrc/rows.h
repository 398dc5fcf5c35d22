// Reading and writing rows of any dtype as float32.
#pragma once

#include "abi.h"
#include "vector.h"

struct Bf16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
struct E4m3 {
  uint8_t bits;
};
struct E5m2 {
  uint8_t bits;
};

SC_INLINE Floats load(const float* from) { return read<Floats>(from); }
SC_INLINE Floats load(const Half* from) { return widen_half(read<Shorts>(from)); }
SC_INLINE Floats load(const Bf16* from) {
  return bits_as<Floats>(widen_shorts(read<Shorts>(from)) << 16);
}

SC_INLINE const Bytes& bytes_at(const void* from) { return *static_cast<const Bytes*>(from); }
SC_INLINE Floats load(const int8_t* from) {
  return __builtin_convertvector(bytes_as_ints(bytes_at(from)), Floats);
}
SC_INLINE Floats load(const E5m2* from) { return widen_half(bytes_as_shorts(bytes_at(from)) << 8); }

// Read as a float16, subnormals included, an E4M3 value is this many times too small.
constexpr float kE4m3Shrink = 256;
SC_INLINE Floats load_shrunk(const E4m3* from) {
  return widen_half(bytes_as_shorts(bytes_at(from)) << 7 & 0xbf80);
}
// The one code above 448 is NaN.
SC_INLINE Floats load(const E4m3* from) {
  const Floats values = load_shrunk(from) * kE4m3Shrink;
  return abs(values) > 448.f ? splat(NAN) : values;
}

// Rounds to the nearest 8-bit float, and saturates at `most`.
template <int MantissaBits, int Bias>
SC_INLINE void store_fp8(void* to, Floats values, float most) {
  constexpr int kDropped = 23 - MantissaBits;
  // Adding this leaves a subnormal's rounded digits in the low bits.
  constexpr float kCarrier = 1 << (kDropped + 1 - Bias), kMinNormal = 2.f / (1 << Bias);
  const Floats size = abs(values) < most ? abs(values) : splat(most);
  const Words bits = bits_as<Words>(size) - ((127 - Bias) << 23);
  const Words normal = (bits + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
  const Words subnormal = bits_as<Words>(size + kCarrier) - bits_as<uint32_t>(kCarrier);
  const Words code = values == values ? size < kMinNormal ? subnormal : normal : Words{} + 0x7f;
  write(to, low_bytes(code | (bits_as<Words>(values) >> 24 & 0x80)));
}

SC_INLINE void store(E4m3* to, Floats values) { store_fp8<3, 7>(to, values, 448); }
SC_INLINE void store(E5m2* to, Floats values) { store_fp8<2, 15>(to, values, 57344); }
SC_INLINE void store(float* to, Floats values) { write(to, values); }
SC_INLINE void store(Half* to, Floats values) { write(to, narrow_half(values)); }
SC_INLINE void store(Bf16* to, Floats values) {
  write(to, __builtin_convertvector(round_to_bf16(values) >> 16, Shorts));
}

// Loads at most `left` elements; the other lanes are zero.
template <class T>
SC_INLINE Floats load(const T* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

// Stores at most `left` elements.
template <class T>
SC_INLINE void store(T* to, Floats values, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  std::memcpy(to, padded, left * sizeof(T));
}

template <class From, class To>
inline void convert(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
  }
}

template <class T>
SC_INLINE T* row_of(const Rows& rows, int64_t row) {
  return reinterpret_cast<T*>(rows.data) + row * rows.stride;
}

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
SC_INLINE auto with_element(Dtype dtype, Body body) {
  if (dtype == kBfloat16) return body(Bf16{});
  if (dtype == kFloat16) return body(Half{});
  return body(float{});
}

template <class To>
inline void read_row(const Rows& rows, int64_t row, int64_t column, int64_t count, To* to) {
  with_element(rows.dtype, [&](auto element) {
    convert(row_of<decltype(element)>(rows, row) + column, to, count);
  });
}

inline void write_row(const Rows& rows, int64_t row, int64_t column, int64_t count,
                      const float* from) {
  with_element(rows.dtype, [&](auto element) {
    convert(from, row_of<decltype(element)>(rows, row) + column, count);
  });
}

inline bool all_below(const int64_t* indices, int64_t count, int64_t limit) {
  bool inside = true;
  for (int64_t i = 0; i < count; ++i) inside &= indices[i] >= 0 && indices[i] < limit;
  return inside;
}
