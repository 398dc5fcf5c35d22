// Lets the weights that are rounded later make up for the errors of earlier ones, along the
// directions in which a matrix's inputs are large. cpu/matrices/feedback.py works out how.
#pragma once

#include "factors.h"

using GroupValues = float[kMaxGroup][kPanelWidth];

// Four sums hide the multiplier's latency.
SC_INLINE Floats weighted_sum(const float* weights, const Floats* values, int64_t count) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4)
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j)
      sums[j] = multiply_add(splat(weights[i + j]), values[i + j], sums[j]);
  for (; i < count; ++i) sums[0] = multiply_add(splat(weights[i]), values[i], sums[0]);
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// The error that a panel's outputs have so far, along each direction. Groups come in order.
class PanelErrors {
 public:
  PanelErrors(const Feedback& feedback, int64_t group, float* totals)
      : feedback_(feedback), group_(group), totals_(totals) {
    std::fill_n(totals, feedback.rank * kPanelWidth, 0.f);
  }

  // Moves a group's weights to where they would best cancel the error so far.
  void compensate(int64_t column, GroupValues& values) {
    if (!feedback_.rank) return;
    std::copy_n(values[0], group_ * kPanelWidth, exact_[0]);
    add_product(feedback_.shifts + column * feedback_.rank, totals_, feedback_.rank, group_,
                values[0]);
  }

  const float* carries(int64_t column) const {
    return feedback_.rank ? feedback_.carries + column * group_ : nullptr;
  }

  // Takes the group's rounded weights, and overwrites them.
  void add(int64_t column, GroupValues& rounded) {
    if (!feedback_.rank) return;
    for (int64_t i = 0; i < group_; ++i)
      for (int lane = 0; lane < kPanelWidth; lane += kLanes)
        store(rounded[i] + lane, load(rounded[i] + lane) - load(exact_[i] + lane));
    add_product(feedback_.directions + column * feedback_.rank, rounded[0], group_, feedback_.rank,
                totals_);
  }

 private:
  // A group and the rank are multiples of this.
  static constexpr int kTileRows = kLanes == 16 ? 8 : 4;

  // out[row][output] += factors[step][row] * panel[step][output], summed over the steps.
  static void add_product(const float* factors, const float* panel, int64_t steps, int64_t rows,
                          float* out) {
    const Panels panels{reinterpret_cast<const char*>(panel), 0};
    for (int64_t row = 0; row < rows; row += kTileRows)
      tile<Float32Format, kTileRows, 1>(Operands<1>{factors + row, rows}, panels, steps,
                                        {out + row * kPanelWidth, 0}, true, NoLookahead{});
  }

  const Feedback& feedback_;
  const int64_t group_;
  float* const totals_;
  alignas(kCacheLine) GroupValues exact_;
};
