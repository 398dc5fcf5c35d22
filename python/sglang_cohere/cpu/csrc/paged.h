// What both attention kernels know of a batch and of the paged cache.
#pragma once

#include "scaled_bytes.h"
#include "team.h"

constexpr int64_t kMaxHeadDim = 256;
// This is finite, so that a query which has seen no key yet never computes inf - inf.
constexpr float kNoScore = -1e30f;

template <class Cache>
struct Paged : Attention, Batch {
  explicit Paged(const Attention& attention)
      : Attention(attention),
        Batch(*attention.batch),
        heads(queries.columns / head_dim),
        kv_heads(key_cache.columns / head_dim),
        group(heads / kv_heads),
        log2_scale(scale * key_scale * kLog2E) {}

  // The index, among the request's keys, of a query's own key and of the first that it sees.
  static int64_t own_key(const Request& request, int64_t query) {
    return request.keys - request.queries + query;
  }
  int64_t first_key(const Request& request, int64_t query) const {
    return window < 0 ? 0 : std::max<int64_t>(0, own_key(request, query) - window);
  }

  int64_t last_key(const Request& request, int64_t query) const {
    return both_ways ? request.keys - 1 : own_key(request, query);
  }

  const Cache* head_of(const Rows& cache, const Request& request, int64_t key,
                       int64_t kv_head) const {
    return row_of<Cache>(cache, slots[request.first_slot + key]) + kv_head * head_dim;
  }

  // Slots lie anywhere in the cache, so the hardware cannot guess the next one.
  SC_INLINE void prefetch(const Cache* head) const {
    for (int64_t i = 0; i < head_dim; i += kCacheLine / sizeof(Cache))
      __builtin_prefetch(head + i, 0, 2);
  }

  const int64_t heads, kv_heads, group;
  const float log2_scale;
};
