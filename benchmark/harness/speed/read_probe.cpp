// Reads memory as fast as this machine can.
#include <cstdint>

constexpr int kLineWords = 8;

// One word brings in its whole line. Several streams and software prefetch keep more cache
// misses in flight than one plain loop.
static uint64_t read_streams(const uint64_t* data, int64_t lines, int streams, int ahead) {
  uint64_t seen = 0;
  for (int64_t line = 0; line < lines; ++line)
    for (int stream = 0; stream < streams; ++stream) {
      const uint64_t* at = data + (stream * lines + line) * kLineWords;
      if (ahead) __builtin_prefetch(at + ahead * kLineWords, 0, 2);
      seen ^= *at;
    }
  return seen;
}

extern "C" uint64_t read_all(const uint64_t* data, int64_t lines, int streams, int ahead,
                             int threads) {
  const int64_t length = lines / threads / streams;
  uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
  for (int thread = 0; thread < threads; ++thread)
    result ^= read_streams(data + thread * streams * length * kLineWords, length, streams, ahead);
  return result;
}
