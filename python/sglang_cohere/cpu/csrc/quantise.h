// Rounds rows of weights to integer panels, and back.
#pragma once

#include "integer_formats.h"
#include "rotation.h"

// Where a 4- or 8-bit code lies among its output's words of a panel.
template <class Format>
struct CodePlace {
  explicit CodePlace(int64_t input)
      : byte(input / Format::kStepInputs * Format::kStepBytes),
        shift(input % 4 * 8 + input % Format::kStepInputs / 4 * 4) {}
  int64_t byte;
  int shift;
};

// One group of one vector of outputs, with an output in each lane.
template <class Format>
class GroupRounder {
 public:
  GroupRounder(const float* values, int64_t count) : values_(values), count_(count) {}

  // The scale with the least squared error, of those that put the largest weight near the
  // lowest code. With 8 bits there is little to gain by trying several.
  Floats best_scale() const {
    Floats highest = {}, lowest = {};
    for (int64_t i = 0; i < count_; ++i) {
      highest = max(highest, at(i));
      lowest = max(lowest, -at(i));
    }
    const Floats extreme = highest > lowest ? -highest : lowest;
    if constexpr (Format::kBits == 8) return storable(extreme / 127.f);
    Floats best = {}, best_gain = {};
    for (const float lowest_code : {7.f, 7.5f, 8.f, 8.5f, 9.f, 9.5f}) {
      const Floats inverse = inverse_of(extreme / lowest_code);
      Floats overlap = {}, squares = {};
      for (int64_t i = 0; i < count_; ++i) {
        const Floats code = level(i, inverse);
        overlap = multiply_add(code, at(i), overlap);
        squares = multiply_add(code, code, squares);
      }
      const Floats scale = overlap / max(squares, splat(1)), gain = scale * overlap;
      best = gain > best_gain ? scale : best;
      best_gain = max(gain, best_gain);
    }
    return storable(best);
  }

  void write_codes(Floats scale, char* steps) const {
    const Floats inverse = inverse_of(scale);
    for (int64_t first = 0; first < count_; first += Format::kStepInputs) {
      Words word = {};
#pragma GCC unroll 8
      for (int i = 0; i < Format::kStepInputs; ++i)
        word |= bits_as<Words>(nearest(level(first + i, inverse)) + Format::kZero)
                << CodePlace<Format>(i).shift;
      write(steps + CodePlace<Format>(first).byte, word);
    }
  }

 private:
  Floats at(int64_t input) const { return load(values_ + input * kPanelWidth); }
  static Floats storable(Floats scale) { return bits_as<Floats>(round_to_bf16(scale)); }
  static Floats inverse_of(Floats scale) { return abs(scale) > 1e-30f ? 1.f / scale : Floats{}; }

  Floats level(int64_t input, Floats inverse) const {
    const Floats top = splat(Format::kZero - 1), x = max(at(input) * inverse, -top - 1);
    return ((x < top ? x : top) + kRounder) - kRounder;
  }

  const float* values_;
  int64_t count_;
};

// The matrix has input scales, one bfloat16 scale per group and no offsets.
template <class Format>
Status quantise(const Rows& source, const Packed& matrix, int64_t first_panel, int64_t panel_step,
                int64_t first_input, int threads) {
  const int64_t group = matrix.group;
  bool finite = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(& : finite)
  for (int64_t panel = 0; panel < ceil_div(source.rows, kPanelWidth); ++panel) {
    const int64_t rows = std::min<int64_t>(kPanelWidth, source.rows - panel * kPanelWidth);
    const int64_t target = first_panel + panel * panel_step;
    for (int64_t column = 0; column < source.columns; column += group) {
      const int64_t count = std::min(group, source.columns - column), input = first_input + column;
      alignas(kCacheLine) float values[kMaxGroup][kPanelWidth], row[kMaxGroup];
      if (rows < kPanelWidth || count < group) std::memset(values, 0, sizeof values);
      for (int64_t output = 0; output < rows; ++output) {
        read_row(source, panel * kPanelWidth + output, column, count, row);
#pragma GCC unroll 8
        for (int64_t i = 0; i < count; ++i) values[i][output] = row[i];
      }
      for (int64_t i = 0; i < count; ++i) row[i] = 1 / (matrix.input_scales[input + i] * group);

      for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
        for (int64_t i = 0; i < count; ++i)
          store(values[i] + lane, load(values[i] + lane) * row[i]);
        hadamard_across(values[0] + lane, group, kPanelWidth);
        finite &= std::isfinite(sum_lanes(load(values[0] + lane)));  // It sums the whole group.
        const GroupRounder<Format> rounder(values[0] + lane, group);
        const Floats scale = rounder.best_scale();
        store(factor_at<Bf16>(matrix.scales[0], target, input) + lane, scale);
        rounder.write_codes(scale, matrix.data + target * matrix.panel_bytes +
                                       CodePlace<Format>(input).byte + lane * 4);
      }
    }
  }
  return finite ? kOk : kNotFinite;
}

template <class Format>
float level_of(const Packed& matrix, const char* words, int64_t input) {
  const char* step = words + input / Format::kStepInputs * Format::kStepBytes + input % 4;
  int code = read<uint8_t>(step);
  if constexpr (Format::kBits < 8)
    code = Format::template codes<uint8_t>(step, input % Format::kStepInputs / 4);
  if constexpr (Format::kHasTable)
    return (matrix.digits[0][code] + 128 * matrix.digits[1][code] - Format::kZero) * matrix.unit;
  return code - Format::kZero + matrix.lift;
}

template <class Format>
void dequantise_row(const Packed& matrix, int64_t output, float* values) {
  const char* words =
      matrix.data + output / kPanelWidth * matrix.panel_bytes + output % kPanelWidth * 4;
  for (int64_t first = 0; first < matrix.inputs; first += matrix.group) {
    const float scale = factor_of(matrix.scales, output, first);
    const float offset = factor_of(matrix.offsets, output, first);
    for (int64_t input = first; input < first + matrix.group; ++input)
      values[input] = level_of<Format>(matrix, words, input) * scale + offset;
  }
  if (!matrix.input_scales) return;
  hadamard(values, matrix.inputs, matrix.group);
  for (int64_t input = 0; input < matrix.inputs; ++input)
    values[input] *= matrix.input_scales[input];
}
