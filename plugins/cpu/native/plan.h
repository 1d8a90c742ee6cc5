// A plan is a graph as a flat array of `Op`, which plan.py builds. structs.py mirrors these types for ctypes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// clang-format off
typedef enum {
  EMBED, PREPARE, PRODUCT, NORM, ANGLES, ROTATE, STORE_KV, ATTEND, MAP, JOIN, SHIFT, SELECT, ARGMAX,
  ROUTE, GROUP, SCATTER, PREPARE_GROUPED, COMBINE, CONVOLVE, PREPARE_DELTA, DELTA,
  PREPARE_MAMBA, MAMBA, LAYER_NORM, MAP_COLUMNS, GATHER, FIND_RANKS, SHRINK,
} Kind;

typedef enum {
  IDENTITY, SILU, GELU, ADD, MULTIPLY, SCALE, SOFTCAP, SIGMOID, ERF_GELU, RELU, CLAMP, SQUARED_RELU, CLAMPED_SWIGLU,
} Function;
// clang-format on

// Instructions that only one kernel needs. An instruction set with them shares every other kernel with the one without.
typedef enum { BF16_DOT = 1, AMX_TILES = 2 } Extension;

typedef struct {
  uint8_t* panels;            // the packed weights, which kernels/types.h describes
  uint8_t* stored;            // the rows in their file, which are read instead if the matrix is `mapped`
  const int32_t* first_rows;  // the stored row that each panel starts with, or null if they are in order
  uint8_t* const* experts;    // in place of `panels` or `stored`, those of each expert
  const float* bias;          // may be null; with `experts`, it has a row for each
  const uint16_t* grid;       // only for the types of kernels/grids.h
  int type;
  int rows, columns;
  int expanded;    // whether it is multiplied as float32, whatever its type
  int extensions;  // as in `Isa`
  int mapped;      // 0, or how many stored rows apart those of a panel are
} Matrix;

typedef struct {
  int experts, active;
  int sigmoid, renormalise, groups, active_groups;  // only for ROUTE
} Router;

// Where a row of a product's input goes. kernels/prepare.h describes bands.
typedef struct {
  int32_t row;  // or -1 for a choice that the token did not make
  int32_t band_start, band_rows;
  float weight;  // of an expert's result
} Place;

// Some of the rows that chose one expert.
typedef struct {
  int32_t expert, start, rows;
} Band;

typedef struct {
  int32_t count;
  Band each[];
} Bands;

typedef enum { KV_Q16, KV_Q8, KV_F16, KV_F32 } KVType;

typedef struct {
  int index;  // into `Step.caches`
  int heads, head_size;
  KVType type;
  int windowed;  // whether its blocks are listed in `Step.window_tables` in place of `Step.block_tables`
  int rotated;   // 0, or in a latent cache, the size of the rotated key. Its one head is the latent.
} Cache;

// A recurrent operation. kernels/recurrent.h describes what its slots hold.
typedef struct {
  int index;  // into `Step.caches`
  int slot_floats;
  int taps;  // only for CONVOLVE; the rest is for the gated delta rule and Mamba-2
  int key_heads, key_size, value_heads, value_size, tiled;
} Recurrent;

// Some neighbouring columns of a row.
typedef struct {
  int32_t start, count;
} Run;

// One operation. Its operands are dense float32 matrices, with a row for each token or for each selected token.
typedef struct {
  Kind kind;
  int selected;  // whether there are rows only for the tokens in `Step.rows`
  const float* x;
  // By kind: a second operand, a residual, a norm's gain, a router's bias, RoPE's table, or the marks of two-way spans.
  const float* y;
  const float* z;  // by kind: the gated delta rule's b, a LayerNorm's bias, or latent attention's rotated queries
  float* out;
  int width;       // the columns of `out`, or of `x` for the kinds whose `out` is not a matrix of floats
  int size;        // by kind: the values normalised together, a head's size, or the columns of `x` in a join or gather
  float constant;  // by kind: a norm's epsilon, a scale factor, a soft cap, a lower bound, or a gate's steepness
  float limit;     // the upper bound of CLAMP and CLAMPED_SWIGLU
  Function function;
  Matrix matrix, gate;
  int siblings;  // the number of products after this one that run in the same job
  int heads;     // 0, or the equal parts of a product's rows, each of which has its own part of the input
  int prepares;  // whether a product's `out` is the prepared input of a product in BF16
  Cache cache;
  int is_values, causal, window;
  float* partials;  // attention's scratch, of `size` floats
  Router router;
  Place* places;  // for each token, those of its `router.active` choices
  Bands* bands;   // null for a product without experts
  Recurrent recurrent;
  // By kind: a convolution's taps, attention's sinks, or each value head's rate of decay, then its bias, then its skip.
  const float* weights;
  const Run* runs;      // the columns that a gather takes, or the ranks of adapters that each row uses
  int for_adapters;     // whether it is skipped in a step that uses no adapter
  int lora, gate_lora;  // 0, or how many operations before this product lies the SHRINK of its matrix, and of its gate
  const void *down, *up;  // the matrices of a SHRINK, which kernels/lora.h describes
} Op;

typedef struct Step {
  const int32_t *tokens, *positions, *starts, *past_lengths, *block_tables, *window_tables, *rows;
  const int32_t *sources, *targets, *replayed, *tentative;  // as in `Recurrence`; null without recurrent operations
  uint8_t* const* caches;
  int token_count, sequence_count, row_count, table_width;
  int uses_adapters;
  const struct Step* selected;  // `rows` as a step of their own, if the plan attends from them alone; see tail.py
} Step;
