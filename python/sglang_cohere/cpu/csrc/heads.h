// What happens to queries and keys before attention: the per-head norm, then rotary.
#pragma once

#include "norm.h"
#include "scratch.h"
#include "team.h"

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

inline Status prepare_heads(const Preparation& job, Team& team) {
  constexpr int64_t kTokensWorthThreads = 8;
  const int64_t tokens = job.parts[0].values.rows, pairs = job.head_dim / 2;
  const bool rotates = job.table.data;
  if (rotates && !all_below(job.positions, job.axes ? 3 * tokens : tokens, job.table.rows))
    return kIndexOutOfRange;
  const Scratch scratch(0, job.head_dim, team.size());

  auto prepare = [&](int64_t token) {
    float* angles =
        rotates && !job.axes ? row_of<float>(job.table, job.positions[token]) : scratch.mine();
    for (int64_t i = 0; rotates && job.axes && i < pairs; ++i) {
      const float* row = row_of<float>(job.table, job.positions[3 * token + job.axes[i]]);
      angles[i] = row[i], angles[pairs + i] = row[pairs + i];
    }
    for (const Heads* part = job.parts; part < job.parts + job.part_count; ++part)
      for (int64_t head = 0; head < part->values.columns / job.head_dim; ++head) {
        float* values = row_of<float>(part->values, token) + head * job.head_dim;
        if (part->norm.weight.data) normalise(values, part->norm, head);
        if (rotates) (job.axes ? rotate<true> : rotate<false>)(values, angles, pairs);
      }
  };
  team.share(tokens, prepare, tokens >= kTokensWorthThreads);
  return kOk;
}
