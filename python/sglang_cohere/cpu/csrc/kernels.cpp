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

static Status run_calls(const Call* call, const Call* end, Team& team) {
  Status status = kOk;
  for (; call < end && !status; ++call)
    if (call->kernel == kAttend) {
      status = attend(*static_cast<const Attention*>(call->arguments), team);
    } else if (call->kernel == kPrepareHeads) {
      status = prepare_heads(*static_cast<const Preparation*>(call->arguments), team);
    } else if (call->kernel == kRunExperts) {
      ExpertLayer(*static_cast<const Experts*>(call->arguments), team).run();
    } else {
      std::vector products{*static_cast<const Multiplication*>(call->arguments)};
      for (; call + 1 < end && call[1].kernel == kMultiplyBeside; ++call)
        products.push_back(*static_cast<const Multiplication*>(call[1].arguments));
      multiply_all(products, team);
    }
  return status;
}

Status sc_run(const Call* calls, int64_t count, int threads) try {
  Status status = kOk;
  Team::gather(threads, [&](Team& team) { status = run_calls(calls, calls + count, team); });
  return status;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status sc_sample(const Rows* probabilities, const Draw* draws, int64_t* tokens, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (probabilities->rows > 1)
  for (int64_t row = 0; row < probabilities->rows; ++row)
    tokens[row] = sample(row_of<float>(*probabilities, row), probabilities->columns, draws[row]);
  return all_below(tokens, probabilities->rows, probabilities->columns) ? kOk : kNotFinite;
}
