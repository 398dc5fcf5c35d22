// The scales and offsets of coded weights. Each is one stored value or the product of two, so a
// checkpoint's two-level scales and zero points keep their size and their values.
//
//   values[panel / 4][input >> shift][4 panels x 16 outputs]
#pragma once

#include "tile.h"

constexpr int64_t kMinGroup = 16, kMaxGroup = 128;
// The most inputs whose factors are widened at once.
constexpr int64_t kStretch = 256;
// Sections are padded to this many panels, so that every tile is whole.
constexpr int64_t kSectionPanels = 4;
constexpr int64_t kFactorWidth = kSectionPanels * kPanelWidth;

template <bool IsOdd>
struct Nibbles {
  uint8_t both;
};

template <class T>
constexpr int kIsNibbles = std::is_same_v<T, Nibbles<false>> || std::is_same_v<T, Nibbles<true>>;

template <class T>
SC_INLINE Floats load_factor(const T* values, int64_t) {
  return load(values);
}

template <bool IsOdd>
SC_INLINE Floats load_factor(const Nibbles<IsOdd>* values, int64_t group) {
  const Ints nibbles = bytes_as_ints(bytes_at(values)) >> int(group % 2 * 4) & 15;
  return __builtin_convertvector(IsOdd ? nibbles + nibbles + 1 : nibbles, Floats);
}

template <class T>
SC_INLINE T* factor_at(const Factor& factor, uint64_t panel, int64_t input) {
  const int64_t place = input >> (factor.shift + kIsNibbles<T>);
  return row_of<T>(factor.values, panel / kSectionPanels) + place * kFactorWidth +
         panel % kSectionPanels * kPanelWidth;
}

// A first factor may also be a byte or a nibble wide.
template <class Body>
SC_INLINE void with_factor_element(Dtype dtype, Body body) {
  if (dtype == kInt8) return body(int8_t{});
  if (dtype == kE4m3) return body(E4m3{});
  if (dtype == kNibble) return body(Nibbles<false>{});
  if (dtype == kOddNibble) return body(Nibbles<true>{});
  with_element(dtype, body);
}

// The same place in a later group. Fetched little by little, so that weights keep arriving.
template <int Vectors, class T>
SC_INLINE void fetch_later(const T* values) {
  constexpr int64_t kAheadBytes = 1024;
  constexpr int kLines = ceil_div(Vectors * kLanes * sizeof(T), kCacheLine);
  fetch<kLines>(reinterpret_cast<const char*>(values) + kAheadBytes, kCacheLine);
}

// Writes `Vectors` vectors for each of `groups` groups, from `input` on, within one stretch.
template <int Vectors>
__attribute__((noinline)) void widen_factors(const Factor (&factors)[2], int64_t panel,
                                             int64_t input, int64_t group, int64_t groups,
                                             Floats* __restrict out) {
  const Factor fine = factors[0], coarse = factors[1];
  Floats times[Vectors];
  auto load_coarse = [&]() __attribute__((always_inline)) {
    with_element(coarse.values.dtype, [&](auto element) __attribute__((always_inline)) {
      const auto* values = factor_at<decltype(element)>(coarse, panel, input);
      fetch_later<Vectors>(values);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) times[v] = load(values + v * kLanes);
    });
  };
  with_factor_element(fine.values.dtype, [&](auto element) __attribute__((always_inline)) {
    auto each_group = [&](bool has_coarse, bool varies) __attribute__((always_inline)) {
      if (has_coarse && !varies) load_coarse();
      // Nibbles that follow the groups one to one need no arithmetic on addresses.
      if constexpr (kIsNibbles<decltype(element)>)
        if (has_coarse && !varies && group == 1 << fine.shift && groups % 2 == 0) {
          const auto* values = factor_at<decltype(element)>(fine, panel, input);
          for (; groups > 0; groups -= 2, values += kFactorWidth, out += 2 * Vectors) {
            fetch_later<Vectors>(values);
#pragma GCC unroll 16
            for (int i = 0; i < 2 * Vectors; ++i)
              out[i] = load_factor(values + i % Vectors * kLanes, i / Vectors) * times[i % Vectors];
          }
          return;
        }
      for (; groups > 0; --groups, input += group, out += Vectors) {
        const auto* values = factor_at<decltype(element)>(fine, panel, input);
        fetch_later<Vectors>(values);
        if (varies) load_coarse();
#pragma GCC unroll 16
        for (int v = 0; v < Vectors; ++v) {
          const Floats value = load_factor(values + v * kLanes, input >> fine.shift);
          out[v] = has_coarse ? value * times[v] : value;
        }
      }
    };
    if (!coarse.values.data) return each_group(false, false);
    if (int64_t{1} << coarse.shift < kStretch) return each_group(true, true);
    each_group(true, false);
  });
}

inline float factor_of(const Factor (&factors)[2], int64_t output, int64_t input) {
  Floats values[kPanelVectors] = {};
  if (factors[0].values.data)
    widen_factors<kPanelVectors>(factors, output / kPanelWidth, input, 0, 1, values);
  return values[output % kPanelWidth / kLanes][output % kLanes];
}
