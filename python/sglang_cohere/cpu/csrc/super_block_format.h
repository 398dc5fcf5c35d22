// GGUF's Q4_K, Q5_K and Q6_K, as they lie in the layouts of integer_formats.h and factors.h.
//
// A super-block is 256 inputs with one float16 scale. Each of its groups has a whole-number scale.
// Offsets have the same two levels.
#pragma once

#include "compact.h"
#include "integer_formats.h"

template <int Bits>
struct SuperBlockFormat : NarrowFormat<Bits> {
  static constexpr int kGroup = Bits == 6 ? 16 : 32, kGroups = kStretch / kGroup;
  static constexpr bool kHasOffsets = Bits != 6;

  static bool fits(const Packed& matrix) {
    auto has_two_levels = [](const Factor(&factors)[2]) {
      return factors[0].values.dtype == kInt8 && int64_t{1} << factors[0].shift == kGroup &&
             factors[1].values.dtype == kFloat16 && int64_t{1} << factors[1].shift == kStretch;
    };
    const bool offsets_fit =
        kHasOffsets ? has_two_levels(matrix.offsets) && matrix.lift == SuperBlockFormat::kZero
                    : !matrix.offsets[0].values.data;
    return matrix.group == kGroup && matrix.inputs % kStretch == 0 &&
           !compact_block_bytes(matrix.compact) && has_two_levels(matrix.scales) && offsets_fit;
  }
};

template <class Format>
constexpr bool kHasSuperBlocks = false;
template <int Bits>
constexpr bool kHasSuperBlocks<SuperBlockFormat<Bits>> = true;

// A section's scales and offsets for one super-block. `v` counts vectors across its panels.
template <class Format>
class SuperBlockFactors {
 public:
  SC_INLINE SuperBlockFactors(const Packed& matrix, int64_t panel, int64_t input)
      : scales_(factor_at<int8_t>(matrix.scales[0], panel, input)),
        overall_(factor_at<Half>(matrix.scales[1], panel, input)) {
    if constexpr (Format::kHasOffsets) {
      offsets_ = factor_at<int8_t>(matrix.offsets[0], panel, input);
      overall_offsets_ = factor_at<Half>(matrix.offsets[1], panel, input);
    }
  }

  SC_INLINE Ints scale(int group, int v) const { return of_group(scales_, group, v); }
  SC_INLINE Floats overall(int v) const { return load(overall_ + v * kLanes); }

  // What a group's whole-number scale and offset each add to its weights. The first is there
  // because levels count from the middle of the codes.
  struct Units {
    Floats of_scale, of_offset;
  };
  SC_INLINE Units units(int v) const {
    return {overall(v) * float(Format::kZero),
            Format::kHasOffsets ? load(overall_offsets_ + v * kLanes) : Floats{}};
  }
  SC_INLINE Floats offset(int group, int v, const Units& units) const {
    return multiply_add(as_floats(scale(group, v)), units.of_scale,
                        as_floats(of_group(offsets_, group, v)) * units.of_offset);
  }

  // The panels share the tables' lines, so each fetches a quarter of a later super-block's.
  SC_INLINE void fetch_share(int panel) const {
    fetch_share(scales_, overall_, panel);
    if constexpr (Format::kHasOffsets) fetch_share(offsets_, overall_offsets_, panel);
  }

 private:
  static SC_INLINE Ints of_group(const int8_t* table, int group, int v) {
    return bytes_as_ints(bytes_at(table + group * kFactorWidth + v * kLanes));
  }

  static SC_INLINE void fetch_share(const int8_t* fine, const Half* coarse, int panel) {
    constexpr int kLines = Format::kGroups / kSectionPanels, kBlocksAhead = 2;
    fine += (kBlocksAhead * Format::kGroups + panel * kLines) * kFactorWidth;
    coarse += kBlocksAhead * kFactorWidth + panel * kPanelWidth;
    fetch<kLines>(reinterpret_cast<const char*>(fine), kCacheLine);
    fetch<1>(reinterpret_cast<const char*>(coarse), 0);
  }

  const int8_t *scales_, *offsets_ = nullptr;
  const Half *overall_, *overall_offsets_ = nullptr;
};
