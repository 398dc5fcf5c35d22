// What happens to queries and keys before attention: the per-head norm, then rotary.
#pragma once

#include "norm.h"
#include "scratch.h"

// `angles` is [cos | sin]. A pair's second value follows its first by one place, or by half a head.
template <bool IsSplit>
inline void rotate(float* __restrict head, const float* __restrict angles, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    float &first = head[IsSplit ? i : 2 * i], &second = head[IsSplit ? pairs + i : 2 * i + 1];
    const float a = first, b = second;
    first = a * angles[i] - b * angles[pairs + i];
    second = b * angles[i] + a * angles[pairs + i];
  }
}

// With `axes`, a token has three positions, and pair i is split and takes position `axes[i]`.
inline Status prepare_heads(const Heads* parts, int64_t part_count, int64_t head_dim,
                            const Rows* table, const int64_t* positions, const uint8_t* axes,
                            int threads) {
  constexpr int64_t kTokensWorthThreads = 8;
  const int64_t tokens = parts[0].values.rows, pairs = head_dim / 2;
  if (table && !all_below(positions, axes ? 3 * tokens : tokens, table->rows))
    return kIndexOutOfRange;
  const Scratch scratch(0, head_dim, threads);

#pragma omp parallel for num_threads(threads) if (tokens >= kTokensWorthThreads)
  for (int64_t token = 0; token < tokens; ++token) {
    float* angles = table && !axes ? row_of<float>(*table, positions[token]) : scratch.mine();
    for (int64_t i = 0; table && axes && i < pairs; ++i) {
      const float* row = row_of<float>(*table, positions[3 * token + axes[i]]);
      angles[i] = row[i], angles[pairs + i] = row[pairs + i];
    }
    for (const Heads* part = parts; part < parts + part_count; ++part)
      for (int64_t head = 0; head < part->values.columns / head_dim; ++head) {
        float* values = row_of<float>(part->values, token) + head * head_dim;
        if (part->norm.weight.data) normalise(values, part->norm, head);
        if (table) (axes ? rotate<true> : rotate<false>)(values, angles, pairs);
      }
  }
  return kOk;
}
