// Makes one product as often as asked, so that an emulator can count its instructions.
// The arguments are the weights' bits, their group, the tokens and the repeats.
#include <cstdlib>
#include <vector>

#include "abi.h"

int main(int, char** argv) {
  constexpr int64_t kInputs = 1024, kOutputs = 512;
  const int64_t bits = std::atoi(argv[1]), group = std::atoi(argv[2]), tokens = std::atoi(argv[3]);
  // No branch depends on a value, so zeros will do.
  auto zeros = [](int64_t bytes) { return static_cast<char*>(std::calloc(bytes, 1)); };
  auto rows = [&](int64_t count, int64_t columns, Dtype dtype) {
    return Rows{zeros(4 * count * columns), count, columns, columns, dtype};
  };
  const Dtype dtype = bits == 4 ? kInt4 : bits == 6 ? kInt6 : kInt8;
  Packed matrix{zeros(kInputs * kOutputs), 2 * bits * kInputs, dtype, group, kInputs};
  matrix.scales[0] = {rows(kOutputs / 64, kInputs / group * 64, kFloat16), __builtin_ctzll(group)};
  const Section section{rows(tokens, kOutputs, kFloat32), 0, kStore};
  const Multiplication product{rows(tokens, kInputs, kFloat32), {}, &matrix, &section, 1};
  const std::vector<Call> calls(std::atoi(argv[4]), {kMultiply, &product});
  return sc_run(calls.data(), calls.size(), 1);
}
