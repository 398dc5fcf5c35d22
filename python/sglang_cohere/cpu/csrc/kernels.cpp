// The entry points. This file is built once per instruction set, each time into a library of
// its own, so the linker can never hand one set's code to a CPU that has only another.
#include "abi.h"
#include "attention.h"
#include "experts.h"
#include "heads.h"
#include "pack.h"
#include "passes.h"
#include "quantise.h"
#include "sample.h"

Status sc_pack(const Rows* source, const Packed* matrix, const Feedback* feedback,
               int64_t first_panel, int64_t panel_step, int64_t first_input, int threads) try {
  Status status = kOk;
  with_format(matrix->dtype, [&](auto format) {
    using Format = decltype(format);
    if constexpr (kIsInteger<Format>) {
      if constexpr (!Format::kHasTable)
        status = quantise<Format>(*source, *matrix, *feedback, first_panel, panel_step, first_input,
                                  threads);
    } else if constexpr (!std::is_same_v<Format, Fp8Format>) {
      pack<Format>(*source, *matrix, first_panel, panel_step, first_input, threads);
    }
  });
  return status;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_unpack(const Packed* matrix, int64_t matrix_outputs, const int64_t* outputs,
                 const Rows* out, int threads) try {
  if (!all_below(outputs, out->rows, matrix_outputs)) return kIndexOutOfRange;
  const int64_t width = std::max(out->columns, matrix->inputs);
  const Scratch scratch(0, 2 * width + 1, threads);
#pragma omp parallel for num_threads(threads) if (out->rows > 1)
  for (int64_t row = 0; row < out->rows; ++row) {
    float* values = scratch.mine();
    with_format(matrix->dtype, [&](auto format) {
      using Format = decltype(format);
      if constexpr (kIsInteger<Format>) {
        dequantise_row<Format>(*matrix, outputs[row], values);
      } else if constexpr (std::is_same_v<Format, Fp8Format>) {
        dequantise_fp8_row(*matrix, outputs[row], values);
      } else {
        unpack_row<Format>(*matrix, outputs[row], out->columns, values);
      }
    });
    if (matrix->sources) {
      for (int64_t i = 0; i < matrix->inputs; ++i) values[width + matrix->sources[i]] = values[i];
      values += width;
    }
    write_row(*out, row, 0, out->columns, values);
  }
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_multiply(const Rows* x, const Norm* norm, const Packed* matrix, const Section* sections,
                   int64_t section_count, int threads) try {
  multiply_rows(*x, *norm, *matrix, sections, section_count, threads);
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_run_experts(const Rows* x, const Norm* norm, const Experts* experts, int threads) try {
  if (x->rows) ExpertLayer(*x, *experts, threads).run(*norm);
  return kOk;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_prepare_heads(const Heads* parts, int64_t part_count, int64_t head_dim, const Rows* table,
                        const int64_t* positions, const uint8_t* axes, int threads) try {
  return prepare_heads(parts, part_count, head_dim, table, positions, axes, threads);
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_attend(const Attention* attention, int threads) try {
  if (attention->key_cache.dtype == kE4m3) return attend<E4m3>(*attention, threads);
  if (attention->key_cache.dtype == kE5m2) return attend<E5m2>(*attention, threads);
  return with_element(attention->key_cache.dtype,
                      [&](auto cache) { return attend<decltype(cache)>(*attention, threads); });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_sample(const Rows* probabilities, const Draw* draws, int64_t* tokens, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (probabilities->rows > 1)
  for (int64_t row = 0; row < probabilities->rows; ++row)
    tokens[row] = sample(row_of<float>(*probabilities, row), probabilities->columns, draws[row]);
  return all_below(tokens, probabilities->rows, probabilities->columns) ? kOk : kNotFinite;
}
