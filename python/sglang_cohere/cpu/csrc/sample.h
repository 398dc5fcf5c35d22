// Top-k, top-p and min-p sampling without a sort.
//
// All three keep a leading run of the tokens in order of probability. So draw a token, and
// count what comes before it. If it falls outside the run, draw again from those alone.
#pragma once

#include <random>

#include "rows.h"

// The tokens before one token: the likelier ones, and equal ones with a lower id.
class Leaders {
 public:
  Leaders(const float* probabilities, int64_t count, float level, int32_t token)
      : probabilities_(probabilities), count_(count), level_(level), token_(token) {
    Floats peaks = {}, members = {};
    for (int64_t first = 0; first < count_; first += kChunk) {
      Floats sums = {};
      for (int64_t i = first; i < std::min(count_, first + kChunk); i += kLanes) {
        const Floats values = at(i);
        sums += values;
        members += values > 0.f ? splat(1) : Floats{};
        peaks = max(peaks, values);
      }
      mass += sum_lanes(sums);
    }
    size = sum_lanes(members);
    peak = max_lane(peaks);
  }

  // The member at which the running sum passes `share` of the mass, or -1 if there is none.
  int64_t pick(double share) const {
    double left = share * mass;
    int64_t chunk = -1;
    for (int64_t first = 0; first < count_; first += kChunk) {
      Floats sums = {};
      for (int64_t i = first; i < std::min(count_, first + kChunk); i += kLanes) sums += at(i);
      const float sum = sum_lanes(sums);
      if (sum > 0) chunk = first;
      if (sum > left) break;
      left -= sum;
    }
    // Rounding may leave a remainder, which goes to the last member.
    int64_t token = -1;
    for (int64_t i = chunk; i >= 0 && i < std::min(count_, chunk + kChunk); ++i) {
      const float value = at(i - i % kLanes)[i % kLanes];
      if (value > 0) token = i;
      if (value > left) break;
      left -= value;
    }
    return token;
  }

  double mass = 0;
  float size, peak;

 private:
  static constexpr int64_t kChunk = 512;

  SC_INLINE Floats at(int64_t first) const {
    const Floats values = load(probabilities_ + first, count_ - first);
    const Ints earlier = kLaneNumbers + static_cast<int32_t>(first) < token_;
    return ((values > level_) | ((values == level_) & earlier)) ? values : Floats{};
  }

  const float* probabilities_;
  int64_t count_;
  float level_;
  int32_t token_;
};

// Returns -1 when no token has a positive probability.
inline int64_t sample(const float* probabilities, int64_t count, const Draw& draw) {
  std::mt19937_64 generator(draw.seed);
  Leaders candidates(probabilities, count, 0, 0);
  const double least = candidates.peak * draw.min_p;
  const bool filtered = draw.top_k < count || draw.top_p < 1 || draw.min_p > 0;
  while (true) {
    const int64_t token = candidates.pick(std::generate_canonical<double, 53>(generator));
    if (token < 0 || !filtered) return token;
    candidates = Leaders(probabilities, count, probabilities[token], token);
    const bool inside = candidates.size < draw.top_k && probabilities[token] >= least &&
                        (draw.top_p >= 1 || candidates.mass <= draw.top_p);
    if (inside || candidates.size == 0) return token;
  }
}
