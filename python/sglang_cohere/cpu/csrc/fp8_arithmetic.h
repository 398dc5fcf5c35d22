// How a product multiplies FP8 weights: as floats, with a scale for each group of inputs.
//
//   panel[input / 2][16 outputs][2 inputs], four inputs to a step
#pragma once

#include "factors.h"
#include "float_arithmetic.h"

struct Fp8Format : Float32Format {
  static constexpr int kStepInputs = 4, kParts = 4, kStepBytes = 4 * kPanelWidth, kCellBytes = 0;
  using Line = int16_t __attribute__((vector_size(2 * kPanelWidth)));

  // As in `load_shrunk`, but a panel's vectors share the shifts.
  static SC_INLINE Floats unpack(const char* weights, int part, int vector) {
    Line pairs;
    std::memcpy(&pairs, weights + part / 2 * sizeof pairs, sizeof pairs);
    const Line halves = (part % 2 ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
    return widen_half(read<Shorts>(reinterpret_cast<const Shorts*>(&halves) + vector));
  }
};

struct Fp8Arithmetic : FloatArithmetic<Fp8Format> {
  template <int Tokens, int PanelCount>
  static void multiply(const Packed& matrix, const float* x, const Slice& slice, Sums out,
                       Lookahead ahead) {
    constexpr int kVectors = PanelCount * kPanelVectors;
    const int64_t steps = matrix.group / Fp8Format::kStepInputs;
    Panels panels = slice.panels;
    for (int64_t step = slice.first_step; step < slice.first_step + slice.steps; step += steps) {
      alignas(kCacheLine) float values[PanelCount * Tokens * kPanelWidth];
      const Sums dots{values, Tokens * kPanelWidth};
      tile<Fp8Format, Tokens, PanelCount>(Operands<kRowWords>{x, 1}, panels, steps, dots, false,
                                          ahead);
      Floats scales[kVectors];
      widen_factors<kVectors>(matrix.scales, slice.first_panel, step * Fp8Format::kStepInputs, 0, 1,
                              scales);
      for (int v = 0; v < kVectors; ++v)
        for (int t = 0; t < Tokens; ++t)
          store(out.vector(t, v), multiply_add(load(dots.vector(t, v)), scales[v] * kE4m3Shrink,
                                               step ? load(out.vector(t, v)) : Floats{}));
      x += matrix.group;
      panels.data += steps * Fp8Format::kStepBytes;
      ahead.data += steps * ahead.step_bytes;
    }
  }
};

inline void dequantise_fp8_row(const Packed& matrix, int64_t output, float* values) {
  const char* codes =
      matrix.data + output / kPanelWidth * matrix.panel_bytes + output % kPanelWidth * 2;
  for (int64_t first = 0; first < matrix.inputs; first += matrix.group) {
    E4m3 gathered[kMaxGroup];
    for (int64_t i = 0; i < matrix.group; ++i)
      gathered[i] = read<E4m3>(codes + (first + i) / 2 * 2 * kPanelWidth + i % 2);
    const float scale = factor_of(matrix.scales, output, first);
    for (int64_t i = 0; i < matrix.group; i += kLanes)
      store(values + first + i, load(gathered + i) * scale);
  }
}
