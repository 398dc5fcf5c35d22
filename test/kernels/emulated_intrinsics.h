// The x86 intrinsics through SIMDe, for instruction sets that the test machine lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
// Inlined into every unrolled tile, the emulation would take minutes to compile.
#define SIMDE_NO_INLINE
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#if SC_LANES == 16
#define WIDE(name) simde_mm512_##name
using Integers = simde__m512i;
#else
#define WIDE(name) simde_mm256_##name
using Integers = simde__m256i;
#endif

// The instructions that isa/x86.h writes as assembly.
inline Words add_short_pairs(Words a, Words b, Words sums) {
  return sums + bits_as<Words>(WIDE(madd_epi16)(bits_as<Integers>(a), bits_as<Integers>(b)));
}

inline Words add_byte_pairs(Words a, Words b, Words sums) {
  const Integers pairs = WIDE(maddubs_epi16)(bits_as<Integers>(a), bits_as<Integers>(b));
  return bits_as<Words>(bits_as<HalfWords>(sums) + bits_as<HalfWords>(pairs));
}

inline void add_byte_pairs(Words a, const Words (&b)[2], Words& first, Words& second) {
  first = add_byte_pairs(a, b[0], first);
  second = add_byte_pairs(a, b[1], second);
}

inline Words add_scaled_pairs(Words a, Words b, Words factors, Words sums) {
  return add_short_pairs(add_byte_pairs(a, b, Words{}), factors, sums);
}

inline Words look_up(Words table, Words indices) {
  return bits_as<Words>(WIDE(shuffle_epi8)(bits_as<Integers>(table), bits_as<Integers>(indices)));
}

inline Shorts bytes_as_shorts(Bytes bytes) { return __builtin_convertvector(bytes, Shorts); }
inline Ints bytes_as_ints(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }

inline void finish_here(Floats&, Floats&) {}

inline Words add_halves(Words halves, Words factors = Words{} + 0x10001) {
  return add_short_pairs(halves, factors, Words{});
}

// The same operation in its other encoding.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// SIMDe lacks the rest, so they follow Intel's description.
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm256_cvtps_ph
#define _mm512_cvtepu16_epi32(values) __builtin_convertvector(bits_as<Shorts>(values), Words)
#define _mm512_cvtph_ps(values) __builtin_convertvector(bits_as<Halves>(values), Floats)
#define _mm512_cvtps_ph(values, rounding) __builtin_convertvector(bits_as<Floats>(values), Halves)
#define _mm256_cvtps_ph _mm512_cvtps_ph
#define _mm512_dpbf16_ps emulated_dot_pairs
#define __m512bh Words

using Halves = _Float16 __attribute__((vector_size(2 * kLanes)));

template <class Sum>
inline Floats emulated_dot_pairs(Sum sum, Words a, Words b) {
  const Floats odd = bits_as<Floats>(a & 0xffff0000) * bits_as<Floats>(b & 0xffff0000);
  return bits_as<Floats>(sum) + odd + bits_as<Floats>(a << 16) * bits_as<Floats>(b << 16);
}
