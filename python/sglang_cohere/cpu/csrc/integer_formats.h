// Integer weight formats. A weight is `(level + lift) * scale + offset`, with a scale and an
// optional offset for each output and group of inputs. A level is `code - kZero`, or the code's
// entry in a table. Every instruction set reads one layout, of lines of [16 outputs][4 bytes]:
//
//   8 bits   a step is one line, with four inputs
//   4 bits   one line, with eight      5 bits   five lines, with 32      6 bits   three, with 16
//
// The low bits of each line's bytes hold four inputs. The bits above them, taken line by line
// from the lowest, hold the step's remaining inputs.
//
// Inputs are rounded to -127..127, with a scale for each run. A run's sums are exact. They begin at
// `start`, which cancels the codes' zero.
#pragma once

#include <numeric>

#include "factors.h"

// The largest magnitude in a run of inputs, and the step of their codes. The step is NaN if an
// input is not finite.
SC_INLINE std::pair<float, float> rounding_of(const float* values, int64_t length) {
  // As whole numbers, magnitudes keep their order, and infinity and NaN are the largest.
  Ints peaks = bits_as<Ints>(splat(1e-30f));  // The floor keeps the inverse finite.
  for (int64_t i = 0; i < length; i += kLanes)
    peaks = max(peaks, bits_as<Ints>(abs(load(values + i))));
  const float peak = bits_as<float>(max_lane(peaks));
  return {peak, peak < INFINITY ? peak / 127 : NAN};
}

// `unpack` is `Crowded` where the sums leave no register for a mask.
struct IntegerFormat {
  using Operand = int8_t;
  using Weights = Words;
  static constexpr int kStepBytes = kCacheLine, kCellBytes = 4;
  static constexpr bool kHasTable = false;

  // Which input an operand holds.
  static constexpr int64_t input_of(int64_t operand) { return operand; }
  static SC_INLINE Ints total(Words sums) { return bits_as<Ints>(sums); }
#ifdef SC_HAS_BYTE_DOT
  static SC_INLINE Words accumulate(Words x, Words weights, Words sums) {
    return dot_bytes(x, weights, sums);
  }
#endif
};

template <class Format>
constexpr bool kIsInteger = std::is_base_of_v<IntegerFormat, Format>;

// In `start`, `front` sums the first two inputs of every four and `back` the other two.
struct Int8Format : IntegerFormat {
  static constexpr int kBits = 8, kZero = 128, kStepInputs = 4, kMaxRun = 128;

#ifdef SC_HAS_BYTE_DOT
  static constexpr int kParts = 1;

  static uint32_t start(int front, int back) {
    return kSignedWeights ? 0 : -kZero * (front + back);
  }
  template <bool>
  static SC_INLINE Words unpack(const Packed&, const char* weights, int) {
    return read<Words>(weights) ^ (kSignedWeights ? 0x80808080 : 0);
  }
#else
  // The product of byte pairs would saturate. That of 16-bit pairs cannot, and costs no more
  // instructions than the usual detour through signs.
  using Operand = int16_t;
  static constexpr int kParts = 2;

  static constexpr int64_t input_of(int64_t operand) {
    return (operand & ~3) | (operand & 1) << 1 | (operand & 2) >> 1;
  }
  static uint32_t start(int front, int back) { return -kZero * (front + back); }
  template <bool Crowded>
  static SC_INLINE Words unpack(const Packed&, const char* weights, int part) {
    const Words bytes = read<Words>(weights);
    if (part == 1) return bits_as<Words>(bits_as<HalfWords>(bytes) >> 8);
    return Crowded ? masked<0x00ff00ff>(bytes) : bytes & 0x00ff00ff;
  }
  static SC_INLINE Words accumulate(Words x, Words weights, Words sums) {
    return add_short_pairs(weights, x, sums);
  }
#endif
};

template <int Bits>
struct NarrowCodes : IntegerFormat {
  static constexpr int kBits = Bits, kLines = Bits / std::gcd(Bits, 8), kParts = kLines * 8 / Bits;
  static constexpr int kStepInputs = 4 * kParts, kStepBytes = kLines * kCacheLine;

  // `Lines` is a vector, or one byte.
  template <class Lines>
  static SC_INLINE Lines codes(const char* weights, int part) {
    constexpr int kTopBits = 8 - Bits;
    auto field = [&](int line, int from, int to, int count) __attribute__((always_inline)) {
      const uint32_t mask = (((1 << count) - 1) << to) * 0x01010101u;
      return Lines(read<Lines>(weights + line * kCacheLine) >> (from - to) & mask);
    };
    if (part < kLines) return field(part, 0, 0, Bits);
    const int first = (part - kLines) * Bits;
    Lines found = {};
#pragma GCC unroll 8
    for (int line = 0; line < kLines; ++line) {
      const int begin = std::max(first, line * kTopBits);
      const int end = std::min(first + Bits, (line + 1) * kTopBits);
      if (begin < end)
        found |= field(line, Bits + begin - line * kTopBits, begin - first, end - begin);
    }
    return found;
  }

