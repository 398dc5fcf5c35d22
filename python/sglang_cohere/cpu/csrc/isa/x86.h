// What the x86 instruction sets share. Tests name a header that emulates it instead.
#pragma once

#ifdef SC_EMULATED_INTRINSICS
#include SC_EMULATED_INTRINSICS
#else
#include <immintrin.h>

// These are assembly because GCC reorders the intrinsics until it spills half of the sums.

// Adds to each 32-bit sum two products of signed 16-bit values.
SC_INLINE Words add_short_pairs(Words a, Words b, Words sums) {
  Words pairs;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(pairs)
               : "v"(a), "v"(b));
  return sums;
}

// Adds to each 16-bit sum two products of an unsigned and a signed byte.
SC_INLINE Words add_byte_pairs(Words unsigned_bytes, Words signed_bytes, Words sums) {
  Words pairs;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(sums), "=&v"(pairs)
               : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

// The same for two tokens. Two products and then two sums share the ports better than turns do.
SC_INLINE void add_byte_pairs(Words a, const Words (&b)[2], Words& first, Words& second) {
  Words pairs[2];
  asm volatile(
      "vpmaddubsw %5, %4, %2\n\tvpmaddubsw %6, %4, %3\n\tvpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
      : "+v"(first), "+v"(second), "=&v"(pairs[0]), "=&v"(pairs[1])
      : "v"(a), "v"(b[0]), "v"(b[1]));
}

// Adds to each 32-bit sum four such products, times the signed 16-bit `factors`.
SC_INLINE Words add_scaled_pairs(Words unsigned_bytes, Words signed_bytes, Words factors,
                                 Words sums) {
  Words pairs;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(pairs)
               : "v"(unsigned_bytes), "v"(signed_bytes), "vm"(factors));
  return sums;
}

// Each byte of `indices`, below 16, picks one of 16 bytes that repeat across `table`.
SC_INLINE Words look_up(Words table, Words indices) {
  Words found;
  asm("vpshufb %2, %1, %0" : "=v"(found) : "v"(table), "v"(indices));
  return found;
}

// GCC would move the bytes one by one.
#define SC_HAS_LOW_BYTES
SC_INLINE Bytes low_bytes(Words values) {
#if SC_LANES == 16
  return bits_as<Bytes>(_mm512_cvtepi32_epi8(bits_as<__m512i>(values)));
#else
  const __m256i fours = _mm256_shuffle_epi8(bits_as<__m256i>(values), _mm256_set1_epi32(0xc080400));
  return bits_as<Bytes>(_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))));
#endif
}

#define SC_HAS_GATHER
SC_INLINE Words gather(const uint32_t* table, Words indices) {
#if SC_LANES == 16
  return bits_as<Words>(_mm512_i32gather_epi32(bits_as<__m512i>(indices), table, 4));
#else
  return bits_as<Words>(
      _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), bits_as<__m256i>(indices), 4));
#endif
}

// Assembly keeps GCC from copying the table to the stack, and from moving every result twice.
#if SC_LANES == 16
#define SC_HAS_SHORT_PICK
SC_INLINE HalfWords pick_shorts(const uint16_t* table, HalfWords indices) {
  const auto* parts = reinterpret_cast<const HalfWords*>(table);
  const __mmask32 high = _mm512_test_epi16_mask(bits_as<__m512i>(indices), _mm512_set1_epi16(64));
  const __mmask32 low = _mm512_testn_epi16_mask(bits_as<__m512i>(indices), _mm512_set1_epi16(64));
  asm("vpermi2w %2, %1, %0%{%3%}" : "+v"(indices) : "v"(parts[0]), "m"(parts[1]), "Yk"(low));
  asm("vpermi2w %2, %1, %0%{%3%}" : "+v"(indices) : "v"(parts[2]), "m"(parts[3]), "Yk"(high));
  return indices;
}

template <uint16_t Bit>
SC_INLINE HalfWords choose_by_bit(HalfWords bits, HalfWords unset, HalfWords set) {
  const __mmask32 is_set = _mm512_test_epi16_mask(bits_as<__m512i>(bits), _mm512_set1_epi16(Bit));
  asm("vpblendmw %1, %0, %0%{%2%}" : "+v"(unset) : "v"(set), "Yk"(is_set));
  return unset;
}
#endif

// Both extend the sign.
SC_INLINE Shorts bytes_as_shorts(const Bytes& bytes) {
  Shorts shorts;
  asm("vpmovsxbw %1, %0" : "=v"(shorts) : "m"(bytes));
  return shorts;
}

SC_INLINE Ints bytes_as_ints(const Bytes& bytes) {
  Ints ints;
  asm("vpmovsxbd %1, %0" : "=v"(ints) : "m"(bytes));
  return ints;
}

// Makes the compiler have these in registers, and start no later load before.
SC_INLINE void finish_here(Floats& a, Floats& b) { asm volatile("" : "+v"(a), "+v"(b)::"memory"); }

// Adds each lane's two signed halves, each times that half of `factors`.
SC_INLINE Words add_halves(Words halves, Words factors = Words{} + 0x00010001) {
  Words sums;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(halves), "vm"(factors));
  return sums;
}
#endif
