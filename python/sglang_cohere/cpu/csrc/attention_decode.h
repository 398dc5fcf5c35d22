// Attention for lone queries and drafts. Reading the cache is the cost, so a task takes a span of
// keys for all heads, and the spans of a query are merged afterwards. With fewer spans than
// threads, the heads are parted too.
#pragma once

#include <array>
#include <vector>

#include "paged.h"
#include "scratch.h"

template <class Cache>
class DecodeAttention {
 public:
  explicit DecodeAttention(const Paged<Cache>& batch)
      : batch_(batch), width_(round_up(batch.head_dim, kUnit)), partial_floats_(width_ + kLanes) {}

  // A request's queries take turns at the same keys, while those are in the CPU's caches.
  void add(const Request& request) {
    const int64_t begin = spans_.size();
    for (int64_t query = 0; query < request.queries; ++query) {
      const int64_t end = batch_.last_key(request, query) + 1;
      const int64_t number = first_spans_.size(), row = request.first_query + query;
      first_spans_.push_back(spans_.size());
      for (int64_t key = batch_.first_key(request, query); key < end; key += kSpanKeys) {
        order_.push_back(spans_.size());
        spans_.push_back({&request, number, row, key, std::min(kSpanKeys, end - key)});
      }
    }
    std::sort(order_.begin() + begin, order_.end(),
              [&](int64_t a, int64_t b) { return spans_[a].first_key < spans_[b].first_key; });
  }

  void run(Team& team) {
    if (spans_.empty()) return;
    const int64_t spans = spans_.size(), queries = first_spans_.size(), heads = batch_.heads;
    first_spans_.push_back(spans);
    const int64_t staged_floats = queries * heads * kQueryStride;
    const Scratch scratch(staged_floats + spans * heads * partial_floats_, heads * kSpanKeys,
                          team.size());
    staged_ = scratch.shared();
    partials_ = staged_ + staged_floats;
    const int64_t kv_heads = batch_.kv_heads;
    const int64_t worthwhile = ceil_div(spans_[0].keys * batch_.queries.columns, kTaskProducts);
    const int64_t parts = std::min({kv_heads, ceil_div(team.size(), spans), worthwhile});
    team.share(queries, [&](int64_t query) {
      for (int64_t head = 0; head < heads; ++head) stage(query, head);
    });
    team.share(spans * parts, [&](int64_t task) {
      const int64_t part = task % parts;
      attend(order_[task / parts], {part * kv_heads / parts, (part + 1) * kv_heads / parts},
             scratch.mine());
    });
    team.share(queries * heads, [&](int64_t task) {
      merge(first_spans_[task / heads], first_spans_[task / heads + 1], task % heads);
    });
  }

 private:
  // The span is fixed, so that a result does not depend on the batch or the thread count.
  static constexpr int64_t kSpanKeys = 256;
  // About as many multiplications as take the time of handing out a task.
  static constexpr int64_t kTaskProducts = 32768;
  // Query heads that share each loaded key or value vector. AVX-512 has registers for eight.
  static constexpr int kHeadsAtOnce = kLanes == 16 ? 8 : 4;
  static constexpr int64_t kKeysAhead = 16;
  using Upcoming = std::array<const Cache*, kLanes>;
  // The dimensions that are loaded together.
  static constexpr int64_t kUnit = 2 * kLanes;
  // A constant, so that a tile reaches all its heads through one pointer. The extra unit spreads
  // them over the cache's sets.
  static constexpr int64_t kQueryStride = kMaxHeadDim + kUnit;

  struct Span {
    const Request* request;
    int64_t query, row, first_key, keys;
  };

  struct KvHeads {
    int64_t first, end;
  };

  float* staged(int64_t query, int64_t head) const {
    return staged_ + (query * batch_.heads + head) * kQueryStride;
  }

  void stage(int64_t query, int64_t head) const {
    const int64_t row = spans_[first_spans_[query]].row, width = width_;
    float values[kMaxHeadDim];
    read_row(batch_.queries, row, head * batch_.head_dim, batch_.head_dim, values);
    std::fill(values + batch_.head_dim, values + width, 0.f);
    float* to = staged(query, head);
    for (int64_t i = 0; i < width; i += kUnit)
#pragma GCC unroll 32
      for (int64_t j = 0; j < kUnit; ++j) to[i + place_of(j)] = values[i + j];
  }

  // A head's weighted values, then its largest score and the sum of its weights.
  float* partial(int64_t span, int64_t head) const {
    return partials_ + (span * batch_.heads + head) * partial_floats_;
  }