  // The inverse of `codes`, into lines that began as zeros.
  static SC_INLINE void put_codes(Words codes, int part, Words (&lines)[kLines]) {
    constexpr int kTopBits = 8 - Bits;
    const int first = (part - kLines) * Bits;
#pragma GCC unroll 8
    for (int line = 0; line < kLines; ++line) {
      const int begin = std::max(first, line * kTopBits);
      const int end = std::min(first + Bits, (line + 1) * kTopBits);
      if (part == line) lines[line] |= codes;
      if (begin < end)
        lines[line] |= (codes >> (begin - first) & ((1 << (end - begin)) - 1) * 0x01010101u)
                       << (Bits + begin - line * kTopBits);
    }
  }

  template <bool Crowded>
  static SC_INLINE Words unpack(const Packed&, const char* weights, int part) {
    if constexpr (Crowded && Bits == 4) return masked<0x0f0f0f0f>(read<Words>(weights) >> 4 * part);
    return codes<Words>(weights, part);
  }
};

// Levels lie in -Zero..Zero - 1.
template <int Bits, int Zero = 1 << (Bits - 1)>
struct NarrowFormat : NarrowCodes<Bits> {
  // Without a byte dot product, each half of a lane sums half of a run in 16 bits.
  static constexpr int kZero = Zero, kMaxRun = 512 / Zero;

#ifdef SC_HAS_BYTE_DOT
  static uint32_t start(int front, int back) { return -kZero * (front + back); }
#else
  static uint32_t start(int front, int back) {
    return uint16_t(-kZero * front) | uint32_t(-kZero * back) << 16;
  }
  static SC_INLINE Words accumulate(Words x, Words weights, Words sums) {
    return add_byte_pairs(weights, x, sums);
  }
  static SC_INLINE void accumulate(const Words (&x)[2], Words weights, Words& a, Words& b) {
    add_byte_pairs(weights, x, a, b);
  }
  static SC_INLINE Ints total(Words sums) { return bits_as<Ints>(add_halves(sums)); }
#endif
};

using Int4Format = NarrowFormat<4>;

// A table of small whole numbers, such as twice those of FP4.
struct TableFormat : NarrowFormat<4, 16> {
  static constexpr bool kHasTable = true;

  template <bool Crowded>
  static SC_INLINE Words unpack(const Packed& matrix, const char* weights, int part) {
    const Words codes = NarrowCodes::unpack<Crowded>(matrix, weights, part);
    return look_up(read<Words>(matrix.digits[0]), codes);
  }
};

// A table of 7-bit entries, whose sums of two products just fit 16 bits.
struct ByteTableFormat : NarrowCodes<4> {
  static constexpr int kZero = 64, kMaxRun = 32;
  static constexpr bool kHasTable = true;

  static uint32_t start(int front, int back) { return -kZero * (front + back); }
  template <bool Crowded>
  static SC_INLINE Words unpack(const Packed& matrix, const char* weights, int part) {
    return TableFormat::unpack<Crowded>(matrix, weights, part);
  }
#ifndef SC_HAS_BYTE_DOT
  static SC_INLINE Words accumulate(Words x, Words weights, Words sums) {
    return add_scaled_pairs(weights, x, Words{} + 0x00010001, sums);
  }
  static SC_INLINE void accumulate(const Words (&x)[2], Words weights, Words& a, Words& b) {
    a = accumulate(x[0], weights, a);
    b = accumulate(x[1], weights, b);
  }
#endif
};

template <class Format>
constexpr bool kMayBeCompact =
    std::is_same_v<Format, Int4Format> || std::is_same_v<Format, TableFormat> ||
    std::is_same_v<Format, ByteTableFormat>;

// A table of 14-bit entries, as two digits. Wider digits would saturate a sum of two products.
struct FineTableFormat : NarrowCodes<4> {
  static constexpr int kZero = 8192, kMaxRun = 64;
  static constexpr bool kHasTable = true;
  struct Weights {
    Words low, high;
  };

  static uint32_t start(int front, int back) { return -kZero * (front + back); }
  template <bool Crowded>
  static SC_INLINE Weights unpack(const Packed& matrix, const char* weights, int part) {
    const Words codes = NarrowCodes::unpack<Crowded>(matrix, weights, part);
    return {look_up(read<Words>(matrix.digits[0]), codes),
            look_up(read<Words>(matrix.digits[1]), codes)};
  }
  static SC_INLINE Words accumulate(Words x, const Weights& weights, Words sums) {
#ifdef SC_HAS_BYTE_DOT
    return dot_bytes(x, weights.low, sums) + (dot_bytes(x, weights.high, Words{}) << 7);
#else
    sums = add_scaled_pairs(weights.low, x, Words{} + 0x00010001, sums);
    return add_scaled_pairs(weights.high, x, Words{} + 0x00800080, sums);
#endif
  }
  static SC_INLINE void accumulate(const Words (&x)[2], const Weights& weights, Words& a,
                                   Words& b) {
    a = accumulate(x[0], weights, a);
    b = accumulate(x[1], weights, b);
  }
};
