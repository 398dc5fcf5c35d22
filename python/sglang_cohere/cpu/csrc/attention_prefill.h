// Attention for runs of queries, as two products per block of keys with a running softmax.
//
// The queries of one KV head lie across the vector lanes, where a product has its outputs.
// So the softmax needs no sums across lanes, and keys and values need no transposing:
//
//   scores[key][query] = keys[key][d] x queries[d][query]
//   mixed[d][query]   += values[key][d] x weights[key][query]
#pragma once

#include <vector>

#include "paged.h"
#include "scratch.h"
#include "tile.h"

template <class Cache>
class PrefillAttention {
 public:
  explicit PrefillAttention(const Paged<Cache>& batch) : batch_(batch) {}

  void add(const Request& request) {
    const int64_t run = std::max<int64_t>(1, kTaskRows / batch_.group);
    // Later queries see more keys, so a thread ends with short tasks.
    for (int64_t kv_head = 0; kv_head < batch_.kv_heads; ++kv_head)
      for (int64_t end = request.queries; end > 0; end -= run)
        tasks_.push_back({&request, kv_head, std::max<int64_t>(0, end - run), std::min(run, end)});
  }

  void run(Team& team) const {
    if (tasks_.empty()) return;
    const int64_t strips = ceil_div(std::max(kTaskRows, batch_.group), kStripRows);
    const int64_t floats = (sizeof(Block) + strips * sizeof(Strip)) / sizeof(float);
    const Scratch scratch(0, floats, team.size());
    team.share(tasks_.size(), [&](int64_t task) {
      auto* block = reinterpret_cast<Block*>(scratch.mine());
      attend(tasks_[task], *block, reinterpret_cast<Strip*>(block + 1));
    });
  }

 private:
  // bfloat16 holds every 8-bit value exactly.
  static constexpr bool kPairs = (std::is_same_v<Cache, Bf16> || sizeof(Cache) == 1) &&
                                 std::is_same_v<Bf16Format::Operand, Bf16>;
  using Format = std::conditional_t<kPairs, Bf16Format, Float32Format>;
  using Operand = typename Format::Operand;

  // A row is one head of one query. A task's rows share the cost of staging each block.
  static constexpr int64_t kTaskRows = 512;
  // With AVX-512 a squarer tile loads less, and is an eighth faster on Ice Lake.
  static constexpr int kStripPanels = kLanes == 16 ? 4 : kTilePanels;
  static constexpr int kTileRows = kSumRegisters / (kStripPanels * kPanelVectors);
  static constexpr int64_t kStripRows = kStripPanels * kPanelWidth;
  static constexpr int64_t kStripVectors = kStripRows / kLanes;
  // A whole number of tiles, whose scores fit the first-level cache.
  static constexpr int64_t kBlockKeys = 96;
  static constexpr int kKeyStride = kMaxHeadDim / Format::kStepInputs + kCacheLine / 4;
  static constexpr int64_t kValueStride = kMaxHeadDim + kCacheLine / 4;

  struct Task {
    const Request* request;
    int64_t kv_head, first_query, queries;
  };

  struct Block {
    float keys[kBlockKeys][kKeyStride];
    float values[kBlockKeys / Format::kStepInputs][kValueStride];
    float scores[kStripPanels][kBlockKeys][kPanelWidth];
    float key_scales[kBlockKeys], value_scales[kBlockKeys];
  };

  // The rows of one tile.
  struct Strip {
    float queries[kStripPanels][kMaxHeadDim / Format::kStepInputs][kPanelWidth];
    float mixed[kStripPanels][kMaxHeadDim][kPanelWidth];
    Floats peak[kStripVectors], total[kStripVectors];
    int32_t first_key[kStripRows], last_key[kStripRows];
  };