  // Calls `body(kv head, first head, constant head count)`.
  template <class Body>
  SC_INLINE void for_each_head_run(KvHeads mine, Body body) const {
    for (int64_t kv_head = mine.first; kv_head < mine.end; ++kv_head)
      for (int64_t member = 0; member < batch_.group; member += kHeadsAtOnce)
        with_constant<kHeadsAtOnce>(batch_.group - member, [&](auto count) {
          body(kv_head, kv_head * batch_.group + member, count);
        });
  }

  // Where a dimension lies among the floats that `load_unit` gives.
  static int64_t place_of(int64_t dimension) {
    if constexpr (!std::is_same_v<Cache, Bf16>) return dimension;
    return dimension / kUnit * kUnit + dimension % 2 * kLanes + dimension % kUnit / 2;
  }

  // bfloat16 values come as the even and the odd dimensions, which needs no shuffle.
  static SC_INLINE void load_unit(const Cache* from, int64_t count, Floats (&unit)[2]) {
    Cache padded[kUnit];
    if (count < kUnit) {
      std::fill(std::copy_n(from, count, padded), padded + kUnit, Cache{});
      from = padded;
    }
    if constexpr (std::is_same_v<Cache, Bf16>) {
      const Words pairs = read<Words>(from);
      unit[0] = bits_as<Floats>(pairs << 16), unit[1] = bits_as<Floats>(pairs & 0xffff0000);
    } else {
      unit[0] = load(from), unit[1] = load(from + kLanes);
    }
  }

  // Calls `body(first dimension, count)`, with a constant count for whole units.
  template <class Body>
  SC_INLINE void for_each_unit(Body body) const {
    const int64_t dim = batch_.head_dim, whole = dim / kUnit * kUnit;
    for (int64_t i = 0; i < whole; i += kUnit) body(i, kUnit);
    if (whole < dim) body(whole, dim - whole);
  }

  // One head's turn fetches its share of some later rows, in the order in which they lie in memory.
  Upcoming upcoming(const Cache* const* rows, KvHeads mine, int64_t kv_head) const {
    const int64_t count = mine.end - mine.first, done = (kv_head - mine.first) * kLanes;
    int64_t row = kKeysAhead + done / count, head = mine.first + done % count;
    Upcoming heads;
    for (const Cache*& next : heads) {
      next = rows[row] + head * batch_.head_dim;
      if (++head == mine.end) head = mine.first, ++row;
    }
    return heads;
  }

  void attend(int64_t index, KvHeads mine, float* scores) const {
    const int64_t first_head = mine.first * batch_.group, end_head = mine.end * batch_.group;
    const Span& span = spans_[index];

    // The cache's rows in the order of their use, so that each step can fetch a later one's.
    const int64_t padded = round_up(span.keys, kLanes);
    const Cache* rows[2 * kSpanKeys + kKeysAhead];
    for (int64_t key = 0; key < padded; ++key) {
      const int64_t at = span.first_key + std::min(key, span.keys - 1);
      rows[key] = batch_.head_of(batch_.key_cache, *span.request, at, 0);
      rows[padded + key] = batch_.head_of(batch_.value_cache, *span.request, at, 0);
    }
    std::fill_n(rows + 2 * padded, kKeysAhead, rows[2 * padded - 1]);

    for (int64_t key = 0; key < span.keys; key += kLanes)
      for_each_head_run(mine, [&](int64_t kv_head, int64_t head, auto count) {
        score<count>(rows + key, upcoming(rows + key, mine, kv_head), kv_head * batch_.head_dim,
                     staged(span.query, head), scores + head * kSpanKeys + key);
      });
    for (int64_t head = first_head; head < end_head; ++head)
      weigh(scores + head * kSpanKeys, span.keys, partial(index, head));
    for (int64_t key = 0; key < span.keys; key += kLanes)
      for_each_head_run(mine, [&](int64_t kv_head, int64_t head, auto count) {
        mix<count>(rows + padded + key, upcoming(rows + padded + key, mine, kv_head),
                   std::min<int64_t>(kLanes, span.keys - key), kv_head * batch_.head_dim,
                   scores + head * kSpanKeys + key, partial(index, head));
      });
  }

