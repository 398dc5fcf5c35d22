// Runs every kernel on seeded inputs and prints the results, for machines that have no Python.
// Each line is a case's name, a tab, and its values.
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "abi.h"

constexpr int kThreads = 2;
std::mt19937 generator(0);

// Small whole numbers, which every dtype holds and every rotation keeps exact.
Rows random_rows(int64_t rows, int64_t columns, float unit = 1.f / 64) {
  auto* values = new float[rows * columns];
  for (int64_t i = 0; i < rows * columns; ++i) values[i] = (int(generator() % 255) - 127) * unit;
  return {reinterpret_cast<char*>(values), rows, columns, columns, kFloat32};
}

constexpr Feedback kNoFeedback{};

Rows zero_rows(int64_t rows, int64_t columns, Dtype dtype) {
  return {new char[rows * columns * 4](), rows, columns, columns, dtype};
}

void print(const std::string& name, Status status, const Rows& rows) {
  std::printf("%s\t%d", name.c_str(), status);
  for (int64_t i = 0; i < rows.rows * rows.columns; ++i)
    std::printf(" %.7g", reinterpret_cast<float*>(rows.data)[i]);
  std::printf("\n");
}

template <class Arguments>
Status run(Kernel kernel, const Arguments& arguments) {
  const Call call{kernel, &arguments};
  return sc_run(&call, 1, kThreads);
}

// Through a product with the identity, so that the kernels' own narrowing is used.
Rows narrowed(const Rows& rows, Dtype dtype) {
  const Rows one = zero_rows(1, 1, kFloat32), out = zero_rows(rows.rows, rows.columns, dtype);
  *reinterpret_cast<float*>(one.data) = 1;
  const Packed identity{new char[4 * 64](), 64, kFloat32};
  sc_pack(&one, &identity, &kNoFeedback, 0, 1, 0, kThreads);
  const Rows column{rows.data, rows.rows * rows.columns, 1, 1, kFloat32};
  const Section section{{out.data, column.rows, 1, 1, dtype}, 0, kStore};
  run(kMultiply, Multiplication{column, {}, &identity, &section, 1});
  return out;
}

// Scales in two levels for groups of 32, and offsets or a table where the format takes them.
void fill_with_codes(Packed& matrix, int64_t panels) {
  auto factor = [&](int shift, float unit) {
    return Factor{narrowed(random_rows(panels / 4, (matrix.inputs >> shift) * 64, unit), kFloat16),
                  shift};
  };
  for (int64_t i = 0; i < panels * matrix.panel_bytes; ++i) {
    matrix.data[i] = generator();
    if (matrix.dtype == kE4m3 && (matrix.data[i] & 0x7f) == 0x7f) matrix.data[i] = 0;  // Not NaN.
  }
  matrix.scales[0] = {zero_rows(panels / 4, matrix.inputs / 32 * 64, kInt8), 5};
  for (int64_t i = 0; i < panels * matrix.inputs / 2; ++i)
    matrix.scales[0].values.data[i] = generator();
  matrix.scales[1] = factor(8, 0x1p-20f);
  if (matrix.dtype >= kTable) {
    const bool fine = matrix.dtype == kFineTable;
    matrix.unit = fine ? 0x1p-10 : 0.5;
    for (int i = 0; i < 64; ++i)
      matrix.digits[0][i] = i % 16 * (fine ? 7 : 2), matrix.digits[1][i] = i % 16 * 8 * fine;
  } else if (matrix.dtype != kE4m3) {
    matrix.offsets[0] = factor(5, 0x1p-12f), matrix.lift = 1;
  }
}

