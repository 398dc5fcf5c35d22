// Multiplies as fast as this machine can: independent instructions, on registers alone.
#include "formats.h"
#include "integer_formats.h"

// Enough to hide the latency of every multiplier.
constexpr int kChains = 12;

// Hides a value from the compiler, which must then keep it in a register and compute with it.
template <class Vector>
SC_INLINE void pin(Vector& value) {
#ifdef __x86_64__
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

// Returns how many times `step` ran.
template <class Vector, class Step>
double repeat(int repeats, int threads, Step step) {
#pragma omp parallel num_threads(threads)
  {
    Vector a = {}, b = {}, sums[kChains] = {};
    for (int i = 0; i < repeats; ++i)
#pragma GCC unroll 16
      for (int chain = 0; chain < kChains; ++chain) {
        pin(a);
        pin(b);
        Vector sum = step(a, b, sums[chain]);
        pin(sum);
        sums[chain] = sum;
      }
  }
  return 1.0 * repeats * threads * kChains;
}

// Each returns the operations done. A product and its addition count as two.
extern "C" double multiply_floats(int repeats, int threads) {
  auto step = [](Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); };
  return 2 * kLanes * repeat<Floats>(repeats, threads, step);
}

extern "C" double multiply_bfloats(int repeats, int threads) {
  constexpr int kProducts = kLanes * 4 / sizeof(Bf16Format::Operand);
  auto step = [](Floats a, Floats b, Floats sum) { return Bf16Format::accumulate(a, b, sum); };
  return 2 * kProducts * repeat<Floats>(repeats, threads, step);
}

extern "C" double multiply_bytes(int repeats, int threads) {
#ifdef SC_HAS_BYTE_MATRIX
  return 2 * 8 * kLanes * repeat<Words>(repeats, threads, matrix_bytes);
#endif
  auto step = [](Words a, Words b, Words sum) {
#if defined(__AVX2__) && !defined(SC_HAS_BYTE_DOT)
    // The addition is left out, because some CPUs do it on a multiplier's port.
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return Int4Format::accumulate(a, b, sum);
#endif
  };
  return 2 * 4 * kLanes * repeat<Words>(repeats, threads, step);
}