  void attend(const Task& task, Block& block, Strip* strips) const {
    const Request& request = *task.request;
    const int64_t rows = task.queries * batch_.group, strip_count = ceil_div(rows, kStripRows);
    for (int64_t s = 0; s < strip_count; ++s) start(task, s * kStripRows, rows, strips[s]);

    const int64_t end = batch_.last_key(request, task.first_query + task.queries - 1) + 1;
    // Blocks and pairs of keys lie at fixed positions, so that chunking and cache hits do not
    // change the rounding. A first pair may therefore open with a masked stand-in.
    const int64_t begin = batch_.first_key(request, task.first_query);
    const int64_t spare = (request.first_position + begin) % Format::kStepInputs;
    for (int64_t first = begin - spare, keys; first < end; first += keys) {
      keys = std::min(kBlockKeys - (request.first_position + first) % kBlockKeys, end - first);
      stage(task, first, keys, end, block);
      for (Strip* strip = strips; strip < strips + strip_count; ++strip)
        if (strip->first_key[0] < first + keys && strip->last_key[kStripRows - 1] >= first)
          absorb(first, keys, block, *strip);
    }
    for (int64_t row = 0; row < rows; ++row) finish(task, row, strips[row / kStripRows]);
  }

  int64_t token_of(const Task& task, int64_t row) const {
    return task.request->first_query + task.first_query + row / batch_.group;
  }
  int64_t column_of(const Task& task, int64_t row) const {
    return (task.kv_head * batch_.group + row % batch_.group) * batch_.head_dim;
  }
  int64_t head_steps() const { return batch_.head_dim / Format::kStepInputs; }

  void start(const Task& task, int64_t first_row, int64_t rows, Strip& strip) const {
    for (int64_t lane = 0; lane < kStripRows; ++lane) {
      const int64_t row = std::min(first_row + lane, rows - 1);  // Spare lanes repeat a row.
      const int64_t query = task.first_query + row / batch_.group;
      strip.first_key[lane] = batch_.first_key(*task.request, query);
      strip.last_key[lane] = batch_.last_key(*task.request, query);
      float words[kMaxHeadDim];
      read_row(batch_.queries, token_of(task, row), column_of(task, row), batch_.head_dim,
               reinterpret_cast<Operand*>(words));
      for (int64_t step = 0; step < head_steps(); ++step)
        write(&strip.queries[lane / kPanelWidth][step][lane % kPanelWidth], words[step]);
    }
    for (auto& panel : strip.mixed) std::memset(panel, 0, batch_.head_dim * sizeof panel[0]);
    std::fill_n(strip.peak, kStripVectors, splat(kNoScore));
    std::fill_n(strip.total, kStripVectors, Floats{});
  }

  void stage(const Task& task, int64_t first, int64_t keys, int64_t end, Block& block) const {
    const int64_t dim = batch_.head_dim;
    const int64_t begin = batch_.first_key(*task.request, task.first_query);
    auto cached = [&](const Rows& cache, int64_t key) {
      return batch_.head_of(cache, *task.request, std::max(first + key, begin), task.kv_head);
    };
    constexpr int64_t kKeysAhead = 8;
    for (int64_t key = 0; key < keys; ++key) {
      if (first + key + kKeysAhead < end) {
        batch_.prefetch(cached(batch_.key_cache, key + kKeysAhead));
        batch_.prefetch(cached(batch_.value_cache, key + kKeysAhead));
      }
      convert(cached(batch_.key_cache, key), reinterpret_cast<Operand*>(block.keys[key]), dim);
      const Cache* values = cached(batch_.value_cache, key);
      if constexpr (kIsScaled<Cache>) {
        block.key_scales[key] = scale_of(cached(batch_.key_cache, key));
        block.value_scales[key] = scale_of(values);
      }
      if constexpr (kPairs) {
        for (int64_t i = 0; i < dim; i += kLanes) {
          float* pair = block.values[key / 2] + i;
          const Words upper = bits_as<Words>(load(values + i, dim - i));
          write(pair, key % 2 ? read<Words>(pair) | upper : upper >> 16);
        }
      } else {
        convert(values, block.values[key], dim);
      }
    }
  }