void products(Dtype dtype, bool rotated, const Compact& compact = {}) {
  constexpr int64_t kInputs = 2304, kOutputs = 40, kPanels = 8, kGroup = 32;
  const bool coded = dtype > kFloat16;
  const std::string name = "dtype " + std::to_string(dtype) + (rotated ? " rotated" : "");
  Packed matrix{new char[kPanels * kInputs * 64](), kInputs * 64, dtype};
  Status status = kOk;
  if (coded) matrix.group = rotated ? 64 : kGroup, matrix.inputs = kInputs;
  if (coded && !rotated) {
    fill_with_codes(matrix, kPanels);
    matrix.compact = compact;
    if (compact.plain_bits) matrix.scales[0].values.dtype = compact.grid ? kOddNibble : kNibble;
  } else {
    if (rotated) {
      matrix.scales[0] = {zero_rows(kPanels / 4, kInputs, kBfloat16), 6};
      matrix.input_scales = (new std::vector<float>(kInputs, 0.5f))->data();
    }
    for (int half = 0; half < 2; ++half) {
      const Rows weights =
          narrowed(random_rows(kOutputs, kInputs, 0x1p-12f), coded ? kBfloat16 : dtype);
      status = sc_pack(&weights, &matrix, &kNoFeedback, half, 2, 0, kThreads);
    }
  }
  const int64_t outputs[] = {0, 21};
  const Rows read = zero_rows(2, kInputs, kFloat32);
  print("unpack, " + name, status ? status : sc_unpack(&matrix, 128, outputs, &read, kThreads),
        read);
  for (const int64_t tokens : {1, 2, 3, 5, 6, 17}) {
    const Rows x = random_rows(tokens, kInputs);
    // With the largest value in every run, rounding the inputs meets no tie.
    for (int64_t i = 0; i < tokens * kInputs; i += 16)
      reinterpret_cast<float*>(x.data)[i] = 127.f / 64;
    const Norm norm{coded ? Rows{} : random_rows(1, kInputs), 1e-5, true};
    const Section section{zero_rows(tokens, kOutputs, kFloat32), 0, tokens % 2 ? kSwiglu : kAdd};
    print(std::to_string(tokens) + " tokens, " + name,
          run(kMultiply, Multiplication{x, norm, &matrix, &section, 1}), section.out);
  }
}

void attention(Dtype dtype) {
  constexpr int64_t kKeys = 330, kDim = 24;
  std::vector<int64_t> slots(kKeys);
  for (int64_t i = 0; i < kKeys; ++i) slots[i] = i * 7 % kKeys;
  const Request requests[] = {{0, 40, 0, 130, 0}, {40, 1, 130, 200, 5}};
  const Batch step{slots.data(), slots.data(), requests, 2, 41, kKeys, 0, kKeys - 1, 150};
  const Attention batch{random_rows(41, 6 * kDim),
                        zero_rows(41, 6 * kDim, kFloat32),
                        random_rows(kKeys, 2 * kDim),
                        random_rows(kKeys, 2 * kDim),
                        zero_rows(kKeys, 2 * kDim, dtype),
                        zero_rows(kKeys, 2 * kDim, dtype),
                        &step,
                        kDim,
                        0.2,
                        0.5,
                        2};
  print("attention, dtype " + std::to_string(dtype), run(kAttend, batch), batch.out);
}

void heads() {
  const Heads part{random_rows(3, 48), {random_rows(2, 24), 1e-5, true}};
  const Rows table = random_rows(5, 24);
  const int64_t positions[] = {4, 0, 2};
  print("heads", run(kPrepareHeads, Preparation{&part, 1, 24, table, positions}), part.values);
}

void sampling() {
  const Rows probabilities = zero_rows(20, 1001, kFloat32), out = zero_rows(1, 20, kFloat32);
  for (int i = 0; i < 20 * 1001; ++i)
    reinterpret_cast<float*>(probabilities.data)[i] = generator() % 64 * 0x1p-15f;
  std::vector<Draw> draws;
  for (int row = 0; row < 20; ++row) draws.push_back({30. * row + 1, 0.7, 0.1, double(row)});
  int64_t tokens[20];
  const Status status = sc_sample(&probabilities, draws.data(), tokens, kThreads);
  std::copy(tokens, tokens + 20, reinterpret_cast<float*>(out.data));
  print("sampling", status, out);
}

int main() {
  for (const Dtype dtype :
       {kFloat32, kBfloat16, kFloat16, kE4m3, kInt8, kInt4, kInt5, kInt6, kTable, kFineTable})
    products(dtype, false);
  std::vector<uint32_t> grid(512);
  for (uint32_t& entry : grid) entry = generator() & 0x07070707;
  products(kInt4, false, {0, 0, 3, 4, nullptr});
  products(kByteTable, false, {9, 2, 1, 0, grid.data()});
  for (const Dtype dtype : {kInt8, kInt4, kInt5}) products(dtype, true);
  for (const Dtype dtype : {kFloat32, kBfloat16, kFloat16, kE4m3, kE5m2, kInt8}) attention(dtype);
  heads();
  sampling();
}
