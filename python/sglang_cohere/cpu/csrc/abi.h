// The C interface of one kernel library. `cpu/abi.py` mirrors it field for field.
//
// Python checks shapes and dtypes and owns every tensor. The kernels check the
// indices that they read from tensors, which Python cannot do cheaply.
#pragma once

#include <cstdint>

enum Status : int { kOk, kOutOfMemory, kIndexOutOfRange, kWrongSize, kNotFinite };
enum Dtype : int64_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kE4m3,
  kE5m2,
  kInt8,
  // The rest are for packed weights only.
  kInt4,
  kInt5,
  kInt6,
  kTable,
  kFineTable,
  kByteTable,
  // These are for factors only. A byte holds n for two groups, and the second kind stands for 2n
  // + 1.
  kNibble,
  kOddNibble,
};

// A matrix whose rows are contiguous. `stride` counts elements.
struct Rows {
  char* data;
  int64_t rows, columns, stride;
  Dtype dtype;
};

// One value for each output and each 2^shift inputs. Absent when `values.data` is null.
struct Factor {
  Rows values;
  int64_t shift;
};

// How 4-bit codes are stored in fewer bits, which compact.h draws. Absent when all are zero.
struct Compact {
  int64_t index_bits, indices, plain_bits;
  int64_t shift;  // Added to each code that has no grid.
  const uint32_t* grid;
};

// Weights in panels; formats.h, integer_formats.h and fp8_arithmetic.h draw the layouts.
struct Packed {
  char* data;
  int64_t panel_bytes;
  Dtype dtype;
  // The rest is for coded weights only.
  int64_t group;                 // The inputs that share a scale: 16, 32, 64 or 128.
  int64_t inputs;                // As packed, in whole groups.
  Factor scales[2], offsets[2];  // Each is the product of its factors.
  double lift;                   // Added to each level. It needs offsets.
  // If present, the column of x that each packed input reads. One past the last reads zero.
  const int32_t* sources;
  // If present, the weights expect inputs times these, then rotated group by group.
  const float* input_scales;
  // A table's levels count in this unit. Its low and high digits repeat to fill any vector.
  double unit;
  uint8_t digits[2][64];
  Compact compact;
};

// How rounding makes up for its errors, over the inputs of one write. Absent when `rank` is 0.
struct Feedback {
  int64_t rank;             // The number of directions, a multiple of 8.
  const float* directions;  // [input][direction]
  const float* shifts;      // [group][direction][input]: a weight's move for each unit of error.
  const float* carries;     // [input][earlier input of its group]: the same, within a group.
};

// Normalises each run of `weight.columns` values. Absent when `weight.data` is null.
struct Norm {
  Rows weight;
  double eps;
  int64_t subtract_mean;
};

enum Epilogue : int64_t {
  kStore,
  kAdd,
  kSwiglu,  // The section's panels alternate between gate and up.
  kGate,    // SwiGLU, where `out` holds the gate already.
  kGelu,    // GELU in its tanh form.
};

// A run of panels of a product, and where its result goes.
struct Section {
  Rows out;
  int64_t first_panel;
  Epilogue epilogue;
  const float* bias;  // If present, added to each output first. Not with kSwiglu.
};

// Multiplies norm(x) by the matrix and applies each section's epilogue.
struct Multiplication {
  Rows x;
  Norm norm;
  const Packed* matrix;
  const Section* sections;
  int64_t section_count;
};

// One SwiGLU expert. It is another rank's when `down.data` is null.
struct Expert {
  Packed gate, up;  // When `up.data` is null, the panels of `gate` alternate between the two.
  Packed down;
};

// Routes each float32 row of norm(x), and adds its experts' weighted results to x.
struct Experts {
  Rows x;
  Norm norm;
  Packed router;
  const Expert* experts;
  int64_t count, active;
  int64_t width;               // This rank's share of an expert's width.
  int64_t sigmoid, normalise;  // The weights are a sigmoid or an exponential of the scores.
  double scale;
  int64_t keep_residual;
  Rows
      shared;  // The shared experts' activations, which take the scale too. It may have no columns.
};

// Float32 queries or keys, changed in place. The norm has one weight row per head.
struct Heads {
  Rows values;
  Norm norm;
};

// Normalises each head, then rotates it.
struct Preparation {
  const Heads* parts;
  int64_t part_count, head_dim;
  Rows table;  // A row is [cos | sin]. Nothing is rotated when `table.data` is null.
  const int64_t* positions;
  // If present, a token has three positions, and pair i is split and takes position `axes[i]`.
  const uint8_t* axes;
};

// One request of a batch. Its queries belong to its last `queries` keys.
struct Request {
  int64_t first_query, queries;
  int64_t first_slot, keys;
  int64_t first_position;  // The position of its first key.
};

// The prefill and the decode kernel round differently. Each gives a query the same bits in any
// batch.
enum Rounding : int64_t { kAsFastest, kAsPrefill, kAsDecode };

// Where a step's keys lie in the cache. All layers of one kind share it.
struct Batch {
  const int64_t* new_slots;
  const int64_t* slots;
  const Request* requests;
  int64_t request_count, query_count, new_slot_count;
  int64_t lowest_slot, highest_slot;
  int64_t window;     // The keys that a query sees before its own, or -1 for all.
  int64_t both_ways;  // Whether a query sees all later keys too.
  Rounding rounding;
};

struct Attention {
  Rows queries, out;
  Rows new_keys, new_values;  // Written to the batch's `new_slots` before anything is read.
  Rows key_cache, value_cache;
  const Batch* batch;
  int64_t head_dim;
  double scale;
  double key_scale, value_scale;  // The cache holds keys and values divided by these.
};

enum Kernel : int64_t {
  kMultiply,
  kMultiplyBeside,  // Follows another product, and touches nothing that the other writes.
  kRunExperts,
  kPrepareHeads,
  kAttend,
};

// The arguments are a Multiplication, Experts, a Preparation or an Attention.
struct Call {
  Kernel kernel;
  const void* arguments;
};

// Which tokens may be drawn from one row of probabilities.
struct Draw {
  double top_k, top_p, min_p, seed;
};

#define SC_EXPORT extern "C" __attribute__((visibility("default")))

// Copies `source` into panels `first_panel`, `first_panel + panel_step`, ...,
// starting at `first_input`, which begins a step or a group. Weights that have
// input scales are rounded; Python packs the other codes.
SC_EXPORT Status sc_pack(const Rows* source, const Packed* matrix, const Feedback* feedback,
                         int64_t first_panel, int64_t panel_step, int64_t first_input, int threads);

// Writes the weights of the given outputs to the rows of `out`.
SC_EXPORT Status sc_unpack(const Packed* matrix, int64_t matrix_outputs, const int64_t* outputs,
                           const Rows* out, int threads);

// Makes the calls in order, until one fails.
SC_EXPORT Status sc_run(const Call* calls, int64_t count, int threads);

// Draws one token from each float32 row.
SC_EXPORT Status sc_sample(const Rows* probabilities, const Draw* draws, int64_t* tokens,
                           int threads);

// Whether this CPU can run the named library. Only the portable library has it.
SC_EXPORT int sc_cpu_runs(const char* instruction_set);