  void absorb(int64_t first, int64_t keys, Block& block, Strip& strip) const {
    const Sums scores{block.scores[0][0], kBlockKeys * kPanelWidth};
    const Sums mixed{strip.mixed[0][0], kMaxHeadDim * kPanelWidth};
    for_each_tile<kTileRows>(keys, [&](int64_t key, auto count) {
      tile<Format, count, kStripPanels>(
          Operands<kKeyStride>{block.keys[key], 1},
          {reinterpret_cast<const char*>(strip.queries), sizeof strip.queries[0]}, head_steps(),
          scores.from(0, key), false, NoLookahead{});
    });
    for (int64_t v = 0; v < kStripVectors; ++v) {
      const int64_t panel = v / kPanelVectors, lane = v % kPanelVectors * kLanes;
      weigh(first, keys, v, scores.at(panel, 0) + lane, mixed.at(panel, 0) + lane, block, strip);
    }
    for_each_tile<kTileRows>(batch_.head_dim, [&](int64_t d, auto count) {
      tile<Format, count, kStripPanels>(
          Operands<1>{block.values[0] + d, kValueStride},
          {reinterpret_cast<const char*>(block.scores), sizeof block.scores[0]},
          ceil_div(keys, Format::kStepInputs), mixed.from(0, d), true, NoLookahead{});
    });
  }

  // Overwrites one vector of rows' scores with their weights, packed as a panel.
  void weigh(int64_t first, int64_t keys, int64_t v, float* scores, float* mixed,
             const Block& block, Strip& strip) const {
    const Ints first_key = read<Ints>(strip.first_key + v * kLanes);
    const Ints last_key = read<Ints>(strip.last_key + v * kLanes);
    auto at = [&](int64_t key) { return scores + key * kPanelWidth; };
    if constexpr (kIsScaled<Cache>)
      for (int64_t key = 0; key < keys; ++key)
        store(at(key), load(at(key)) * block.key_scales[key]);
    if (first_key[kLanes - 1] > first || last_key[0] < first + keys - 1)
      for (int32_t key = 0, index = first; key < keys; ++key, ++index)
        store(at(key),
              (index >= first_key) & (index <= last_key) ? load(at(key)) : splat(-INFINITY));

    Floats most = splat(-INFINITY);
    for (int64_t key = 0; key < keys; ++key) most = max(most, load(at(key)));
    const Floats scale = splat(batch_.log2_scale), peak = max(strip.peak[v], most * scale);
    const Floats decay = exp2_negative(strip.peak[v] - peak);
    for (int64_t d = 0; d < batch_.head_dim; ++d)
      store(mixed + d * kPanelWidth, load(mixed + d * kPanelWidth) * decay);

    Floats total = strip.total[v] * decay;
    auto weight = [&](int64_t key) {
      const Floats value = exp2_negative(multiply_add(load(at(key)), scale, -peak));
      total += value;
      return kIsScaled<Cache> ? value * block.value_scales[key] : value;
    };
    for (int64_t key = 0; key < keys; key += Format::kStepInputs) {
      if constexpr (kPairs) {
        const Words even = round_to_bf16(weight(key)) >> 16;
        write(at(key / 2), key + 1 < keys ? even | round_to_bf16(weight(key + 1)) : even);
      } else {
        store(at(key), weight(key));
      }
    }
    strip.peak[v] = peak;
    strip.total[v] = total;
  }

  void finish(const Task& task, int64_t row, const Strip& strip) const {
    const int64_t lane = row % kStripRows;
    const float share = batch_.value_scale / strip.total[lane / kLanes][lane % kLanes];
    float values[kMaxHeadDim];
    for (int64_t d = 0; d < batch_.head_dim; ++d)
      values[d] = strip.mixed[lane / kPanelWidth][d][lane % kPanelWidth] * share;
    write_row(batch_.out, token_of(task, row), column_of(task, row), batch_.head_dim, values);
  }

  const Paged<Cache>& batch_;
  std::vector<Task> tasks_;
};
