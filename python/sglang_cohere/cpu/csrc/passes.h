// Runs the passes of one or more products on one team of threads.
#pragma once

#include <memory>
#include <vector>

#include "product.h"
#include "scratch.h"
#include "team.h"

template <class Body>
SC_INLINE void with_format(Dtype dtype, Body body) {
  if (dtype == kInt4) return body(Int4Format{});
  if (dtype == kInt5) return body(NarrowFormat<5>{});
  if (dtype == kInt6) return body(NarrowFormat<6>{});
  if (dtype == kTable) return body(TableFormat{});
  if (dtype == kFineTable) return body(FineTableFormat{});
  if (dtype == kByteTable) return body(ByteTableFormat{});
  if (dtype == kE4m3) return body(Fp8Format{});
  if (dtype == kInt8) return body(Int8Format{});
  if (dtype == kBfloat16) return body(Bf16Format{});
  if (dtype == kFloat16) return body(Float16Format{});
  body(Float32Format{});
}

// The format whose arithmetic multiplies this matrix fastest.
template <class Body>
SC_INLINE void with_product_format(const Packed& matrix, Body body) {
#ifdef SC_IS_PLAIN_AVX2
  if (matrix.dtype == kInt4 && SuperBlockFormat<4>::fits(matrix))
    return body(SuperBlockFormat<4>{});
  if (matrix.dtype == kInt5 && SuperBlockFormat<5>::fits(matrix))
    return body(SuperBlockFormat<5>{});
  if (matrix.dtype == kInt6 && SuperBlockFormat<6>::fits(matrix))
    return body(SuperBlockFormat<6>{});
#endif
  with_format(matrix.dtype, body);
}

class Passes {
 public:
  explicit Passes(Team& team) : team_(team) {}

  // The arguments must last until `run`. `sharing` is about how many passes will run together.
  void add(const Rows& x, TokenRows rows, const Norm& norm, const Packed& matrix,
           const Section* sections, int64_t section_count, int64_t sharing = 1) {
    with_product_format(matrix, [&](auto format) {
      passes_.push_back(std::make_unique<Product<decltype(format)>>(
          x, rows, norm, matrix, sections, section_count, ceil_div(team_.size(), sharing)));
    });
    token_ends_.push_back(token_ends_.back() + passes_.back()->tokens);
    task_ends_.push_back(task_ends_.back() + passes_.back()->tasks);
  }

  void run() const {
    if (passes_.empty()) return;
    int64_t shared = 0, own = 0;
    for (const auto& pass : passes_) {
      shared += round_up(pass->operand_floats, kLineFloats);
      own = std::max(own, pass->own_floats);
    }
    const Scratch scratch(shared, own, team_.size());
    float* operands = scratch.shared();
    for (const auto& pass : passes_) {
      pass->staged = operands;
      operands += round_up(pass->operand_floats, kLineFloats);
    }
    team_.share(token_ends_.back(), [&](int64_t token) {
      const int64_t index = owner(token_ends_, token);
      passes_[index]->stage(token - token_ends_[index], scratch.mine());
    });
    team_.share(task_ends_.back(), [&](int64_t task) {
      const int64_t index = owner(task_ends_, task);
      passes_[index]->run_task(task - task_ends_[index], scratch.mine());
    });
  }

 private:
  static constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

  static int64_t owner(const std::vector<int64_t>& ends, int64_t item) {
    return std::upper_bound(ends.begin(), ends.end(), item) - ends.begin() - 1;
  }

  Team& team_;
  std::vector<std::unique_ptr<Pass>> passes_;
  std::vector<int64_t> token_ends_{0}, task_ends_{0};
};

// No product may touch what another writes. With few tokens, they share the threads.
inline void multiply_all(const std::vector<Multiplication>& products, Team& team) {
  Passes together(team);
  for (const auto& [x, norm, matrix, sections, count] : products) {
    if (x.rows == 0) continue;
    if (x.rows <= kStraightTokens) {
      together.add(x, {0, x.rows}, norm, *matrix, sections, count);
      continue;
    }
    const int64_t step = ceil_div(x.rows, ceil_div(x.rows, kPassTokens));
    for (int64_t first = 0; first < x.rows; first += step) {
      Passes alone(team);
      alone.add(x, {first, std::min(step, x.rows - first)}, norm, *matrix, sections, count);
      alone.run();
    }
  }
  together.run();
}