  // Scores one vector's worth of keys, two at a time to hide the multiplier's latency.
  template <int Heads>
  __attribute__((noinline)) void score(const Cache* const* rows, const Upcoming& ahead,
                                       int64_t column, const float* queries, float* scores) const {
    Floats products[Heads][kLanes];
    for (int lane = 0; lane < kLanes; lane += 2) {
      const Cache* keys[] = {rows[lane] + column, rows[lane + 1] + column};

      Floats sums[Heads][2] = {};
      for_each_unit([&](int64_t i, int64_t count) __attribute__((always_inline)) {
        Floats units[2][2];
        for (int k = 0; k < 2; ++k) {
          __builtin_prefetch(ahead[lane + k] + i, 0, 2);
          __builtin_prefetch(rows[lane + k + 2] + column + i);
          load_unit(keys[k] + i, count, units[k]);
        }
#pragma GCC unroll 16
        for (int n = 0; n < 2 * Heads; ++n) {
          const int h = n % Heads, half = n / Heads;
          const float* from = queries + h * kQueryStride + i + half * kLanes;
          // Volatile, or the compiler loads the query again for each key.
          const Floats query = *reinterpret_cast<const volatile Floats*>(from);
          for (int k = 0; k < 2; ++k) sums[h][k] = multiply_add(query, units[k][half], sums[h][k]);
        }
      });
#pragma GCC unroll 8
      for (int h = 0; h < Heads; ++h)
        products[h][lane] = sums[h][0], products[h][lane + 1] = sums[h][1];
    }
    const Floats scales = scales_of(rows, column) * batch_.log2_scale;
    for (int h = 0; h < Heads; ++h) store(scores + h * kSpanKeys, sum_each(products[h]) * scales);
  }

  static SC_INLINE Floats scales_of(const Cache* const* rows, int64_t column) {
    if constexpr (kIsScaled<Cache>) {
      float scales[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) scales[lane] = scale_of(rows[lane] + column);
      return load(scales);
    }
    return splat(1);
  }

  // Turns scores into weights, and starts the head's partial result.
  void weigh(float* scores, int64_t keys, float* partial) const {
    std::fill(scores + keys, scores + round_up(keys, kLanes), -INFINITY);
    Floats peaks = splat(kNoScore), totals = {};
    for (int64_t key = 0; key < keys; key += kLanes) peaks = max(peaks, load(scores + key));
    const float peak = max_lane(peaks);
    for (int64_t key = 0; key < keys; key += kLanes) {
      const Floats weights = exp2_negative(load(scores + key) - peak);
      store(scores + key, weights);
      totals += weights;
    }
    std::fill_n(partial, width_, 0.f);
    partial[width_] = peak;
    partial[width_ + 1] = sum_lanes(totals);
  }

  template <int Heads>
  __attribute__((noinline)) void mix(const Cache* const* rows, const Upcoming& ahead, int64_t keys,
                                     int64_t column, float* weights, float* partials) const {
    const int64_t stride = partial_floats_;
    if constexpr (kIsScaled<Cache>) {
      const Floats scales = scales_of(rows, column);
      for (int h = 0; h < Heads; ++h)
        store(weights + h * kSpanKeys, load(weights + h * kSpanKeys) * scales);
    }
    for_each_unit([&](int64_t i, int64_t count) __attribute__((always_inline)) {
      Floats sums[Heads][2];
#pragma GCC unroll 16
      for (int n = 0; n < 2 * Heads; ++n)
        sums[n / 2][n % 2] = load(partials + n / 2 * stride + i + n % 2 * kLanes);
      for (int64_t key = 0; key < keys; ++key) {
        __builtin_prefetch(ahead[key] + i, 0, 2);
        Floats unit[2];
        load_unit(rows[key] + column + i, count, unit);
#pragma GCC unroll 16
        for (int n = 0; n < 2 * Heads; ++n)
          sums[n / 2][n % 2] = multiply_add(splat(weights[n / 2 * kSpanKeys + key]), unit[n % 2],
                                            sums[n / 2][n % 2]);
      }
#pragma GCC unroll 16
      for (int n = 0; n < 2 * Heads; ++n)
        store(partials + n / 2 * stride + i + n % 2 * kLanes, sums[n / 2][n % 2]);
    });
  }

  void merge(int64_t first, int64_t end, int64_t head) const {
    float peak = kNoScore, total = 0;
    for (int64_t span = first; span < end; ++span)
      peak = std::max(peak, partial(span, head)[width_]);
    float* merged = partial(first, head);
    for (int64_t span = first; span < end; ++span) {
      const float* part = partial(span, head);
      const float share = std::exp2(part[width_] - peak);
      total += share * part[width_ + 1];
      for (int64_t i = 0; i < width_; i += kLanes)
        store(merged + i, load(part + i) * share + (span > first ? load(merged + i) : Floats{}));
    }
    float values[kMaxHeadDim];
    const float share = batch_.value_scale / total;
    for (int64_t i = 0; i < batch_.head_dim; ++i) values[i] = merged[place_of(i)] * share;
    write_row(batch_.out, spans_[first].row, head * batch_.head_dim, batch_.head_dim, values);
  }

  const Paged<Cache>& batch_;
  const int64_t width_, partial_floats_;
  std::vector<Span> spans_;
  std::vector<int64_t> first_spans_, order_;
  float *staged_ = nullptr, *partials_ = nullptr;
};
