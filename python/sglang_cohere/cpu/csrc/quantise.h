// Rounds rows of weights to integer panels, and back.
#pragma once

#include "compact.h"
#include "feedback.h"
#include "integer_formats.h"
#include "rotation.h"
#include "scratch.h"

// One group of one vector of outputs, with an output in each lane.
template <class Format>
class GroupRounder {
 public:
  GroupRounder(float* values, int64_t count) : values_(values), count_(count) {}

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
    for (const float overshoot : {-1.f, -0.5f, 0.f, 0.5f, 1.f, 1.5f}) {
      const Floats inverse = inverse_of(extreme / (Format::kZero + overshoot));
      Floats overlap = {}, squares = {};
      for (int64_t i = 0; i < count_; ++i) {
        const Floats code = level(at(i), inverse);
        overlap = multiply_add(code, at(i), overlap);
        squares = multiply_add(code, code, squares);
      }
      const Floats scale = overlap / max(squares, splat(1)), gain = scale * overlap;
      best = gain > best_gain ? scale : best;
      best_gain = max(gain, best_gain);
    }
    return storable(best);
  }

  // Writes the codes, and leaves the rounded weights in place of the given ones. With `carries`,
  // each weight first makes up for the errors of those before it.
  void round(Floats scale, const float* carries, char* steps) {
    const Floats inverse = inverse_of(scale);
    Floats errors[kMaxGroup];
    Words codes[kMaxGroup];
    for (int64_t i = 0; i < count_; ++i) {
      const Floats wanted = carries ? at(i) - weighted_sum(carries + i * count_, errors, i) : at(i);
      const Floats chosen = level(wanted, inverse);
      errors[i] = wanted - chosen * scale;
      codes[i] = bits_as<Words>(nearest(chosen) + Format::kZero);
      store(values_ + i * kPanelWidth, chosen * scale);
    }
    for (int64_t i = 0; i < count_; i += Format::kStepInputs, steps += Format::kStepBytes)
      write_step(codes + i, steps);
  }

 private:
  static void write_step(const Words* codes, char* step) {
    Words lines[Format::kStepBytes / kCacheLine] = {};
#pragma GCC unroll 8
    for (int part = 0; part < Format::kStepInputs / 4; ++part, codes += 4) {
      const Words quad = codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24;
      if constexpr (Format::kBits == 8) {
        lines[0] = quad;
      } else {
        Format::put_codes(quad, part, lines);
      }
    }
    for (const Words& line : lines) write(std::exchange(step, step + kCacheLine), line);
  }

  Floats at(int64_t input) const { return load(values_ + input * kPanelWidth); }
  static Floats storable(Floats scale) { return bits_as<Floats>(round_to_bf16(scale)); }
  static Floats inverse_of(Floats scale) { return abs(scale) > 1e-30f ? 1.f / scale : Floats{}; }

  static Floats level(Floats value, Floats inverse) {
    const Floats top = splat(Format::kZero - 1), x = max(value * inverse, -top - 1);
    return ((x < top ? x : top) + kRounder) - kRounder;
  }

  float* values_;
  int64_t count_;
};

// One group of a panel's rows, divided by the input scales and rotated. False if not finite.
inline bool read_group(const Rows& source, int64_t panel, int64_t column, int64_t group,
                       const float* input_scales, GroupValues& values) {
  const int64_t rows = std::min<int64_t>(kPanelWidth, source.rows - panel * kPanelWidth);
  const int64_t count = std::min(group, source.columns - column);
  alignas(kCacheLine) float row[kMaxGroup];
  if (rows < kPanelWidth || count < group) std::memset(values, 0, sizeof values);
  for (int64_t output = 0; output < rows; ++output) {
    read_row(source, panel * kPanelWidth + output, column, count, row);
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) values[i][output] = row[i];
  }
  for (int64_t i = 0; i < count; ++i) row[i] = 1 / (input_scales[i] * group);
  bool finite = true;
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
    for (int64_t i = 0; i < count; ++i) store(values[i] + lane, load(values[i] + lane) * row[i]);
    hadamard_across(values[0] + lane, group, kPanelWidth);
    finite &= std::isfinite(sum_lanes(load(values[0] + lane)));  // It sums the whole group.
  }
  return finite;
}

// The matrix has input scales, one bfloat16 scale per group and no offsets.
template <class Format>
Status quantise(const Rows& source, const Packed& matrix, const Feedback& feedback,
                int64_t first_panel, int64_t panel_step, int64_t first_input, int threads) {
  const int64_t group = matrix.group;
  const Scratch scratch(0, feedback.rank * kPanelWidth + 1, threads);
  bool finite = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(& : finite)
  for (int64_t panel = 0; panel < ceil_div(source.rows, kPanelWidth); ++panel) {
    const int64_t target = first_panel + panel * panel_step;
    PanelErrors errors(feedback, group, scratch.mine());
    for (int64_t column = 0; column < source.columns; column += group) {
      const int64_t input = first_input + column;
      char* steps = matrix.data + target * matrix.panel_bytes +
                    input / Format::kStepInputs * Format::kStepBytes;
      alignas(kCacheLine) GroupValues values;
      finite &= read_group(source, panel, column, group, matrix.input_scales + input, values);
      errors.compensate(column, values);
      for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
        GroupRounder<Format> rounder(values[0] + lane, group);
        const Floats scale = rounder.best_scale();
        store(factor_at<Bf16>(matrix.scales[0], target, input) + lane, scale);
        rounder.round(scale, errors.carries(column), steps + lane * 4);
      }
      errors.add(column, values);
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
  const int64_t panel = output / kPanelWidth;
  const Expander expander(matrix.compact);
  const bool is_compact = expander.block_bytes;
  char lines[kCompactLines * kCacheLine];
  const char* words =
      (is_compact ? lines : matrix.data + panel * matrix.panel_bytes) + output % kPanelWidth * 4;
  for (int64_t first = 0; first < matrix.inputs; first += matrix.group) {
    const int64_t skipped = is_compact ? first - first % kCompactInputs : 0;
    if (is_compact && first == skipped)
      expander.expand(expander.panels_at(matrix, panel, first / kCompactInputs).data, lines);
    const float scale = factor_of(matrix.scales, output, first);
    const float offset = factor_of(matrix.offsets, output, first);
    for (int64_t input = first; input < first + matrix.group; ++input)
      values[input] = level_of<Format>(matrix, words, input - skipped) * scale + offset;
  }
  if (!matrix.input_scales) return;
  hadamard(values, matrix.inputs, matrix.group);
  for (int64_t input = 0; input < matrix.inputs; ++input)
    values[input] *= matrix.input_scales[input];
}
