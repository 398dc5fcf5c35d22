// A layer's routed experts.
//
// The tokens' choices are sorted by expert, so that each expert's weights are read once. They
// then run in waves, whose products share the threads and whose results stay in the cache.
// A token adds its experts in the order of their numbers, whatever the batch.
#pragma once

#include <numeric>
#include <vector>

#include "passes.h"

class ExpertLayer {
 public:
  ExpertLayer(const Experts& layer, Team& team) : x_(layer.x), layer_(layer), team_(team) {
    thread_local Reserve memory;
    const int64_t wave = std::min(kWaveRows, x_.rows * layer.active);
    const int64_t widths[] = {x_.columns, layer.count, layer.width, x_.columns};
    const int64_t heights[] = {x_.rows, x_.rows, wave, wave};
    Rows* const tables[] = {&normed_, &scores_, &hidden_, &results_};
    float* next = memory.at_least(std::inner_product(widths, widths + 4, heights, int64_t{0}));
    for (int i = 0; i < 4; next += widths[i] * heights[i], ++i)
      *tables[i] = {reinterpret_cast<char*>(next), heights[i], widths[i], widths[i], kFloat32};
  }

  void run() {
    for_each_token([&](int64_t token) {
      read_row(x_, token, 0, x_.columns, row_of<float>(normed_, token));
      normalise(row_of<float>(normed_, token), layer_.norm, 0);
      if (!layer_.keep_residual) std::fill_n(row_of<float>(x_, token), x_.columns, 0.f);
      scale_shared(token);
    });
    const Section scores{scores_, 0, kStore, nullptr};
    multiply_all({{normed_, no_norm_, &layer_.router, &scores, 1}}, team_);
    const std::vector<Choice> choices = route();
    for (auto begin = choices.begin(), end = begin; begin != choices.end(); begin = end) {
      end = begin + std::min<int64_t>(kWaveRows, choices.end() - begin);
      // A wave ends with an expert, unless one expert fills it.
      if (end != choices.end() && end->expert != begin->expert)
        end = std::lower_bound(begin, end, *end);
      run_wave(&*begin, end - begin);
    }
  }

 private:
  // A wave's operands and results take a few megabytes.
  static constexpr int64_t kWaveRows = 2 * kBlockTokens;
  static constexpr int64_t kRowsWorthThreads = 16;

  struct Choice {
    int32_t expert, token;
    float weight;
    bool operator<(const Choice& other) const { return expert < other.expert; }
  };

  template <class Body>
  void for_each_token(Body body) const {
    team_.share(x_.rows, body, x_.rows >= kRowsWorthThreads);
  }

  void scale_shared(int64_t token) const {
    const float scale = layer_.scale;
    with_element(layer_.shared.dtype, [&](auto element) {
      for (int64_t i = 0, left = layer_.shared.columns; left > 0; i += kLanes, left -= kLanes) {
        auto* values = row_of<decltype(element)>(layer_.shared, token) + i;
        store(values, load(values, left) * scale, left);
      }
    });
  }

  std::vector<Choice> route() const {
    std::vector<Choice> choices(x_.rows * layer_.active);
    for_each_token([&](int64_t token) { choose(token, &choices[token * layer_.active]); });
    auto is_elsewhere = [&](const Choice& c) { return !layer_.experts[c.expert].down.data; };
    choices.erase(std::remove_if(choices.begin(), choices.end(), is_elsewhere), choices.end());
    std::stable_sort(choices.begin(), choices.end());
    return choices;
  }

  // Keeps the best scores in order. Every place is filled, even if the scores are not numbers.
  void choose(int32_t token, Choice* best) const {
    const float* scores = row_of<float>(scores_, token);
    for (int32_t expert = 0; expert < layer_.count; ++expert) {
      int64_t place = std::min<int64_t>(expert, layer_.active);
      for (; place > 0 && scores[expert] > best[place - 1].weight; --place)
        if (place < layer_.active) best[place] = best[place - 1];
      if (place < layer_.active) best[place] = {expert, token, scores[expert]};
    }
    const float top = best->weight;
    float total = 0;
    for (Choice* c = best; c < best + layer_.active; total += c->weight, ++c)
      c->weight = layer_.sigmoid ? 1 / (1 + std::exp(-c->weight)) : std::exp(c->weight - top);
    for (Choice* c = best; c < best + layer_.active; ++c)
      c->weight = layer_.scale * (layer_.normalise ? c->weight / total : c->weight);
  }

  void run_wave(const Choice* choices, int64_t rows) const {
    int32_t picks[kWaveRows];
    int64_t sharing = 0;
    for (int64_t row = 0; row < rows; ++row) {
      picks[row] = choices[row].token;
      sharing += row == 0 || choices[row - 1] < choices[row];
    }
    const Section both{hidden_, 0, kSwiglu, nullptr}, gate{hidden_, 0, kStore, nullptr};
    const Section up{hidden_, 0, kGate, nullptr}, down{results_, 0, kStore, nullptr};
    Passes gates(team_), ups(team_), downs(team_);
    for (int64_t first = 0, count; first < rows; first += count) {
      count = std::upper_bound(choices + first, choices + rows, choices[first]) - choices - first;
      const Expert& expert = layer_.experts[choices[first].expert];
      const TokenRows mine{first, count, picks};
      gates.add(normed_, mine, no_norm_, expert.gate, expert.up.data ? &gate : &both, 1, sharing);
      if (expert.up.data) ups.add(normed_, mine, no_norm_, expert.up, &up, 1, sharing);
      downs.add(hidden_, {first, count}, no_norm_, expert.down, &down, 1, sharing);
    }
    for (const Passes* passes : {&gates, &ups, &downs}) passes->run();
    add_results(choices, rows);
  }

  // Threads part the columns, because a token may have several rows.
  void add_results(const Choice* choices, int64_t rows) const {
    const int64_t share = round_up(ceil_div(x_.columns, team_.size()), kPanelWidth);
    auto add_share = [&](int64_t part) {
      const int64_t first = part * share;
      for (int64_t row = 0; row < rows; ++row) {
        float* to = row_of<float>(x_, choices[row].token);
        const float* from = row_of<float>(results_, row);
        const Floats weight = splat(choices[row].weight);
        for (int64_t i = first, end = std::min(first + share, x_.columns); i < end; i += kLanes)
          store(to + i, multiply_add(load(from + i, end - i), weight, load(to + i, end - i)),
                end - i);
      }
    };
    team_.share(ceil_div(x_.columns, share), add_share, rows >= kRowsWorthThreads);
  }

  const Rows& x_;
  const Experts& layer_;
  Team& team_;
  const Norm no_norm_{};
  Rows normed_, scores_, hidden_, results_;
};
