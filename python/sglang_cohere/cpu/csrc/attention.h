// Paged attention: stores the new keys and values, then gives each request to a kernel.
#pragma once

#include "attention_decode.h"
#include "attention_prefill.h"

// A key is masked out, but a value only gets a weight of zero, so a value that the cache cannot
// hold would spoil the tokens before it. Its key is made NaN in its place.
template <class Cache>
void store_head(const Paged<Cache>& batch, int64_t token, int64_t kv_head) {
  // From here on, float16 rounds to infinity.
  constexpr float kLimit = std::is_same_v<Cache, Half> ? 65520.f : INFINITY;
  const int64_t dim = batch.head_dim, column = kv_head * dim;
  float keys[kMaxHeadDim], values[kMaxHeadDim];
  read_row(batch.new_keys, token, column, dim, keys);
  read_row(batch.new_values, token, column, dim, values);
  const float key_scale = batch.key_scale, value_scale = batch.value_scale;
  Floats misfits = {};
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Floats key = load(keys + i, dim - i) / key_scale;
    const Floats value = load(values + i, dim - i) / value_scale;
    const auto fits = (abs(key) < kLimit) & (abs(value) < kLimit);
    store(keys + i, fits ? key : Floats{});
    store(values + i, fits ? value : Floats{});
    misfits = fits ? misfits : splat(1);
  }
  const bool is_broken = max_lane(misfits) > 0;
  Cache* key = row_of<Cache>(batch.key_cache, batch.new_slots[token]) + column;
  Cache* value = row_of<Cache>(batch.value_cache, batch.new_slots[token]) + column;
  if constexpr (kIsScaled<Cache>) {
    store_scaled(keys, dim, is_broken, key);
    store_scaled(values, dim, false, value);
  } else {
    if (is_broken) keys[0] = NAN;
    convert(keys, key, dim);
    convert(values, value, dim);
  }
}

template <class Cache>
Status attend_in(const Attention& attention, Team& team) {
  constexpr int64_t kTokensWorthThreads = 8;
  const Paged<Cache> batch(attention);
  const Request *begin = batch.requests, *end = begin + batch.request_count;
  const int64_t capacity = batch.key_cache.rows, tokens = batch.new_keys.rows;
  if (batch.query_count != batch.queries.rows || batch.new_slot_count != tokens) return kWrongSize;
  if (batch.lowest_slot < 0 || batch.highest_slot >= capacity) return kIndexOutOfRange;
  auto store_token = [&](int64_t token) {
    for (int64_t kv_head = 0; kv_head < batch.kv_heads; ++kv_head)
      store_head(batch, token, kv_head);
  };
  team.share(tokens, store_token, tokens >= kTokensWorthThreads);

  DecodeAttention<Cache> decode(batch);
  PrefillAttention<Cache> prefill(batch);
  for (const Request* request = begin; request < end; ++request) {
    // With fewer rows, most lanes of the prefill kernel's tile would idle.
    const bool is_short = request->queries == 1 || request->queries * batch.group < kPanelWidth;
    if (batch.rounding == kAsDecode || (batch.rounding == kAsFastest && is_short)) {
      decode.add(*request);
    } else {
      prefill.add(*request);
    }
  }
  decode.run(team);
  prefill.run(team);
  return kOk;
}

inline Status attend(const Attention& attention, Team& team) {
  if (attention.key_cache.dtype == kInt8) return attend_in<int8_t>(attention, team);
  if (attention.key_cache.dtype == kE4m3) return attend_in<E4m3>(attention, team);
  if (attention.key_cache.dtype == kE5m2) return attend_in<E5m2>(attention, team);
  return with_element(attention.key_cache.dtype,
                      [&](auto cache) { return attend_in<decltype(cache)>(attention, team); });
}
