// Paged attention: stores the new keys and values, then gives each request to a kernel.
#pragma once

#include "attention_decode.h"
#include "attention_prefill.h"

inline bool any_infinite(const Half* values, int64_t count) {
  bool found = false;
  for (int64_t i = 0; i < count; ++i) found |= (values[i].bits & 0x7fff) == 0x7c00;
  return found;
}

// A key is masked out, but a value only gets a weight of zero, so a NaN value would spoil the
// tokens before it. Its key is made NaN in its place.
template <class Cache>
void store_token(const Paged<Cache>& batch, int64_t token, Cache* key, Cache* value) {
  const float key_scale = batch.key_scale, value_scale = batch.value_scale;
  auto lanes_of = [&](const Rows& from, int64_t i) {
    Floats lanes = {};
    with_element(from.dtype, [&](auto element) {
      lanes = load(row_of<decltype(element)>(from, token) + i, from.columns - i);
    });
    return lanes;
  };
  for (int64_t i = 0, left = batch.new_keys.columns; left > 0; i += kLanes, left -= kLanes) {
    const Floats values = lanes_of(batch.new_values, i) / value_scale;
    const auto is_finite = abs(values) < INFINITY;
    store(key + i, is_finite ? lanes_of(batch.new_keys, i) / key_scale : splat(NAN), left);
    store(value + i, is_finite ? values : Floats{}, left);
  }
}

template <class Cache>
Status store_new_tokens(const Paged<Cache>& batch, int threads) {
  constexpr int64_t kTokensWorthThreads = 32;
  const int64_t tokens = batch.new_keys.rows, columns = batch.key_cache.columns;
  bool overflow = false;
#pragma omp parallel for num_threads(threads) \
    reduction(| : overflow) if (tokens >= kTokensWorthThreads)
  for (int64_t token = 0; token < tokens; ++token) {
    Cache* key = row_of<Cache>(batch.key_cache, batch.new_slots[token]);
    Cache* value = row_of<Cache>(batch.value_cache, batch.new_slots[token]);
    store_token(batch, token, key, value);
    if constexpr (std::is_same_v<Cache, Half>)
      overflow |= any_infinite(key, columns) || any_infinite(value, columns);
  }
  return overflow ? kHalfOverflow : kOk;
}

template <class Cache>
Status attend(const Attention& attention, int threads) {
  const Paged<Cache> batch(attention);
  const Request *begin = batch.requests, *end = begin + batch.request_count;
  const int64_t capacity = batch.key_cache.rows;
  if (!all_below(batch.new_slots, batch.new_keys.rows, capacity)) return kIndexOutOfRange;
  for (const Request* request = begin; request < end; ++request)
    if (!all_below(batch.slots + request->first_slot, request->keys, capacity))
      return kIndexOutOfRange;
  if (const Status status = store_new_tokens<Cache>(batch, threads)) return status;

  DecodeAttention<Cache> decode(batch);
  PrefillAttention<Cache> prefill(batch);
  for (const Request* request = begin; request < end; ++request) {
    // With fewer rows, most lanes of the prefill kernel's tile would idle. But only that kernel
    // rounds in the same way whatever the batch.
    const bool is_short = request->queries == 1 || request->queries * batch.group < kPanelWidth;
    if (is_short && !batch.invariant) {
      decode.add(*request);
    } else {
      prefill.add(*request);
    }
  }
  decode.run(threads);
  prefill.run(threads);
  return kOk;
}
